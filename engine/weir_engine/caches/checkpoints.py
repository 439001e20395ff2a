"""The prefix cache of recurrent states, and its eviction policy."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

# Only this many least recently used checkpoints are scored, so eviction takes constant time.
_CANDIDATES = 64


@dataclass(slots=True)
class Checkpoint:
    length: int
    slot: int
    # The previous checkpoint of the sequence that made this one.
    parent: "Checkpoint | None"
    removed: bool = False

    def saving(self) -> int:
        """The tokens that a request would compute again without it."""
        while self.parent and self.parent.removed:
            self.parent = self.parent.parent
        return self.length - (self.parent.length if self.parent else 0)


class Checkpoints:
    """Checkpoints, keyed by the hash of the tokens before them."""

    def __init__(self) -> None:
        # Least recently used first.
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
        """Evict the lowest sum of recency and compute saved per byte, as in Marconi (MLSys 2025).

        Both terms are scaled from 0 to 1. All states have the same size, so the second is just the tokens
        saved.
        """
        savings = [(digest, each.saving()) for digest, each in islice(self._all.items(), _CANDIDATES)]
        most = max(saving for _, saving in savings)
        scores = {
            digest: rank / len(savings) + saving / most for rank, (digest, saving) in enumerate(savings)
        }
        return self.remove(min(scores, key=scores.__getitem__))
