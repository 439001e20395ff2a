"""Checkpoints that each format's own tool wrote, against a reference that dequantized them. See `writers`."""

import json

import pytest
import torch

from tests.decoder.model.architectures import own_logits
from tests.decoder.model.checkpoints.filling import filled
from tests.decoder.model.checkpoints.writers.reference import FIXTURES
from weir_decoder.model.loading import load_model

NAMES = sorted(path.stem for path in FIXTURES.glob("*.json"))


def reference(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_give_the_references_logits(name):
    model = filled(load_model(str(FIXTURES / name), dtype="float32"))
    model.set_attn_implementation("eager")
    for run in reference(name):
        [logits] = own_logits(model, [run["tokens"][:-1]])
        torch.testing.assert_close(logits.amax(dim=1), torch.tensor(run["logits"]), atol=2e-3, rtol=0)
