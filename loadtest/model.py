"""Saves the soak's models: one tiny layer, and a tokenizer that needs few tokens for the soak's own words."""

import json
from pathlib import Path

import typer

from harness.models import ONE_LAYER, add_tiny_tower, save_tiny_model, small_tokenizer
from loadtest.cases import Cases
from weir import Delta

_VOCABULARY = 512


def main(blind: Path, seeing: Path) -> None:
    """The first is for the mock of vLLM, and the second also takes images."""
    cases = map(Cases([[Delta()]]).__getitem__, range(300))
    texts = (json.dumps([case.messages, case.options], ensure_ascii=False)[:1000] for case in cases)
    save_tiny_model(blind, small_tokenizer(texts, _VOCABULARY), **ONE_LAYER, initializer_range=0.4)
    add_tiny_tower(blind, seeing)


if __name__ == "__main__":
    typer.run(main)
