"""Guesses at a sequence's next tokens, from n-grams of its own prompt and output."""

from array import array

# Longer matches are tried first. A shorter one than these is mostly wrong.
_NGRAMS = (8, 3)
_LONGEST_REST = 32


class Drafter:
    """Drafts grow while they are accepted, and stop for longer and longer while they are not."""

    def __init__(self) -> None:
        self._length = 2
        self._penalty = 0
        self._rest = 0

    def propose(self, tokens: "array[int]", most: int) -> list[int]:
        if self._rest:
            self._rest -= 1
            return []
        data, width = tokens.tobytes(), tokens.itemsize
        for size in _NGRAMS:
            at = data.rfind(data[-size * width :], 0, len(data) - width)
            if at >= 0 and at % width == 0:
                start = at // width + size
                length = min(most, self._length)
                # A match near the end goes on into its own draft.
                return (tokens[start : start + length] * length)[:length].tolist()
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        self._length = max(self._length, 2 * drafted) if accepted == drafted else max(2, self._length // 2)
        self._penalty = 0 if accepted else min(2 * self._penalty + 1, _LONGEST_REST)
        self._rest = self._penalty // 2
