"""The same request on each API, and its refusal."""

import pytest
from tritonclient.utils import InferenceServerException

from tests.ensemble.calls import infer
from weir import WeirError

KEYS = ("sk-first-5b1e", "sk-second-90cd")
LIMITS = {
    "max_body_bytes": 100_000,
    "max_json_values": 5000,
    "max_reply_bytes": 200_000,
    "max_messages": 6,
    "max_choices": 3,
    "max_prompts": 4,
    "max_stop_strings": 3,
    "max_stop_length": 20,
    "max_logit_bias": 3,
    "max_tools": 2,
    "max_schema_bytes": 400,
    "max_schema_depth": 6,
    "max_queue": 4,
    "max_sequences": 2,
    "max_model_len": 4096,
}
CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)


def said(text):
    return [{"role": "user", "content": text}]


def body(route, text="Hello", **fields):
    prompt = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}.get(route, {"messages": said(text)})
    return {"model": "tiny", "max_tokens": 1} | prompt | fields


def tools(route, schemas, **fields):
    named = [{"name": f"tool{at}", **fields} for at in range(len(schemas))]
    pairs = zip(named, schemas, strict=True)
    if route == MESSAGES:
        return [tool | {"input_schema": schema} for tool, schema in pairs]
    functions = [tool | {"parameters": schema} for tool, schema in pairs]
    return [{"type": "function"} | (one if route == RESPONSES else {"function": one}) for one in functions]


def answering(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def refusal(response, status):
    """The message, once the status and the API's own shape are checked."""
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    if response.request.url.path.startswith(MESSAGES):
        kinds = {401: "authentication_error", 413: "request_too_large", 429: "rate_limit_error"}
        assert (response.json()["type"], error["type"]) == (
            "error",
            kinds.get(status, "invalid_request_error"),
        )
    else:
        assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


def triton_refusal(server, model="chat", **arguments):
    with pytest.raises(InferenceServerException) as caught:
        infer(server, model, **arguments)
    return WeirError.read(caught.value.message())
