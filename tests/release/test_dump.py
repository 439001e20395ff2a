"""The dumps and format files that releases wrote still open whole, and give the same replies.

`weir serve --dump` wrote version 1 at b2c27c6, and version 2 at fda0133, as `weir inspect --json` did the
formats. Users have such files, so these are never written again.
"""

import json
import re
import subprocess
from pathlib import Path

import msgspec
import pytest

from harness.dumps import read_records
from harness.servers import WEIR
from weir import Client
from weir_decoder.prompt.learning.learn import read_format
from weir_offline.parsing import OutputParser
from weir_protocol.settings import read_settings

HERE = Path(__file__).parent
VERSION_2 = HERE / "dump-v2.jsonl"
STYLES = ["json_object", "json_arguments", "tagged", "literals", "literals-python", "elements"]

each_dump = pytest.mark.parametrize("dump", [HERE / "dump-v1.jsonl", VERSION_2], ids=lambda path: path.stem)


def as_written(dump):
    return [json.loads(line) for line in dump.read_bytes().splitlines()]


def fields_of(written, read):
    """`read` without the fields that came later."""
    if isinstance(written, dict) and isinstance(read, dict):
        return {name: fields_of(written[name], read[name]) for name in written if name in read}
    if isinstance(written, list) and isinstance(read, list) and len(written) == len(read):
        return list(map(fields_of, written, read))
    return read


def with_defaults(value):
    """As JSON would have it, if it left no field out."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        return msgspec.to_builtins(value) | {
            f.encode_name: with_defaults(getattr(value, f.name)) for f in fields
        }
    return list(map(with_defaults, value)) if isinstance(value, tuple) else value


def named(name):
    return [record for record in read_records(VERSION_2) if record.request.request_id == name]


def seen(reply):
    calls = [(call.name, call.arguments) for call in reply.calls]
    return reply.reasoning, reply.content, calls, reply.finish_reason, reply.stop_reason, reply.guard


@each_dump
def test_every_record_opens_whole(dump):
    written = as_written(dump)
    for record in written:
        if record.get("abridged"):
            whole = next(other for other in written if other["group"] == record["group"])
            record |= {field: whole[field] for field in ("abridged", "request", "framing", "prompt")}
    read = json.loads(msgspec.json.encode(list(read_records(dump))))
    assert fields_of(written, read) == written


@each_dump
def test_a_replay_ends_as_recorded(server, dump):
    command = [WEIR, "replay", dump, "--triton", server.grpc]
    replay = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert replay.returncode == 0, replay.stderr
    shown = re.findall(
        r"^Record \d+ (\S+)\n.*?^\[((?:stop|length|tool_calls)\b[^\n]*)\]$", replay.stdout, re.M | re.S
    )
    for record, (name, ended) in zip(as_written(dump), shown, strict=True):
        assert name == record["request"]["request_id"]
        # The decoder takes such a loop out of the output, so even the release's own replay cannot find it.
        if record["ending"] != "content_loop":
            assert ended == ending(record), name


def ending(record):
    return record["finish_reason"] + (f", guard {record['guard']}" if record["guard"] else "")


def test_a_replay_gives_what_the_client_got(server):
    with Client(server.grpc) as client:
        for record in read_records(VERSION_2):
            request = record.replay_request()
            [reply] = client.complete(request.messages or request.token_ids or request.text, request.options)
            # A replay is text, so it cannot have the bytes that were not UTF-8.
            assert seen(reply) == seen(record.reply) or record.output_bytes, request.request_id


def test_each_choice_of_an_abridged_group_has_the_request():
    assert sum(record["abridged"] for record in as_written(VERSION_2)) == 2
    asked = {record.index: record.request.messages[0]["content"][-15:] for record in named("group")}
    assert asked == dict.fromkeys(range(3), "How high is it?")


def test_a_rollback_keeps_what_the_model_first_wrote():
    [record] = named("rollback-twice")
    assert [run.fate for run in record.unsent] == ["rolled_back", "rolled_back", "withheld"]
    (run, first), *_ = record.attempts()
    assert (run.guard, first) == ("content_loop", " river" * (16 + len(run.token_ids)))
    assert record.output.startswith(" river" * 16 + " we")


@pytest.mark.parametrize("style", STYLES)
def test_a_format_file_opens_whole_and_reads_its_calls(tiny_model, style):
    path, [record] = HERE / "formats" / f"{style}.json", named(style)
    written = json.loads(path.read_bytes())
    assert fields_of(written, with_defaults(read_format(str(path)))) == written
    parser = OutputParser(read_settings({"model": str(tiny_model), "chat_format": str(path)}))
    assert seen(parser.parse(record.request, record.output).reply) == seen(record.reply)
