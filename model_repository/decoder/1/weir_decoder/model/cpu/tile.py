"""Attention's microkernel. A tile is a few input rows times one block of the cache, summed in registers.

The loop is emitted as generic LLVM vectors, which compile to AVX2, AVX-512 or NEON.
"""

from enum import IntEnum
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from weir_decoder.model.cpu.native import declared, linked, operation
from weir_decoder.model.runner import BLOCK_SIZE

# With AVX2, six rows of sums, the weights and one input fill the sixteen registers.
ROWS = 6
_UNROLL = 4

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Format(IntEnum):
    # A block of the KV cache: float32, BLOCK_SIZE wide.
    CACHE = 0


# By format, the size of one input's weights in a panel.
_INPUT_BYTES = (4 * BLOCK_SIZE,)


class _Emitter:
    """Emits the loop for one format and one number of rows."""

    def __init__(self, builder: Any, form: Format, rows: int) -> None:
        self.b, self.form, self.rows = builder, form, rows
        self.width = BLOCK_SIZE
        self.vector = ir.VectorType(_F32, self.width)
        self.step = _INPUT_BYTES[form]
        # With few rows, each FMA would wait for the previous one, so each row gets several accumulators.
        chains = max(1, _UNROLL // rows)
        self.sums = [[cgutils.alloca_once(builder, self.vector) for _ in range(chains)] for _ in range(rows)]

    def emit(self, x: Any, x_stride: Any, w: Any, depth: Any, out: Any, out_stride: Any, *rest: Any) -> None:
        b = self.b
        add, ahead, self.ahead_step = rest
        x, w, out, ahead = (b.inttoptr(address, _I8.as_pointer()) for address in (x, w, out, ahead))
        self.inputs = [b.gep(x, [b.mul(x_stride, _I64(row))]) for row in range(self.rows)]
        self.outputs = [b.gep(out, [b.mul(out_stride, _I64(row))]) for row in range(self.rows)]
        self.weights, self.ahead = (cgutils.alloca_once_value(b, pointer) for pointer in (w, ahead))
        for output in self.outputs:
            before = b.select(
                b.icmp_signed("!=", add, _I64(0)), self._load(output, self.vector), self.vector(None)
            )
            self._store(output, before)
        self._span(_I64(0), depth)

    def _span(self, start: Any, stop: Any) -> None:
        """Sum over the inputs from `start` to `stop`, and add that to the outputs."""
        b = self.b
        for chain in (chain for row in self.sums for chain in row):
            b.store(self.vector(None), chain)
        even = b.and_(stop, _I64(-_UNROLL))
        with cgutils.for_range_slice(b, start, even, _I64(_UNROLL)) as (index, _):
            for _ in range(_UNROLL * self.step // 64):
                line = self._advance(self.ahead, self.ahead_step)
                declared(b, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))
            for turn in range(_UNROLL):
                self._accumulate(b.add(index, _I64(turn)), turn)
        with cgutils.for_range_slice(b, even, stop, _I64(1)) as (index, _):
            self._accumulate(index, 0)
        for output, chains in zip(self.outputs, self.sums, strict=True):
            total = b.load(chains[0])
            for chain in chains[1:]:
                total = b.fadd(total, b.load(chain))
            self._store(output, b.fadd(total, self._load(output, self.vector)))

    def _accumulate(self, index: Any, turn: int) -> None:
        b = self.b
        weights = self._load(self._advance(self.weights, _I64(self.step)), self.vector)
        for row, chains in zip(self.inputs, self.sums, strict=True):
            value = self._load(b.gep(row, [b.mul(index, _I64(4))]), _F32)
            first = b.insert_element(self.vector(ir.Undefined), value, _I32(0))
            spread = b.shuffle_vector(first, first, ir.VectorType(_I32, self.width)(None))
            chain = chains[turn % len(chains)]
            b.store(self._fma(spread, weights, b.load(chain)), chain)

    def _advance(self, cursor: Any, amount: Any) -> Any:
        pointer = self.b.load(cursor)
        self.b.store(self.b.gep(pointer, [amount]), cursor)
        return pointer

    def _fma(self, *values: Any) -> Any:
        return declared(self.b, f"llvm.fmuladd.v{self.width}f32", self.vector, *values)

    def _load(self, pointer: Any, kind: Any) -> Any:
        return self.b.load(self.b.bitcast(pointer, kind.as_pointer()), align=4)

    def _store(self, pointer: Any, value: Any) -> None:
        self.b.store(value, self.b.bitcast(pointer, value.type.as_pointer()), align=4)


@operation(types.void(*[types.int64] * 11))
def _tile(builder: Any, form: Any, rows: Any, *arguments: Any) -> None:
    done = builder.append_basic_block("done")
    switch = builder.switch(builder.add(builder.mul(form, _I64(ROWS + 1)), rows), done)
    for each in Format:
        for count in range(1, ROWS + 1):
            block = builder.append_basic_block(f"{each.name}x{count}")
            switch.add_case(_I64(each * (ROWS + 1) + count), block)
            builder.position_at_end(block)
            _Emitter(builder, each, count).emit(*arguments)
            builder.branch(done)
    builder.position_at_end(done)


@linked(types.void(*[types.int64] * 10))
def multiply(
    form: int,
    rows: int,
    x: int,
    x_stride: int,
    w: int,
    depth: int,
    out: int,
    out_stride: int,
    add: bool,
    ahead: int,
) -> None:
    """out (+)= x @ panel, on addresses and strides in bytes.

    It also prefetches one panel's worth of bytes from `ahead`, spread evenly over the work.
    """
    tiles = (rows + ROWS - 1) // ROWS
    pace = 64 // tiles
    size = depth * _INPUT_BYTES[form]
    for left in range(tiles, 0, -1):
        count = (rows + left - 1) // left
        _tile(form, count, x, x_stride, w, depth, out, out_stride, add, ahead, pace)
        rows -= count
        x += count * x_stride
        out += count * out_stride
        ahead += size * pace // 64
