"""One choice of one request, from its prompt to its last piece."""

import math
from array import array

from weir_decoder.engine.blocks import Pages
from weir_decoder.engine.drafts import Drafter
from weir_decoder.engine.params import Sampling
from weir_decoder.engine.tally import Tally
from weir_decoder.rules.turn import Turn
from weir_decoder.vocabulary import Vocabulary
from weir_protocol.deltas import Logprob
from weir_protocol.frames import Ending, Piece

# A token's logprob, then the likeliest tokens with theirs.
Score = tuple[float, list[tuple[int, float]]]


class Sequence:
    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        turn: Turn,
        vocabulary: Vocabulary,
        *,
        stream: str = "",
        choice: int = 0,
        salt: bytes = b"",
        prompt_only: bool = False,
    ) -> None:
        self.stream = stream
        self.choice = choice
        self.sampling = sampling
        self.turn = turn
        self.prompt_only = prompt_only
        # Any thread may set these two.
        self.halted = False
        self.paused = False

        # The prompt, then turn.tokens.
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        self.pages = Pages(salt)
        self.tally = Tally(prompt) if sampling.penalized else None
        self.drafter = Drafter()
        # Guesses at what follows `tokens`, for the next step to check.
        self.draft: list[int] = []
        # Tokens offered to the rules so far, kept or not.
        self.draws = 0
        self.key = sampling.key(choice)
        # The places in the prompt whose logprobs are still owed.
        self.unscored = range(1, 0 if sampling.prompt_logprobs is None else len(prompt))
        self.cached_tokens = 0
        self.admitted_at = math.inf
        self.preempted = False
        self.finished = False

        self._vocabulary = vocabulary
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs = [Logprob(prompt[0], vocabulary.spelling(prompt[0]), None)]
        self._sent = 0

    def score_prompt(self, token: int, score: Score) -> None:
        self._prompt_logprobs.append(self._logprob(token, score))
        self.unscored = self.unscored[1:]

    def take(self, token: int, probability: float, score: Score) -> int:
        """Offer a token to the rules. Returns how many of the tokens from before still stand."""
        self.draws += 1
        # A preemption takes its snapshots but must not change its answer, so it may compute them again.
        self.turn.floor = 0 if self.preempted else self.pages.floor + 1 - self.prompt_length
        standing = self.turn.take(token, probability)
        added = self.turn.tokens[standing:]
        if self.tally:
            self.tally.remove(self.tokens[self.prompt_length + standing :])
            self.tally.add(added)
        del self.tokens[self.prompt_length + standing :]
        self.tokens.fromlist(added)
        if self.sampling.logprobs is not None:
            # What the rules wrote themselves was certain.
            self._logprobs[standing:] = [
                self._logprob(kept, score if (place, kept) == (0, token) else (0.0, []))
                for place, kept in enumerate(added)
            ]
        return self.prompt_length + standing

    def rollback_lengths(self) -> list[int]:
        """What a rollback may truncate the cache to. The last kept token runs again, for its logits."""
        return [self.prompt_length + length - 1 for length in self.turn.rollback_lengths()]

    def next_piece(self) -> Piece | None:
        """What the rules have released since the last call."""
        turn, start = self.turn, self._sent
        ending = turn.ending
        if ending is None and self.prompt_only and not self.unscored:
            ending = Ending("max_tokens", 0)
        if turn.released == start and ending is None:
            return None
        self._sent = end = turn.released
        piece = Piece(self.choice, turn.tokens[start:end], [*map(turn.text_of, range(start, end))])
        piece.ending = ending
        if self.sampling.logprobs is not None:
            piece.logprobs = self._logprobs[start:end]
        if start == 0:
            piece.cached_tokens = self.cached_tokens
            if self.sampling.prompt_logprobs is not None:
                piece.prompt_logprobs = self._prompt_logprobs
        return piece

    def _logprob(self, token: int, score: Score) -> Logprob:
        spelling = self._vocabulary.spelling
        logprob, top = score
        return Logprob(token, spelling(token), logprob, tuple(Logprob(t, spelling(t), p) for t, p in top))
