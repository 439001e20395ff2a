import pytest

from tests.images.host import image_host
from tests.images.support import image
from tests.images.test_reading import read
from weir_protocol.errors import WeirError


@pytest.fixture
def listed():
    with image_host() as host:
        yield host


@pytest.fixture
def other():
    with image_host() as host:
        yield host


def test_nothing_is_fetched_by_default(other):
    with pytest.raises(WeirError, match=r"fetches no URLs \(image_hosts\)"):
        read(image(f"{other.url}/a.png"))
    assert not other.asked


def test_a_listed_host_is_fetched_and_may_redirect_to_a_listed_one(listed, other):
    urls = [f"{listed.url}/a.png", f"{listed.url}/to//a.png", f"{listed.url}/to/{other.url}/a.png"]
    for hosts in "127.0.0.1", f"{listed.host}, {other.host}":
        assert read(*map(image, urls), image_hosts=hosts) == [[3, 2]] * 3


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/a.png",
        "http://{listed}@{other}/a.png",
        "http://{other}/#@{listed}/",
        "http://{listed}/to/http://{other}/a.png",
        "http://{listed}/to///{other}/a.png",
        "http://{listed}/to/ws://{listed}/a.png",
    ],
)
def test_no_url_or_redirect_leaves_the_list(listed, other, url):
    with pytest.raises(WeirError, match="does not list"):
        read(image(url.format(listed=listed.host, other=other.host)), image_hosts=listed.host)
    assert not other.asked


@pytest.mark.parametrize(
    ("path", "reason"),
    [("missing", "status 404"), ("loop", "redirects more than 5"), ("endless", "max_image_bytes")],
)
def test_a_failed_fetch_says_why(listed, path, reason):
    with pytest.raises(WeirError, match=reason):
        read(image(f"{listed.url}/{path}"), image_hosts=listed.host, max_image_bytes=100_000)


def test_a_requests_fetches_share_one_time_limit(listed):
    parts = [image(f"{listed.url}/slow")] * 3
    notes = read(image(3), *parts, results=range(4), image_hosts=listed.host, max_image_fetch_s=0.2)
    assert notes[0] == [3, 2]
    assert all("max_image_fetch_s" in note for note in notes[1:])
    assert len(listed.asked) <= 1


@pytest.mark.parametrize("entry", ["*", "https://cdn.example", "cdn.example/images", "cdn.example:x"])
def test_a_list_entry_that_is_no_host_stops_the_start(entry):
    with pytest.raises(WeirError, match=r"image_hosts: .* is not a host"):
        read(image_hosts=entry)
