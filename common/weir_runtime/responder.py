"""Sends responses to the caller of a Triton request."""

from types import ModuleType
from typing import Any

from weir_protocol.errors import Code, WeirError
from weir_protocol.tensors import Tensors

# The name of Triton's error code for each of ours.
_TRITON_CODES: dict[Code, str] = {
    "invalid_request": "INVALID_ARG",
    "context_length_exceeded": "INVALID_ARG",
    "too_large": "INVALID_ARG",
    "overloaded": "UNAVAILABLE",
    "rate_limit_exceeded": "UNAVAILABLE",
    "timeout": "UNAVAILABLE",
    "unavailable": "UNAVAILABLE",
    "server_error": "INTERNAL",
}


class TritonResponder:
    """Sends responses for one request. The last call must be exactly one `finish` or `fail`."""

    def __init__(self, backend: ModuleType, request: Any) -> None:
        """An adapter passes in the backend's module, which only it can import."""
        self._backend = backend
        self._sender = request.get_response_sender()

    def send(self, outputs: Tensors) -> None:
        try:
            self._sender.send(self._response(outputs))
        except self._backend.TritonModelException as fault:
            error = WeirError.read(str(fault))
            raise (error if error.code == "overloaded" else fault) from None

    def finish(self, outputs: Tensors | None = None) -> None:
        self._end(self._response(outputs) if outputs else None)

    def fail(self, error: WeirError) -> None:
        kind = self._backend.TritonError
        written = kind(error.written(), getattr(kind, _TRITON_CODES[error.code]))
        self._end(self._backend.InferenceResponse(error=written))

    def cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def _response(self, outputs: Tensors) -> Any:
        return self._backend.InferenceResponse([self._backend.Tensor(*output) for output in outputs.items()])

    def _end(self, response: Any) -> None:
        self._sender.send(response, self._backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
