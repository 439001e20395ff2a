"""Loads a model's tokenizer, with its chat template."""

from typing import Any

from transformers import AutoTokenizer

from weir_protocol.errors import WeirError


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise WeirError(f"cannot load the tokenizer of {name}: {error}", "model") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise WeirError(f"{name} needs a tokenizer.json", "model")
    # Some tokenizers were saved with these on, and would silently truncate or pad a prompt.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer
