import codecs
import os
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import pytest

from harness.dumps import read_records
from harness.servers import WEIR, wait_for
from tests.ensemble.calls import infer
from weir import Client, wire
from weir_postprocess.service import dump as dump_module
from weir_postprocess.service.dump import Dump, Trace, new_traces
from weir_protocol.dump import TornLine, read_numbered
from weir_protocol.errors import WeirError
from weir_protocol.frames import Ending, Frame, StreamHeader, TokenChunk
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings.stages import StageSettings

HELLO = [{"role": "user", "content": "Hello"}]


def test_each_choice_is_dumped_and_its_record_replays_to_the_same_answer(narrow_server):
    text = "<think>Hm.</think>Fine.<tool_response>"
    options = {"replay": {"text": text, "dialect": "glm47"}, "n": 2}
    (first,) = infer(narrow_server, messages=HELLO, sampling_parameters=options, request_id="dumped")
    records = [r for r in read_records(narrow_server.dump_file) if r.request.request_id == "dumped"]
    assert [(r.index, r.output, r.guard) for r in records] == [(i, text, "tool_response") for i in (0, 1)]
    assert narrow_server.dump_file.stat().st_mode & 0o077 == 0

    request = records[0].replay_request()
    options = msgspec.json.encode(request.options)
    (again,) = infer(narrow_server, messages=request.messages, sampling_parameters=options)
    for name in ("reasoning_output", "text_output", "guard"):
        assert again[name] == first[name][:1]


@pytest.fixture
def dump_file(tmp_path):
    header = StreamHeader(Request(text="Hi"), None, StageSettings(), 1)
    chunks = [TokenChunk(0, [7], [b"caf"]), TokenChunk(0, [8], [b"\xc3"], ending=Ending("max_tokens", 4))]
    Dump(str(tmp_path / "dump")).write(header, 0, Trace(chunks))
    return tmp_path / "dump"


def test_output_that_is_not_utf8_keeps_its_bytes(dump_file):
    (record,) = read_records(dump_file)
    assert (record.output, record.output_bytes, record.token_ids) == ("caf\ufffd", b"caf\xc3", [7, 8])
    assert record.replay_request().options.replay.end == "length"


