"""A Triton request's tensors and parameters, read as a `Request`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from weir_protocol.errors import WeirError, checked, parse_json
from weir_protocol.options import read_options
from weir_protocol.request import Request

_PROMPTS = ("text_input", "messages", "input_ids")
# A request parameter is a scalar, so these options come as JSON in a string.
_STRUCTURED = (
    "chat_template_kwargs",
    "logit_bias",
    "repetition_detection",
    "replay",
    "response_format",
    "stop_token_ids",
    "tool_choice",
    "tools",
)
# Triton's vLLM backend acts on these, so to ignore one would answer another question.
_REFUSED = ("guided_decoding", "image", "lora_name", "structured_outputs", "use_beam_search")


class Call(NamedTuple):
    """A Triton request, copied so that it outlives `execute`."""

    inputs: Mapping[str, list[Any]]
    # A JSON object.
    parameters: str
    request_id: str
    # The outputs asked for.
    outputs: frozenset[str]


def read_request(call: Call) -> Request:
    prompts = [name for name in _PROMPTS if name in call.inputs]
    if len(prompts) != 1:
        given = " and ".join(prompts) or "none"
        raise WeirError(f"give exactly one of text_input, messages and input_ids, not {given}", "messages")
    fields = _fields(call)
    return Request(
        messages=_json(call, "messages", list) if "messages" in prompts else None,
        text=_text(call.inputs["text_input"][0]) if "text_input" in prompts else None,
        token_ids=call.inputs.get("input_ids"),
        options=read_options(_vllm_options(fields, raw="messages" not in prompts) | fields),
        stream=_flag(fields, "stream"),
        request_id=call.request_id,
    )


def _fields(call: Call) -> dict[str, Any]:
    """Request parameters, then `sampling_parameters`, then the boolean tensors; the later wins."""
    fields: dict[str, Any] = checked(parse_json(call.parameters, "parameters"), dict, "parameters")
    # One stop string may well start with a bracket, so only a whole JSON list of strings counts as several.
    if isinstance(stop := fields.get("stop"), str):
        with suppress(msgspec.DecodeError):
            fields["stop"] = msgspec.json.decode(stop, type=list[str]) or stop
    if "sampling_parameters" in call.inputs:
        fields |= _json(call, "sampling_parameters", dict)
    fields |= {
        name: values[0] for name, values in call.inputs.items() if values and isinstance(values[0], bool)
    }
    for name in _STRUCTURED:
        if isinstance(value := fields.get(name), str) and value.lstrip().startswith(("{", "[")):
            fields[name] = parse_json(value, name)
    for name in _REFUSED:
        if fields.get(name):
            raise WeirError("is not supported", name)
    return {name: value for name, value in fields.items() if value is not None}


def _vllm_options(fields: Mapping[str, Any], raw: bool) -> dict[str, object]:
    """What the flags of Triton's vLLM backend ask for, as options."""
    options: dict[str, object] = {}
    if raw and not _flag(fields, "exclude_input_in_output", default=True):
        options["echo"] = True
    if _flag(fields, "return_logprobs") or _flag(fields, "return_cumulative_logprob"):
        options["logprobs"] = 0
    if _flag(fields, "return_num_output_tokens"):
        options["return_token_ids"] = True
    return options


def _flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    return checked(fields.get(name, default), bool, name)


def _json(call: Call, name: str, kind: type[Any]) -> Any:
    return checked(parse_json(call.inputs[name][0], name), kind, name)


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise WeirError(f"not valid UTF-8 at byte {error.start}", "text_input") from None
