"""The judges of `make bench-calls`, on replies whose worth is known."""

import json
import tomllib
from pathlib import Path

import pytest

from bench.calls import files
from bench.calls.arms import Run
from bench.calls.report import report
from bench.calls.verdict import judge

QUESTIONS = {question.id: question for question in files.questions("tune", 40)}
REGEX = QUESTIONS["file_tune_2_write_file"]
GOOD = {"path": "find.py", "content": 'import re\nre.search(r"\\bgarden\\b", text)'}


def reply(arguments, name="write_file", finish_reason="tool_calls", interventions=()):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    choice = {
        "message": {"content": None, "tool_calls": [{"function": {"name": name, "arguments": text}}]},
        "finish_reason": finish_reason,
        "interventions": [{"name": each, "detail": ""} for each in interventions],
        "token_ids": list(text.encode()),
    }
    return {"choices": [choice], "prompt_token_ids": []}


@pytest.mark.parametrize(
    ("given", "right", "fault", "reported"),
    [
        (reply(GOOD), True, "", False),
        (reply(GOOD | {"content": GOOD["content"].replace("\\b", "\b")}), False, "", False),
        (reply(GOOD | {"path": "other.py"}), False, "", False),
        (reply(GOOD | {"mode": "w"}), False, "additionalProperties", False),
        (reply({"path": "find.py"}, interventions=["call_invalid"]), False, "required", True),
        (reply(GOOD, name="write"), False, "unknown tool", False),
        (reply('{"path": "fi', finish_reason="length"), False, "not JSON", True),
        (reply('{"path": NaN}'), False, "not JSON", False),
    ],
)
def test_a_reply_is_judged(given, right, fault, reported):
    verdict = judge(REGEX, given)
    assert (verdict.right, verdict.fault, verdict.reported) == (right, fault, reported)


def test_a_dictated_file_must_come_back_whole():
    is_right = QUESTIONS["file_tune_9_write_file"].is_right
    contents = "garden\napples\npears\n", "garden\napples", "garden\\napples\\npears"
    written = [is_right([("write_file", {"path": "list.txt", "content": each})]) for each in contents]
    assert written == [True, False, False]


def test_the_splits_share_no_file():
    tune, test = tomllib.loads(Path(files.__file__).with_suffix(".toml").read_text("utf-8")).values()
    assert not [file for file in tune if file in test]
    assert len({str(question.body()) for question in files.questions("test", 100)}) == 100


def test_the_report_names_what_strict_spoiled_and_what_weir_changed(capsys):
    bad = reply({"path": "find.py"}, interventions=["overruled"])
    arms = {"vllm": reply(GOOD), "weir": reply(GOOD), "strict": bad, "front": bad}
    report([REGEX], {arm: Run("", {"files": 2}, {REGEX.id: given}) for arm, given in arms.items()})
    printed = capsys.readouterr().out
    assert (
        "| all: 1 | Weir | 1 | 0 | 0 | 0 | 0 | 2 |\n| all: 1 | Weir, strict | 0 | 1 | 1 | 0 | 0 | 2 |"
        in printed
    )
    for title in "strict made wrong", "Weir on vLLM changed":
        assert f"{title}: 1\n  {REGEX.id}: other tokens; overruled\n" in printed
