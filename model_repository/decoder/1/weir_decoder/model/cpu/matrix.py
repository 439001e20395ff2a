"""A linear layer's weights, packed into the panels that the matmul kernel in `tile` reads."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from weir_decoder.model.cpu.native import Floats, Octets, Words, address, aligned, kernel
from weir_decoder.model.cpu.tile import GROUP, PANEL, ROWS, Format, multiply
from weir_decoder.model.cpu.work_queue import claim
from weir_decoder.model.runner import Ints

_DTYPES = {Format.BF16: torch.bfloat16, Format.F16: torch.float16, Format.F32: torch.float32}
_HEADER = 4 * PANEL
# Weights are packed this many at a time, so that loading needs little more memory than serving.
_PACKED_AT_ONCE = 1 << 21
# A block of input rows should stay in a core's own cache while the weights stream past.
_BLOCK_BYTES = 192 << 10
_FEWEST_BLOCK_ROWS = 4 * ROWS
_PREFETCH_BYTES = 1280


def format_of(dtype: torch.dtype, quantize: bool) -> Format:
    """The format to pack weights in. Without `quantize`, it is lossless."""
    return Format.INT8 if quantize else next((f for f, own in _DTYPES.items() if own == dtype), Format.F32)


def padded(outputs: int) -> int:
    return -(-outputs // PANEL) * PANEL


def panels_shape(outputs: int, inputs: int, form: Format) -> tuple[int, int]:
    if form is Format.INT8:
        return padded(outputs) // PANEL, _HEADER + -(-inputs // GROUP) * (_HEADER + GROUP * PANEL)
    return padded(outputs) // PANEL, _HEADER + inputs * PANEL * _DTYPES[form].itemsize


class Matrix:
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, form: Format, into: Octets | None = None
    ) -> None:
        """`weight` is (outputs, inputs). Nothing of it is kept."""
        self.outputs, self.inputs = weight.shape
        self.form = form
        shape = panels_shape(self.outputs, self.inputs, form)
        self.panels: Octets = aligned(shape, np.uint8) if into is None else into
        panels = torch.from_numpy(self.panels)
        if bias is not None:
            panels[:, :_HEADER] = _in_panels(bias.float()[:, None]).flatten(1).view(torch.uint8)
        stride = max(1, _PACKED_AT_ONCE // (PANEL * self.inputs))
        for start in range(0, len(panels), stride):
            part = _in_panels(weight[start * PANEL : (start + stride) * PANEL])
            panels[start : start + stride, _HEADER:] = _encode(part, form)

    @classmethod
    def joined(cls, parts: Sequence[torch.nn.Linear], form: Format, into: Octets | None = None) -> Self:
        """Layers that read the same input, as one."""
        biases = [torch.zeros(len(p.weight)) if p.bias is None else p.bias.float() for p in parts]
        weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
        return cls(weight, torch.cat(biases), form, into)

    def rows(self, outputs: Ints) -> Floats:
        """The weights of some outputs as float32: an embedding that is tied to this matrix reads them."""
        body = self.panels[:, _HEADER:]
        panel, lane = np.divmod(outputs, PANEL)
        if self.form is Format.INT8:
            groups = body.reshape(len(body), -1, _HEADER + GROUP * PANEL)
            scales = groups[:, :, :_HEADER].view(np.float32)[panel, :, lane]
            levels = (
                groups[:, :, _HEADER:].view(np.int8).reshape(len(body), -1, GROUP, PANEL)[panel, :, :, lane]
            )
            return (levels * scales[..., None]).reshape(len(outputs), -1)[:, : self.inputs]
        if self.form is Format.BF16:
            halves = body.view(np.uint16).reshape(len(body), -1, PANEL // 2, 2)
            return (halves[panel, :, lane % (PANEL // 2), lane // (PANEL // 2)].astype(np.uint32) << 16).view(
                np.float32
            )
        values = body.view(np.float16 if self.form is Format.F16 else np.float32)
        return values.reshape(len(body), -1, PANEL)[panel, :, lane].astype(np.float32)


def _in_panels(weight: torch.Tensor) -> torch.Tensor:
    """(outputs, inputs) as (panels, PANEL, inputs)."""
    return functional.pad(weight, (0, 0, 0, -len(weight) % PANEL)).reshape(-1, PANEL, weight.shape[1])


def _encode(part: torch.Tensor, form: Format) -> torch.Tensor:
    """(panels, PANEL, inputs) as each panel's bytes."""
    if form is Format.INT8:
        groups = functional.pad(part.float(), (0, -part.shape[2] % GROUP)).unflatten(2, (-1, GROUP))
        scales = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
        levels = (groups / scales).round_().to(torch.int8)
        pieces = [
            each.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8) for each in (scales, levels)
        ]
        return torch.cat(pieces, dim=2).flatten(1)
    part = part.to(_DTYPES[form])
    ordered = part.unflatten(1, (2, -1)).permute(0, 3, 2, 1) if form is Format.BF16 else part.transpose(1, 2)
    return ordered.contiguous().flatten(1).view(torch.uint8)


@kernel
def project(
    queue: Words, thread: int, form: int, panels: Octets, x: Floats, depth: int, out: Floats, add: bool
) -> None:
    """One phase of the work queue: out[: len(x)] (+)= x[:, :depth] @ weights.

    `out` must be padded to whole panels.
    """
    rows, count = len(x), len(panels)
    most = max(_FEWEST_BLOCK_ROWS, _BLOCK_BYTES // (4 * depth))
    blocks = max(1, rows // most)
    size = (rows + blocks * ROWS - 1) // (blocks * ROWS) * ROWS
    # A single tile is bound by memory, so it prefetches within its panel. Several tiles have time to prefetch
    # the next panel.
    distance = _PREFETCH_BYTES if rows <= ROWS else panels.strides[0]
    while True:
        start, stop = claim(queue, thread, count * ((rows + size - 1) // size) if rows else 0)
        if start == stop:
            return
        for task in range(start, stop):
            first, panel = task // count * size, task % count
            w = address(panels[panel])
            source, target = address(x[first]), address(out[first, panel * PANEL :])
            height = min(size, rows - first)
            multiply(form, height, source, x.strides[0], w, depth, target, out.strides[0], add, w + distance)
