"""Closes thinking that goes in circles without repeating itself exactly."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weir_decoder.rules.rule import Rule, RuleSetup
from weir_decoder.rules.thinking import ThinkBudget

Hashes = NDArray[np.int64]

# A value is a number, or a capital that stands as a name.
_VALUE = r"\d+(?:[.,:]\d+)*|(?<![A-Za-z])[A-HJ-Z](?![A-Za-z\u00c0-\u024f])"
# Scripts with no spaces are cut up: Chinese and Japanese by the character, Thai and its neighbours in fours.
_UNSPACED = r"[\u3040-\u9fff]|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]{1,4}"
# `\w` alone would end a word at each vowel sign of an Indic script.
_SPACED = r"[A-Za-z\u00c0-\u0dff\u1e00-\u1fff]+|[^\W\d_]+"
_WORD = re.compile(f"({_VALUE})|({_UNSPACED}|{_SPACED})")
_PHRASE_WORDS, _RUN_VALUES = 4, 2
# A draft is often written out again, so only what has come this many times before is old.
_SIGHTINGS = 3
_REMEMBERED = 8192
# One new word makes up for this many old ones, or for this many bytes if that is more.
_CREDIT_WORDS, _CREDIT_BYTES = 30, 160
# A trace over few states, such as the towers of Hanoi, says nothing new either. It has this much longer.
_TRACE_PATIENCE = 6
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


def _is_trace(words: Hashes, values: Hashes) -> bool:
    """A circle varies its wording. A trace has a handful of words, and more only with many varied values."""
    return len(np.unique(words)) <= 8 + min(len(values) // 2, 4 * len(np.unique(values)))


class Staleness(NamedTuple):
    """How long a thought has gone on without saying anything new."""

    # In bytes, less the credit for new words.
    length: float = 0.0
    # The n-grams of its recent words, and those of its values alone.
    phrases: Hashes = np.empty(0, np.int64)
    runs: Hashes = np.empty(0, np.int64)

    def after(self, block: bytes, in_fence: bool) -> "Staleness":
        # The block's edges may have split its first and last word.
        found = _WORD.findall(block.decode(errors="ignore"))[1:-1]
        if len(found) < 2 * _PHRASE_WORDS:
            return self
        words = np.fromiter(map(hash, found), np.int64, len(found))
        is_value = np.array([bool(value) for value, _ in found])
        values = words[is_value]
        phrases, runs = _ngrams(words, _PHRASE_WORDS), _ngrams(values, _RUN_VALUES)
        # A word is old if an old phrase holds it. New n-grams would be found wherever two phrases meet.
        old = np.convolve(_often_in(self.phrases, phrases), np.ones(_PHRASE_WORDS, np.bool_), "valid")
        new = int(np.count_nonzero(~old))
        # But old values in a new order are the next case of a search. A new value counts only once.
        new = max(new, int(np.count_nonzero(~_often_in(self.runs, runs))) - (_RUN_VALUES - 1) * new)
        credit = new * max(_CREDIT_WORDS * len(block) / len(old), _CREDIT_BYTES)
        patience = _TRACE_PATIENCE if in_fence or _is_trace(words[~is_value], values) else 1
        return Staleness(
            max(self.length + len(block) / patience - credit, 0.0),
            np.concatenate((self.phrases, phrases))[-_REMEMBERED:],
            np.concatenate((self.runs, runs))[-_REMEMBERED:],
        )


class StaleThinking(Rule):
    """Closes a thought that has said next to nothing new for `stale_thinking_bytes`."""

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
            block = bytes(output.text[self._read : end])
            self._read, self._staleness = end, self._staleness.after(block, self.tracker.in_fence)
        if self._staleness.length >= self.settings.stale_thinking_bytes:
            budget.looped()
