"""What `weir replay` and `weir parse` make of dumps that a real server wrote."""

import json

import pytest

from tests.cli.commands.test_commands import weir
from tests.client.samples import CHAT_TOOLS, HELLO, call, replay
from tests.release.test_dump import VERSION_2, as_written
from weir import Client

THINKING = "<think>The river rose. It rained all night. The weir held. The town stayed dry. All is well."
CIRCLES = "<think>" + "The river rose, so it rained, so the river rose again. " * 40
STEERED = {
    "budget": replay(THINKING, thinking_token_budget=4),
    "no-budget-left": replay(THINKING, thinking_token_budget=0),
    "share": replay(THINKING * 3, max_tokens=30),
    "loop": replay(CIRCLES, guards="eager", reasoning_effort="high"),
    "no-answer": replay("<think>The river rose."),
    "json": replay(
        '["one", "two", "three"]',
        max_tokens=5,
        response_format={"type": "json_schema", "json_schema": {"schema": {"type": "array"}}},
    ),
}


@pytest.fixture(scope="module")
def steered(narrow_server):
    with Client(narrow_server.grpc) as client:
        for name, options in STEERED.items():
            client.complete(HELLO, options, request_id=f"steered-{name}")
    return {record["request"].get("request_id"): record for record in as_written(narrow_server.dump_file)}


@pytest.fixture
def replayed(narrow_server, tmp_path):
    def run(records, *flags):
        (file := tmp_path / "dump.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return weir("replay", file, "--triton", narrow_server.grpc, *flags)

    return run


@pytest.mark.parametrize("name", STEERED)
def test_what_weir_wrote_for_the_model_is_not_written_twice(steered, replayed, name):
    record = steered[f"steered-{name}"]
    assert {mark["name"] for mark in record["interventions"]} & {"thinking_closed", "json_closed"}
    [entry] = json.loads(replayed([record], "--json").stdout)["records"]
    assert entry["differences"] == [], entry
    assert "text_hidden" not in replayed([record]).output


def test_an_overruled_reply_is_no_difference_but_a_lost_mend_is(steered, replayed):
    def marked(name):
        return steered["steered-budget"] | {
            "interventions": [{"name": name, "token": 0, "detail": "x", "offset": 0}]
        }

    report = json.loads(replayed([marked("overruled"), marked("call_mended")], "--json").stdout)
    assert [entry["differences"] for entry in report["records"]] == [[], ["interventions"]]


def test_the_summary_counts_the_records_and_names_those_that_differ(steered, replayed):
    same = steered["steered-budget"]
    other = same | {"output": "Dry\x9b.", "finish_reason": "length", "interventions": []}
    refused = same | {"request": {"messages": [{"role": "otter"}]}}
    result = replayed([same, other, refused, {}])
    assert result.exit_code == 1
    assert result.stdout.partition("Summary\n")[2].splitlines() == [
        "  records: 3",
        "  the replay agrees: 1",
        "  the replay differs: 1 (record 2)",
        "  refused: 1 (record 3)",
        "  lines skipped: 1",
        "  finish reasons: stop 2, length 1",
        "  interventions: thinking_closed 2",
    ]
    printed = replayed([same, other, refused], "--json").stdout
    _, changed, failed = json.loads(printed)["records"]
    assert (changed["differences"], changed["replayed"]["content"]) == (["reply", "ending"], "Dry\x9b.")
    assert (failed["replayed"], "role" in failed["error"], "\x9b" in printed) == (None, True, False)


def test_parse_reads_a_records_tools_or_refuses_the_line(tiny_model, narrow_server):
    with Client(narrow_server.grpc) as client:
        client.complete(HELLO, replay(call("gauge", river="Wye"), tools=CHAT_TOOLS), request_id="to-parse")
    [record] = [
        each
        for each in as_written(narrow_server.dump_file)
        if each["request"].get("request_id") == "to-parse"
    ]
    stored = as_written(VERSION_2)
    abridged = next(each for each in stored if each["abridged"])
    raw = next(each for each in stored if "text" in each["request"])
    lines = "\n".join(map(json.dumps, [record, abridged, raw]))
    parsed, *refused = map(json.loads, weir("parse", "--model", tiny_model, input=lines).stdout.splitlines())
    assert parsed["message"]["tool_calls"][0]["function"] == {
        "name": "gauge",
        "arguments": '{"river": "Wye"}',
    }
    assert parsed["prompt"] == record["prompt"]
    assert ("abridged" in refused[0]["error"], "raw prompt" in refused[1]["error"]) == (True, True)
