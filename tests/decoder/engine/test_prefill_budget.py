"""The prefill budget on a simulated GPU, where the host runs ahead of the device."""

from types import SimpleNamespace

import pytest
import torch

from weir_decoder.engine.prefill_budget import PrefillBudget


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
    budget, chunks = PrefillBudget(4096, 0.05, torch.device("cuda")), []
    for _ in range(30):
        chunks.append(budget.start_step()[0])
        # A step takes 6 ms, and 25 microseconds a row. So 1,760 rows fill 50 ms.
        clock.ends.append(max(clock.host, clock.ends[-1]) + 0.006 + chunks[-1] * 25e-6)
        clock.host = max(clock.host, clock.ends[-1 - steps_ahead])
        budget.end_step(chunks[-1])
    assert chunks == sorted(chunks)
    assert 1700 < chunks[-1] <= 1760
