import msgspec
import pytest
from typer.testing import CliRunner

from harness.servers import free_ports
from tests.client.samples import CHAT_TOOLS, HELLO, THOUGHT, TWO_CALLS
from weir_cli.main import app
from weir_formats.parser_config import ParserConfig
from weir_protocol.dump import DumpRecord
from weir_protocol.options import read_options
from weir_protocol.request import Request


def weir(*arguments, **keywords):
    return CliRunner().invoke(app, list(map(str, arguments)), **keywords)


def line(output, messages=HELLO, finish_reason="tool_calls"):
    request = Request(messages=messages, options=read_options({"tools": CHAT_TOOLS}))
    fields = {"version": 1, "index": 0, "token_ids": [], "ending": "eos", "guard": None}
    record = DumpRecord(
        request=request, parser_config=ParserConfig(), output=output, finish_reason=finish_reason, **fields
    )
    return msgspec.json.encode(record).decode() + "\n"


@pytest.fixture
def replayed(server, tmp_path):
    def run(text, **keywords):
        (tmp_path / "dump.jsonl").write_bytes(text.encode())
        return weir("replay", tmp_path / "dump.jsonl", "--triton", server.grpc, **keywords)

    return run


def test_replay_shows_dim_reasoning_the_calls_and_a_changed_ending(replayed):
    result = replayed(line(TWO_CALLS) + line("No call."), color=True)
    dimmed = "".join(part.split("\x1b")[0] for part in result.output.split("\x1b[2m")[1:])
    assert (result.exit_code, dimmed) == (0, THOUGHT)
    text = replayed(line(TWO_CALLS) + line("No call.")).output
    assert all(
        part in text for part in ("gauge {", "Saône", "[tool_calls]", "[stop; the dump has tool_calls]")
    )


def test_a_models_text_is_neither_markup_nor_terminal_control(replayed):
    output = replayed(line("[bold]a[/] \x1b]0;title\x07 \x9b2J b\rc")).output
    assert r"[bold]a[/] \x1b]0;title\x07 \x9b2J b\rc" in output


def test_a_dump_saved_on_windows_replays_the_same(replayed):
    text = line(TWO_CALLS) + line("Fine.")
    assert replayed("\ufeff" + text.replace("\n", "\r\n\r\n")).output == replayed(text).output


@pytest.mark.parametrize(("text", "cause"), [("", "has no records"), (line("Fine.") + "{}", "line 2")])
def test_a_bad_dump_says_what_is_wrong(replayed, text, cause):
    result = replayed(text)
    assert (result.exit_code, cause in result.output) == (1, True)


def test_a_refused_record_does_not_stop_the_rest(replayed):
    result = replayed(line("Lost.", [{"role": "otter"}]) + line("Fine."))
    assert (result.exit_code, "messages[0].role" in result.output, "Fine." in result.output) == (
        1,
        True,
        True,
    )


def test_chat_remembers_earlier_turns_until_they_are_cleared(server, sdk):
    def reply(messages):
        return sdk.complete(messages, {"temperature": 0, "max_tokens": 4})[0].content

    first = reply(HELLO)
    second = reply([*HELLO, {"role": "assistant", "content": first}, *HELLO])
    flags = ["--triton", server.grpc, "--temperature", 0, "--max-tokens", 4]
    result = weir("chat", *flags, input="Hello\nHello\n/clear\nHello\n")
    assert result.output.split("\n[cut short: out of tokens]\n")[:3] == [first, second, first]


def test_chat_without_a_server_says_how_to_start_one():
    result = weir("chat", "--triton", f"127.0.0.1:{free_ports(1)[0]}")
    assert (result.exit_code, "weir serve" in result.output) == (1, True)
