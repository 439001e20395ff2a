"""The prefill budget on a simulated GPU, where the host runs ahead of the device."""

from types import SimpleNamespace

import pytest
import torch

from weir_engine.scheduling.step_budget import StepBudget


@pytest.mark.parametrize("steps_ahead", [0, 1, 3])
def test_chunks_settle_at_the_slice_however_far_the_host_runs_ahead(monkeypatch, steps_ahead):
    clock = SimpleNamespace(host=0.0, ends=[0.0] * 4)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = max(clock.host, clock.ends[-1])

        def query(self):
            return self.at <= clock.host

        def elapsed_time(self, end):
            assert end.query()
            return (end.at - self.at) * 1000

    monkeypatch.setattr(torch.cuda, "Event", Event)
    budget, chunks = StepBudget(4096, 0.05, torch.device("cuda")), []
    for _ in range(30):
        chunks.append(budget.start_step()[0])
        # A step takes 6 ms, and 25 microseconds a row. So 1,760 rows fill 50 ms.
        clock.ends.append(max(clock.host, clock.ends[-1]) + 0.006 + chunks[-1] * 25e-6)
        clock.host = max(clock.host, clock.ends[-1 - steps_ahead])
        budget.end_step(chunks[-1], 1)
    assert chunks == sorted(chunks)
    assert 1700 < chunks[-1] <= 1760


def test_only_a_prefill_that_overruns_its_slice_lowers_the_budget(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("weir_engine.transfer.time", SimpleNamespace(perf_counter=lambda: clock.now))
    budget = StepBudget(4096, 0.0625, torch.device("cpu"))

    def after(rows, sequences, seconds):
        budget.start_step()
        clock.now += seconds
        budget.end_step(rows, sequences)
        return budget.start_step()[0]

    assert after(2000, 1, 0.0625) == 2000
    # Quick and slow decode steps, a short prompt, and then a chunk on a long context.
    steps = [(64, 64, 2**-7), (256, 256, 0.125), (100, 65, 2**-7), (2000, 1, 0.125)]
    assert [after(*step) for step in steps] == [2000, 2000, 2000, 1000]


def test_the_rows_for_decoding_follow_the_speed_of_the_last_wide_step(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("weir_engine.transfer.time", SimpleNamespace(perf_counter=lambda: clock.now))
    budget, rows = StepBudget(4096, 0.0625, torch.device("cpu")), []
    # A prompt; a slow step of many; a step of a few; a quick one of many, beside a prompt.
    for step, seconds in ((500, 1), 1), ((200, 200), 2), ((2, 2), 1), ((140, 40), 0.125):
        budget.start_step()
        clock.now += seconds
        budget.end_step(*step)
        rows.append(budget.start_step().decoding)
    assert rows == [200, 40, 40, 128]
