"""Linear layers and lookups, on each form in which the GPU keeps a matrix."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from weir_engine.cuda.fp8 import Fp8Matrix
from weir_engine.cuda.kernels.matrix import look_up, multiply
from weir_engine.cuda.packing import Packed, join_outputs

# A 16-bit matrix stays a tensor, for cuBLAS.
Table = Tensor | Packed
Matrix = Table | Fp8Matrix


class Linear(nn.Module):
    """The outputs of one or more matrices, side by side. Neighbours of one form share a product."""

    def __init__(self, matrices: Sequence[Matrix], bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        runs = [[matrices[0]]]
        for matrix in matrices[1:]:
            if _share_form(runs[-1][0], matrix):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        self.matrices, self.bias = [_joined(run) for run in runs], bias
        self._bounds = [0, *accumulate(map(_outputs, self.matrices))]
        # Models ask a layer's weight for its type and device.
        first = self.matrices[0]
        self.weight = first if isinstance(first, Tensor) else _codes(first).new_empty(0, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.matrices) == 1 and isinstance(self.matrices[0], Tensor):
            return nn.functional.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, x.shape[-1])
        if len(self.matrices) == 1 and isinstance(self.matrices[0], Fp8Matrix):
            out = _product(rows, self.matrices[0], self.bias)
        else:
            out = rows.new_empty(len(rows), self._bounds[-1])
            for matrix, start, stop in zip(self.matrices, self._bounds, self._bounds[1:], strict=False):
                bias = None if self.bias is None else self.bias[start:stop]
                if isinstance(matrix, Packed):
                    multiply(rows, matrix, bias, out[:, start:stop])
                else:
                    out[:, start:stop] = _product(rows, matrix, bias)
        return out.view(*x.shape[:-1], out.shape[1])


def rows_of(matrix: Table, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.index_select(0, ids) if isinstance(matrix, Tensor) else look_up(matrix, ids, dtype)


def _product(x: Tensor, matrix: Tensor | Fp8Matrix, bias: Tensor | None) -> Tensor:
    if isinstance(matrix, Tensor):
        return nn.functional.linear(x, matrix, bias)
    # Not every one of cuBLAS's FP8 kernels takes a bias.
    return matrix.times(x) if bias is None else matrix.times(x).add_(bias)


def _codes(matrix: Packed | Fp8Matrix) -> Tensor:
    return matrix.low if isinstance(matrix, Packed) else matrix.codes


def _outputs(matrix: Matrix) -> int:
    return len(matrix) if isinstance(matrix, Tensor) else matrix.outputs


def _share_form(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Packed) and isinstance(second, Packed):
        return first.shares_form(second)
    if isinstance(first, Fp8Matrix) and isinstance(second, Fp8Matrix):
        return first.shares_form(second)
    return type(first) is type(second)


def _joined(run: list[Any]) -> Matrix:
    if len(run) == 1:
        return run[0]  # type: ignore[no-any-return]
    if isinstance(run[0], Fp8Matrix):
        return run[0].joined(run[1:])
    return torch.cat(run) if isinstance(run[0], Tensor) else join_outputs(run)
