import os

import pytest

# Without a GPU, the CUDA kernels run in the Triton language's interpreter. It reads this on import.
os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from harness.models import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def server(tiny_model):
    """Random weights, so a test says what the model writes with `replay`."""
    # Imported late, since the GPU tests run where no HTTP client is installed.
    from harness.servers import SMALL, start_server

    names = ["--served-model-name", "tiny", "--served-model-name", "*"]
    with start_server("--model", tiny_model, "--allow-replay", *names, *SMALL) as server:
        yield server


@pytest.fixture(scope="session")
def real_server():
    from harness import REAL_MODEL
    from harness.servers import start_server

    with start_server("--model", REAL_MODEL, "--set", "kv_cache_gb=1") as server:
        yield server


@pytest.fixture(scope="session")
def narrow_server(tiny_model, tmp_path_factory):
    """Runs one sequence at a time, so the others wait, and dumps to `dump_file`."""
    from harness.servers import SMALL, start_server

    folder = tmp_path_factory.mktemp("work")
    # Relative paths with accents must work, and a user's file must not stand in for a module.
    (folder / "modèle").symlink_to(tiny_model)
    (folder / "torch.py").write_text("raise SystemExit")
    flags = ["--model", "modèle", "--allow-replay", "--dump", "dümp.jsonl", *SMALL]
    with start_server(*flags, environment={"WEIR_MAX_SEQUENCES": "1"}, cwd=folder) as server:
        server.dump_file = folder / "dümp.jsonl"
        yield server
