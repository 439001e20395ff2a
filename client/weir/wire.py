"""Builds and parses Triton's gRPC messages directly, because tritonclient's wrappers are slow."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import grpc
import msgspec
import numpy as np
from tritonclient.grpc import service_pb2

from weir_protocol.carriers import CARRIER, Update
from weir_protocol.deltas import Delta
from weir_protocol.errors import WeirError, checked
from weir_protocol.frames import Frame
from weir_protocol.keys import KEY_PARAMETER, Key
from weir_protocol.options import Count, Options, read_options
from weir_protocol.tensors import CHAT, DECODER, DELTA_ONLY, POSTPROCESS

# Raw text, token ids, or messages in OpenAI's chat form.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
AnyOptions: TypeAlias = Options | Mapping[str, object] | None
# The generated protobuf classes have no types.
Message: TypeAlias = Any

CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's default backoff grows to two minutes, so a server that has come up could go unnoticed that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    # Triton disconnects a client that pings more often. The timeout also drops a connection whose data is
    # never acknowledged.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 30_000),
)

# What Triton itself says while it starts or stops, or when a model's process is gone.
_NOT_SERVING = re.compile("Server is stopping|Server not ready|unknown model|[Ss]tub process")

_LENGTH_BYTES = 4
decode_deltas = msgspec.json.Decoder(list[Delta]).decode


class NotServing(WeirError):
    """Triton is reachable but cannot run the models, so its open streams will not finish."""


class Ensemble:
    """Weir's ensemble on one Triton. Its config says what the other two models are called."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.ready_request: Message = service_pb2.ModelReadyRequest(name=name)
        self.config_request: Message = service_pb2.ModelConfigRequest(name=name)

    def request(
        self, prompt: Prompt, options: AnyOptions, request_id: str, stream: bool
    ) -> "EnsembleRequest":
        return EnsembleRequest(prompt, options, stream=stream, request_id=request_id, model=self.name)

    def direct(self, request: Message, config_response: Message) -> None:
        """Point a request for `decoder` or `postprocess` at the model that has that role here."""
        for step in config_response.config.ensemble_scheduling.step:
            if "frame" in (step.output_map if request.model_name == DECODER else step.input_map):
                request.model_name = step.model_name
                return
        raise WeirError(f"Triton's model {self.name!r} is not a Weir ensemble", code="unavailable")

    def check_unread_config(self, error: grpc.RpcError, address: str) -> None:
        """Raises, unless Triton only keeps its configs secret and the shipped names may hold."""
        if self.name == CHAT and "restricted" in (error.details() or ""):
            return
        if "unknown model" in (error.details() or ""):
            advice = "if Weir's ensemble has another name, give that (--triton-model, or the client's model)"
            message = f"Triton at {address} is not serving: it has no model {self.name!r} ready; {advice}"
            raise NotServing(message, code="unavailable")
        raise failure(error, address)


class EnsembleRequest:
    """One request to the ensemble, and the reader of its responses."""

    def __init__(
        self, prompt: Prompt, options: AnyOptions, *, stream: bool, request_id: str, model: str = CHAT
    ) -> None:
        options = _as_options(options)
        self.request = _request(model, "delta", request_id)
        self.request.parameters[DELTA_ONLY].bool_param = True
        _add_prompt(self.request, prompt, options)
        _add(self.request, "stream", "BOOL", 1, bytes([stream]))
        self._unfinished = options.n

    def read(self, response: Message) -> list[Delta]:
        if (payload := payload_of(response)) is None:
            return []
        deltas = decode_deltas(payload)
        for delta in deltas:
            if delta.finish_reason:
                self._unfinished -= 1
        return deltas

    def check_finished(self) -> None:
        if self._unfinished:
            raise cut_short()


def cut_short() -> WeirError:
    return WeirError("Triton ended the stream before the reply was finished", code="server_error")


def query(
    question: str, prompt: Prompt | None = None, options: AnyOptions = None, key: Key | None = None
) -> Message:
    """A request such as `info` or `tokenize`, which the decoder answers without generating."""
    request = _request(DECODER, "answer", "")
    _add_text(request, "query", question.encode())
    if key and key.name:
        request.parameters[KEY_PARAMETER].string_param = msgspec.json.encode(key).decode()
    if prompt is not None:
        _add_prompt(request, prompt, _as_options(options))
    return request


def inputs_of(prompt: Prompt, options: Options) -> dict[str, bytes]:
    if isinstance(prompt, str):
        inputs = {"text_input": prompt.encode(errors="surrogatepass")}
    elif prompt and isinstance(prompt[0], int):
        inputs = {"input_ids": np.array(checked(prompt, list[Count], "input_ids"), "<i4").tobytes()}
    else:
        inputs = {"messages": _json(prompt, "messages")}
    return inputs | {"sampling_parameters": _json(options, "sampling_parameters")}


def carrier_request(model: str, update: Update) -> Message:
    request = _request(model, "delta", "")
    request.parameters[CARRIER].bool_param = True
    _add_text(request, "sampling_parameters", msgspec.msgpack.encode(update))
    return request


def probes() -> list[Message]:
    """One request per model process, because Triton reports a model as ready even if its process died."""
    frame = _request(POSTPROCESS, "delta", "")
    _add_text(frame, "frame", msgspec.json.encode(Frame("", 0, failed=True)))
    return [query("info"), frame]


def payload_of(response: Message) -> bytes | None:
    """The response's single string output, if it has one."""
    if response.error_message:
        error = WeirError.read(response.error_message)
        if error.code == "server_error" and _NOT_SERVING.search(error.message):
            raise NotServing(f"Triton is not serving: {error.message}", code="unavailable")
        raise error
    outputs = response.infer_response.raw_output_contents
    return outputs[0][_LENGTH_BYTES:] if outputs else None


def failure(error: grpc.RpcError, address: str) -> WeirError:
    # gRPC's asyncio client says INTERNAL when the connection goes while it writes.
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL):
        return WeirError(f"Triton at {address} is not serving: {error.details()}", code="unavailable")
    return WeirError.read(error.details() or error.code().name)


def _as_options(options: AnyOptions) -> Options:
    return options if isinstance(options, Options) else read_options(options or {})


def _request(model: str, output: str, request_id: str) -> Message:
    return service_pb2.ModelInferRequest(model_name=model, id=request_id, outputs=[{"name": output}])


def _add_prompt(request: Message, prompt: Prompt, options: Options) -> None:
    for name, data in inputs_of(prompt, options).items():
        if name == "input_ids":
            _add(request, name, "INT32", len(data) // 4, data)
        else:
            _add_text(request, name, data)


def _json(value: object, field: str) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise WeirError(f"cannot be written as JSON: {error}", field) from None


def _add_text(request: Message, name: str, text: bytes) -> None:
    _add(request, name, "BYTES", 1, len(text).to_bytes(_LENGTH_BYTES, "little") + text)


def _add(request: Message, name: str, datatype: str, length: int, data: bytes) -> None:
    request.inputs.add(name=name, datatype=datatype, shape=[length])
    request.raw_input_contents.append(data)
