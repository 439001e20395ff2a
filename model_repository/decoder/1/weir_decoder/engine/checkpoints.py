"""Recurrent states that later requests may resume from, and which one to give up first."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

# Only so many of the longest unused are weighed, so that an eviction costs the same in any pool.
_CANDIDATES = 64


@dataclass(slots=True)
class Checkpoint:
    length: int
    slot: int
    # The one before it on the way of the sequence that made it.
    parent: "Checkpoint | None"
    removed: bool = False

    def saving(self) -> int:
        """The tokens that a request would compute again without it."""
        while self.parent and self.parent.removed:
            self.parent = self.parent.parent
        return self.length - (self.parent.length if self.parent else 0)


class Checkpoints:
    """By the digest of the tokens before them."""

    def __init__(self) -> None:
        # The longest unused first.
        self._all: OrderedDict[bytes, Checkpoint] = OrderedDict()

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._all

    def add(self, digest: bytes, checkpoint: Checkpoint) -> None:
        self._all[digest] = checkpoint

    def use(self, digest: bytes) -> Checkpoint:
        self._all.move_to_end(digest)
        return self._all[digest]

    def remove(self, digest: bytes) -> Checkpoint:
        checkpoint = self._all.pop(digest)
        checkpoint.removed = True
        return checkpoint

    def evict(self) -> Checkpoint:
        """Remove the one with the least sum of recency and compute saved a byte, as in Marconi (MLSys 2025).

        Each is scaled from 0 to 1. All states are the same size, so the tokens saved stand for the second.
        """
        savings = [(digest, each.saving()) for digest, each in islice(self._all.items(), _CANDIDATES)]
        most = max(saving for _, saving in savings)
        scores = {
            digest: rank / len(savings) + saving / most for rank, (digest, saving) in enumerate(savings)
        }
        return self.remove(min(scores, key=scores.__getitem__))
