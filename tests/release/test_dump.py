"""A dump that a release's server wrote still opens, and replays as it ended."""

import json
import re
import subprocess

import msgspec
import pytest

from tests.release.released import HERE
from tests.servers import WEIR
from weir_protocol.dump import read_records

pytestmark = pytest.mark.parametrize("dump", sorted(HERE.glob("dump-v*.jsonl")), ids=lambda path: path.stem)


def as_written(dump):
    return [json.loads(line) for line in dump.read_bytes().splitlines()]


def fields_of(written, read):
    """`read` without the fields that came later."""
    if isinstance(written, dict) and isinstance(read, dict):
        return {name: fields_of(written[name], read[name]) for name in written if name in read}
    if isinstance(written, list) and isinstance(read, list) and len(written) == len(read):
        return list(map(fields_of, written, read))
    return read


def test_every_record_opens_whole(dump):
    written = as_written(dump)
    read = json.loads(msgspec.json.encode(list(read_records(dump))))
    assert fields_of(written, read) == written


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
