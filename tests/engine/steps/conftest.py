import pytest

from tests.decoder.engine.support import Rig, tiny


@pytest.fixture(scope="session")
def rig():
    return Rig(*tiny())
