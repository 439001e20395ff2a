"""The tensors of the three Triton models, and what the adapters hand to the code behind them."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from weir_protocol.errors import Code, WeirError

# Triton's type names, by tensor.
CHAT_INPUTS = {
    "text_input": "STRING",
    "messages": "STRING",
    "input_ids": "INT32",
    "sampling_parameters": "STRING",
    "stream": "BOOL",
    # The rest are those of Triton's vLLM backend.
    "exclude_input_in_output": "BOOL",
    "return_finish_reason": "BOOL",
    "return_logprobs": "BOOL",
    "return_cumulative_logprob": "BOOL",
    "return_num_input_tokens": "BOOL",
    "return_num_output_tokens": "BOOL",
}
CHAT_OUTPUTS = {
    "text_output": "STRING",
    "reasoning_output": "STRING",
    "tool_calls": "STRING",
    "finish_reason": "STRING",
    "stop_reason": "STRING",
    "guard": "STRING",
    "index": "UINT32",
    "usage": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
    "token_ids": "INT32",
    "logprobs": "STRING",
    "prompt_logprobs": "STRING",
    "cumulative_logprob": "FP32",
    "delta": "STRING",
}
DECODER_INPUTS = {**CHAT_INPUTS, "query": "STRING", "control": "STRING"}
DECODER_OUTPUTS = {"frame": "STRING", "answer": "STRING"}

# A request parameter. An ensemble does not tell its steps which outputs the client asked for.
DELTA_ONLY = "delta_only"
# A request parameter, by which the shim keeps a request to one line of the log: its own.
LOGGED_BY_CALLER = "logged_by_caller"

# The name of Triton's error code for each of ours.
_TRITON_CODES: dict[Code, str] = {
    "invalid_request": "INVALID_ARG",
    "context_length_exceeded": "INVALID_ARG",
    "too_large": "INVALID_ARG",
    "overloaded": "UNAVAILABLE",
    "timeout": "UNAVAILABLE",
    "unavailable": "UNAVAILABLE",
    "server_error": "INTERNAL",
}

Tensors = Mapping[str, NDArray[Any]]


def strings(*values: bytes) -> NDArray[np.object_]:
    """A string tensor. `np.bytes_` would lose trailing zeros."""
    return np.array(values, dtype=np.object_)


class Responder(Protocol):
    """The way back to one request's caller. It ends with one `finish` or one `fail`."""

    def send(self, outputs: Tensors) -> None: ...

    def finish(self, outputs: Tensors | None = None) -> None: ...

    def fail(self, error: WeirError) -> None: ...

    def cancelled(self) -> bool: ...


class TritonResponder:
    """A `Responder` on Triton. An adapter passes in the backend's module, which only it can import."""

    def __init__(self, backend: ModuleType, request: Any) -> None:
        self._backend = backend
        self._sender = request.get_response_sender()

    def send(self, outputs: Tensors) -> None:
        self._sender.send(self._response(outputs))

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
