"""The fuzzer's checks on its seeds, without atheris."""

import pytest

from fuzz.cases import seeds
from fuzz.invariants import check
from weir_formats.arguments.json.parser import JsonCallParser
from weir_formats.tracking.lookahead import Lookahead
from weir_formats.tracking.modes import Mode
from weir_formats.tracking.quotations import Quotation
from weir_formats.tracking.tracker import Tracker
from weir_postprocess.stage import StageContext
from weir_postprocess.stages.decode import Decode
from weir_postprocess.stages.sanitize import Sanitize
from weir_postprocess.stages.stop_strings import StopStrings


def check_seeds():
    for seed in seeds(5000):
        check(seed)


def test_no_generated_output_breaks_an_invariant():
    check_seeds()


def _never_waits(mode, data, start, stop, more, find=Mode.find):
    at, marker = find(mode, data, start, stop, more)
    return (at, marker) if marker else (stop, b"")


def _never_looks_further(ahead, data, start, limit, natural_end, begin=Lookahead.__init__):
    begin(ahead, data, start, limit, bool(natural_end))


def _decodes_each_token_alone(decode, kind, data, code):
    decode._next.push(kind, data.decode(errors="replace"), code)


def _shows_markup(stage, kind, text, code=False):
    if text:
        stage.next.push(kind.CONTENT, text, code)


BUGS = {
    "a split marker is missed": (Mode, "find", _never_waits),
    "a lookahead does not wait": (Lookahead, "__init__", _never_looks_further),
    "text is hidden in silence": (StageContext, "report", lambda *_: None),
    "a rollback does nothing": (Tracker, "restore", lambda tracker, state: None),
    "a split character is broken": (Decode, "push", _decodes_each_token_alone),
    "held text is lost at the end": (StopStrings, "close", lambda stage, natural: stage.next.close(natural)),
    "markup is shown": (Sanitize, "push", _shows_markup),
    "a quotation ends with its line": (
        Quotation,
        "caught_up",
        lambda _, output, code, table: (Quotation(), code),
    ),
    "invalid arguments pass": (JsonCallParser, "can_be_run", lambda call: True),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, monkeypatch):
    monkeypatch.setattr(*BUGS[bug])
    with pytest.raises((AssertionError, ValueError)):
        check_seeds()
