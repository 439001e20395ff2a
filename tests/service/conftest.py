import pytest

from tests.servers import start_server


@pytest.fixture(scope="session")
def narrow_server(tiny_model, tmp_path_factory):
    """Runs one sequence at a time, so the others wait, and dumps to `dump_file`."""
    dump_file = tmp_path_factory.mktemp("dump") / "dump.jsonl"
    flags = ["--model", tiny_model, "--allow-replay", "--dump", dump_file, "--set", "max_sequences=1"]
    with start_server(*flags, environment={"WEIR_KV_CACHE_GB": "0.1"}) as server:
        server.dump_file = dump_file
        yield server
