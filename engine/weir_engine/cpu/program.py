"""A recorded list of kernel calls, which the threads replay with no Python in between.

Each kernel is compiled apart and cached on disk, so a model waits only for the kernels that it uses. Every
argument is stored as a few 64-bit words, and a call is a function's address and those of its arguments.
"""

import functools
import zlib
from collections.abc import Callable, Iterator
from itertools import count
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from torch import Tensor

from weir_engine.cpu.native import SOURCES, Words, call_address, entry, operation
from weir_engine.cpu.work_queue import new_board, num_threads
from weir_engine.runner import Floats

_WORD = ir.IntType(64)


class Argument:
    """A contiguous array, a whole number, a float32, or a tuple of those. It may change between runs."""

    def __init__(self, value: Any) -> None:
        self.kind = numba.typeof(np.float32(value) if isinstance(value, float) else value)
        self.words: Words = np.array(_words(value), np.int64)
        self.value = value

    def set(self, value: Any) -> None:
        """`value` must have the types of the first one."""
        self.words[:] = _words(value)
        self.value = value


class Program:
    def __init__(self, threads: int) -> None:
        self._queue = new_board(threads)
        self._queue_argument = Argument(self._queue)
        self._calls: list[tuple[int, int]] = []
        self._table: Words = np.empty((0, 2), np.int64)
        # What the calls point to.
        self._alive: list[object] = []

    def call(self, kernel: Callable[..., None], *values: object) -> None:
        """Append `kernel(queue, thread, *values)`."""
        arguments = [self._queue_argument, *(v if isinstance(v, Argument) else Argument(v) for v in values)]
        addresses = np.array([argument.words.ctypes.data for argument in arguments], np.int64)
        function = _compiled(kernel, tuple(argument.kind for argument in arguments))
        self._calls.append((function.address, addresses.ctypes.data))
        self._alive += arguments, addresses

    def __len__(self) -> int:
        return len(self._calls)

    def run(self, start: int = 0, stop: int | None = None) -> None:
        if len(self._table) < len(self._calls):
            self._table = np.array(self._calls, np.int64)
        self._queue.fill(0)
        _replay(self._queue, self._table[start:stop])


class Launcher:
    """Runs one kernel at once, for code that is not recorded. Its arguments must keep their types."""

    def __init__(self, kernel: Callable[..., None], threads: int) -> None:
        self._kernel, self._program = kernel, Program(threads)
        self._arguments: list[Argument] = []

    def __call__(self, *values: object) -> None:
        if not self._arguments:
            self._arguments = [Argument(value) for value in values]
            self._program.call(self._kernel, *self._arguments)
        for argument, value in zip(self._arguments, values, strict=True):
            if value is not argument.value:
                argument.set(value)
        self._program.run()


def floats(values: Tensor | float | None, count: int = 0) -> Floats:
    """A copy, since a view would keep the checkpoint mapped. A number is repeated, and None is zeros."""
    if isinstance(values, Tensor):
        return np.array(values.float().numpy(), order="C")
    return np.full(count, values or 0, np.float32)


def _words(value: Any) -> list[int]:
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        return [value.ctypes.data, *value.shape]
    if isinstance(value, tuple):
        return [word for each in value for word in _words(each)]
    return [int(np.float32(value).view(np.int32) if isinstance(value, float | np.float32) else value)]


def _read(builder: Any, address: Any) -> Iterator[Any]:
    """Emits a load of each next word."""
    start = builder.inttoptr(address, _WORD.as_pointer())
    return (builder.load(builder.gep(start, [_WORD(index)])) for index in count())


def _value(context: Any, builder: Any, kind: Any, words: Iterator[Any]) -> Any:
    """Emits the inverse of `_words`."""
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_value(context, builder, each, words) for each in kind])
    if kind == types.float32:
        return builder.bitcast(builder.trunc(next(words), ir.IntType(32)), ir.FloatType())
    if not isinstance(kind, types.Array):
        return context.cast(builder, next(words), types.int64, kind)
    array = context.make_array(kind)(context, builder)
    data, shape = builder.inttoptr(next(words), array.data.type), [next(words) for _ in range(kind.ndim)]
    strides = [_WORD(kind.dtype.bitwidth // 8)]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@functools.cache
def _compiled(kernel: Any, kinds: tuple[Any, ...]) -> Any:
    """`kernel` as a C function of the thread and of the address of its arguments' addresses."""
    packed, sources = types.Tuple(kinds), SOURCES

    def unpack(context: Any, builder: Any, _: Any, given: Any) -> Any:
        addresses = _read(builder, given[0])
        values = [_value(context, builder, kind, _read(builder, next(addresses))) for kind in kinds]
        return context.make_tuple(builder, packed, values)

    def call(thread: int, addresses: int) -> int:
        arguments = _unpack(addresses)  # type: ignore[name-defined]  # noqa: F821
        _kernel(arguments[0], thread, *arguments[1:])  # type: ignore[name-defined]  # noqa: F821
        return sources

    # numba keys its disk cache by a function's name and closure, and these two differ in every process. So
    # they are globals of this copy, and its name tells it from the others.
    own = {"_kernel": kernel, "_unpack": intrinsic(lambda _, at: (packed(types.int64), unpack))}
    function = FunctionType(call.__code__, globals() | own, closure=call.__closure__)
    function.__qualname__ = f"{kernel.__name__}_{zlib.crc32(str(kinds).encode()):x}"
    return numba.cfunc(types.int64(types.int64, types.int64), cache=True, error_model="numpy")(function)


_invoke = operation(types.void(*[types.int64] * 3))(call_address)


def _entry(sources: int) -> Callable[..., object]:
    @entry
    def replay(queue: Words, calls: Words) -> int:
        for thread in prange(num_threads(queue)):
            for index in range(len(calls)):
                _invoke(calls[index, 0], thread, calls[index, 1])
        return sources

    return replay


_replay = _entry(SOURCES)
