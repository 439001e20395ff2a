"""Where a stream's frames go: to a Triton request of its own, or into a carrier's bundles."""

from typing import Protocol

from weir_protocol.errors import WeirError
from weir_protocol.frames import Frame
from weir_protocol.tensors import json_tensor
from weir_runtime.responder import TritonResponder


class Sink(Protocol):
    """The last call is one `end`."""

    # Its frames share Triton's responses with other streams'.
    bundled: bool = False
    # False for a direct caller, who has no postprocess behind it.
    acknowledged: bool = True
    # What was last heard of its client: that it has left, or has fallen behind.
    left: bool = False
    paused: bool = False

    def send(self, frame: Frame) -> None: ...

    def end(self, frame: Frame | None, error: WeirError | None) -> None: ...

    def cancelled(self) -> bool:
        """Brings `left` up to date, which may be slow."""
        return self.left

    def lag(self, now: float) -> float:
        """By how many seconds its reader is overdue."""
        return 0.0


class PlainSink(Sink):
    def __init__(self, responder: TritonResponder, acknowledged: bool) -> None:
        self._responder, self.acknowledged = responder, acknowledged

    def send(self, frame: Frame) -> None:
        self._responder.send(json_tensor("frame", frame))
        # Through the ensemble, postprocess sees the cancel. Asking Triton here costs a round trip.
        if not (frame.header or (self.acknowledged and frame.chunks)):
            self.cancelled()

    def end(self, frame: Frame | None, error: WeirError | None) -> None:
        if not error:
            self._responder.finish(json_tensor("frame", frame) if frame else None)
            return
        if frame and self.acknowledged:
            self._responder.send(json_tensor("frame", frame))
        self._responder.fail(error)

    def cancelled(self) -> bool:
        self.left = self._responder.cancelled()
        return self.left
