"""What a loader hands to a device's kernels: one matrix at a time, in a form that names no file format."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

# The attribute of a module that maps its parameters' names to their readers, while they are still in a file.
READERS = "weight_readers"
# The table of FP8 codes. No weight has one of the two that stand for NaN.
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
LARGEST_E4M3 = 448.0


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """An (outputs, inputs) matrix, whose weights are `value(code) * scale - offset`.

    It has a byte for each code, so it is only on its way from a file to a device's own packing.
    """

    codes: Tensor  # uint8 (outputs, inputs), each below 2 ** bits
    bits: int
    # The inputs that share a scale. The last group of a row may be short.
    group: int
    scales: Tensor  # float32 (outputs, groups)
    # A code's value is its entry in `table`, or without one the code less `zero`.
    zero: int = 0
    table: Tensor | None = None  # float32 (2 ** bits,)
    offsets: Tensor | None = None  # float32 (outputs, groups)
    # Column i of `codes` belongs to input `order[i]`, where a checkpoint's groups are not runs of inputs.
    order: Tensor | None = None  # int64 (inputs,)
    # Where a file stores a scale or an offset as a byte times a common factor, these are the factors, one for
    # each equal run of a row's groups. They change no weight, and only let a device store as little.
    scale_units: Tensor | None = None  # float32 (outputs, runs)
    offset_units: Tensor | None = None
    # For E4M3 codes: a device may round the inputs to FP8 too. They take this scale if it is stated, and else
    # one for each row's each group.
    fp8_inputs: bool = False
    input_scale: float | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        values = self.codes.float() - self.zero if self.table is None else self.table[self.codes.long()]
        groups = torch.arange(self.shape[1]) // self.group
        weights = values * self.scales[:, groups]
        if self.offsets is not None:
            weights -= self.offsets[:, groups]
        return weights if self.order is None else weights[:, self.order.argsort()]


# Its fields that have a row for each output.
BY_ROW = ("codes", "scales", "offsets", "scale_units", "offset_units")
Weight = Tensor | QuantizedWeight
# Its argument is the expert to read, or None for a parameter that is one matrix.
Reader = Callable[[int | None], Weight]


def read_weight(module: nn.Module, name: str = "weight", expert: int | None = None) -> Weight:
    """A module's matrix, or one expert's, as (outputs, inputs). Each call may read the checkpoint again."""
    if reader := getattr(module, READERS, {}).get(name):
        read: Weight = reader(expert)
        return read
    weight: Tensor = getattr(module, name)
    weight = weight if expert is None else weight[expert]
    return weight.T if is_transposed(module) else weight


def take_rows(weight: Weight, rows: Tensor) -> Weight:
    if isinstance(weight, Tensor):
        return weight[rows]
    taken = {name: part[rows] for name in BY_ROW if (part := getattr(weight, name)) is not None}
    return replace(weight, **taken)


def dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def is_transposed(module: nn.Module) -> bool:
    """Whether the module's own matrices are (inputs, outputs)."""
    return getattr(module, "is_transposed", False) or type(module).__name__ == "Conv1D"
