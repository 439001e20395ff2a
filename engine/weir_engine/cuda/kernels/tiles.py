"""The sizes of the kernels' tiles, by the shared memory that a card gives one program."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from triton.runtime import OutOfResources, driver


class KeyTile(NamedTuple):
    """For attention."""

    keys: int  # at a time, if a key has up to 128 features; longer keys come in proportionally fewer
    warps: int
    stages: int


class MatrixTile(NamedTuple):
    rows: int
    outputs: int
    # A matrix with fewer tiles of outputs than this splits its inputs between programs too (split-K).
    programs: int
    warps: int
    stages: int


# The tile for up to this many rows.
ByRows = dict[float, MatrixTile]


_FP8_EXPERTS: ByRows = {
    16: MatrixTile(16, 64, 1, 4, 3),
    32: MatrixTile(32, 128, 1, 4, 3),
    128: MatrixTile(64, 128, 1, 4, 3),
    math.inf: MatrixTile(128, 128, 1, 8, 3),
}


class Tiles(NamedTuple):
    narrow: KeyTile  # for up to 16 lanes
    wide: KeyTile
    dense: ByRows
    experts: ByRows
    # Not tuned. Each block's product is scaled before it is added, which takes twice the registers.
    fp8_experts: ByRows = _FP8_EXPERTS


# Tuned on an H100.
_LARGE = Tiles(
    narrow=KeyTile(64, 4, 3),
    # With five stages, the load from the block table is prefetched too.
    wide=KeyTile(128, 8, 5),
    # A few rows are bound by reading weights, which takes many programs.
    dense={
        16: MatrixTile(16, 128, 256, 4, 3),
        64: MatrixTile(64, 64, 256, 4, 3),
        128: MatrixTile(128, 64, 128, 4, 3),
        math.inf: MatrixTile(256, 128, 128, 8, 3),
    },
    experts={
        16: MatrixTile(16, 64, 1, 4, 3),
        32: MatrixTile(32, 128, 1, 4, 2),
        128: MatrixTile(64, 128, 1, 4, 3),
        math.inf: MatrixTile(128, 256, 1, 8, 2),
    },
)
_LARGE_BYTES = 227 * 1024
# Not tuned. They fit in 99 KB, the least that a card with bfloat16 has.
_SMALL = Tiles(
    narrow=KeyTile(64, 4, 3),
    wide=KeyTile(64, 8, 2),
    dense={
        16: MatrixTile(16, 64, 256, 4, 3),
        64: MatrixTile(64, 64, 256, 4, 3),
        math.inf: MatrixTile(128, 128, 128, 8, 2),
    },
    experts={
        16: MatrixTile(16, 64, 1, 4, 3),
        32: MatrixTile(32, 128, 1, 4, 2),
        128: MatrixTile(64, 128, 1, 4, 2),
        math.inf: MatrixTile(128, 128, 1, 8, 2),
    },
)
# The variants of kernels that have overflowed.
_fitting_stages: dict[tuple[object, ...], int] = {}


def tiles_for(device: torch.device) -> Tiles:
    return _LARGE if shared_bytes(device) >= _LARGE_BYTES else _SMALL


@cache
def shared_bytes(device: torch.device) -> int:
    """The interpreter has no limit, and runs an H100's tiles."""
    if device.type != "cuda":
        return _LARGE_BYTES
    return int(driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def tile_for(tiles: ByRows, rows: int) -> MatrixTile:
    return next(tile for most, tile in tiles.items() if rows <= most)


def launch_fitting(launch: Callable[..., object], *args: Any, num_stages: int, **options: Any) -> None:
    """Launch a kernel with as many of these stages as fit. Triton refuses the others before it runs them.

    The largest tiles leave only 1 KB free. That is too little for codes with many scales, and the exact need
    differs between cards and between releases of Triton.
    """
    # Triton takes milliseconds to refuse, each time.
    types = (getattr(each, "dtype", None) for each in args)
    variant = num_stages, *types, *(getattr(each, "dtype", each) for each in options.values())
    stages = _fitting_stages.get(variant, num_stages)
    while True:
        try:
            launch(*args, num_stages=stages, **options)
            return
        except OutOfResources:
            if stages == 1:
                raise
            _fitting_stages[variant] = stages = stages - 1
