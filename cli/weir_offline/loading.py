"""A decoder that needs a tokenizer's files and no weights."""

from weir_decoder.backends.protocol import BackendInfo
from weir_decoder.backends.scripted import UNLIMITED, ScriptedBackend
from weir_decoder.decoder import Decoder
from weir_engine.files.checkpoint import generation_defaults
from weir_protocol.settings import Settings


def offline_decoder(settings: Settings) -> Decoder:
    """Its backend is a `ScriptedBackend`, with the checkpoint's stop tokens."""
    defaults = generation_defaults(settings.engine.model, settings.engine.revision)
    info = BackendInfo(UNLIMITED.vocab_size, UNLIMITED.context, defaults)
    return Decoder(settings, ScriptedBackend(info))
