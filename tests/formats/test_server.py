"""A learned format on real Triton."""

import json

import pytest
from openai import OpenAI

from harness.dumps import read_records
from harness.servers import SMALL, start_server
from tests.formats.families import FAMILIES
from tests.formats.models import ASK, tool
from weir import Client

OUTPUT = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    ' to=functions.note<|channel|>commentary json<|message|>{"text": "é"}'
)


@pytest.fixture(scope="module")
def harmony(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    (template := folder / "harmony.jinja").write_text(FAMILIES["harmony"].template)
    flags = ["--chat-template", template, "--allow-replay", "--dump", folder / "dump.jsonl", *SMALL]
    with start_server("--model", tiny_model, *flags) as server:
        server.dump_file = folder / "dump.jsonl"
        yield server


def ask(server, **fields):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    with client.chat.completions.stream(model=server.model, messages=ASK, **fields) as stream:
        return stream.get_final_completion().choices[0]


def test_the_log_names_the_format(harmony):
    assert "chat format: json_arguments calls after to=functions." in harmony.log


def test_random_weights_make_a_required_call_that_fits(harmony):
    tools = [tool(strict=True, unit={"enum": ["m", "ft"]})]
    tools[0]["function"]["parameters"]["additionalProperties"] = False
    choice = ask(
        harmony,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning_effort="none",
        seed=1,
    )
    assert json.loads(choice.message.tool_calls[0].function.arguments) in ({"unit": "m"}, {"unit": "ft"})
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_its_dump_replays_on_a_server_with_another_format(harmony, server):
    ask(harmony, tools=[tool()], extra_body={"replay": {"text": OUTPUT}})
    [request] = [
        record.replay_request() for record in read_records(harmony.dump_file) if record.output == OUTPUT
    ][:1]
    with Client(server.grpc) as client:
        [reply] = client.complete(request.messages, request.options)
    assert (reply.reasoning, reply.content, reply.calls[0].arguments) == ("Hm.", "", '{"text": "é"}')
