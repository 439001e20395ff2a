"""`weir parse` and `weir inspect`."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from harness.servers import WEIR
from tests.formats.families import FAMILIES
from tests.formats.models import ASK, folder_for, tool
from tests.formats.test_learning import UNREADABLE
from weir_cli.main import app

HARMONY = FAMILIES["harmony"].template
CALL = ' to=functions.note<|channel|>commentary json<|message|>{"text": "é"}<|call|>'


def weir(*arguments, **keywords):
    return CliRunner().invoke(app, list(map(str, arguments)), **keywords)


def line(output, **request):
    return json.dumps(
        {"request": {"messages": ASK, **request}, "output": output}, ensure_ascii=False
    ).encode()


def parsed(*lines, flags=()):
    result = weir("parse", "--model", folder_for(HARMONY), *flags, input=b"\r\n".join(lines))
    assert result.exit_code == 0, result.output
    return [json.loads(each) for each in result.stdout.splitlines()]


def test_the_docs_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text()
    [example] = re.findall(r"```sh\n(echo.*?)```", page, re.DOTALL)
    reply = json.loads(subprocess.check_output(["sh", "-c", example.replace("weir", str(WEIR))]))
    assert (reply["message"]["reasoning_content"], reply["message"]["content"]) == ("Easy.", "Hello.")
    assert (reply["finish_reason"], reply["guard"], reply["masked"]) == ("stop", None, False)
    assert reply["prompt"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_a_bad_line_gets_an_error_and_the_next_is_read():
    good = line(CALL, tools=[tool()], stop=None)
    *errors, last = parsed(
        b"\xef\xbb\xbf{",
        b"",
        b"\xff",
        b"[]",
        b'{"request": {}, "output": ""}',
        line("", temperature=-1),
        good,
    )
    causes = ["not JSON", "not JSON", "object", "messages", "temperature"]
    assert [cause in error["error"] for cause, error in zip(causes, errors, strict=True)] == [True] * 5
    assert last["message"]["tool_calls"][0]["function"] == {"name": "note", "arguments": '{"text": "é"}'}


def test_a_forbidden_token_is_named_and_the_output_is_still_read():
    [reply] = parsed(line(CALL, tools=[tool("nose")]))
    assert re.fullmatch(
        r"token \d+, '<\|message\|>', is taken back after 'functions\.note.*'", reply["masked"]
    )
    assert reply["message"]["tool_calls"][0]["function"]["name"] == "note"


def test_a_template_file_replaces_the_models(tmp_path):
    (file := tmp_path / "other.jinja").write_text(FAMILIES["olmo"].template)
    [reply] = parsed(
        line("<function_calls>note()</function_calls>", tools=[tool()]), flags=["--chat-template", file]
    )
    assert reply["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("command", [["parse", "--model"], ["inspect"]])
def test_a_folder_with_no_tokenizer_is_named(command, tmp_path):
    result = weir(*command, tmp_path, input="")
    assert result.exit_code == 1
    assert f"tokenizer of {tmp_path}" in result.stderr


def test_inspect_shows_the_format_what_is_dropped_and_why_weights_cannot_be_served():
    text = weir("inspect", folder_for(HARMONY)).stdout
    assert "<|end|><|start|>assistant to=functions.get_weather<|channel|>" in text
    assert "reasoning_effort takes low, medium, high" in text
    assert "a second call in one message" in text
    assert "has no config.json" in text


def test_inspect_says_that_a_model_can_be_served(tiny_model):
    assert "Weir can serve this architecture (llama)" in weir("inspect", tiny_model).stdout


def test_inspect_says_why_calls_cannot_be_read():
    assert "do not parse back" in weir("inspect", folder_for(UNREADABLE.template)).stdout


def test_what_inspect_prints_as_json_is_a_format_file(tmp_path):
    (file := tmp_path / "format.json").write_text(
        weir("inspect", folder_for(HARMONY), "--json").stdout.replace("functions.", "tools.")
    )
    [reply] = parsed(
        line(CALL.replace("functions.", "tools."), tools=[tool()]), flags=["--chat-format", file]
    )
    assert (reply["finish_reason"], reply["masked"]) == ("tool_calls", False)
