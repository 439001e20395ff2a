"""Images on the CUDA runner, on host tensors in the interpreter."""

import pytest

from harness.host_device import HostDevice
from tests.engine.model.few_programs import use_few_programs
from tests.engine.model.vision.checkpoints import picture, seeing
from tests.engine.steps.support import run
from weir_engine.cuda import runner as cuda
from weir_engine.engine import Engine
from weir_protocol.settings.engine import EngineSettings

pytestmark = pytest.mark.filterwarnings("ignore:Conversion of an array")


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        *(("idefics3", True), ("qwen3_vl", True), ("qwen3_5", True), ("gemma3", True), ("gemma4", True)),
        *(("qwen3_vl", False), ("qwen3_5", False), ("gemma4", False)),
    ],
)
def test_images_give_transformers_logits_in_a_mixed_batch_and_then_decode_in_graphs(kind, fused, monkeypatch):
    use_few_programs(monkeypatch, _SHORTEST_PIECE=16)
    model, card = seeing(kind), HostDevice()
    settings = EngineSettings(max_sequences=2, draft_tokens=0, fused=fused)
    engine = Engine(cuda.CudaRunner(model.text_model(), settings, 128, 0, card), settings, 128)
    engine.overlap = kind != "qwen3_5"
    sequences = [model.sequence(each, max_tokens=2, logprobs=0) for each in ([2], [1, picture(1, 24, 16), 1])]
    events = run(engine, sequences)
    for each in sequences:
        model.assert_logprobs(each, events[each])
    assert card.replays
