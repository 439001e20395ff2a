"""Later releases may add to the released surface, but never remove or change any of it.

Never edit `surface.json`. At a release, with these tests passing, set `COMMIT` in `released.py` and run this
in a checkout that has that commit. It records from the commit's code, not from the working tree:

    .venv/bin/python -m tests.release.record
"""

import json

import pytest

from tests.release.compare import breaks
from tests.release.released import ROOT, SNAPSHOT
from tests.release.surface import describe
from weir_protocol.settings import from_environment

RELEASED = json.loads(SNAPSHOT.read_text())
# Each has its upgrade step in CHANGELOG.md.
ANNOUNCED = (
    "names > Options > fields > presence_penalty > default: was 0.0, is None",
    "names > Options > fields > frequency_penalty > default: was 0.0, is None",
    "settings > tool_call_cap > default: was 64, is 512",
)


@pytest.fixture(scope="module")
def today(server):
    return describe(ROOT, server, RELEASED["import_paths"])


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_released_is_gone_or_changed(today, part):
    assert RELEASED[part]
    found = [line for line in breaks(RELEASED[part], today[part], (part,)) if line not in ANNOUNCED]
    assert not found, "\n".join(found)


def test_each_setting_keeps_its_variable():
    variables = {f"WEIR_{name.upper()}": "1" for name in RELEASED["settings"]}
    assert from_environment(variables).keys() == RELEASED["settings"].keys()


@pytest.mark.parametrize(
    ("key", "then", "addition", "broken"),
    [
        ("fields", {"a": {}}, {"a": {}, "b": {}}, {"b": {}}),
        ("positional", ["a", "b"], ["a", "b", "c"], ["a", "c", "b"]),
        ("order", ["a", "b"], ["a", "c", "b"], ["b", "a"]),
        ("required", ["a"], [], ["a", "b"]),
        ("one_of", ["a", "b"], ["c", "b", "a"], ["a"]),
        ("bounds", {"ge": 1}, {"ge": 0}, {"ge": 2}),
        ("int", {"le": 2}, {"le": 3}, {"le": 1}),
        ("float", {"ge": 1}, {}, {"ge": 1, "le": 9}),
        ("default", 1, 1, 2),
        ("default", [], [], ["a"]),
        ("default", {}, {}, {"a": 1}),
        ("default", {"a": 1}, {"a": 1, "b": 1}, {"a": 2}),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(key, then, addition, broken):
    assert not breaks({key: then}, {key: addition})
    assert breaks({key: then}, {key: broken})
