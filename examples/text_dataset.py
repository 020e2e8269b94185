"""Training text for the language-model examples."""

import argparse
from pathlib import Path

from transformers import AutoTokenizer


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, help="a text file in UTF-8; each paragraph is a sample")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a directory"
    )
    parser.add_argument("--steps", type=int, default=10, help="the number of optimiser steps")
    parser.add_argument("--context", type=int, default=64, help="the maximum sample length in tokens")


def load_samples(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[list[int]]:
    """Returns the tokens of each paragraph that has at least two."""
    try:
        paragraphs = arguments.text.read_text(encoding="utf-8-sig").split("\n\n")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    samples = tokenizer(paragraphs, truncation=True, max_length=arguments.context).input_ids
    if not (samples := [tokens for tokens in samples if len(tokens) > 1]):
        parser.error(f"{arguments.text} must contain a paragraph of at least 2 tokens")
    return samples
