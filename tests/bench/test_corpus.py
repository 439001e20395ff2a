import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from bench.corpus import honest, long_honest, loops, thought_circles
from bench.corpus.kinds import rough_tokens

ROOT = Path(__file__).parents[2]
HALVES = ("tune", "test")


def both(read):
    return [each for split in HALVES for each in read(split)]


def test_the_honest_texts_are_many_and_distinct():
    samples = both(honest)
    assert len({sample.text for sample in samples}) == len(samples) >= 600
    assert len({sample.kind for sample in samples if sample.source == "written"}) >= 50
    assert sum(sample.source != "written" for sample in samples) >= 60


def test_the_loops_are_many_and_distinct():
    found = both(loops)
    assert len({(loop.lead, loop.period) for loop in found}) == len(found) >= 200
    assert sum(loop.source != "written" for loop in found) >= 40
    assert all(loop.period for loop in found)


@pytest.mark.parametrize("split", HALVES)
def test_each_half_has_every_script_channel_and_length(split):
    samples, found = honest(split), loops(split)
    assert len(samples) >= 300
    assert len(found) >= 100
    assert sum(count >= 5 for count in Counter(sample.script for sample in samples).values()) >= 10
    assert {sample.channel for sample in samples} == {"answer", "reasoning", "argument"}
    assert {loop.channel for loop in found} == {"answer", "reasoning", "argument", "json"}
    lengths = sorted(rough_tokens(sample.text) for sample in samples)
    assert lengths[0] < 50 < 1200 < lengths[-1] < 1600
    periods = sorted(rough_tokens(loop.period) for loop in found)
    assert periods[0] <= 1 < 700 < periods[-1] <= 1000


@pytest.mark.parametrize("read", [honest, loops])
def test_the_halves_share_no_kind(read):
    assert not {each.kind for each in read("tune")} & {each.kind for each in read("test")}


def test_the_fresh_split_is_new():
    assert len({sample.text for sample in honest("fresh")} - {sample.text for sample in both(honest)}) >= 180


@pytest.mark.parametrize("read", [long_honest, thought_circles])
def test_the_long_samples_share_no_kind_between_tune_and_fresh(read):
    tune, fresh = ({each.kind for each in read(split)} for split in ("tune", "fresh"))
    assert min(len(tune), len(fresh)) >= 5
    assert not tune & fresh


def test_a_json_loop_can_be_closed_after_any_copy():
    def parses(text):
        try:
            return isinstance(json.loads(text), dict)
        except ValueError:
            return False

    for loop in both(loops):
        if loop.channel == "json":
            assert any(parses(loop.lead + loop.period * 3 + end) for end in ('"}', "0]}", "0]}}")), loop.kind


def test_every_process_gets_the_same_corpus():
    code = (
        "from bench.corpus import *; print(ascii([f(s) for f in (honest, loops) for s in ('tune', 'test')]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    # Compared apart from the assertion, so that a failure does not print the held-out half.
    same = printed.strip() == ascii([read(split) for read in (honest, loops) for split in HALVES])
    assert same
