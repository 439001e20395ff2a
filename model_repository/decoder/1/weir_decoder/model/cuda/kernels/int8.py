# mypy: disable-error-code="untyped-decorator"
"""A linear layer whose weights are int8, with one scale for each output. Inputs stay 16-bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

# The tile shape (rows, outputs, inputs) for up to this many rows. A small batch is bound by reading the
# weights, which many narrow tiles do fastest.
_TILES = {16: (16, 32, 256), 128: (64, 64, 128)}
_LARGEST_TILE = (128, 128, 64)
ROW_COUNTS = (*_TILES, max(_TILES) + 1)  # one for each variant of the kernel
_QUANTIZED_AT_ONCE = 4096


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias
        self.codes = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
        self.scales = torch.empty(len(weight), dtype=torch.float32, device=weight.device)
        # In slices, since a float32 copy of a whole output layer takes gigabytes.
        for start in range(0, len(weight), _QUANTIZED_AT_ONCE):
            rows = slice(start, start + _QUANTIZED_AT_ONCE)
            exact = weight[rows].float()
            self.scales[rows] = exact.abs().amax(dim=1).clamp(min=1e-30) / 127
            self.codes[rows] = (exact / self.scales[rows, None]).round().to(torch.int8)

    def forward(self, x: Tensor) -> Tensor:
        outputs, inputs = self.codes.shape
        out = x.new_empty(*x.shape[:-1], outputs)
        rows = out.numel() // outputs
        tile = next((tile for most, tile in _TILES.items() if rows <= most), _LARGEST_TILE)
        if rows:
            _multiply[triton.cdiv(rows, tile[0]), triton.cdiv(outputs, tile[1])](
                *(x.contiguous(), self.codes, self.scales, self.bias, out, rows, outputs, inputs, *tile),
                num_warps=8 if tile == _LARGEST_TILE else 4,
                num_stages=4,
            )
        return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    output = (tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inner = start + tl.arange(0, TILE_INPUTS)
        left = tl.load(x + row * INPUTS + inner[None, :], (row < rows) & (inner[None, :] < INPUTS), 0.0)
        inside = (output < OUTPUTS) & (inner[:, None] < INPUTS)
        right = tl.load(codes + output * INPUTS + inner[:, None], inside, 0)
        total = tl.dot(left, right.to(left.dtype), total)
    total *= tl.load(scales + output, output < OUTPUTS, 0.0)
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + output, total, (row < rows) & (output < OUTPUTS))
