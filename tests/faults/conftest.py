import pytest

from tests.faults.rig import planted_server


@pytest.fixture(scope="session")
def planted(tiny_model):
    with planted_server(tiny_model) as server:
        yield server
