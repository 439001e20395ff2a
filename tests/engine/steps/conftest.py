import pytest

from tests.engine.steps.support import Rig, tiny


@pytest.fixture(scope="session")
def rig():
    return Rig(*tiny())
