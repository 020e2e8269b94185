"""Scores a text file: each token's log-probability and entropy, and the perplexity.

    python examples/perplexity.py README.md --check --tokens tokens.csv

The model's output layer is cached on the server. For distilgpt2, the client sends 768 features per token
instead of 50,257 logits.
"""

import argparse
import csv
from collections.abc import Iterator
from math import exp
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from server_utils import open_client
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import lossd


def split_into_windows(tokens: Tensor, context: int) -> list[Tensor]:
    """Returns windows that overlap by one token, so that every token but the first is predicted once."""
    return [tokens[start : start + context] for start in range(0, len(tokens) - 1, context - 1)]


def evaluate_windows(
    client: lossd.Client, model: PreTrainedModel, windows: list[Tensor]
) -> Iterator[lossd.Result]:
    layer = model.get_output_embeddings()
    head, previous_future = lossd.Linear(layer.weight, layer.bias), None
    for window in track(windows, "Scoring", transient=True):
        # The server evaluates the previous window during this forward pass.
        features = model.base_model(window[None, :-1], use_cache=False).last_hidden_state[0]
        if previous_future:
            yield previous_future.result()
        previous_future = client.submit(
            features, window[1:], head=head, reduction="none", entropy=True, metrics=["classerror"]
        )
    yield previous_future.result()


def compute_local_loss(model: PreTrainedModel, windows: list[Tensor]) -> float:
    window_losses = [
        model(window[None], labels=window[None]).loss.item() * (len(window) - 1) for window in windows
    ]
    return sum(window_losses) / sum(len(window) - 1 for window in windows)


def write_token_table(
    path: Path, texts: list[str], log_probabilities: np.ndarray, entropies: np.ndarray
) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["token", "log_probability", "entropy"])
        # The quotes of repr show whitespace, and keep a spreadsheet from reading a token as a formula.
        writer.writerows(zip(map(repr, texts), log_probabilities, entropies, strict=True))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a directory"
    )
    parser.add_argument("--context", type=int, help="window length in tokens (default: the model's limit)")
    parser.add_argument("--check", action="store_true", help="also compute the perplexity with transformers")
    parser.add_argument(
        "--tokens", type=Path, help="a CSV file to write, with a row for each predicted token"
    )
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2:
        parser.error(f"{arguments.text} must contain at least 2 tokens, got {len(tokens)}")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    max_context = model.config.max_position_embeddings
    context = max_context if arguments.context is None else arguments.context
    if not 2 <= context <= max_context:
        parser.error(f"--context must be from 2 to {max_context}, got {context}")
    first_tokens = tokens[None, :2]
    linear_logits = model.get_output_embeddings()(model.base_model(first_tokens).last_hidden_state)
    if not torch.allclose(model(first_tokens).logits, linear_logits, atol=1e-4):
        parser.error(f"{arguments.model} scales or caps its logits, which a linear head cannot reproduce")

    windows = split_into_windows(tokens, context)
    with open_client() as client:
        results = list(evaluate_windows(client, model, windows))
    log_probabilities = -np.concatenate([result.loss for result in results])
    entropies = np.concatenate([result.entropy for result in results])
    texts, total = tokenizer.batch_decode(tokens[1:, None]), sum(results)
    if arguments.tokens:
        write_token_table(arguments.tokens, texts, log_probabilities, entropies)
    print("log-probability  entropy  least probable tokens")
    for index in log_probabilities.argsort()[:5]:
        print(f"{log_probabilities[index]:15.3f} {entropies[index]:8.3f}  {texts[index]!r}")
    print(f"{total.count} tokens predicted, next-token error {total.metrics['classerror']:.2%}")
    print(f"mean entropy: {entropies.mean():.4f} nats")
    print(f"perplexity by lossd: {exp(total.total / total.count):.4f}")
    if arguments.check:
        print(f"perplexity by transformers: {exp(compute_local_loss(model, windows)):.4f}")


if __name__ == "__main__":
    main()
