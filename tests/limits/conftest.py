import httpx
import pytest

from harness.servers import SMALL, launch, wait_for
from tests.limits.asking import KEYS, LIMITS


@pytest.fixture(scope="package")
def strict(tiny_model, tmp_path_factory):
    """A server with keys and low limits, which runs two sequences at a time."""
    flags = [flag for name, value in LIMITS.items() for flag in ("--set", f"{name}={value}")]
    flags += [flag for key in KEYS for flag in ("--api-key", key)]
    folder = tmp_path_factory.mktemp("strict")
    (keys_file := folder / "clés.json").write_text("[]")
    flags += ["--keys", keys_file.name, "--allow-replay", "--served-model-name", "tiny"]
    with launch("--model", tiny_model, *flags, *SMALL, cwd=folder) as server:
        server.keys_file = keys_file
        wait_for(lambda: "Weir is ready" in server.log or server.process.poll() is not None, seconds=400)
        assert server.process.poll() is None, server.log
        yield server


@pytest.fixture(scope="package")
def keyed(strict):
    with httpx.Client(base_url=strict.url, headers={"x-api-key": KEYS[0]}, timeout=120) as client:
        yield client


@pytest.fixture(scope="package")
def http(server):
    """To the server with the default limits."""
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client
