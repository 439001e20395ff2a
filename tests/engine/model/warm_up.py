"""A runner with every kind of step in reach, and steps of all those kinds."""

from dataclasses import replace

from tests.engine.model.architectures import tiny
from tests.engine.model.batches import batch_of
from weir_engine.cuda.runner import CudaRunner
from weir_engine.loading.load import plug_in
from weir_protocol.settings.engine import EngineSettings

CONTEXT = 1200
CHANGES = {
    # Its experts get 17 to 32 rows only from steps of 170 to 329.
    "qwen3_moe": {"num_hidden_layers": 1, "num_experts": 40, "num_experts_per_tok": 2},
    "qwen3_5_text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}


def start(kind, card, **changes):
    model = tiny(kind, **{"moe_intermediate_size": 32, "max_position_embeddings": CONTEXT} | CHANGES[kind])
    settings = EngineSettings(**{"max_sequences": 4, "quantize": "int8"} | changes)
    return CudaRunner(plug_in(model), settings, CONTEXT, CONTEXT, card)


def steps(runner):
    tokens, blocks = [[5] * CONTEXT] * 4, [[*range(64), *range(64 + 11 * i, 75 + 11 * i)] for i in range(4)]
    assert runner.num_blocks > blocks[-1][-1]
    lengths = 1, 2, 7, 17, 33, 65, 100, 129, 200, 333, 511, 513, 767, 1100
    spans = [{0: range(length)} for length in lengths] + [{0: range(1100, 1170)}]
    for rows in (1, 9):
        sharing = dict.fromkeys(range(4), range(1030, 1030 + rows))
        spans += [sharing, sharing | {0: range(1030, 1130)}]
    for each in spans:
        step = batch_of(tokens, blocks, each)
        yield replace(step, wanted=step.starts[1:] - 1)
