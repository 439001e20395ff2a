"""Compares products in FP8 with those of the kernel that keeps inputs in 16 bits, while a model loads.

They depend on the card, the driver and cuBLAS, and a wrong layout of scales gives wrong numbers and no error.
"""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from weir_engine.cuda.device import CudaDevice
from weir_engine.cuda.fp8 import BLOCK, Fp8Matrix
from weir_engine.cuda.kernels.matrix import multiply, multiply_routed
from weir_engine.cuda.kernels.routing import Routes
from weir_engine.cuda.packing import Packed, pack, pack_fp8, stack_experts
from weir_engine.loading.weight_forms import LARGEST_E4M3, QuantizedWeight
from weir_protocol.errors import WeirError

log = logging.getLogger(__name__)

_ROWS = 37
# Of a row's length. Rounding to bfloat16 accounts for about 0.3%.
_TOLERANCE = 0.02


class Fp8Check:
    """One product for each kind and shape of matrix."""

    def __init__(self, gpu: CudaDevice) -> None:
        self._gpu = gpu
        self._checked: set[str] = set()

    def dense(self, matrix: Fp8Matrix) -> None:
        weight = matrix.weight()

        def exact(x: Tensor) -> Tensor:
            multiply(x, pack(weight, x.device), None, out := x.new_empty(len(x), matrix.outputs))
            return out

        self._compare(
            "matrix with one scale" if matrix.by_tensor else "matrix", [weight], matrix.times, exact
        )

    def experts(self, weights: Sequence[QuantizedWeight]) -> None:
        def product(x: Tensor, packer: Callable[..., Packed]) -> Tensor:
            routes = Routes.of(torch.arange(len(x), device=x.device) % len(weights), len(weights))
            return multiply_routed(
                x, stack_experts([packer(each, x.device) for each in weights]), None, routes
            )

        self._compare("expert", weights, lambda x: product(x, pack_fp8), lambda x: product(x, pack))

    def _compare(
        self,
        kind: str,
        weights: Sequence[QuantizedWeight],
        rounded: Callable[[Tensor], Tensor],
        exact: Callable[[Tensor], Tensor],
    ) -> None:
        (outputs, inputs), group = weights[0].shape, weights[0].group
        name = f"a {outputs} x {inputs} {kind} (groups of {min(group, inputs)} inputs)"
        if name in self._checked:
            return
        if not self._checked:
            log.info("FP8 weights are multiplied in FP8; fp8_products=false keeps their inputs in 16 bits")
        self._checked.add(name)
        x = _inputs(inputs, max(each.input_scale or 0 for each in weights) or 1 / LARGEST_E4M3)
        x = x.to(self._gpu.device, self._gpu.dtype)
        expected = exact(x).float()
        try:
            errors = (rounded(x).float() - expected).norm(dim=1)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _refusal(name, "fails: " + str(error).partition("\n")[0]) from error
        lengths = expected.norm(dim=1)
        if not (errors <= _TOLERANCE * lengths).all():
            raise _refusal(name, f"differs by {(errors / lengths).max():.1%} from the one with 16-bit inputs")


def _inputs(inputs: int, scale: float) -> Tensor:
    """Rows that FP8 holds exactly under every scaling. Their blocks' sizes differ, so a wrong scale shows."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(_ROWS, inputs, generator=generator, device="cpu") * 64
    values[:, ::BLOCK] = LARGEST_E4M3
    shifts = torch.randint(4, (_ROWS, -(-inputs // BLOCK)), generator=generator, device="cpu")
    sizes = scale * 0.5 ** shifts.repeat_interleave(BLOCK, 1)[:, :inputs]
    return values.to(torch.float8_e4m3fn).float() * sizes


def _refusal(name: str, fault: str) -> WeirError:
    return WeirError(
        f"set it to false, since on this GPU the FP8 product with {name} {fault}", "fp8_products"
    )
