"""Given output through the pipeline, from a tokenizer alone."""

import sys
from collections.abc import Iterable, Iterator

from transformers import AutoTokenizer

from harness.stages import header_for
from weir_decoder.backends.scripted import ScriptedBackend
from weir_decoder.generation import Generation
from weir_decoder.grammar.interface import Grammars
from weir_decoder.rules.turn import Turn
from weir_decoder.vocabulary import Vocabulary
from weir_engine.sampling_params import SamplingParams
from weir_formats.parser_config import ParserConfig
from weir_offline.pipeline import Pipeline
from weir_protocol.deltas import Delta
from weir_protocol.options import Options
from weir_protocol.settings import Settings


def load_vocabulary(name: str) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(name)
    return Vocabulary(tokenizer, len(tokenizer), ())


class Playback:
    """One choice with no prompt, whose model writes what its `script` is given.

    To start from messages, give `generate` a `Decoder` on a `ScriptedBackend` and requests with `replay`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        options: Options,
        parser_config: ParserConfig | None,
        settings: Settings = Settings(),  # noqa: B008 - it is frozen
        *,
        room: int = sys.maxsize,
        grammar: Grammars | None = None,
    ) -> None:
        self.turn = Turn(options, parser_config, vocabulary, settings.rules, room, grammar)
        self.header = header_for(options, parser_config, settings)
        generation = Generation([vocabulary.main_eos], SamplingParams(), self.turn, vocabulary)
        backend = ScriptedBackend()
        self.pipeline = Pipeline(backend)
        [self.choice] = self.pipeline.add(self.header, [generation])
        self.script = backend.scripts[generation]
        # The place in the output of the first given token that a mask forbade. It is taken all the same.
        self.first_masked: int | None = None

    def steps(self, tokens: Iterable[int]) -> Iterator[list[Delta]]:
        """What the client gets after each of these tokens, until its reply ends."""
        deltas = self.choice.deltas
        self.script.write(tokens)
        while self.script.tokens and not self.choice.processor.finished:
            before = len(deltas)
            if self.first_masked is None and not self.turn.mask().allows(self.script.tokens[0][0]):
                self.first_masked = len(self.turn.tokens)
            self.pipeline.step()
            yield deltas[before:]
