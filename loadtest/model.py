"""Saves the soak's model: one tiny layer, and a tokenizer that needs few tokens for the soak's own words."""

import json
from pathlib import Path

import typer

from harness.models import ONE_LAYER, save_tiny_model, small_tokenizer
from loadtest.cases import Cases
from weir import Delta

_VOCABULARY = 512


def main(folder: Path) -> None:
    cases = map(Cases([[Delta()]]).__getitem__, range(300))
    texts = (json.dumps([case.messages, case.options], ensure_ascii=False)[:1000] for case in cases)
    save_tiny_model(folder, small_tokenizer(texts, _VOCABULARY), **ONE_LAYER, initializer_range=0.4)


if __name__ == "__main__":
    typer.run(main)