def test_a_dump_saved_with_a_bom_crlf_and_blank_lines_reads_the_same(dump_file):
    clean = list(read_records(dump_file))
    dump_file.write_bytes(codecs.BOM_UTF8 + dump_file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert list(read_records(dump_file)) == clean


def test_a_record_of_another_version_is_refused_with_its_line(dump_file):
    line = dump_file.read_bytes()
    dump_file.write_bytes(line + line.replace(b'"version":2', b'"version":3'))
    with pytest.raises(WeirError, match=r"line 2: .*version"):
        list(read_records(dump_file))


def test_a_dump_file_that_cannot_be_written_stops_the_start(tmp_path):
    with pytest.raises(WeirError, match=r"dump: cannot write .*No such file"):
        Dump(str(tmp_path / "missing" / "dump"))


def test_a_record_has_the_time_the_model_the_prompt_the_level_and_the_reply(narrow_server):
    with Client(narrow_server.grpc) as client:
        client.complete(HELLO, {"replay": {"text": "<think>Hm.</think>Fine."}}, request_id="whole")
        prompt = client.tokenize(HELLO).prompt
    [record] = [r for r in read_records(narrow_server.dump_file) if r.request.request_id == "whole"]
    assert (record.version, record.model, record.prompt, record.guards) == (2, "modèle", prompt, "safe")
    assert record.checkpoint == str(narrow_server.dump_file.with_name("modèle"))
    assert (record.reply.reasoning, record.reply.content) == ("Hm.", "Fine.")
    assert timedelta(0) < datetime.now(UTC) - record.time < timedelta(minutes=1)


def test_without_a_dump_the_decoder_sends_nothing_for_one(server, narrow_server):
    def origin(server):
        request = wire.EnsembleRequest(HELLO, {"max_tokens": 1}, stream=True, request_id="").request
        request.model_name = "decoder"
        request.ClearField("outputs")
        with Client(server.grpc) as client:
            first, *_ = client._responses(request)
        return msgspec.json.decode(wire.payload_of(first), type=Frame).header.origin

    wait_for(lambda: origin(server) is None)
    assert "Hello" in origin(narrow_server).prompt


def test_a_line_torn_anywhere_is_skipped_and_the_next_record_starts_a_line_of_its_own(dump_file):
    line = dump_file.read_bytes()
    header = StreamHeader(Request(text="Hi"), None, StageSettings(), 1)
    for length in range(1, len(line) - 1):
        dump_file.write_bytes(line + line[:length])
        Dump(str(dump_file)).write(header, 5, Trace())
        skipped = []
        assert [(n, record.index) for n, record in read_numbered(dump_file, skipped.append)] == [
            (1, 0),
            (3, 5),
        ]
        assert [type(error) for error in skipped] == [TornLine], line[:length]


@pytest.fixture
def rotated(narrow_server):
    """The server's dump is moved away meanwhile."""
    file = narrow_server.dump_file
    kept = file.rename(file.with_name("kept"))
    yield file
    kept.rename(file)


def test_the_choices_of_a_request_store_its_tools_once_and_replaying_them_ends(narrow_server, rotated):
    tools = [{"type": "function", "function": {"name": "note", "description": "Takes a note. " * 500}}]
    with Client(narrow_server.grpc) as client:
        client.complete(HELLO, {"replay": {"text": "Fine."}, "n": 8, "tools": tools})
    first, *others = rotated.read_text().splitlines()
    assert "Takes a note" in first
    assert not any("Takes a note" in line for line in others)
    records = list(read_records(rotated))
    assert len(records) == 8
    assert all((r.request, r.prompt) == (records[0].request, records[0].prompt) for r in records)

    shown = subprocess.check_output([WEIR, "replay", rotated, "--triton", narrow_server.grpc], timeout=60)
    assert shown.count(b"Record ") == 8
    assert len(list(read_records(rotated))) == 16


def test_a_dump_that_blocks_holds_up_no_reply_and_catches_up(narrow_server, rotated):
    os.mkfifo(rotated)
    with Client(narrow_server.grpc) as client:
        for number in range(5):
            assert client.complete(HELLO, {"replay": {"text": f"Number {number}."}})[0].finish_reason
    with closing(read_records(rotated)) as records:
        assert [next(records).output for _ in range(5)] == [f"Number {number}." for number in range(5)]


def large_header(choices):
    request = Request(text="word " * 1000, options=Options(n=choices))
    return StreamHeader(request, None, StageSettings(), 1, sent=msgspec.Raw(msgspec.json.encode(request)))


@pytest.mark.parametrize(
    "rotate", [Path.unlink, lambda file: file.write_bytes(b"")], ids=["moved", "emptied"]
)
def test_a_rotation_between_two_choices_leaves_a_file_that_reads_alone(tmp_path, rotate):
    dump, header, traces = Dump(str(file := tmp_path / "dump")), large_header(3), new_traces(3)
    dump.write(header, 0, traces[0])
    dump.close()
    rotate(file)
    for index in (1, 2):
        dump.write(header, index, traces[index])
    dump.close()
    assert [(r.index, r.request) for r in read_records(file)] == [(i, header.request) for i in (1, 2)]
    file.write_text(file.read_text().splitlines()[1])
    with pytest.raises(WeirError, match="line 1: its request is missing"):
        list(read_records(file))


def test_records_that_find_no_room_are_counted_and_the_rest_are_written(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dump_module, "_BUFFER_BYTES", 20_000)
    os.mkfifo(file := tmp_path / "dump")
    dump = Dump(str(file))
    for index in range(100):
        dump.write(large_header(1), index, Trace())
    assert 90 < dump.dropped < 100
    assert caplog.text.count("records are dropped") == 1
    with closing(read_records(file)) as records:
        assert [next(records).index for _ in range(100 - dump.dropped)] == list(range(100 - dump.dropped))
