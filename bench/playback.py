"""Plays a given output through the token rules and postprocess, with no model."""

from collections.abc import Iterator

from transformers import AutoTokenizer

from weir_decoder.rules.turn import Turn
from weir_decoder.vocabulary import Vocabulary
from weir_postprocess.choice import Choice
from weir_protocol.deltas import Delta
from weir_protocol.frames import Framing, Opening, Piece
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import Settings

TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B")


def load_vocabulary(name: str) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(name)
    return Vocabulary(tokenizer, len(tokenizer), ())


class Playback:
    """One choice with default settings and no grammar, whose sampler writes `tokens` and then EOS."""

    def __init__(self, vocabulary: Vocabulary, tokens: list[int], options: Options, framing: Framing) -> None:
        settings = Settings()
        self.turn = Turn(options, framing, vocabulary, settings.rules, 2 * len(tokens) + 1, None)
        self._choice = Choice(Opening(Request(messages=[], options=options), framing, settings.stages, 1), 0)
        self._tokens = [*tokens, vocabulary.main_eos]

    def steps(self) -> Iterator[list[Delta]]:
        """What each token sends to the client."""
        turn, sent = self.turn, 0
        for token in self._tokens:
            turn.mask()
            turn.take(token)
            deltas = []
            if turn.released > sent or turn.ending:
                texts = [turn.text_of(index) for index in range(sent, turn.released)]
                deltas = self._choice.feed(
                    Piece(0, turn.tokens[sent : turn.released], texts, ending=turn.ending)
                )
                sent = turn.released
            yield deltas
            if self._choice.finished:
                return
