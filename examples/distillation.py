"""Distils a wider teacher into a student under DDP. All workers share one cached copy of the teacher's head.

    python examples/distillation.py README.md --check

For each token, a worker sends the 768 features of distilgpt2 and the 1,024 of gpt2-medium. It holds the
logits of neither model.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from server_utils import open_client
from text_dataset import add_text_arguments, load_samples
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

import lossd
from lossd.torch import RemoteLoss

WORKER_COUNT, TEMPERATURE, LEARNING_RATE = 2, 2.0, 2e-5


def load_model(name: str) -> tuple[PreTrainedModel, lossd.Linear]:
    """Returns a model whose output layer is frozen, and that layer as a head for the server to cache."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    layer = model.get_output_embeddings().requires_grad_(False)
    return model, lossd.Linear(layer.weight, layer.bias)


@torch.no_grad()
def compute_local_divergence(student: PreTrainedModel, teacher: PreTrainedModel, tokens: Tensor) -> float:
    log_p, log_q = ((model(tokens).logits[0] / TEMPERATURE).log_softmax(1) for model in (student, teacher))
    return nn.functional.kl_div(log_p, log_q, reduction="batchmean", log_target=True).item()


def run_worker(
    rank: int, init_method: str, client: lossd.Client, samples: list[list[int]], arguments: argparse.Namespace
) -> None:
    dist.init_process_group("gloo", init_method, rank=rank, world_size=WORKER_COUNT)
    (student, student_head), (teacher, teacher_head) = map(load_model, (arguments.model, arguments.teacher))
    criterion = RemoteLoss(client, "kl", head=student_head, temperature=TEMPERATURE)
    # The server caches a head under its digest, so after this call no worker has to send either head.
    if rank == 0:
        features = [torch.zeros(1, head.weight.shape[1]) for head in (student_head, teacher_head)]
        criterion(features[0], lossd.Teacher(features[1], teacher_head))
    dist.barrier()
    student_body = nn.parallel.DistributedDataParallel(student.base_model)
    optimizer = torch.optim.AdamW(student_body.parameters(), LEARNING_RATE)
    for step in range(arguments.steps):
        batch = [samples[(step * WORKER_COUNT + index) % len(samples)] for index in range(WORKER_COUNT)]
        tokens = torch.tensor([batch[rank]])
        with torch.no_grad():
            labels = lossd.Teacher(teacher.base_model(tokens).last_hidden_state, teacher_head)
        # DDP averages the gradients, so each worker divides by the mean token count of all workers.
        normalizer = sum(map(len, batch)) / WORKER_COUNT
        loss = criterion(student_body(tokens).last_hidden_state, labels, normalizer=normalizer)
        line = f"step {step + 1}, worker {rank}: KL {criterion.result.total / criterion.result.count:.5f}"
        if arguments.check:
            line += f", by PyTorch {compute_local_divergence(student, teacher, tokens):.5f}"
        sys.stdout.write(line + "\n")  # A single write keeps the workers' lines from interleaving.
        optimizer.zero_grad()
        (TEMPERATURE**2 * loss).backward()
        optimizer.step()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_arguments(parser)
    parser.add_argument(
        "--teacher", default="openai-community/gpt2-medium", help="a model with the student's vocabulary"
    )
    parser.add_argument("--check", action="store_true", help="also compute each divergence with PyTorch")
    arguments = parser.parse_args()
    samples = load_samples(parser, arguments)
    with open_client() as client, tempfile.TemporaryDirectory() as directory:
        init_method = Path(directory, "rendezvous").as_uri()
        torch.multiprocessing.spawn(run_worker, (init_method, client, samples, arguments), WORKER_COUNT)


if __name__ == "__main__":
    main()
