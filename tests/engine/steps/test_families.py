"""Each family's fused pass gives the logits of transformers in float32, however it is scheduled."""

import pytest
import torch

from tests.engine.steps.support import Rig, prompt, random_model, run, sequence
from tests.engine.steps.test_hybrids import LOOP
from tests.families import FAMILIES
from weir_engine.cpu.fused import FusedModel
from weir_engine.families import describe as families
from weir_engine.loading.load import plug_in


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    model, reference = random_model(request.param.split(":")[0], torch.float32, **FAMILIES[request.param])
    rig = Rig(plug_in(model), reference, kv_cache_gb=0.05)
    assert isinstance(rig.runner._model, FusedModel)
    return rig


def check(rig, engine, batch):
    events = run(engine, batch)
    for each in batch:
        rig.assert_logprobs(each, events[each])


def test_every_fused_model_type_is_tested():
    tested = {name.split(":")[0] for name in FAMILIES}
    assert set(families.FAMILIES) == tested | {"gemma3", "gemma4"}


def test_a_request_alone(family):
    check(family, family.engine(), [sequence(prompt(40), max_tokens=6, logprobs=0)])


def test_a_batch_of_mixed_lengths_with_chunked_prefill(family):
    batch = [sequence(prompt(length, length), max_tokens=6, logprobs=0) for length in (1, 2, 16, 17, 70)]
    check(family, family.engine(step_tokens=29), batch)


def test_after_a_preemption(family):
    engine = family.engine(blocks=6)
    check(family, engine, [sequence(prompt(28, seed), max_tokens=24, logprobs=0) for seed in range(2)])
    assert engine.stats().preemptions > 0


def test_after_a_rollback(family):
    looping = sequence(prompt(21), logprobs=0, **LOOP)
    check(family, family.engine(), [looping])
    assert looping.turn.rolled_back
