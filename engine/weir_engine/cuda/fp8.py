"""Dense matrices whose products are computed in FP8, by `torch._scaled_mm`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

from weir_engine.cuda.kernels.rounding import round_to_fp8
from weir_engine.loading.weight_forms import E4M3, QuantizedWeight

# The side of a block of weights with one scale.
BLOCK = 128
# torch accepts any number of blocks in a row, but cuBLAS reads their scales as if padded to a multiple of 4.
_BLOCK_INPUTS = 4 * BLOCK
_ROW_ALIGNMENT = 16


class Scaling(Enum):
    """Which weights share a scale. One scale for a whole matrix is a case of `ROW`."""

    ROW = "row"
    BLOCK = "block"


def scalings_of_card(capability: tuple[int, int], cuda: str) -> frozenset[Scaling]:
    """What `torch._scaled_mm` has kernels for. Those for blocks came with CUDA 12.9, for Hopper alone."""
    blocks = capability == (9, 0) and tuple(map(int, cuda.split(".")[:2])) >= (12, 9)
    offered = {Scaling.ROW: capability in ((8, 9), (9, 0), (10, 0)), Scaling.BLOCK: blocks}
    return frozenset(scaling for scaling, is_offered in offered.items() if is_offered)


def scaling_of(weight: QuantizedWeight) -> Scaling | None:
    """None if its inputs stay in 16 bits."""
    if not weight.fp8_inputs or weight.order is not None or weight.offsets is not None:
        return None
    return (
        Scaling.ROW if weight.group >= weight.shape[1] else Scaling.BLOCK if weight.group == BLOCK else None
    )


@dataclass(frozen=True, slots=True)
class Fp8Matrix:
    codes: Tensor  # uint8 (outputs, inputs)
    scales: Tensor  # float32 (outputs, 1), or (outputs / BLOCK, inputs / BLOCK)
    input_scale: float | None  # as in `QuantizedWeight`
    # Whether all weights have one scale, and all inputs too.
    by_tensor: bool

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device) -> "Fp8Matrix | None":
        """None if torch does not take its shape, or if picking its outputs has mixed its blocks."""
        (outputs, inputs), scales = weight.shape, weight.scales
        if scaling_of(weight) is Scaling.BLOCK:
            scales = scales[::BLOCK]
            if inputs % _BLOCK_INPUTS or not scales.repeat_interleave(BLOCK, 0).equal(weight.scales):
                return None
        elif inputs % _ROW_ALIGNMENT or outputs % _ROW_ALIGNMENT:
            return None
        # A copy, since cuBLAS needs aligned addresses, and a view of a file or a tensor may have any.
        codes, scales = (
            each.to(device, copy=True, memory_format=torch.contiguous_format)
            for each in (weight.codes, scales)
        )
        return cls(codes, scales, weight.input_scale, _by_tensor(scales, weight.input_scale))

    @property
    def outputs(self) -> int:
        return len(self.codes)

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def shares_form(self, other: "Fp8Matrix") -> bool:
        """Whether one product can serve both."""
        return (self.group, self.input_scale) == (other.group, other.input_scale)

    def joined(self, others: Sequence["Fp8Matrix"]) -> "Fp8Matrix":
        codes = torch.cat([each.codes for each in (self, *others)])
        scales = torch.cat([each.scales for each in (self, *others)])
        return replace(self, codes=codes, scales=scales, by_tensor=_by_tensor(scales, self.input_scale))

    def weight(self) -> QuantizedWeight:
        scales = self.scales.repeat_interleave(self.outputs // len(self.scales), 0)
        return QuantizedWeight(self.codes, 8, self.group, scales, table=E4M3, input_scale=self.input_scale)

    def times(self, x: Tensor) -> Tensor:
        """`x @ self.T`, with `x` rounded to FP8."""
        if not len(x):
            return x.new_empty(0, self.outputs)
        inputs, own = round_to_fp8(x, self.group, self.input_scale)
        if self.by_tensor:
            scales = own[0, :1], self.scales[0]
        elif self.scales.shape[1] == 1:
            scales = own.view(-1, 1), self.scales.view(1, -1)
        else:
            scales = own.T, self.scales.T
        product = torch._scaled_mm(inputs, self.codes.view(inputs.dtype).T, *scales, out_dtype=x.dtype)
        return product[: len(x)]


def _by_tensor(scales: Tensor, input_scale: float | None) -> bool:
    return input_scale is not None and scales.shape[1] == 1 and bool((scales == scales[0]).all())
