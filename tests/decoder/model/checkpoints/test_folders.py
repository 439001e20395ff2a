"""16-bit checkpoints load as transformers loads them, one matrix at a time."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.decoder.model.architectures import SERVED, tiny
from tests.decoder.model.checkpoints.filling import filled
from tests.hybrids import HYBRIDS
from weir_decoder.model.loading import load_model


def tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


@pytest.mark.parametrize("kind", SERVED | HYBRIDS)
def test_every_weight_and_buffer_is_the_one_that_transformers_loads(kind, tmp_path):
    tiny(kind).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    expected = tensors(AutoModelForCausalLM.from_pretrained(tmp_path))
    model = load_model(str(tmp_path))
    assert model.get_input_embeddings().weight.is_meta
    torch.testing.assert_close(tensors(filled(model)), expected, atol=0, rtol=0)
