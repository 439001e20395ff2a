"""A checkpoint's small files, read without its weights."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from weir_decoder.gguf_file.source import is_gguf, open_gguf
from weir_protocol.errors import WeirError


def find_file(model: str, *files: str, revision: str = "") -> str | None:
    """The local path of the first of these files that the folder or hub repo has."""
    paths = (
        cached_file(model, file, revision=revision or None, _raise_exceptions_for_missing_entries=False)
        for file in files
    )
    return next(filter(None, paths), None)


def text_config(model: str, revision: str = "") -> dict[str, Any]:
    """`config.json`, with the text model's fields on top where it has several models."""
    if is_gguf(model):
        return {}
    config = read_json(model, revision, "config.json")
    return config | (config.get("text_config") or {})


def generation_defaults(model: str, revision: str = "") -> dict[str, Any]:
    """`generation_config.json` or, without one, the stop tokens of `config.json`."""
    if is_gguf(model):
        return open_gguf(model, revision).generation_defaults()
    config = read_json(model, revision, "generation_config.json") or {
        "eos_token_id": text_config(model, revision).get("eos_token_id")
    }
    if config.get("do_sample") is False:
        config["temperature"] = 0.0
    return {name: value for name, value in config.items() if value is not None}


def read_json(model: str, revision: str, file: str) -> dict[str, Any]:
    """As plain JSON, since an engine may run an architecture that transformers does not know."""
    try:
        path = find_file(model, file, revision=revision)
        return json.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise WeirError(f"cannot read {file} of {model}: {' '.join(str(error).split())}", "model") from None
