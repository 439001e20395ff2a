"""Records the surface and a dump from the release's own code. See `test_surface.py` for when."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import weir
from tests.release.released import HERE, ROOT, SNAPSHOT, unpack
from tests.release.surface import describe, documented_paths
from tests.release.turns import send_turns
from tests.servers import SMALL, start_server
from tests.tiny import save_tiny_model


def record(checkout):
    assert Path(weir.__file__).is_relative_to(checkout), weir.__file__
    model, dump = save_tiny_model(checkout / "tiny"), checkout / "dump.jsonl"
    flags = ["--model", model, "--served-model-name", "tiny", "--allow-replay", "--dump", dump, *SMALL]
    # A path stays public even if the docs no longer name it.
    earlier = json.loads(SNAPSHOT.read_text())["import_paths"] if SNAPSHOT.exists() else ()
    with start_server(*flags, program=(sys.executable, "-m", "weir")) as server:
        with weir.Client(server.grpc) as client:
            send_turns(client)
        surface = describe(checkout, server, sorted({*earlier, *documented_paths(checkout)}))
    SNAPSHOT.write_text(readable(surface) + "\n")
    lines = dump.read_bytes()
    stored = HERE / f"dump-v{json.loads(lines.splitlines()[0])['version']}.jsonl"
    # The first dump of a version is the oldest that users may have.
    if not stored.exists():
        stored.write_bytes(lines)


def readable(value, indent=""):
    """JSON with whatever fits on one line kept there."""
    line = json.dumps(value)
    if not isinstance(value, dict) or len(indent + line) <= 100:
        return line
    inner = indent + "  "
    entries = [f"{inner}{json.dumps(key)}: {readable(entry, inner)}" for key, entry in value.items()]
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def main():
    if len(sys.argv) > 1:
        record(Path(sys.argv[1]))
        return
    # This process has already imported today's code, so another does the work.
    with tempfile.TemporaryDirectory() as folder:
        command = [unpack(Path(folder)), "-m", "tests.release.record", folder]
        subprocess.run(command, cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
