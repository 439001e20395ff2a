"""Copies between host and device, and timings, that do not wait for the device."""

import time

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> torch.Tensor:
    host = torch.from_numpy(np.asarray(values, dtype))
    # A copy from pageable memory may wait for the kernels queued before it.
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


class CopyToHost:
    """An asynchronous copy to the host. Kernels that are queued later do not delay it."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[torch.Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensors


class Instant:
    """The time at which the device has done all the work queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._host = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, start: "Instant") -> float | None:
        """None until the device gets there."""
        if self._event is None or start._event is None:
            return self._host - start._host
        return start._event.elapsed_time(self._event) / 1000 if self._event.query() else None
