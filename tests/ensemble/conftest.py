import pytest

from tests.servers import SMALL, start_server


@pytest.fixture(scope="session")
def narrow_server(tiny_model, tmp_path_factory):
    """Runs one sequence at a time, so the others wait, and dumps to `dump_file`."""
    folder = tmp_path_factory.mktemp("work")
    # Relative paths with accents must work, and a user's file must not stand in for a module.
    (folder / "modèle").symlink_to(tiny_model)
    (folder / "torch.py").write_text("raise SystemExit")
    flags = ["--model", "modèle", "--allow-replay", "--dump", "dümp.jsonl", *SMALL]
    with start_server(*flags, environment={"WEIR_MAX_SEQUENCES": "1"}, cwd=folder) as server:
        server.dump_file = folder / "dümp.jsonl"
        yield server
