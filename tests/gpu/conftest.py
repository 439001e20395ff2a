import os

import pytest
import torch

from harness.host_device import HostDevice
from weir_engine.cuda.device import CudaDevice


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth GPU test, from the Ith")
    parser.addoption("--rehearse", action="store_true", help="one tiny case of each GPU test, with no GPU")


def pytest_collection_modifyitems(config, items):
    """The options exist only when this folder is named on the command line."""
    if config.getoption("rehearse", False):
        items[:] = {(item.path, item.originalname): item for item in items}.values()
    index, count = map(int, config.getoption("shard", "0/1").split("/"))
    items[:] = items[index::count]


@pytest.fixture
def gpu(request):
    if request.config.getoption("rehearse", False):
        return HostDevice(free=2**30)
    assert torch.cuda.is_available(), "these tests need a GPU"
    assert os.environ["TRITON_INTERPRET"] == "0", "run them with `make test-gpu`"
    # Other test processes share the GPU.
    torch.cuda.empty_cache()
    return CudaDevice()


@pytest.fixture
def sized(gpu):
    """The first of two values on a GPU, and the second in a rehearsal."""
    return lambda real, tiny: real if gpu.device.type == "cuda" else tiny
