"""Fine-tunes a causal language model with Hugging Face's Trainer, with its output layer on the server.

    python examples/hugging_face_trainer.py README.md --check

The line with `use_remote_loss` is the only change to a stock training script. The micro-batches of a step
have different numbers of tokens, so it passes Trainer's `num_items_in_batch` as the loss's `normalizer`.
"""

import argparse
import tempfile

import torch
from server_utils import open_client
from text_dataset import add_text_arguments, load_samples
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel, PrinterCallback, Trainer, TrainingArguments

from lossd.torch import use_remote_loss

IGNORE_INDEX = -100


def collate_samples(samples: list[list[int]]) -> dict[str, Tensor]:
    labels = pad_sequence([torch.tensor(tokens) for tokens in samples], True, IGNORE_INDEX)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORE_INDEX, "labels": labels}


def train_model(model: PreTrainedModel, samples: list[list[int]], step_count: int) -> list[float]:
    """Returns the loss of each step."""
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            max_steps=step_count,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = Trainer(model, arguments, collate_samples, samples)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [record["loss"] for record in trainer.state.log_history if "loss" in record]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_arguments(parser)
    parser.add_argument("--check", action="store_true", help="also train the stock model")
    arguments = parser.parse_args()
    samples = load_samples(parser, arguments)

    with open_client() as client:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        use_remote_loss(model, client)
        curves = {"lossd": train_model(model, samples, arguments.steps)}
    if arguments.check:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        curves["stock"] = train_model(model, samples, arguments.steps)
    for name, losses in curves.items():
        print(f"{name} losses:", *(f"{loss:.5f}" for loss in losses))


if __name__ == "__main__":
    main()
