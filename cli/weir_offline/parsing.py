"""What the server would make of an output, and whether its rules would have let the model write it."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from weir_decoder.backends.scripted import ScriptedBackend
from weir_formats.markers import any_of
from weir_offline.loading import offline_decoder
from weir_offline.pipeline import Choice, Pipeline, generate
from weir_protocol.deltas import Delta
from weir_protocol.options import Replay
from weir_protocol.request import Request
from weir_protocol.settings import Settings

# How much of the output before a forbidden token is quoted.
_QUOTED_BYTES = 40


class Parsed(NamedTuple):
    prompt: str
    reply: Delta
    # Which token a rule forbids, if any.
    masked: str


class OutputParser:
    def __init__(self, settings: Settings) -> None:
        self.decoder = offline_decoder(replace(settings, server=replace(settings.server, allow_replay=True)))
        self._vocabulary = vocabulary = self.decoder.vocabulary
        self._controls = {
            vocabulary.spelling(token).decode(errors="replace"): token for token in vocabulary.silent
        }
        self._control = re.compile(f"({any_of(filter(None, self._controls))})")

    def parse(self, request: Request, output: str) -> Parsed:
        """`output` has its control tokens spelled out, and its end is an EOS."""
        request = replace(request, options=replace(request.options, n=1, replay=None))
        tokens = self.tokens_of(output)
        choice, masked = self._written(request, tokens)
        if masked:
            # The rules would have had the model write something else. A replay takes the text as it is.
            text = b"".join(self._vocabulary.texts[token] for token in tokens).decode(errors="replace")
            [choice] = generate(
                self.decoder, [replace(request, options=replace(request.options, replay=Replay(text)))]
            )
        return Parsed(self.decoder.tokenize(request).prompt, choice.reply, masked)

    def tokens_of(self, output: str) -> list[int]:
        """Through the first EOS."""
        tokens: list[int] = []
        for index, part in enumerate(self._control.split(output)):
            tokens += [self._controls[part]] if index % 2 else self._vocabulary.encode(part)
            if tokens and tokens[-1] in self._vocabulary.eos:
                return tokens
        return [*tokens, self._vocabulary.main_eos]

    def _written(self, request: Request, tokens: list[int]) -> tuple[Choice, str]:
        pipeline = Pipeline(backend := ScriptedBackend())
        [choice] = pipeline.add(*self.decoder.prepare(request, ""))
        turn, script = choice.generation.turn, backend.scripts[choice.generation]
        for index, token in enumerate(tokens):
            if turn.ending or choice.processor.finished:
                break
            if not turn.mask().allows(token):
                return choice, self._named(tokens, index, "is forbidden")
            script.write([token])
            pipeline.step()
            if len(turn.tokens) <= index and not turn.ending:
                return choice, self._named(tokens, index, "is taken back")
        return choice, "" if choice.processor.finished else self._named(tokens, len(tokens) - 1, "is ignored")

    def _named(self, tokens: list[int], index: int, fate: str) -> str:
        spelled = [self._vocabulary.spelling(token) for token in tokens[: index + 1]]
        token, before = (
            data.decode(errors="replace") for data in (spelled[-1], b"".join(spelled[:-1])[-_QUOTED_BYTES:])
        )
        return f"token {index}, {token!r}, {fate} after {before!r}"
