"""The packed linear layer against torch, at sizes that fall between its tiles and panels."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tests.decoder.engine.support import Rig, tiny
from weir_decoder.model.cpu.matrix import Matrix
from weir_decoder.model.cpu.modules import PackedLinear
from weir_decoder.model.cpu.tile import Format
from weir_decoder.model.cpu.work_queue import new_board

DTYPES = {Format.BF16: torch.bfloat16, Format.F16: torch.float16, Format.F32: torch.float32}


@pytest.mark.parametrize("form", [*DTYPES, Format.INT8], ids=lambda form: form.name)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 67), (64, 128), (130, 2051)])
def test_a_packed_layer_computes_what_its_weights_say(form, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(DTYPES.get(form, torch.float32)), torch.randn(outputs)
    matrix = Matrix(weight, bias, form)
    held = torch.from_numpy(matrix.rows(np.arange(outputs)))
    # int8 is off by half a step at most; the rest lose nothing.
    assert (held - weight.float()).abs().max() <= (weight.abs().max() / 253 if form is Format.INT8 else 0)
    # More members than cores: some find the work done when they come.
    layer = PackedLinear(matrix, new_board(5))
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 16, 101):
        x = torch.randn(rows, inputs)
        torch.testing.assert_close(layer(x), x @ held.T + bias, atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize("fused", [True, False])
def test_the_checkpoints_weights_are_not_held_beside_the_packed_ones(fused):
    model, _ = tiny(tie_word_embeddings=True)
    large = [weakref.ref(weight) for weight in model.parameters() if weight.dim() == 2]
    rig = Rig(model, None, fused=fused)
    del model
    gc.collect()
    assert [ref() for ref in large] == [None] * 15
    assert rig.runner.vocab_size == 49152
