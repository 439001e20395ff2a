"""The tokens that a request itself allows or bans."""

from functools import lru_cache

import numpy as np

from weir_decoder.rules.rule import Rule, RuleSetup
from weir_decoder.vocabulary import Vocabulary
from weir_engine.mask import Mask

# By a run of tokens, those that may not follow it.
Bans = dict[tuple[int, ...], frozenset[int]]


class AllowedTokens(Rule):
    def __init__(self, setup: RuleSetup) -> None:
        super().__init__(setup)
        self._mask = _allowing(setup.options.allowed_token_ids, setup.vocabulary.size)

    def mask(self) -> Mask | None:
        return self._mask


class BadWords(Rule):
    """Bans the token that would complete one, whether or not a space comes before it."""

    def __init__(self, setup: RuleSetup) -> None:
        super().__init__(setup)
        self._bans = _bans(setup.options.bad_words, setup.vocabulary)
        self._lengths = sorted({*map(len, self._bans)})

    def mask(self) -> Mask | None:
        tokens = self.output.tokens
        runs = (tuple(tokens[len(tokens) - length :]) for length in self._lengths if length <= len(tokens))
        found = [self._bans[run] for run in runs if run in self._bans]
        return Mask(banned=found[0].union(*found[1:]) if found[1:] else found[0]) if found else None


# Both are cached since a request's choices share them.
@lru_cache(maxsize=4)
def _allowing(tokens: tuple[int, ...], size: int) -> Mask:
    bits = np.zeros(-(-size // 32) * 32, np.bool_)
    bits[list(tokens)] = True
    return Mask(allowed=np.packbits(bits, bitorder="little").view(np.int32))


@lru_cache(maxsize=4)
def _bans(words: tuple[str, ...], vocabulary: Vocabulary) -> Bans:
    bans: dict[tuple[int, ...], set[int]] = {}
    for word in words:
        for text in {word.lstrip() or word, f" {word.lstrip() or word}"}:
            if tokens := vocabulary.tokens_of(text):
                bans.setdefault(tuple(tokens[:-1]), set()).add(tokens[-1])
    return {run: frozenset(banned) for run, banned in bans.items()}
