"""A GGUF file on a hub, which here is a server on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.engine.model.checkpoints.rewriting import rewrite
from tests.engine.model.checkpoints.writers.reference import FIXTURES

COMMIT = "1" * 40
# In a process of its own, since the hub's client reads its address on import.
OPEN = """
import os, sys
from weir_engine.files.gguf_source import open_gguf
for name in sys.argv[2:]:
    try:
        source = open_gguf(name)
        print(source.architecture, *map(os.path.basename, source.download() if sys.argv[1] else ()))
    except Exception as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if "/resolve/" not in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
            ]
            body = listing if "/tree/" in path else {"id": "org/repo", "sha": COMMIT}
            return self.answer(200, json.dumps(body).encode())
        data = files[path.split("/", 5)[5]]
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, data[int(part[1]) : int(part[2]) + 1])
        return self.answer(200, data)

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.md5(body).hexdigest(),
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_files():
    named = {"M-Q8_0.gguf": "qwen3", "M-UD-Q8_0.gguf": "qwen2", "mmproj-Q8_0.gguf": "gemma3"}
    return {name: (FIXTURES / f"{kind}.gguf").read_bytes() for name, kind in named.items()}


@pytest.fixture
def opened(hub_files, tmp_path):
    rewrite(FIXTURES / "qwen3moe.gguf", tmp_path / "M-Q6_K.gguf", split_max_tensors=20)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = hub_files
        hub.files |= {file.name: file.read_bytes() for file in tmp_path.glob("*.gguf")}
        threading.Thread(target=hub.serve_forever, daemon=True).start()

        def opened(*names, download="", **environment):
            own = {
                "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
                "HF_HUB_CACHE": str(tmp_path / "cache"),
            }
            command = [sys.executable, "-c", OPEN, download, *names]
            return subprocess.check_output(
                command, env=os.environ | own | environment, text=True
            ).splitlines()

        yield opened
        hub.shutdown()


def test_a_type_or_a_file_is_found_without_a_download(opened, tmp_path):
    *found, absent = opened("org/repo:q8_0", "org/repo/M-UD-Q8_0.gguf", "org/repo:Q6_K", "org/repo:Q4_0")
    assert found == ["qwen3", "qwen2", "qwen3moe"]
    assert "no file of the type Q4_0. Its GGUF files are: M-Q8_0.gguf" in absent
    assert not list(tmp_path.glob("cache/**/*.gguf"))


def test_all_parts_are_downloaded_and_then_serve_offline(opened):
    expected = ["qwen3moe M-Q6_K-00001-of-00002.gguf M-Q6_K-00002-of-00002.gguf"]
    assert opened("org/repo:Q6_K", download="yes") == expected
    assert opened("org/repo:Q6_K", download="yes", HF_HUB_OFFLINE="1") == expected


def test_a_cached_variant_does_not_stand_in_for_the_plain_file(opened):
    assert opened("org/repo:UD-Q8_0", "org/repo:Q8_0", download="yes")[1] == "qwen3 M-Q8_0.gguf"


def test_a_type_never_means_a_draft_model_or_another_companion(opened, hub_files, tmp_path):
    whole = (FIXTURES / "llama.gguf").read_bytes()
    heads = ("mtp", "eagle3", "dflash", "dspark", "imatrix", "MTP/mtp", "M-DFlash")
    hub_files |= {f"{head}-{kind}.gguf": whole for head in heads for kind in ("BF16", "F16")}
    hub_files["A-Model-With-A-Long-Name-F16.gguf"] = hub_files["M-MTP-Q5_0.gguf"] = hub_files["M-Q8_0.gguf"]
    draft = rewrite(FIXTURES / "llama.gguf", tmp_path / "draft", architecture="gemma4-assistant")
    places = ("MTP/M", "dflash/M", "eagle3/M", "mmproj/M", "M-EAGLE")
    hub_files |= {f"{place}-BF16.gguf": draft.read_bytes() for place in places}
    *found, absent = opened("org/repo:F16", "org/repo:Q5_0", "org/repo:BF16")
    assert found == ["qwen3", "qwen3"]
    assert "no file of the type BF16" in absent
