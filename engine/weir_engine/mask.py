"""What the rules allow the sampler to choose."""

from functools import lru_cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Mask(Struct, frozen=True, eq=False, gc=False):
    # The next token, with no sampling. It beats the rest.
    forced: int | None = None
    banned: frozenset[int] = frozenset()
    # A grammar's bitmask: token t is allowed if bit t % 32 of word t // 32 is set.
    allowed: NDArray[np.int32] | None = None

    def allows(self, token: int) -> bool:
        if self.forced is not None:
            return token == self.forced
        if token in self.banned:
            return False
        return self.allowed is None or bool(self.allowed[token // 32] >> token % 32 & 1)

    def table(self, size: int) -> NDArray[np.bool_]:
        """`allows`, for each token of a vocabulary of this size."""
        if self.forced is not None:
            return np.equal(np.arange(size), self.forced)
        if self.allowed is None:
            table = np.ones(size, np.bool_)
        else:
            table = np.unpackbits(self.allowed.view(np.uint8), count=size, bitorder="little").astype(np.bool_)
        table[list(self.banned)] = False
        return table


FREE = Mask()


def combine(masks: list[Mask]) -> Mask:
    """All of these at once. Where two bitmasks have no token in common, the later one wins."""
    if not masks:
        return FREE
    if len(masks) == 1 and masks[0].allowed is None:
        return masks[0]
    if len(masks) == 2 and masks[0].allowed is None and masks[1].allowed is None:
        return _banning(masks[0].banned, masks[1].banned)
    allowed, banned = None, FREE.banned
    for mask in masks:
        if mask.allowed is not None:
            both = mask.allowed if allowed is None else allowed & mask.allowed
            allowed = both if allowed is None or both.any() else mask.allowed
        banned |= mask.banned
    if allowed is None:
        return _banning(banned)
    # Each ban can empty one word at most, so with more words than that there is a real choice.
    if np.count_nonzero(allowed) > len(banned) + 1:
        return Mask(banned=banned, allowed=allowed)
    legal = {
        32 * word + bit for word in np.flatnonzero(allowed).tolist() for bit in _bits(int(allowed[word]))
    }
    # A ban yields to the grammar rather than leave nothing to sample.
    left = legal - banned or legal
    if len(left) == 1:
        return Mask(forced=left.pop())
    return Mask(banned=banned - left, allowed=allowed)


@lru_cache(maxsize=256)
def _banning(*bans: frozenset[int]) -> Mask:
    return Mask(banned=FREE.banned.union(*bans))


def _bits(word: int) -> list[int]:
    return [bit for bit in range(32) if word >> bit & 1]
