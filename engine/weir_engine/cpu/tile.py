"""Attention's micro-kernel. A tile is a few queries times some strips of the cache, summed in registers.

A strip is a series of steps, each of BLOCK_SIZE numbers: a block's keys, or some features of its values.
"""

import functools
from typing import Any

import torch
from llvmlite import ir

from weir_engine.cpu.vectors import F32, HOST, I64, Processor, Vectors, machine_code
from weir_engine.runner import BLOCK_SIZE

# With AVX2, six rows of sums, two vectors of the cache and one input fill the sixteen registers.
ROWS = 6
STRIPS = 2 * HOST.lanes // BLOCK_SIZE


def tile_kernel(dtype: torch.dtype) -> int:
    """The address of `tile(rows, x, out, stride, pieces, count, depth, add)`, which is out (+)= x @ strips.

    Each of the `count` pieces has the addresses of STRIPS strips, `depth` steps long, and then of as many to
    prefetch. A piece's strips lie side by side in the product, and below those of the piece before.
    """
    address: int = _engine(dtype, HOST).get_function_address("tile")
    return address


@functools.cache
def _engine(dtype: torch.dtype, processor: Processor) -> Any:
    v = Vectors(module := ir.Module(), "tile", 8, processor)
    done = v.append_basic_block()
    switch = v.switch(v.function.args[0], done)
    for rows in range(1, ROWS + 1):
        switch.add_case(I64(rows), block := v.append_basic_block())
        v.position_at_end(block)
        _emit(v, dtype, rows)
        v.branch(done)
    v.position_at_end(done)
    v.ret_void()
    return machine_code(module, processor)


def _emit(v: Vectors, dtype: torch.dtype, rows: int) -> None:
    _, x, out, stride, pieces, count, depth, add = v.function.args
    starts, adding = [v.mul(stride, I64(row)) for row in range(rows)], v.icmp_signed("!=", add, I64(0))
    outputs = [[v.at(v.pointer(v.add(out, at)), 4 * v.lanes * side) for side in (0, 1)] for at in starts]
    sums = [
        [v.variable(v.select(adding, v.read(v.floats, at), v.floats(None))) for at in row] for row in outputs
    ]
    with v.repeat(count) as piece:
        listed = v.at(v.pointer(pieces), v.mul(piece, I64(16 * STRIPS)))
        strips = [v.pointer(v.read(I64, listed, 8 * index)) for index in range(2 * STRIPS)]
        halves = strips[:2] if STRIPS == 2 else [strips[0], v.at(strips[0], v.lanes * dtype.itemsize)]
        first = v.add(x, v.mul(v.mul(piece, depth), I64(4)))
        inputs = [v.pointer(v.add(first, at)) for at in starts]
        with v.repeat(depth) as step:
            offset = v.mul(step, I64(BLOCK_SIZE * dtype.itemsize))
            for ahead in strips[STRIPS:]:
                v.prefetch(v.at(ahead, offset))
            vectors = [v.widen(dtype, half, offset) for half in halves]
            for row, totals in zip(inputs, sums, strict=True):
                value = v.spread(v.read(F32, row, v.mul(step, I64(4))))
                for vector, total in zip(vectors, totals, strict=True):
                    v.store(v.fma(value, vector, v.load(total)), total)
    for row, totals in zip(outputs, sums, strict=True):
        for output, total in zip(row, totals, strict=True):
            v.write(v.load(total), output)
