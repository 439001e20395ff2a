"""A backend with no model, whose tokens are given in advance."""

import sys
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from weir_decoder.backends.protocol import BackendInfo, InProcessBackend, StepResult
from weir_decoder.generation import CERTAIN, Generation
from weir_engine.sampling_params import Score
from weir_engine.stats import Stats
from weir_protocol.errors import WeirError

UNLIMITED = BackendInfo(vocab_size=None, context=sys.maxsize, defaults={})


@dataclass(slots=True)
class GivenTokens:
    """What is still to be written for one choice."""

    tokens: deque[tuple[int, Score]] = field(default_factory=deque)
    paused: bool = False

    def write(self, tokens: Iterable[int], score: Score = CERTAIN) -> None:
        self.tokens.extend((token, score) for token in tokens)


class ScriptedBackend(InProcessBackend):
    """Each step gives a choice its script's next token or, with none left, the one that its rules force.

    The rules force every token of a request with `replay`, so such a request needs no script.
    """

    def __init__(self, info: BackendInfo = UNLIMITED) -> None:
        super().__init__()
        self.info = info
        # Of the choices that have not ended.
        self.scripts: dict[Generation, GivenTokens] = {}

    def has_work(self) -> bool:
        return any(
            choice.turn.ending
            or (
                not script.paused
                and (script.tokens or choice.prompt_only or choice.turn.mask().forced is not None)
            )
            for choice, script in self.scripts.items()
        )

    def add(self, choices: list[Generation]) -> None:
        for choice in choices:
            choice.started_at = time.monotonic()
            self.scripts[choice] = GivenTokens()

    def abort(self, choice: Generation) -> None:
        choice.turn.halt()

    def pause(self, choice: Generation, paused: bool, gives_way: bool = False) -> None:
        if script := self.scripts.get(choice):
            script.paused = paused

    def step(self) -> list[StepResult]:
        results: list[StepResult] = []
        for choice, script in list(self.scripts.items()):
            if script.paused and not choice.turn.ending:
                continue
            try:
                _advance(choice, script)
            except WeirError as error:
                results.append((choice, error))
                del self.scripts[choice]
                continue
            if chunk := choice.next_chunk():
                results.append((choice, chunk))
                if chunk.ending:
                    del self.scripts[choice]
        return results

    def stats(self) -> Stats:
        return Stats(running=len(self.scripts), spare_sequences=sys.maxsize)


def _advance(choice: Generation, script: GivenTokens) -> None:
    if choice.unscored:
        raise WeirError("needs a model to compute", "prompt_logprobs")
    if choice.turn.ending or choice.prompt_only:
        return
    if script.tokens:
        choice.take(*script.tokens.popleft())
    elif (forced := choice.turn.mask().forced) is not None:
        choice.take(forced)
