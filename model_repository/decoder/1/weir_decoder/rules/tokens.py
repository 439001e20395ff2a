"""The tokens that a request itself allows or bans."""

from array import array
from collections import defaultdict
from functools import lru_cache

import numpy as np

from weir_decoder.rules.rule import Rule, RuleSetup
from weir_decoder.vocabulary import Vocabulary
from weir_engine.mask import Mask


class Bans:
    """A request's `bad_words` as tokens. Its choices share them, and a worker can make them."""

    def __init__(self, words: tuple[str, ...], vocabulary: Vocabulary) -> None:
        after: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for word in words:
            for text in {word.lstrip() or word, f" {word.lstrip() or word}"}:
                if tokens := vocabulary.tokens_of(text):
                    after[tuple(tokens[:-1])].add(tokens[-1])
        self._always, self._longest = frozenset(after.pop((), ())), max(map(len, after), default=0)
        # By their last token, the runs as bytes, each with the tokens that may not follow it.
        self._runs: dict[int, list[tuple[bytes, set[int]]]] = {}
        for run, banned in after.items():
            self._runs.setdefault(run[-1], []).append((array("i", run).tobytes(), banned))

    def after(self, tokens: list[int]) -> frozenset[int]:
        if not (tokens and (runs := self._runs.get(tokens[-1]))):
            return self._always
        tail = array("i", tokens[-self._longest :]).tobytes()
        return self._always.union(*(banned for run, banned in runs if tail.endswith(run)))


class AllowedTokens(Rule):
    def __init__(self, setup: RuleSetup) -> None:
        super().__init__(setup)
        self._mask = _allowing(setup.options.allowed_token_ids, setup.vocabulary.size)

    def mask(self) -> Mask | None:
        return self._mask


class BadWords(Rule):
    """Bans the token that would complete one, whether or not a space comes before it."""

    def __init__(self, setup: RuleSetup, bans: Bans | None) -> None:
        super().__init__(setup)
        self._bans = bans or Bans(setup.options.bad_words, setup.vocabulary)

    def mask(self) -> Mask | None:
        return Mask(banned=banned) if (banned := self._bans.after(self.output.tokens)) else None


# A request's choices share it.
@lru_cache(maxsize=4)
def _allowing(tokens: tuple[int, ...], size: int) -> Mask:
    bits = np.zeros(-(-size // 32) * 32, np.bool_)
    bits[list(tokens)] = True
    return Mask(allowed=np.packbits(bits, bitorder="little").view(np.int32))
