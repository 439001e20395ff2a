import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.witness import Silence
from loadtest import cases, keys
from loadtest.cases import Cases, WrongReply
from loadtest.memory import PARTS
from loadtest.report import LEFTOVERS, Attempt, Injected, Result, Run, misses, summary
from loadtest.soak import swarm
from weir import CallDelta, Delta

IDLE = dict.fromkeys(LEFTOVERS, 0) | {"weir_kv_blocks_total": 100, "weir_preemptions_total": 7}


def python(module, *arguments, under=()):
    command = [*under, sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def good_run(count, leaking=None, leak=1000):
    """Its memory wavers by half a megabyte."""
    chance = random.Random(0)
    memory = {
        at: {part: 10**8 + chance.randrange(500_000) + leak * at * (part == leaking) for part in PARTS}
        for at in range(count // 2, count, count // 100)
    }
    return Run([Result(number, "sampled", "chat", "right") for number in range(count)], memory)


@pytest.mark.machine
@pytest.mark.parametrize(
    ("flags", "under"),
    [
        (["--count", 150, "--backend", "local", "--no-faults"], ["nohup"]),
        (["--count", 600, "--backend", "remote"], []),
    ],
)
def test_a_short_soak_passes_with_a_fifth_abandoned(flags, under):
    # A short run has all its hostile requests at once, and other tests share the cores.
    finished = python("loadtest.soak", *flags, "--silence", 5, under=under)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    [total] = [line for line in finished.stdout.splitlines() if re.match(r"all +\d", line)]
    right, refused, early, midway, wrong, hung = map(int, total.split()[1:])
    assert (right + refused + early + midway, wrong, hung) == (flags[1], 0, 0)
    assert flags[1] / 10 < early + midway <= flags[1] / 4
    assert "many refs" in finished.stdout
    assert ("png bomb" in finished.stdout) == ("local" in flags)
    assert early
    assert midway
    assert ("the engine restarts" in finished.stdout) == ("remote" in flags)


@pytest.mark.machine
def test_a_shim_that_never_answers_is_reported_as_hung(server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        run = Run(
            list(swarm(f"http://127.0.0.1:{silent.getsockname()[1]}", server.grpc, 10, "--patience", 1))
        )
    awaited = [
        each
        for each in run.results
        if each.api != "gRPC" and each.kind not in ("abandoned", "endless choices")
    ]
    assert {each.outcome for each in awaited} == {"hung"}
    assert any("was hung" in miss for miss in misses(run, 10, IDLE))


@pytest.mark.parametrize(
    ("attempt", "excused"),
    [
        (Attempt(99, 101, "Triton is not serving"), True),
        (Attempt(125, 125.1, "Triton is not serving"), True),
        (Attempt(99, 120, "Triton is not serving"), False),
        (Attempt(140, 140.1, "Triton is not serving"), False),
        (Attempt(99, 101, "the server is stopping"), False),
        (Attempt(200, 202, "Triton is not serving"), False),
    ],
)
def test_an_error_is_excused_only_if_a_fault_explains_it_and_it_comes_at_once(attempt, excused):
    run = good_run(100)
    run.faults = [Injected("Triton is killed", "not serving", 100, 130), Injected("a pause", None, 200, 203)]
    run.results[0].failed = [attempt]
    assert len(list(misses(run, 100, IDLE))) == (not excused)


def answer(kind, number):
    """What a right server would reply to a case."""
    fitting = f'{{"id": {number}, "w": "mill", "n": 1, "s": ""}}'
    options = kind(random.Random(1), number).options
    text = options.get("replay", {}).get("text")
    match kind:
        case cases.json_answer:
            return Delta(content=fitting, finish_reason="stop")
        case cases.forced_call:
            return Delta(
                calls=[CallDelta(index=0, name="note", arguments=fitting)], finish_reason="tool_calls"
            )
        case cases.stop_string:
            stop = options["stop"][-1]
            return Delta(content=text.partition(stop)[0], finish_reason="stop", stop_reason=stop)


@pytest.mark.parametrize("kind", [cases.json_answer, cases.forced_call, cases.stop_string])
def test_a_reply_is_wrong_if_it_is_anothers_unfinished_or_missing(kind):
    case = kind(random.Random(1), 7)
    right = [replace(answer(kind, 7), index=index) for index in range(len(case.checks))]
    case.check(right)
    anothers, unfinished = answer(kind, 8), replace(right[0], finish_reason=None)
    for choices in ([anothers, *right[1:]], [unfinished, *right[1:]], right[1:]):
        with pytest.raises(WrongReply):
            case.check(choices)


def test_a_sampled_reply_is_wrong_if_it_differs_from_the_answer_alone():
    case = Cases([[Delta(content="mill", finish_reason="length")]]).sampled(random.Random(0), 0)
    with pytest.raises(WrongReply, match="'mile' instead of 'mill'"):
        case.check([Delta(content="mile", finish_reason="length")])


def test_a_bad_request_that_is_answered_is_wrong():
    with pytest.raises(WrongReply, match="refusal"):
        cases.refused(random.Random(0), 0).check([])


def test_a_wrong_reply_a_lost_one_and_a_held_block_each_fail_the_soak():
    run = good_run(100)
    run.results[3] = Result(3, "sampled", "chat", "wrong", "cut")
    assert list(misses(run, 101, IDLE | {"weir_kv_blocks_used": 2})) == [
        "100 of 101 requests ended",
        "request 3 (sampled, chat) was wrong: cut",
        "weir_kv_blocks_used is 2",
    ]


@pytest.mark.parametrize("part", PARTS)
def test_a_leak_fails_the_soak_and_noise_does_not(part):
    assert list(misses(good_run(10_000), 10_000, IDLE)) == []
    [miss] = misses(good_run(10_000, leaking=part, leak=12_000 if part == "workers" else 1000), 10_000, IDLE)
    assert miss.startswith(f"the memory of {part} grew")


def test_a_soak_that_preempts_nothing_fails():
    metrics = IDLE | {"weir_preemptions_total": 0}
    assert list(misses(good_run(10_000), 10_000, metrics)) == ["no sequence was preempted"]


def test_a_long_soak_finds_a_leak_of_a_fifth_of_that():
    assert list(misses(good_run(100_000), 100_000, IDLE)) == []
    assert len(list(misses(good_run(100_000, "decoder", leak=200), 100_000, IDLE))) == 1


@pytest.mark.parametrize(
    ("silence", "excused"),
    [
        (Silence(50, 50.9, first=False), True),
        (Silence(50, 51.1, first=False), False),
        (Silence(50, 56, first=True), False),
        (Silence(50, 50.1, first=True, error="503"), False),
        (Silence(99.9, 120, first=False, error="broke off"), True),
        (Silence(200, 202, first=False), False),
    ],
)
def test_the_witness_may_be_silent_only_under_a_fault_that_stalls_streams(silence, excused):
    run = good_run(100)
    run.faults = [
        Injected("a kill", "not serving", 100, 130, stalls=True),
        Injected("a full log", None, 199, 203),
    ]
    run.silences = [silence]
    assert len(list(misses(run, 100, IDLE))) == (not excused)


@pytest.mark.parametrize(
    ("key", "at", "excused"), [("red", 11, True), ("blue", 11, False), ("red", 30, False)]
)
def test_a_full_queue_is_excused_only_for_the_key_that_fills_it(key, at, excused):
    run = good_run(100)
    run.results[0] = replace(run.results[0], key="red", prompts=8, began=10, ended=13)
    run.results[1] = replace(run.results[1], key=key, failed=[Attempt(at, at + 0.1, "the queue is full")])
    assert len(list(misses(run, 100, IDLE))) == (not excused)


@pytest.mark.parametrize(("counted", "fits"), [(1, False), (2, True), (3, True), (4, False)])
def test_a_keys_requests_are_counted_since_the_last_restart(counted, fits):
    ends = [(1, "right"), (30, "right"), (40, "right"), (50, "left early")]
    results = [
        Result(0, "sampled", "chat", outcome, key="red", began=at, ended=at + 1) for at, outcome in ends
    ]
    run = Run(results, faults=[Injected("a kill", None, 10, 20, restarts=True)])
    page = 'weir_key_requests_total{key="red",outcome="halted"} 1\n'
    page += f'weir_key_requests_total{{key="red",outcome="finished"}} {counted - 1}\n'
    assert len(list(keys.out_of_bounds(keys.by_key(page), run.request_bounds()))) == (not fits)


def test_a_flood_of_one_miss_hides_no_other():
    found = [f"request {number} (sampled, chat) was hung" for number in range(99)] + ["the dump is empty"]
    assert list(summary(found)) == [*found[:3], "  and 96 more like it", "the dump is empty"]
