"""The `quantize` setting: round a matrix to fewer bits while it is loaded."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from weir_engine.loading.weight_forms import E4M3, LARGEST_E4M3, QuantizedWeight, Weight

# Narrower layers are routers and gates. They take little memory, and int8 would change their choices.
_FEWEST_INT8_OUTPUTS = 32
# On a CPU, this many weights and their copies stay in the cache.
_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 24}
# Where a group's largest weight is tried on the scale of codes. Past -8 it is clipped, to the others' gain.
_PEAK_LEVELS = (-7.0, -7.5, -8.0, -8.5)


def quantized(weight: Weight, setting: str, vocabulary: bool = False) -> Weight:
    """`weight` as the setting stores it, on its own device. What is quantized already stays as it is.

    `vocabulary` marks an embedding or an output layer, which rounding harms the most. So it gets 8 bits in
    place of 4, and is not rounded to FP8.
    """
    if setting == "none" or isinstance(weight, QuantizedWeight) or len(weight) < _FEWEST_INT8_OUTPUTS:
        return weight
    if setting == "bf16":
        return weight.bfloat16()
    if setting == "fp8":
        return weight if vocabulary else _rounded_to_fp8(weight)
    if setting == "int8" or vocabulary:
        return _rounded(weight, 8, 64, _covering_scales)
    return _rounded(weight, 4, 32, _fitted_scales)


def _rounded(weight: Tensor, bits: int, group: int, choose: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    (outputs, inputs), zero = weight.shape, 1 << bits - 1
    codes = weight.new_empty((outputs, inputs), dtype=torch.uint8)
    scales = weight.new_empty((outputs, -(-inputs // group)), dtype=torch.float32)
    for rows in _runs_of_rows(weight):
        groups = functional.pad(weight[rows].detach().float(), (0, -inputs % group)).unflatten(1, (-1, group))
        # Rounded first, so that a device can store them in 16 bits at no loss.
        scales[rows] = choose(groups).bfloat16()
        codes[rows] = _levels(groups, scales[rows], zero).add_(zero).flatten(1)[:, :inputs]
    return QuantizedWeight(codes, bits, group, scales, zero)


def _rounded_to_fp8(weight: Tensor) -> QuantizedWeight:
    """With a scale for each output."""
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales = weight.new_empty((len(weight), 1), dtype=torch.float32)
    for rows in _runs_of_rows(weight):
        values = weight[rows].detach().float()
        scales[rows] = values.abs().amax(1, keepdim=True) / LARGEST_E4M3
        levels = (values / scales[rows]).nan_to_num_(0).clamp_(-LARGEST_E4M3, LARGEST_E4M3)
        codes[rows] = levels.to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedWeight(codes, 8, weight.shape[1], scales, table=E4M3, fp8_inputs=True)


def _runs_of_rows(weight: Tensor) -> list[slice]:
    stride = max(1, _AT_ONCE[weight.device.type] // weight.shape[1])
    return [slice(start, start + stride) for start in range(0, len(weight), stride)]


def _levels(groups: Tensor, scales: Tensor, zero: int) -> Tensor:
    inverse = scales.reciprocal().nan_to_num_(0, 0, 0)
    return (groups * inverse[..., None]).round_().clamp_(-zero, zero - 1)


def _covering_scales(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1) / 127


def _fitted_scales(groups: Tensor) -> Tensor:
    """Of a few roundings of each group, the scale of the one with the least squared error."""
    low, high = groups.amin(-1), groups.amax(-1)
    # The codes reach further below zero than above, so the scale's sign puts the largest weight there.
    peak = torch.where(high > -low, high, low)
    best, most = torch.zeros_like(peak), torch.zeros_like(peak)
    for level in _PEAK_LEVELS:
        levels = _levels(groups, peak / level, 8)
        overlap = (levels * groups).sum(-1)
        scales = overlap / levels.square_().sum(-1).clamp_(min=1)
        explained = scales * overlap
        best, most = torch.where(explained > most, scales, best), torch.maximum(explained, most)
    return best
