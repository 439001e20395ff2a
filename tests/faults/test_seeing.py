"""The histograms and the log say what happened."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.servers import wait_for
from tests.ensemble.calls import calling, infer
from tests.faults import plants
from tests.faults.clients import ENDLESS, MESSAGES, STEADY, assert_fails, begun, openai_stream, triton_grpc
from tests.faults.rig import assert_idle, switched_on
from tests.faults.test_requests import FAULTS

HISTOGRAMS = ("queue_time", "time_to_first_token", "time_between_tokens")


def observed(server, work):
    """The count and the sum that `work` adds to each histogram."""

    def read():
        assert_idle(server)
        return [server.metric(f"weir_{name}_seconds_{of}") for name in HISTOGRAMS for of in ("count", "sum")]

    before = read()
    work()
    added = [after - earlier for after, earlier in zip(read(), before, strict=True)]
    return list(zip(added[::2], added[1::2], strict=True))


def test_the_times_of_one_request_fit_the_steps_that_it_took(planted):
    options = {"replay": {"text": " word" * 20}, "ignore_eos": True, "max_tokens": 20}
    start = time.monotonic()
    with switched_on(planted, "slow"):
        queue, first, gaps = observed(planted, lambda: list(triton_grpc(planted, options)))
    assert (queue[0], first[0]) == (1, 1)
    assert 0 < queue[1] <= first[1] - plants.SLOW_STEP
    assert 3 <= gaps[0] <= 19
    assert gaps[1] / gaps[0] > plants.SLOW_STEP / 2
    assert first[1] + gaps[1] < time.monotonic() - start


def test_a_wait_for_room_counts_as_queue_time(planted):
    def one_behind_another():
        with (
            ThreadPoolExecutor() as pool,
            switched_on(planted, "slow"),
            calling(planted, input_ids=[20] * 6000, sampling_parameters=ENDLESS, stream=True) as call,
        ):
            next(iter(call))
            pool.submit(infer, planted, input_ids=[21] * 3000, parameters={"max_tokens": 1})
            wait_for(lambda: planted.metric("weir_waiting_sequences") == 1)
            time.sleep(1)

    (count, seconds), *_ = observed(planted, one_behind_another)
    assert count == 2
    assert seconds >= 1


@pytest.mark.parametrize("client", [openai_stream, triton_grpc])
def test_each_request_has_one_line_in_the_log_and_none_has_its_prompt(planted, client):
    name, prompt = client.__name__, MESSAGES[0]["content"]
    list(client(planted, {**STEADY, "max_tokens": 7}, f"{name} served"))
    assert_fails(client(planted, {"tool_choice": prompt}, f"{name} refused"), "tool_choice")
    assert_fails(client(planted, FAULTS["nan"][0], f"{name} failed"), "not finite")
    with switched_on(planted, "slow"), closing(client(planted, ENDLESS, f"{name} left")) as reply:
        begun(reply)
    assert_idle(planted)

    def lines(case):
        return re.findall(f"request '{name} {case}'(.*)", planted.log)

    wait_for(lambda: lines("left"))
    (served,), (refused,), (failed,), (left,) = map(lines, ("served", "refused", "failed", "left"))
    assert re.search(r"\d+ tokens in \(\d+ cached\), 7 out", served)
    assert "invalid_request" in refused
    assert re.search("server_error|not finite", failed)
    assert re.search("abandoned|halted", left)
    assert prompt not in planted.log


def test_a_request_id_cannot_forge_a_line_of_the_log(planted):
    infer(planted, text_input="Hi", parameters={"max_tokens": 1}, request_id="one\nforged")
    assert "request 'one\\nforged': finished" in planted.log
