"""Speculative drafts from n-gram lookup in a sequence's own prompt and output."""

from array import array

# Longer matches are tried first. A shorter one than these is mostly wrong.
_NGRAMS = (8, 3)
_MAX_BACKOFF = 32


class Drafter:
    """Lengthens drafts while they are accepted, and backs off exponentially while they are rejected."""

    def __init__(self) -> None:
        self._length = 2
        self._backoff = 0
        self._steps_to_skip = 0

    def propose(self, tokens: "array[int]", most: int) -> list[int]:
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return []
        data, width = tokens.tobytes(), tokens.itemsize
        for size in _NGRAMS:
            at = data.rfind(data[-size * width :], 0, len(data) - width)
            if at >= 0 and at % width == 0:
                start = at // width + size
                length = min(most, self._length)
                # A match near the end is repeated to fill the draft.
                return (tokens[start : start + length] * length)[:length].tolist()
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        self._length = max(self._length, 2 * drafted) if accepted == drafted else max(2, self._length // 2)
        self._backoff = 0 if accepted else min(2 * self._backoff + 1, _MAX_BACKOFF)
        self._steps_to_skip = self._backoff // 2
