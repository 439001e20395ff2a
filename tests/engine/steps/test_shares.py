"""Whatever one request or key holds, another starts within a few steps, and no output changes."""

import pytest

from tests.engine.steps.support import prompt, run, sequence
from weir_engine.scheduling.step_budget import Rows, StepBudget


def started(engine, sequences, steps):
    engine.add(sequences)
    for _ in range(steps):
        engine.step()
    return [len(each.turn.tokens) for each in sequences]


@pytest.mark.parametrize("overlap", [False, True])
def test_another_key_takes_a_slot_at_once(rig, overlap):
    engine = rig.engine(max_sequences=2, overlap=overlap, draft_tokens=0)
    many = [sequence(prompt(9, i), stream=str(i), share=["a"], max_tokens=70) for i in range(4)]
    started(engine, many, 20)
    other = sequence(prompt(9, 9), share=["b"], max_tokens=70)
    assert started(engine, [other], 1 + overlap) == [1]
    run(engine)
    assert engine.stats().preemptions == 1
    rig.assert_greedy([*many, other])


@pytest.mark.parametrize(("key", "tokens"), [("b", 70), ("a", 4)])
def test_a_sequence_that_fills_the_cache_makes_way_for_another_key_or_a_small_request(rig, key, tokens):
    engine = rig.engine(blocks=16, draft_tokens=0)
    large, next_one = (sequence(prompt(185, i), stream=str(i), share=["a"], max_tokens=70) for i in (0, 1))
    started(engine, [large, next_one], 10)
    assert large.turn.tokens
    other = sequence(prompt(60, 9), share=[key], max_tokens=tokens)
    assert started(engine, [other], 3) >= [1]
    run(engine)
    rig.assert_greedy([large, next_one, other])


def test_a_waiting_prompt_that_needs_all_the_cache_does_not_hold_another_key_to_one_sequence(rig):
    engine = rig.engine(blocks=32, draft_tokens=0)
    first, second = (sequence(prompt(20, i), stream=str(i), share=["b"], max_tokens=70) for i in (0, 1))
    started(engine, [first], 2)
    large = sequence(prompt(470, 9), share=["a"], max_tokens=40)
    assert started(engine, [large, second], 2) == [0, 2]
    run(engine)
    rig.assert_greedy([first, second, large])


def test_when_the_cache_runs_out_the_key_that_holds_most_of_it_gives_way(rig):
    engine = rig.engine(blocks=12, draft_tokens=0)
    large = sequence(prompt(100), share=["a"], max_tokens=80)
    newer = sequence(prompt(10, 1), share=["b"], max_tokens=80)
    run(engine, [large, newer])
    assert (large.preempted, newer.preempted) == (True, False)
    rig.assert_greedy([large, newer])


def test_prefill_is_shared_by_weight_however_many_prompts_a_key_has(rig, monkeypatch):
    monkeypatch.setattr(StepBudget, "start_step", lambda _: Rows(40, 40, 99))
    monkeypatch.setattr(StepBudget, "end_step", lambda *_: None)
    many = [sequence(prompt(100, i), stream=str(i), share=["a"]) for i in range(5)]
    one = sequence(prompt(300, 9), share=["b", 3])
    started(rig.engine(), [*many, one], 4)
    assert (sum(each.block_table.length for each in many), one.block_table.length) == (40, 120)


@pytest.mark.parametrize("overlap", [False, True])
def test_where_a_step_is_slow_a_requests_choices_take_turns_and_another_has_every_step(
    rig, monkeypatch, overlap
):
    monkeypatch.setattr(StepBudget, "start_step", lambda _: Rows(99, 99, 3))
    monkeypatch.setattr(StepBudget, "end_step", lambda *_: None)
    engine = rig.engine(overlap=overlap, draft_tokens=0)
    choices = [sequence(prompt(9, i), stream="wide") for i in range(6)]
    other = sequence(prompt(9, 9), stream="narrow")
    assert started(engine, [*choices, other], 10 + overlap) == [4] * 6 + [10]
    run(engine)
    rig.assert_greedy([*choices, other])
