"""bf16 weights in 12 bits, with no loss. Decoding is bound by memory, so it gains nearly as much.

Almost all of an output's weights lie within 16 powers of two. Divided by a power of two of the output's own,
they have the same top four bits of the exponent, which are then not stored. The few others are outliers,
and are listed at the end of their panel.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Of a bf16: the bits that are left out, and what they always are.
GAP, FILLER = 0x7800, 0x3800
# The weight that stands in for an outlier, as a multiple of the unit. It is FILLER as a number.
STAND_IN = 2.0**-15
# Every fourth pair of weights lies in the gaps of the three before it: which pair holds which of its bits,
# and how far to the left.
PIECES = ((0, 0x000F, 11), (1, 0x00F0, 7), (2, 0x0700, 3), (2, 0x8000, -1))
# The highest exponent that fits, above an output's mean one. That is about 24 standard deviations.
_HEADROOM = 5
_AT_ONCE = 1 << 18
# With more outliers than this share, in all or in one panel, 16 bits are faster.
_MOST_IN_ALL, _MOST_IN_A_PANEL = 1 / 256, 1 / 64


class Shortened(NamedTuple):
    # (outputs, 1)
    units: Tensor
    # A row of 32-bit words for each panel. The number of its outliers and a spare word come first. Then each
    # has its input times the panel's width plus its lane, and its weight as a float32.
    outliers: Tensor


def shorten(weights: Tensor, width: int) -> Shortened | None:
    """For panels of `width` outputs. None if the weights are spread too widely, as in a pruned matrix."""
    if not weights.numel():
        return None
    outputs, inputs = weights.shape
    units, found = torch.empty(outputs, 1, dtype=torch.bfloat16), []
    stride, room = max(1, _AT_ONCE // inputs), _MOST_IN_ALL * outputs * inputs
    for start in range(0, outputs, stride):
        rows = slice(start, start + stride)
        bits = _bits(weights[rows])
        mean = (bits & 0x7F80).sum(1, np.int32, keepdims=True) / (inputs << 7)
        # A row of zeros, as pads a vocabulary, has the unit 0 and no outliers.
        _bits(units)[rows] = (
            np.where(mean, (mean.round() + _HEADROOM).clip(16, 254), 0).astype(np.uint16) << 7
        )
        places = np.flatnonzero(_scaled(bits, units[rows]) & GAP != FILLER)
        if not mean.all():
            places = places[(mean[places // inputs, 0] > 0) | (bits.ravel()[places] & 0x7FFF > 0)]
        found.append(start * inputs + places)
        if (room := room - len(places)) < 0:
            return None
    output, column = np.divmod(np.concatenate(found), inputs)
    panel, lane = np.divmod(output, width)
    counts = np.bincount(panel, minlength=-(-outputs // width))
    if counts.max() > _MOST_IN_A_PANEL * width * inputs:
        return None
    # Whole cache lines.
    lists = np.zeros((len(counts), counts.max() // 8 * 8 + 8, 2), np.int32)
    lists[:, 0, 0], rank = counts, 1 + np.arange(len(panel)) - (counts.cumsum() - counts)[panel]
    lists[panel, rank, 0] = column * width + lane
    lists[panel, rank, 1] = weights[output, column].float().numpy().view(np.int32)
    return Shortened(units, torch.from_numpy(lists).flatten(1))


def short_words(weights: Tensor, units: Tensor) -> Tensor:
    """Three 32-bit words for each eight inputs."""
    halves = _scaled(_bits(weights), units)
    halves *= halves & GAP == FILLER
    halves &= 0xFFFF ^ GAP
    pairs = np.moveaxis(halves.view(np.uint32).reshape(len(halves), -1, 4), 2, 0).copy()
    for word, mask, shift in PIECES:
        piece = pairs[3] & np.uint32(mask * 0x10001)
        pairs[word] |= piece << shift if shift > 0 else piece >> -shift
    return torch.from_numpy(np.stack([*pairs[:3]], 2).view(np.int32)).flatten(1)


def _bits(values: Tensor) -> NDArray[np.uint16]:
    return values.contiguous().view(torch.int16).numpy().view(np.uint16)


def _scaled(bits: NDArray[np.uint16], units: Tensor) -> NDArray[np.uint16]:
    """Divided by the unit, if the weight is no outlier."""
    exponents: NDArray[np.uint16] = np.maximum(_bits(units), 16 << 7) - np.uint16(127 << 7)
    return bits - exponents
