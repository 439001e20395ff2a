import pytest

from tests.decoder.rules.play import SEVERAL, SINGLE, load


@pytest.fixture(params=[SINGLE, SEVERAL], ids=["one-token markers", "markers of several tokens"])
def words(request):
    return load(request.param)


@pytest.fixture
def single():
    return load(SINGLE)


@pytest.fixture
def several():
    return load(SEVERAL)
