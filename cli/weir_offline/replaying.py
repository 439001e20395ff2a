"""Requests with `replay`, answered from a tokenizer alone."""

from msgspec.structs import replace

from weir_offline.loading import offline_decoder
from weir_offline.pipeline import generate
from weir_protocol.deltas import Delta
from weir_protocol.request import Request
from weir_protocol.settings import Settings


class Replayer:
    def __init__(self, settings: Settings) -> None:
        self._decoder = offline_decoder(replace(settings, server=replace(settings.server, allow_replay=True)))

    def complete(self, request: Request) -> Delta:
        # Only a model could score the prompt.
        options = replace(request.options, prompt_logprobs=None)
        [choice] = generate(self._decoder, [replace(request, options=options)])
        return choice.reply
