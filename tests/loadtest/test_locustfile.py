import subprocess
import sys

import msgspec
import pytest

from harness import ROOT


@pytest.mark.machine
def test_a_short_load_test_reports_both_protocols(server, tmp_path):
    locustfile = ROOT / "loadtest/locustfile.py"
    flags = f"--host {server.url} --triton {server.grpc} --headless -u 2 -r 2 -t 2s -s 60 --max-tokens 64"
    command = [
        sys.executable,
        "-m",
        "locust",
        "-f",
        locustfile,
        *flags.split(),
        "--json-file",
        tmp_path / "run",
    ]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    rows = msgspec.json.decode((tmp_path / "run.json").read_bytes())
    assert {(row["method"], row["name"]) for row in rows if row["num_requests"]} == {
        (protocol, name)
        for protocol in ("gRPC", "SSE")
        for name in ("time to first token", "time between tokens", "tokens per second", "whole reply")
    }
