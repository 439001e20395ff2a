"""Closes thinking that goes in circles without repeating itself exactly."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weir_decoder.rules.rule import Rule, RuleSetup
from weir_decoder.rules.thinking import ThinkBudget

Hashes = NDArray[np.int64]

# A value is a number, or a capital that stands as a name. In Chinese and Japanese a character is a word.
_VALUE = r"\d+(?:[.,:]\d+)*|(?<![A-Za-z])[A-HJ-Z](?![A-Za-z\u00c0-\u024f])"
_WORD = re.compile(rf"({_VALUE})|([A-Za-z\u00c0-\u1fff\uac00-\ud7af]{{1,16}}|[\u3040-\u9fff]|[^\W\d_]+)")
_PHRASE_WORDS, _RUN_VALUES = 4, 3
# A draft is often written out again, so only what has come this many times before is old.
_SIGHTINGS = 3
_REMEMBERED = 8192
# One new word makes up for this many old ones.
_NEW_WORD_CREDIT = 30
# Code, and text with this share of values, may be a trace over few states, and may go on for longer.
_DATA_SHARE, _DATA_PATIENCE = 0.25, 6
# Thinking is read in blocks of bytes, so that the tokenizer does not matter.
_BLOCK_BYTES = 1024
_STRIDE = 64
_ODD_MULTIPLIER = np.int64(0x5851F42D4C957F2D)


def _ngrams(items: Hashes, length: int) -> Hashes:
    count = max(len(items) - length + 1, 0)
    hashes = items[:count]
    for shift in range(1, length):
        hashes = hashes * _ODD_MULTIPLIER + items[shift : shift + count]
    return hashes


def _often_in(history: Hashes, ngrams: Hashes) -> NDArray[np.bool_]:
    ordered = np.sort(history)
    return ordered.searchsorted(ngrams, "right") - ordered.searchsorted(ngrams, "left") >= _SIGHTINGS


class Staleness(NamedTuple):
    """How long a thought has gone on without saying anything new."""

    # Old words, less the credit for new ones.
    words: float = 0.0
    # The n-grams of its recent words, and those of its values alone.
    phrases: Hashes = np.empty(0, np.int64)
    runs: Hashes = np.empty(0, np.int64)

    def after(self, block: str, in_fence: bool) -> "Staleness":
        # The block's edges may have split its first and last word.
        found = _WORD.findall(block)[1:-1]
        if len(found) < _PHRASE_WORDS:
            return self
        words = np.fromiter(map(hash, found), np.int64, len(found))
        values = words[[bool(value) for value, _ in found]]
        phrases, runs = _ngrams(words, _PHRASE_WORDS), _ngrams(values, _RUN_VALUES)
        # Words are counted, not phrases: old phrases in a new order meet in new n-grams, and say nothing.
        covered = np.convolve(_often_in(self.phrases, phrases), np.ones(_PHRASE_WORDS, np.bool_))
        inner = covered[_PHRASE_WORDS - 1 : len(phrases)]
        # But old values in a new order are a new case of a search.
        new = max(np.count_nonzero(~inner), np.count_nonzero(~_often_in(self.runs, runs)))
        is_data = in_fence or len(values) >= _DATA_SHARE * len(words)
        old = (len(words) - new) / (_DATA_PATIENCE if is_data else 1)
        return Staleness(
            max(self.words + old - _NEW_WORD_CREDIT * int(new), 0.0),
            np.concatenate((self.phrases, phrases))[-_REMEMBERED:],
            np.concatenate((self.runs, runs))[-_REMEMBERED:],
        )


class StaleThinking(Rule):
    """Closes a thought that has said next to nothing new for `stale_thinking_words`."""

    def __init__(self, setup: RuleSetup, budget: ThinkBudget) -> None:
        super().__init__(setup)
        self._budget = budget
        self._staleness = Staleness()
        # The offset up to which thinking has been read.
        self._read = 0

    def awake(self) -> bool:
        return self.tracker.thinking

    def quiet_for(self) -> int:
        return _STRIDE - 1 - len(self.output.tokens) % _STRIDE

    def see(self) -> None:
        output, budget = self.output, self._budget
        if len(output.tokens) % _STRIDE or budget.opened_at is None or budget.deadline is not None:
            return
        if (start := output.offsets[budget.opened_at]) > self._read:
            self._read, self._staleness = start, Staleness()
        while (end := self._read + _BLOCK_BYTES) <= len(output.text):
            block = output.text[self._read : end].decode(errors="ignore")
            self._read, self._staleness = end, self._staleness.after(block, self.tracker.in_fence)
        if self._staleness.words >= self.settings.stale_thinking_words:
            budget.looped()
