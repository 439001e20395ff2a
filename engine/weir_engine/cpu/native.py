"""Decorators that compile the kernels, and LLVM intrinsics for operations that numba lacks."""

import mmap
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
Octets = NDArray[np.uint8]
Words = NDArray[np.int64]

_HUGE_PAGE = 2 << 20
# A checksum of this folder. numba's disk cache notices changes in a function's own file or closure, but not
# in the functions that it calls.
SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(function: F) -> F:
    """A function that other kernels call. It cannot allocate, so threads share no reference counts."""
    # Sums may be reordered, but a NaN must stay a NaN.
    options = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "_nrt": False}
    compiled = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)
    # numba would compile it again for each constant that a caller passes.
    template = compiled.get_call_template
    compiled.get_call_template = lambda given, named: template(tuple(map(types.unliteral, given)), named)
    return cast(F, compiled)


def entry(function: F) -> F:
    """A function that Python calls. Its closure must hold SOURCES, since it is cached on disk."""
    return cast(F, numba.njit(nogil=True, cache=True, parallel=True)(function))


def operation(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` callable from kernels."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typed(_: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, __: Any, packed: Any) -> Any:
                given = zip(cgutils.unpack_tuple(builder, packed[0]), arguments, signature.args, strict=True)
                result = emit(builder, *(context.cast(builder, *each) for each in given))
                return context.get_dummy_value() if result is None else result

            return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

        return cast(Callable[..., Any], intrinsic(typed))

    return define


def declared(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call a function of LLVM or of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def call_address(builder: Any, function: Any, *arguments: Any) -> None:
    """For `operation`: call the C function at an address."""
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@operation(types.int64(types.int64))
def atomic_read(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_word(builder, address), "acquire", 8)


@operation(types.int64(types.int64, types.int64))
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", _word(builder, address), amount, "acq_rel")


@operation(types.boolean(types.int64, types.int64, types.int64))
def atomic_swap_if(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(
        builder.cmpxchg(_word(builder, address), expected, value, "acq_rel", "acquire"), 1
    )


sched_yield = types.ExternalFunction("sched_yield", types.int32())


@operation(types.float32(types.float32, types.float32))
def larger(builder: Any, one: Any, other: Any) -> Any:
    """A maximum that can be vectorized. It ignores NaN."""
    result = declared(builder, "llvm.maxnum.f32", ir.FloatType(), one, other)
    result.fastmath.add("fast")
    return result


@operation(types.float32(types.float32))
def exp(builder: Any, x: Any) -> Any:
    """e^x to float32's precision, in operations that vectorize. Below e^-87 it is 0."""
    real, whole = ir.FloatType(), ir.IntType(32)

    def fma(*values: Any) -> Any:
        return declared(builder, "llvm.fmuladd.f32", real, *values)

    tiny = builder.fcmp_ordered("<", x, real(-87))
    x = builder.select(builder.fcmp_ordered(">", x, real(88)), real(88), x)
    # Adding 1.5 * 2^23 rounds x / ln 2 to a whole number, and leaves it in the lowest bits.
    magic = real(1.5 * 2**23)
    shifted = fma(x, real(1 / np.log(2)), magic)
    turns = builder.fsub(shifted, magic)
    # ln 2 in two parts, the first short enough to multiply exactly.
    rest = fma(turns, real(355 / 512 - np.log(2)), fma(turns, real(-355 / 512), x))
    series = real(1 / 720)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = fma(series, rest, real(1 / factorial))
    power = builder.shl(builder.add(builder.bitcast(shifted, whole), whole(127)), whole(23))
    return builder.select(tiny, real(0), builder.fmul(series, builder.bitcast(power, real)))


def aligned(shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros that start on a page. Their memory is not taken until it is written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    # Linux starts a mapping on a huge page only if its length is a whole number of them.
    length = -(-size // _HUGE_PAGE) * _HUGE_PAGE if size > _HUGE_PAGE else max(size, 1)
    memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Prefetching stops at each page's edge. A kernel built without huge pages refuses the advice.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size).view(dtype).reshape(shape)


@kernel
def address(array: NDArray[Any]) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]
