"""A sequence's token counts for the penalties, updated incrementally."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class TokenCounts:
    def __init__(self, prompt: list[int]) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(prompt))}
        self._tokens = array("i", self._places)
        self._in_prompt = len(self._tokens)
        # Occurrences in the output, not in the prompt.
        self._counts = array("i", [0]) * self._in_prompt

    def add(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            place = self._places.setdefault(token, len(self._tokens))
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
