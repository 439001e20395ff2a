"""A tensor that is still in its file, and what can be done to a matrix without rounding it again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from weir_engine.loading.weight_forms import BY_ROW, QuantizedWeight, Reader, Weight, dense

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class CheckpointError(Exception):
    """The checkpoint is damaged. The message goes on from "cannot serve NAME: "."""


class UnsupportedError(CheckpointError):
    """The checkpoint may be sound, but Weir does not run what this names."""

    def __init__(self, what: str) -> None:
        super().__init__(f"Weir does not run {what}. Another engine may: see --engine-url")


@dataclass(frozen=True, slots=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a quantized matrix
    # Its argument is an index into the first dimension, or None for everything.
    read: Reader
    # Its matrices are (outputs, inputs) even where the model's parameter is transposed.
    outputs_first: bool = False

    def dense(self, index: int | None = None) -> Tensor:
        if self.dtype is None and index is None and len(self.shape) > 2:
            return torch.stack([self.dense(each) for each in range(self.shape[0])])
        return dense(self.read(index))

    def then(self, change: Callable[[Weight], Weight]) -> "Stored":
        """With `change` applied to whatever is read."""
        return replace(self, read=lambda index: change(self.read(index)))


def bit_fields(data: Tensor, bits: int) -> Tensor:
    """The fields of `bits` bits along the last dimension, lowest first, as a byte each."""
    octets = data.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    fields = torch.empty(*octets.shape, 8 // bits, dtype=torch.uint8)
    for place, shift in enumerate(range(0, 8, bits)):
        torch.bitwise_and(octets >> shift, 2**bits - 1, out=fields[..., place])
    return fields.flatten(-2)


def take_columns(weight: Weight, columns: Tensor) -> Weight:
    if isinstance(weight, Tensor):
        return weight[:, columns]
    runs = columns.view(-1, weight.group)
    if not runs.equal(runs[:, :1] // weight.group * weight.group + torch.arange(weight.group)):
        return replace(weight, order=columns.argsort())
    # Whole groups move, which spares the kernels a shuffle of their input. A unit then serves only one.
    groups, moved = runs[:, 0] // weight.group, {"codes": weight.codes[:, columns]}
    for name in BY_ROW[1:]:
        if (part := getattr(weight, name)) is not None:
            moved[name] = part[:, groups * part.shape[1] // len(groups)]
    return replace(weight, **moved)  # type: ignore[arg-type]


def join_rows(weights: Sequence[Weight]) -> Weight:
    """One matrix with the outputs of all, such as an expert's gate and up projections."""
    if len(weights) == 1:
        return weights[0]
    parts = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not parts:
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    first = parts[0]
    alike = all(_same(part.table, first.table) and _same(part.order, first.order) for part in parts)
    if len(parts) < len(weights) or not alike:
        raise UnsupportedError("gate and up projections that are quantized in unrelated ways")
    if len({_form(part) for part in parts}) > 1:
        group, bits = math.gcd(*(part.group for part in parts)), max(part.bits for part in parts)
        parts = [_in_form(part, bits, group) for part in parts]
    names = [name for name in BY_ROW if getattr(parts[0], name) is not None]
    return replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})  # type: ignore[arg-type]


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and one.equal(other))


def _form(weight: QuantizedWeight) -> tuple[object, ...]:
    parts = (getattr(weight, name) for name in BY_ROW)
    return weight.bits, weight.group, weight.zero, *(part is None or part.shape[1] for part in parts)


def _in_form(weight: QuantizedWeight, bits: int, group: int) -> QuantizedWeight:
    """The same values, with more bits, smaller groups and an offset for each."""
    owners = torch.arange(0, weight.shape[1], group) // weight.group
    offsets = weight.zero * weight.scales + (0 if weight.offsets is None else weight.offsets)
    scales = weight.scales[:, owners]
    return QuantizedWeight(
        weight.codes, bits, group, scales, 0, weight.table, offsets[:, owners], weight.order
    )
