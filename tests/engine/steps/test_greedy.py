"""Greedy tokens on the tuned CPU path are those of transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness import REAL_MODEL
from tests.engine.steps.support import Rig, prompt, run, sequence, tiny, vocabulary
from weir_engine.loading.load import load_model

WINDOW = {"sliding_window": 21}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": lambda: Rig(*tiny(attention_bias=True, mlp_bias=True)),
    "llama-stock": lambda: Rig(*tiny(tie_word_embeddings=True), fused=False),
    "llama-float16": lambda: Rig(*tiny(dtype=torch.float16, tie_word_embeddings=True)),
    "llama-float32": lambda: Rig(*tiny(dtype=torch.float32, num_key_value_heads=4)),
    "llama-one-thread": lambda: Rig(*tiny(), threads=1),
    "gemma2": lambda: Rig(*tiny("gemma2", attn_logit_softcapping=2.0, **MIXED)),
    "gemma3-stock": lambda: Rig(*tiny("gemma3_text", **MIXED), fused=False),
    "mixtral-stock": lambda: Rig(*tiny("mixtral", **EXPERTS), fused=False),
    "gpt-oss-stock": lambda: Rig(*tiny("gpt_oss", **EXPERTS, **MIXED), fused=False),
    "gpt2": lambda: Rig(*tiny("gpt2", vocab_size=49159)),
    "smollm2-135m": lambda: Rig(
        load_model(REAL_MODEL), AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype="float32")
    ),
}
TEXT = (
    "A weir is a low dam across a river. It raises the water behind it and lets the rest flow over its "
    "crest, so that a mill, a lock or a gauge always has the depth that it needs. Fish pass by a ladder at "
    "one side, and boats by a cut at the other. The oldest were made of stakes and brushwood, and the"
)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]()


def test_a_request_alone(model):
    alone = sequence(vocabulary().encode(TEXT))
    run(model.engine(), [alone])
    assert len(alone.turn.tokens) == 20
    model.assert_greedy([alone])


def test_a_prompts_logprobs(model):
    scored = sequence(prompt(40), max_tokens=0, prompt_logprobs=0)
    [chunk] = run(model.engine(), [scored])[scored]
    expected = model.logits(scored).log_softmax(-1)[range(39), scored.tokens[1:].tolist()]
    assert [entry.logprob for entry in chunk.prompt_logprobs[1:]] == pytest.approx(
        expected.tolist(), abs=1e-3
    )


def test_a_batch_of_mixed_lengths_with_chunked_prefill(model):
    batch = [sequence(prompt(length, length), max_tokens=12) for length in (1, 15, 16, 17, 70)]
    run(model.engine(step_tokens=29), batch)
    model.assert_greedy(batch)


def test_after_a_preemption(model):
    engine = model.engine(blocks=6)
    batch = [sequence(prompt(14, seed), max_tokens=24) for seed in range(3)]
    run(engine, batch)
    assert engine.stats().preemptions > 0
    assert [len(each.turn.tokens) for each in batch] == [24] * 3
    model.assert_greedy(batch)
