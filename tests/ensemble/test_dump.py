import codecs

import msgspec
import pytest

from tests.ensemble.calls import infer
from weir_postprocess.service.dump import Dump
from weir_protocol.dump import read_records
from weir_protocol.errors import WeirError
from weir_protocol.frames import Ending, StreamHeader, TokenChunk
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
    Dump(str(tmp_path / "dump")).write(header, 0, chunks, None)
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
    dump_file.write_bytes(line + line.replace(b'"version":1', b'"version":2'))
    with pytest.raises(WeirError, match=r"line 2: .*version"):
        list(read_records(dump_file))


def test_a_dump_file_that_cannot_be_written_stops_the_start(tmp_path):
    with pytest.raises(WeirError, match=r"dump: cannot write .*No such file"):
        Dump(str(tmp_path / "missing" / "dump"))
