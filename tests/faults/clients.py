"""The clients that users have. Each yields as its reply comes, and raises what its library raises."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
from tritonclient.utils import InferenceServerException

from harness.servers import wait_for
from tests.ensemble.calls import calling
from tests.faults.rig import assert_idle, switched_on
from weir import Client

MESSAGES = [{"role": "user", "content": "A private question"}]
STEADY = {"temperature": 0, "ignore_eos": True, "guards": False}
ENDLESS = {**STEADY, "max_tokens": 8000}
ERRORS = (openai.APIError, anthropic.APIError, InferenceServerException)


def openai_stream(server, options, request_id="id", stream=True):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0) as client:
        reply = client.chat.completions.create(
            model=server.model,
            messages=MESSAGES,
            stream=stream,
            extra_body=options,
            extra_headers={"x-request-id": request_id},
        )
        yield from reply if stream else [reply]


def openai_whole(server, options, request_id="id"):
    return openai_stream(server, options, request_id, stream=False)


def anthropic_stream(server, options, request_id="id"):
    with anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0) as client:
        yield from client.messages.create(
            model=server.model,
            messages=MESSAGES,
            max_tokens=100,
            stream=True,
            extra_body=options,
            extra_headers={"x-request-id": request_id},
        )


def triton_grpc(server, options, request_id="id"):
    inputs = {"messages": MESSAGES, "sampling_parameters": {**options, "announce": True}, "stream": True}
    with calling(server, request_id=request_id, **inputs) as call:
        yield from call


def triton_http(server, options, request_id="id"):
    body = {"id": request_id, "messages": json.dumps(MESSAGES), "stream": True}
    body["sampling_parameters"] = json.dumps({**options, "announce": True})
    with httpx.stream("POST", f"{server.http}/v2/models/chat/generate_stream", json=body, timeout=120) as got:
        for line in filter(None, got.iter_lines()):
            if error := json.loads(line.removeprefix("data: ")).get("error"):
                raise InferenceServerException(error)
            yield line


STREAMS = [openai_stream, anthropic_stream, triton_grpc, triton_http]


def begun(reply):
    next(reply)
    return reply


def assert_fails(reply, message):
    with pytest.raises(ERRORS, match=message):
        list(reply)


def health(server):
    """None if the port is closed."""
    try:
        return httpx.get(f"{server.url}/health", timeout=30).status_code
    except httpx.TransportError:
        return None


def tokens(server, prompt, count):
    with Client(server.grpc) as client:
        deltas = client.stream(prompt, {**STEADY, "max_tokens": count, "return_token_ids": True})
        return [token for delta in deltas for token in delta.token_ids]


@contextmanager
def among_others(server):
    """Three streams run all through the block, and must come out as they do alone."""
    prompts, length = ["The river", "Once upon a time", "1, 2, 3,"], 600
    if not hasattr(server, "alone"):
        server.alone = [tokens(server, prompt, length) for prompt in prompts]
    assert_idle(server)
    with ThreadPoolExecutor() as pool:
        with switched_on(server, "slow"):
            others = [pool.submit(tokens, server, prompt, length) for prompt in prompts]
            wait_for(lambda: server.metric("weir_running_sequences") == len(prompts))
            yield
            assert not any(other.done() for other in others)
        assert [other.result() for other in others] == server.alone
    assert_idle(server)
    assert health(server) == 200
