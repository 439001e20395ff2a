"""Matrices as the GPU keeps them: codes at their own width, in tiles that a program reads in one piece."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from weir_engine.loading.weight_forms import E4M3, QuantizedWeight

# The inputs of one tile. A word has the codes of 8 inputs that are TILE / 8 apart.
TILE = 128
# A code of 3, 5 or 6 bits is split between two planes, whose widths give whole words.
_PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (8,), 8: (8,)}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Form(NamedTuple):
    """How a code becomes a value. The kernels are compiled for each form.

    Without a table, the code's bits are moved into a float32, since a GPU is slow to convert an integer. An
    integer becomes the fraction `(code - zero) / 2 ** bits`, and FP4 or FP8 a float with exponent bias 1.
    """

    bits: int = 16  # 16 means that the weights are stored as they are
    zero: int = 0
    mantissa: int = 0  # its bits, if the codes are floats
    table: tuple[float, ...] = ()
    scales: int = 0  # in one row of a tile
    offsets: bool = False
    fp8: bool = False  # the codes go to the tensor cores as they are, with inputs in FP8 too


@dataclass(frozen=True, slots=True)
class Packed:
    """One matrix for each expert. A weight is `(value * scale - offset) * factor`.

    Each output's factor is a power of two that brings its scales to 1 or less, so that float16 holds them. It
    is the scale itself where an output has only one.
    """

    form: Form
    inputs: int
    low: Tensor  # (experts, tiles, outputs, words or TILE)
    high: Tensor | None = None
    scales: Tensor | None = None  # (experts, tiles, outputs, form.scales)
    offsets: Tensor | None = None
    factors: Tensor | None = None  # float32 (experts, 1, outputs)
    table: Tensor | None = None
    order: Tensor | None = None  # (experts, inputs), as in `QuantizedWeight`
    input_scale: float | None = None

    @property
    def outputs(self) -> int:
        return self.low.shape[2]

    def shares_form(self, other: "Packed") -> bool:
        """Whether one product can serve both."""
        if self.order is None or other.order is None:
            return self.form == other.form and self.order is other.order
        return self.form == other.form and self.order.equal(other.order)


def pack_plain(weight: Tensor) -> Packed:
    return Packed(Form(), weight.shape[1], _tiled(weight))


def pack_fp8(weight: QuantizedWeight, device: torch.device) -> Packed:
    """For an expert with a scale for each output, or for each output's part of a tile."""
    inputs, codes, scales = weight.shape[1], _tiled(weight.codes.to(device)), weight.scales.to(device)
    packed = Packed(Form(8, fp8=True), inputs, codes, input_scale=weight.input_scale)
    if weight.group >= inputs:
        return replace(packed, factors=scales.reshape(1, 1, -1).contiguous())
    return replace(packed, form=Form(8, scales=1, fp8=True), scales=_tiled(scales, 1))


def pack(weight: QuantizedWeight, device: torch.device) -> Packed:
    inputs, widths = weight.shape[1], _PLANES[weight.bits]
    form, unit = _form_of(weight)
    codes = _tiled(weight.codes.to(device))
    terms = [weight.scales.to(device) * unit]
    terms += [] if weight.offsets is None else [weight.offsets.to(device)]
    if form.scales:
        largest = torch.stack([term.abs().amax(1, keepdim=True) for term in terms]).amax(0)
        factors = torch.ldexp(torch.ones_like(largest), largest.frexp().exponent)
        groups = torch.arange(0, inputs, TILE // form.scales, device=device) // weight.group
        # The compiler prefetches only a load that gives each thread four bytes.
        dtype = torch.float16 if form.scales >= 4 else torch.float32
        terms = [_tiled((term / factors).to(dtype)[:, groups], form.scales) for term in terms]
    else:
        factors = terms.pop()
    return Packed(
        form,
        inputs,
        low=_words(codes, widths[0]),
        high=_words(codes >> widths[0], widths[1]) if widths[1:] else None,
        scales=terms[0] if terms else None,
        offsets=terms[1] if terms[1:] else None,
        factors=factors.view(1, 1, -1),
        table=torch.tensor(form.table, device=device) if form.table else None,
        order=None if weight.order is None else weight.order.to(device)[None],
    )


def join_outputs(parts: Sequence[Packed]) -> Packed:
    """One matrix with the outputs of several that share a form."""
    return _concatenated(parts, 2)


def stack_experts(experts: Sequence[Packed]) -> Packed:
    """They must have one form, but each may have an order of its own."""
    # A row is rounded once for all of its experts.
    input_scale = max(expert.input_scale or 0 for expert in experts) or None
    stacked = replace(_concatenated(experts, 0), input_scale=input_scale)
    if all(expert.order is None for expert in experts):
        return stacked
    plain = torch.arange(stacked.inputs, device=stacked.low.device)[None]
    return replace(stacked, order=torch.cat([plain if e.order is None else e.order for e in experts]))


def _form_of(weight: QuantizedWeight) -> tuple[Form, float]:
    """The form, and the ratio of a code's true value to the one that the kernels give it."""
    offsets, whole = weight.offsets is not None, weight.group >= weight.shape[1]
    scales = TILE // math.gcd(TILE, 0 if whole else weight.group)
    form = Form(weight.bits, scales=0 if whole and not offsets else scales, offsets=offsets)
    if weight.table is None:
        return form._replace(zero=weight.zero), 2.0**weight.bits
    table, sign = weight.table.cpu().double(), 1 << weight.bits - 1
    if table.equal(E4M3.double()):
        # It has zeros in the place of its NaNs, which would cost a lookup for every weight.
        table[sign - 1 :: sign] = math.nan
    codes = torch.arange(2 * sign, dtype=torch.int32)
    for mantissa in range(1, weight.bits - 1):
        moved = (codes % sign << 23 - mantissa).view(torch.float32).double() * (1 - codes // sign * 2)
        unit = float(table[1]) * 2**mantissa
        # No weight has a code that stands for NaN or infinity.
        if ((moved * 2.0**126 * unit == table) | ~table.isfinite()).all():
            return form._replace(mantissa=mantissa), unit
    return form._replace(table=tuple(table.nan_to_num(0, 0, 0).tolist())), 1.0


def _concatenated(parts: Sequence[Packed], dim: int) -> Packed:
    if len(parts) == 1:
        return parts[0]
    names = [n for n in ("low", "high", "scales", "offsets", "factors") if getattr(parts[0], n) is not None]
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts], dim) for name in names}
    return replace(parts[0], **joined)


def _tiled(matrix: Tensor, width: int = TILE) -> Tensor:
    whole = pad(matrix, (0, -matrix.shape[1] % width))
    return whole.reshape(1, len(matrix), -1, width).transpose(1, 2).contiguous()


def _words(codes: Tensor, width: int) -> Tensor:
    """The low `width` bits of each code, eight to a word."""
    slices = codes.unflatten(-1, (8, -1)).unbind(-2)
    words = torch.zeros(slices[0].shape, dtype=_WORDS[width], device=codes.device)
    for index, part in enumerate(slices):
        words |= (part & (1 << width) - 1).to(words.dtype) << index * width
    return words
