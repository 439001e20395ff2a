"""The KV cache's bookkeeping: who holds which block, and which blocks can be reused."""

import hashlib
import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from weir_decoder.model.runner import BLOCK_SIZE, Ints


@dataclass(slots=True, eq=False)
class BlockTable:
    """One sequence's share of the cache."""

    # Only sequences with the same salt reuse one another's blocks.
    salt: bytes = b""
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    # One for each leading block that is full and offered for reuse. Such a block is never written.
    digests: list[bytes] = field(default_factory=list)
    # Tokens whose keys and values are in `blocks`; at least len(digests) * BLOCK_SIZE.
    length: int = 0
    # The fewest tokens that a rollback in this step may leave it with.
    floor: int = 0


class PagedCache:
    """All that the scheduler knows of a cache. This one is for models with attention alone."""

    recurrent = False
    most_sequences = sys.maxsize
    states_total = 0

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        # A stack, so that memory already touched is used again first.
        self._empty = list(reversed(range(total)))
        # Reusable blocks that nobody holds, the longest unused first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def states_used(self) -> int:
        return 0

    def extend(self, block_table: BlockTable, length: int, spare: int = 0) -> bool:
        """Make room for `length` tokens, if that leaves `spare` blocks."""
        needed = -(-length // BLOCK_SIZE) - len(block_table.blocks)
        if needed <= 0:
            return True
        if needed + spare > self.available:
            return False
        for _ in range(needed):
            block_table.blocks.append(self._take())
        return True

    def truncate(self, block_table: BlockTable, length: int) -> None:
        """Keep at most `length` tokens: fewer where that would cut into a block that others may read."""
        if length < len(block_table.digests) * BLOCK_SIZE:
            whole = length // BLOCK_SIZE
            # The tail goes first, so that a prefix outlives what follows it.
            for block in reversed(block_table.blocks[whole:]):
                self._release(block)
            del block_table.blocks[whole:], block_table.digests[whole:]
            length = whole * BLOCK_SIZE
        block_table.length = min(block_table.length, length)

    def free(self, block_table: BlockTable) -> None:
        while block_table.blocks:
            self._release(block_table.blocks.pop())
        block_table.digests.clear()
        block_table.length = 0

    def fork(self, block_table: BlockTable, tokens: "array[int]") -> None:
        """Go on from the longest cached prefix. The last token is left to compute, for its logits."""
        for digest in digests(block_table, tokens, len(tokens) - 1):
            if (block := self._block_of.get(digest)) is None:
                return
            self._share(block_table, block, digest)
            block_table.length = max(block_table.length, len(block_table.digests) * BLOCK_SIZE)

    def offer(self, block_table: BlockTable, tokens: "array[int]") -> None:
        """Let others reuse the blocks that have filled."""
        if block_table.length < (len(block_table.digests) + 1) * BLOCK_SIZE:
            return
        for digest in digests(block_table, tokens, min(block_table.length, len(tokens))):
            block = self._block_of.setdefault(digest, block_table.blocks[len(block_table.digests)])
            self._digest_of[block] = digest
            self._share(block_table, block, digest)

    def reach(self, block_table: BlockTable, tokens: "array[int]") -> int:
        """How far the sequence's next chunk of prefill may go."""
        return len(tokens)

    def advance(self, stepping: Iterable[BlockTable]) -> Ints | None:
        """For a step over these sequences, the slots of recurrent state that each reads and writes."""
        return None

    def keep(self, block_table: BlockTable, lengths: list[int]) -> None:
        """Be ready to truncate to these lengths, ascending, and to no others."""

    def _share(self, block_table: BlockTable, block: int, digest: bytes) -> None:
        """Make `block` the sequence's next full one, in place of any that it had there."""
        self._holders[block] += 1
        self._idle.pop(block, None)
        place = slice(len(block_table.digests), len(block_table.digests) + 1)
        for own in block_table.blocks[place]:
            self._release(own)
        block_table.blocks[place] = array("i", [block])
        block_table.digests.append(digest)

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(self._digest_of.pop(block))
        self._holders[block] = 1
        return block

    def _forget(self, digest: bytes) -> None:
        del self._block_of[digest]

    def _release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._digest_of:
            self._idle[block] = None
        else:
            self._empty.append(block)


def digests(block_table: BlockTable, tokens: "array[int]", length: int) -> Iterator[bytes]:
    """The names of the full blocks within `length` that follow those named already."""
    digest = block_table.digests[-1] if block_table.digests else block_table.salt
    for end in range((len(block_table.digests) + 1) * BLOCK_SIZE, length + 1, BLOCK_SIZE):
        digest = hashlib.blake2b(digest + tokens[end - BLOCK_SIZE : end].tobytes(), digest_size=16).digest()
        yield digest
