"""An incident, from the dump that records it to the replay that shows it."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from harness.dumps import read_records
from harness.servers import WEIR, free_ports
from tests.cli.commands.test_commands import line, weir
from tests.client.samples import HELLO
from tests.release.test_dump import HERE
from weir_decoder.backends.scripted import ScriptedBackend
from weir_offline.loading import offline_decoder
from weir_postprocess.service.dump import Dump
from weir_postprocess.service.request_state import RequestState
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

START, AGAIN = (
    "Here is the route.",
    " Then we walk down to the harbour and look at the boats for a little while.",
)
LOOPS = [START + AGAIN * 9, " Go up the hill again." * 20, " Sit by the well again." * 20]
LONG_LOOP = START + AGAIN * 520
LIST = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "string"}}}}
# What the model writes, going on with the next text after each rollback, and the request's options.
INCIDENTS = {
    "fine": (["Fine."], {}),
    "mended": (["<think>Hm.</think>Où est<tool_response>"], {}),
    "recovered": ([LOOPS[0], " At last we rest."], {"guards": "eager"}),
    "cut": (LOOPS, {"guards": "eager"}),
    "safe": ([LONG_LOOP], {}),
    "json": (['["' + LONG_LOOP], {"response_format": LIST}),
}


@pytest.fixture(scope="module")
def dump(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("incidents") / "dump.jsonl"
    decoder = offline_decoder(read_settings({"model": str(tiny_model)}))
    for name, (texts, options) in INCIDENTS.items():
        request = Request(messages=HELLO, options=read_options(options), request_id=name)
        header, [choice] = decoder.prepare(request, name, dumped=True)
        state, backend = RequestState("", header, True, Dump(str(path)), False), ScriptedBackend()
        backend.add([choice])
        for rollbacks, text in enumerate(texts):
            for token in [*decoder.vocabulary.encode(text), decoder.vocabulary.main_eos]:
                if not state.finished and len(choice.turn.rolled_back) == rollbacks:
                    backend.scripts[choice].write([token])
                    for _, chunk in backend.step():
                        state.feed(chunk)
    return path


def names_in(result):
    return re.findall(r"^Record \d+ (\S+)$", result.output, re.MULTILINE)


def test_a_loop_replays_on_a_server(dump, server):
    output = weir("replay", dump, "--triton", server.grpc, "--request-id", "cut").output
    assert "finds that loop too]\n[length, guard content_loop]\n\nSummary" in output


def test_every_loop_replays_with_no_server_whether_it_was_cut_or_rolled_back(dump):
    result = weir("replay", dump, "--offline", "--triton", f"127.0.0.1:{free_ports(1)[0]}")
    assert (result.exit_code, names_in(result)) == (0, list(INCIDENTS)), result.output
    assert result.output.count("[length, guard content_loop]") == 3
    assert result.output.count("the replay finds that loop too") == 3
    assert not re.search("the dump has|The replay gives|in the replay", result.output)


def test_the_record_has_every_token_that_the_model_wrote(dump):
    [record] = [record for record in read_records(dump) if record.request.request_id == "cut"]
    assert [run.fate for run in record.unsent] == ["rolled_back", "rolled_back", "withheld"]
    for (run, text), written in zip(record.attempts(), LOOPS, strict=True):
        assert run.text in written
        assert text == record.output[: run.offset] + run.text
    assert (record.output, record.unsent[0].text.startswith(AGAIN)) == (record.reply.content, True)


def test_each_intervention_is_marked_where_it_happened(dump):
    output = weir("replay", dump, "--offline", "--request-id", "recovered", "--prompt").output
    marks = "«rollback content_loop»«overruled content_loop»"
    assert re.search(rf"{START}{AGAIN}«rolled back: {AGAIN}.*»{marks} At last we rest.\n", output)
    assert f"--- The client got\ncontent: {START}{AGAIN} At last we rest.\n" in output
    assert "<|im_start|>user\nHello<|im_end|>" in output


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--request-id fine --request-id chatcmpl-cut", ["fine", "cut"]),
        ("--guard tool_response", ["mended"]),
        ("--guard any --request-id fine --request-id recovered", ["recovered"]),
    ],
)
def test_records_are_picked_by_id_and_guard(dump, server, flags, names):
    assert names_in(weir("replay", dump, "--triton", server.grpc, *flags.split())) == names


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--offline --request-id nobody", "has no records that match"),
        ("--offline --guard loops", "'loops' is not one of any, tool_response"),
        ("--model ./nowhere", "give --model"),
        ("--chat-template a.jinja", "only with --offline"),
    ],
)
def test_bad_flags_are_explained(dump, flags, cause):
    result = weir("replay", dump, *flags.split())
    assert (result.exit_code, cause in result.output) == (1, True)


def test_a_torn_last_line_is_skipped_with_a_note(dump, server, tmp_path):
    first, second, *_ = dump.read_bytes().splitlines(keepends=True)
    (torn := tmp_path / "torn.jsonl").write_bytes(first + second[:-40])
    result = weir("replay", torn, "--triton", server.grpc)
    assert (result.exit_code, names_in(result)) == (0, ["fine"])
    assert "line 2: the record is cut off; skipped" in result.output


def test_a_dump_in_utf16_says_so(dump, tmp_path):
    (saved := tmp_path / "saved.jsonl").write_text(dump.read_text(), "utf-16")
    assert "is in UTF-16" in weir("replay", saved, "--offline").output


def test_a_version_1_record_replays_at_the_level_eager_with_the_replays_marks(tiny_model, server, tmp_path):
    released = json.loads((HERE / "dump-v1.jsonl").read_text().splitlines()[0])
    (old := tmp_path / "old.jsonl").write_text(json.dumps(released | {"output": START + AGAIN * 9}))
    for where in (["--triton", server.grpc], ["--model", tiny_model]):
        output = weir("replay", old, *where).output
        assert "[length, guard content_loop; the dump has stop]" in output
        assert f"{START}{AGAIN}«guard_stop content_loop»{AGAIN}" in output
    assert "--model: is needed" in weir("replay", old, "--offline").output


def test_a_wide_terminal_gets_the_output_beside_the_reply_and_no_control_codes(server, tmp_path):
    (file := tmp_path / "dump.jsonl").write_text(line("<think>Hm.</think>[bold]a \x1b]0;title\x07"))
    ours, theirs = pty.openpty()
    command = [WEIR, "replay", file, "--triton", server.grpc]
    subprocess.run(command, stdout=theirs, env=os.environ | {"COLUMNS": "120"}, check=True)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while data := terminal.read(4096):
            screen += data
    assert re.search(r"</think>\[bold\]a \\x1b\]0;title\\x07 .*reasoning: ", screen.decode())
