"""The buffers that the phases of a fused pass hand to one another."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weir_engine.cpu.native import aligned
from weir_engine.cpu.program import Argument

_CACHE_LINE = 16


class Buffer(Argument):
    """An array with `per_row` entries for each row of a step: a number each, or else `width` features."""

    def __init__(
        self, rows: "Rows", per_row: int, width: int, dtype: type[np.generic], column: int = 0
    ) -> None:
        self.rows, self.per_row, self.width, self.column = rows, per_row, width, column
        # An odd number of cache lines, or the rows would evict one another.
        stride = ((-(-width // _CACHE_LINE) | 1) * _CACHE_LINE,) if width else ()
        super().__init__(np.empty((0, *stride), dtype))
        self._views: dict[int, Buffer] = {}
        self._whole = self

    def at(self, column: int) -> "Buffer":
        """The same rows, from this column on."""
        whole, column = self._whole, self.column + column
        if column and column not in whole._views:
            whole._views[column] = view = Buffer(self.rows, self.per_row, self.width, np.float32, column)
            view._whole = whole
        return whole._views[column] if column else whole

    def grow(self, rows: int) -> None:
        # The last row of a view ends in one more.
        self.set(aligned((rows * self.per_row + 1, *self.value.shape[1:]), self.value.dtype.type))
        for column, view in self._views.items():
            view.words[0] = self.words[0] + column * self.value.itemsize

    def use(self, rows: int) -> None:
        for each in (self, *self._views.values()):
            each.words[1] = rows * self.per_row

    @property
    def used(self) -> NDArray[Any]:
        array: NDArray[Any] = self.value[: self.words[1], : self.width]
        return array


class Rows:
    """The buffers for one set of a step's rows: all of them, or those that need logits."""

    def __init__(self) -> None:
        self._buffers: dict[object, Buffer] = {}
        self._lent: Counter[object] = Counter()
        self._count = self._room = -1

    def lasting(self, width: int) -> Buffer:
        self._buffers[object()] = buffer = Buffer(self, 1, width, np.float32)
        return buffer

    def temporary(self, width: int, per_row: int = 1, dtype: type[np.generic] = np.float32) -> Buffer:
        """A buffer that is the caller's until `reclaim`."""
        shape = per_row, width, dtype
        self._lent[shape] += 1
        return self._buffers.setdefault((shape, self._lent[shape]), Buffer(self, *shape))

    def reclaim(self) -> None:
        self._lent.clear()

    def resize(self, count: int) -> None:
        if count == self._count:
            return
        if count > self._room:
            self._room = 1 << count.bit_length()
            for buffer in self._buffers.values():
                buffer.grow(self._room)
        for buffer in self._buffers.values():
            buffer.use(count)
        self._count = count
