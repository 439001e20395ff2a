"""A sequence's token counts for the penalties, updated incrementally."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class TokenCounts:
    def __init__(self, prompt: "array[int]") -> None:
        """The engine's thread does this for each of a request's choices, so no Python runs for a token."""
        # The prompt's distinct tokens in order, then the output's others.
        self._tokens = array("i", np.flatnonzero(np.bincount(prompt)).astype(np.int32).tobytes())
        # Of the output's tokens.
        self._places: dict[int, int] = {}
        self._in_prompt = len(self._tokens)
        # Occurrences in the output, not in the prompt.
        self._counts = array("i", [0]) * self._in_prompt

    def add(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if (place := self._places.get(token)) is None:
                at = bisect_left(self._tokens, token, hi=self._in_prompt)
                in_prompt = at < self._in_prompt and self._tokens[at] == token
                place = self._places[token] = at if in_prompt else len(self._tokens)
            if place == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[place] += 1

    def remove(self, tokens: Sequence[int]) -> None:
        """Take back the last tokens added."""
        for token in tokens:
            self._counts[self._places[token]] -= 1
        while len(self._tokens) > self._in_prompt and not self._counts[-1]:
            del self._places[self._tokens.pop()], self._counts[-1]

    def after(self, draft: list[int]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """The distinct tokens if `draft` came next, and each one's count in the output."""
        self.add(draft)
        result = np.array(self._tokens, np.int64), np.array(self._counts, np.int32)
        self.remove(draft)
        return result
