import os

import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_card():
    assert torch.cuda.is_available(), "these tests need a CUDA card"
    assert os.environ.get("TRITON_INTERPRET") != "1", "run them alone, with `-m gpu`"
