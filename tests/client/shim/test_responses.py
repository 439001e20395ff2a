import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.client.samples import GAUGE, THOUGHT, TWO_CALLS, Level, call, events, replay, runs, strictly
from weir import Delta, Logprob
from weir.shim.api import ApiRequest, encode
from weir.shim.responses import translate
from weir.shim.responses.request import read_request
from weir_protocol.settings.limits import LimitSettings

TOOLS = [{"type": "function", **GAUGE}]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "regex", "definition": ".+"},
}
SLUICES = {"type": "namespace", "name": "sluices", "description": "The gates.", "tools": TOOLS}


@pytest.fixture(params=["blocking", "streamed"])
def respond(request, http):
    def run(**body):
        stream = request.param == "streamed"
        response = http.post(
            "/v1/responses", json={"model": "tiny", "input": "Hello", "stream": stream, **body}
        )
        if not stream:
            return strictly(Response, [response.json()])[0]
        found = strictly(ResponseStreamEvent, events(response))
        assert [event.sequence_number for event in found] == list(range(len(found)))
        assert [e.item for e in found if e.type == "response.output_item.done"] == found[-1].response.output
        assert found[-1].type == f"response.{found[-1].response.status}"
        return found[-1].response

    return run


def test_a_response_has_reasoning_a_message_and_calls(respond):
    response = respond(**replay(TWO_CALLS, tools=TOOLS))
    reasoning, _, *calls = response.output
    assert reasoning.content[0].text == reasoning.summary[0].text == THOUGHT
    assert (response.output_text, response.status, response.guard) == ("Checking.", "completed", None)
    assert [json.loads(item.arguments)["river"] for item in calls] == ["Saône", "Wye"]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_the_events_come_in_the_order_of_the_reference(oai):
    body = replay(f"<think>{THOUGHT}</think>Checking.{call('gauge', river='Wye')}")
    with oai.responses.stream(model="tiny", input="Hello", tools=TOOLS, extra_body=body) as stream:
        found = list(stream)
        final = stream.get_final_response()
    names = [event.type.removeprefix("response.") for event in found]
    assert runs([name for name in names if name != "reasoning_text.delta"]) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_summary_part.added"),
        *("reasoning_summary_text.delta", "reasoning_text.done", "content_part.done"),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    for kind in ("reasoning_text", "reasoning_summary_text"):
        assert "".join(event.delta for event in found if event.type == f"response.{kind}.delta") == THOUGHT
    snapshots = {event.type: event.snapshot for event in found if hasattr(event, "snapshot")}
    assert list(snapshots.values()) == [final.output_text, final.output[2].arguments]


def test_a_cut_response_is_incomplete_and_names_its_guard(respond):
    response = respond(**replay("<think>Hm.</think>One.<tool_response>Two."))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.status for item in response.output], response.guard) == (
        ["completed", "incomplete"],
        "tool_response",
    )


def test_weirs_own_fields_and_logprobs_work_here_too(respond):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "return_token_ids": True}
    response = respond(**replay("One two three four", max_output_tokens=2, top_k=3, **fields))
    entries = response.output[0].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [("One", 2), (" two", 2)]
    assert len(response.token_ids) == 2


def test_custom_and_namespaced_tools_come_back_as_they_were_declared(respond):
    text = call("patch", input='+ say "hi"\n') + call("sluices__gauge", river="Wye")
    cached_search = {"type": "web_search", "external_web_access": False}
    custom, inner = respond(**replay(text, tools=[PATCH, SLUICES, cached_search])).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '+ say "hi"\n')
    assert (inner.type, inner.namespace, inner.name) == ("function_call", "sluices", "gauge")


def test_a_format_holds_the_model_to_its_schema_beside_tools(oai):
    arguments = {"model": "tiny", "input": "Hello", "tools": TOOLS, "text_format": Level}
    response = oai.responses.parse(
        **arguments, tool_choice="none", max_output_tokens=8, extra_body={"seed": 1}
    )
    assert isinstance(response.output_parsed, Level)
    response = oai.responses.parse(**arguments, extra_body=replay(call("gauge", river="Wye")))
    assert [item.type for item in response.output] == ["function_call"]


def test_output_sent_back_becomes_one_turn_and_its_results(oai):
    first = oai.responses.create(model="tiny", input="Hello", tools=TOOLS, extra_body=replay(TWO_CALLS))
    ids = [item.call_id for item in first.output[2:]]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        *(item.model_dump() for item in first.output),
        {"type": "function_call_output", "call_id": ids[0], "output": "2.4 m"},
        {
            "type": "function_call_output",
            "call_id": ids[1],
            "output": [{"type": "input_text", "text": "dry"}],
        },
    ]
    system, user, turn, *results = read_request(
        {"instructions": "Be brief.", "input": items}, {}, LimitSettings()
    )[0]
    assert [system, user] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
    ]
    assert (turn["reasoning_content"], turn["content"]) == (THOUGHT, "Checking.")
    assert (
        [made["id"] for made in turn["tool_calls"]] == [result["tool_call_id"] for result in results] == ids
    )
    assert [result["content"] for result in results] == ["2.4 m", [{"type": "input_text", "text": "dry"}]]
    second = oai.responses.create(model="tiny", input=items, tools=TOOLS, extra_body=replay("Done."))
    assert second.output_text == "Done."


@pytest.mark.parametrize(
    ("choice", "names", "required"),
    [
        ({"type": "custom", "name": "patch"}, ["gauge", "patch"], True),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "gauge"}]},
            ["gauge"],
            False,
        ),
    ],
)
def test_tool_choice_picks_among_the_tools(choice, names, required):
    options = read_request(
        {"input": "Hello", "tools": [*TOOLS, PATCH], "tool_choice": choice}, {}, LimitSettings()
    )[1]
    assert ([tool.function.name for tool in options.tools], options.call_required) == (names, required)


def test_a_character_of_two_tokens_keeps_both_logprobs():
    encoder = translate(ApiRequest({"input": "Hello"}, "tiny", "id", {}, [])).encoder
    first, second = Logprob(1, b"\xc3", -1.0), Logprob(2, b"\xb4", -2.0)
    whole = encoder.whole(
        [Delta(logprobs=[first]), Delta(content="ô", logprobs=[second], finish_reason="stop")]
    )
    logprobs = json.loads(encode(whole))["output"][0]["content"][0]["logprobs"]
    assert [entry["bytes"] for entry in logprobs] == [[0xC3], [0xB4]]
