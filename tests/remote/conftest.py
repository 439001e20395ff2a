from contextlib import ExitStack, closing
from functools import cache

import pytest

from harness.fake_vllm import fake_vllm
from tests.remote.offline import OfflineWeir
from weir_decoder import decoder
from weir_decoder.backends.remote import engine as engine_module
from weir_decoder.backends.remote import model_card
from weir_decoder.prompt import tokenizer

_load_once = cache(tokenizer.load_tokenizer)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_engine(stack):
    return lambda **attributes: stack.enter_context(fake_vllm(**attributes))


@pytest.fixture
def engine(new_engine):
    return new_engine()


@pytest.fixture
def connect(stack, monkeypatch):
    """Weir in this process, on these engines."""
    monkeypatch.setattr(engine_module, "CHECK_EVERY", 0.2)
    for module in (model_card, decoder):
        monkeypatch.setattr(module, "load_tokenizer", _load_once)
    return lambda *engines, **settings: stack.enter_context(closing(OfflineWeir(engines, settings)))
