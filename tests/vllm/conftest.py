"""Two real vLLM servers, and Weir in front of the first."""

from contextlib import ExitStack

import pytest

from harness import REAL_MODEL, vllm_server
from harness.servers import start_server
from tests.vllm.asking import KEY


@pytest.fixture(scope="session")
def engines():
    """The first has no flag but those that a CPU needs. The second has a key, and counts cached tokens."""
    with ExitStack() as stack:
        flags = [], ["--api-key", KEY, "--enable-prompt-tokens-details"]
        engines = [stack.enter_context(vllm_server.launch(REAL_MODEL, each)) for each in flags]
        for engine in engines:
            engine.wait_until_ready()
        yield engines


@pytest.fixture(scope="session")
def engine(engines):
    return engines[0]


@pytest.fixture(scope="session")
def weir(engine, tmp_path_factory):
    dump = tmp_path_factory.mktemp("weir") / "dump.jsonl"
    with start_server(
        "--model", REAL_MODEL, "--engine-url", engine.url, "--allow-replay", "--dump", dump
    ) as server:
        server.dump_file = dump
        yield server
