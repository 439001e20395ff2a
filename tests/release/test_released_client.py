"""The release's SDK and shim, each in a process of its own, work with today's Triton."""

import json
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.release.released import ROOT, unpack
from tests.release.turns import CALLS, QUESTION, TOOLS, says
from tests.servers import free_ports, wait_for
from weir import Client

# `weir`, which first says where its code is.
WEIR = (
    "import weir.cli, weir_protocol; print(weir.__file__, weir_protocol.__file__, sep='\\n'); weir.cli.app()"
)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return tmp_path_factory.mktemp("released")


@pytest.fixture(scope="module")
def python(checkout):
    return unpack(checkout)


def assert_released(files, checkout):
    assert all(Path(file).is_relative_to(checkout) for file in files), files


@pytest.fixture(scope="module")
def printed(server, checkout, python):
    command = [python, "-m", "tests.release.sdk_program", server.grpc]
    printed = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=120))
    assert_released(printed["files"], checkout)
    return printed


@pytest.fixture(params=["Client", "AsyncClient"])
def seen(request, printed):
    return printed[request.param]


def test_it_learns_about_the_server(seen):
    assert seen["ready"] is True
    assert (seen["info"]["names"], seen["info"]["dialect"]) == (["tiny", "*"], "hermes")


def test_it_tokenizes_as_todays_client_does(seen, server):
    with Client(server.grpc) as client:
        today = client.tokenize(QUESTION)
    assert (seen["tokenize"]["prompt"], seen["tokenize"]["tokens"]) == (today.prompt, today.tokens)


def test_it_streams_and_completes(seen):
    assert [choice.get("index", 0) for choice in seen["complete"]] == [0, 1]
    for reply in (seen["stream"], *seen["complete"]):
        assert (reply["reasoning"], reply["content"]) == ("It rained.", "Quite high.")
        assert reply["finish_reason"] == "stop"
        assert reply["usage"]["prompt_tokens"] == len(seen["tokenize"]["tokens"])


def test_it_gets_calls(seen):
    for reply in (seen["streamed_calls"], seen["whole_calls"]):
        [call] = reply["calls"]
        assert (call["name"], json.loads(call["arguments"])) == ("gauge", {"river": "Saône"})
        assert reply["finish_reason"] == "tool_calls"


def test_it_gets_sampled_tokens_with_logprobs(seen):
    reply = seen["sampled"]
    assert [entry["id"] for entry in reply["logprobs"]] == reply["token_ids"]
    assert [len(entry["top"]) for entry in reply["logprobs"]] == [2, 2, 2]
    assert reply["finish_reason"] == "length"


def test_it_is_told_of_a_guard(seen):
    assert (seen["guard"]["content"], seen["guard"]["guard"]) == ("Checking.", "tool_response")


def test_it_reads_the_servers_error(seen):
    assert seen["error"]["code"] == "context_length_exceeded"
    assert str(seen["info"]["max_model_len"]) in seen["error"]["message"]


@pytest.fixture(scope="module")
def shim(server, checkout, python):
    [port] = free_ports(1)
    command = [python, "-u", "-c", WEIR, "shim", "--triton", server.grpc, "--port", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        try:
            assert_released([process.stdout.readline().strip() for _ in range(2)], checkout)
            wait_for(lambda: process.poll() is not None or healthy(http), seconds=60, every=0.1)
            yield http
        finally:
            process.kill()


def healthy(http):
    try:
        return http.get("/health").is_success
    except httpx.ConnectError:
        return False


def post(shim, path, **body):
    return shim.post(path, json={"model": "tiny", "messages": QUESTION, **body})


def test_its_shim_lists_the_model(shim):
    assert [model["id"] for model in shim.get("/v1/models").json()["data"]] == ["tiny"]


def test_its_shim_makes_a_call(shim):
    [choice] = post(shim, "/v1/chat/completions", **says(CALLS["hermes"], tools=TOOLS)).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "gauge")
    assert json.loads(call["function"]["arguments"]) == {"river": "Saône"}


def test_its_shim_streams(shim):
    reply = post(shim, "/v1/chat/completions", stream=True, **says("Quite high."))
    *chunks, last = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: ")]
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    assert ("".join(delta.get("content") or "" for delta in deltas), last) == ("Quite high.", "[DONE]")


def test_its_shim_answers_in_anthropics_form(shim):
    reply = post(shim, "/v1/messages", max_tokens=64, **says("Quite high.")).json()
    assert (reply["content"][-1]["text"], reply["stop_reason"]) == ("Quite high.", "end_turn")


def test_its_shim_passes_on_the_servers_error(shim):
    reply = post(shim, "/v1/chat/completions", messages=[{"role": "user", "content": "river " * 9000}])
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
