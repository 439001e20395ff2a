"""A decoder that needs a tokenizer's files and no weights."""

from contextlib import suppress

from transformers import GenerationConfig

from weir_decoder.backends.protocol import BackendInfo
from weir_decoder.backends.scripted import UNLIMITED, ScriptedBackend
from weir_decoder.decoder import Decoder
from weir_protocol.settings import Settings


def offline_decoder(settings: Settings) -> Decoder:
    """Its backend is a `ScriptedBackend`, with the checkpoint's stop tokens."""
    info = BackendInfo(UNLIMITED.vocab_size, UNLIMITED.context, _stop_tokens(settings.engine.model))
    return Decoder(settings, ScriptedBackend(info))


def _stop_tokens(model: str) -> dict[str, object]:
    """From the first of the two files that is there, as when transformers loads the weights."""
    for file in ("generation_config.json", "config.json"):
        with suppress(OSError):
            config, _ = GenerationConfig.from_pretrained(model, file, return_unused_kwargs=True)
            return {} if config.eos_token_id is None else {"eos_token_id": config.eos_token_id}
    return {}
