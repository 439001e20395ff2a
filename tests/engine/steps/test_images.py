"""Prompts with images, on the engine and against transformers' whole model."""

import functools

import pytest

from tests.engine.model.vision.checkpoints import FAMILIES, SOFT, Seeing, picture, seeing
from tests.engine.steps.support import Rig, run, sequence
from tests.engine.steps.test_hybrids import LOOP

# Between them: looking ahead, rotary axes, deepstack and recurrent states.
HARD = ["gemma3", "qwen3_vl", "qwen3_5"]
SCORED = {"max_tokens": 4, "logprobs": 0}
ONE, OTHER, TALL = picture(1), picture(2), picture(3, 24, 48)


@functools.cache
def rig_of(kind, fused=True):
    return Rig(seeing(kind).text_model(), None, fused=fused, kv_cache_gb=0.01)


def check(kind, events):
    assert events
    for each, chunks in events.items():
        seeing(kind).assert_logprobs(each, chunks)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", FAMILIES)
def test_images_give_transformers_logits_alone_and_in_a_mixed_batch(kind, fused):
    model, rig = seeing(kind), rig_of(kind, fused)
    check(kind, run(rig.engine(), [model.sequence([3, ONE, 5], prompt_logprobs=0, **SCORED)]))
    prompts = [9], [2, TALL, 2, OTHER, 3], [18, ONE], [40]
    # Chunks end inside images, and some sequences decode meanwhile.
    check(kind, run(rig.engine(step_tokens=13), [model.sequence(each, **SCORED) for each in prompts]))


@pytest.mark.parametrize("kind", HARD)
def test_a_picture_is_reused_from_the_cache_and_another_with_the_same_tokens_is_not(kind):
    model, engine = seeing(kind), rig_of(kind).engine()
    first, again, other = (model.sequence([33, each, 30], **SCORED) for each in (ONE, ONE, OTHER))
    assert first.generation.prompt == other.generation.prompt
    for each in (first, again, other):
        check(kind, run(engine, [each]))
    assert again.generation.cached_tokens > first.prompt_length - 30
    assert other.generation.cached_tokens <= 32


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_a_cached_prefix_may_end_inside_an_image(kind):
    model, engine = seeing(kind), rig_of(kind).engine(step_tokens=5)
    first, second = (model.sequence([3, ONE, words], **SCORED) for words in (20, 21))
    run(engine, [first])
    check(kind, run(engine, [second]))
    assert second.generation.cached_tokens == 32


def test_an_image_that_looks_ahead_does_not_wait_for_the_end_of_an_older_prompt():
    model, engine = seeing("gemma3"), rig_of("gemma3").engine(step_tokens=5)
    older, shown = model.sequence([200], **SCORED), model.sequence([3, ONE, 2], share=["b"], **SCORED)
    engine.add([older, shown])
    chunks = []
    while not shown.finished:
        chunks += [chunk for each, chunk in engine.step() if each is shown]
    assert 0 < older.block_table.length < 100
    check("gemma3", {shown: chunks})


def test_image_tokens_without_a_picture_are_text_and_share_no_block_with_one():
    model, engine = seeing("qwen3_vl"), rig_of("qwen3_vl").engine()
    shown = model.sequence([3, ONE, 20], **SCORED)
    run(engine, [shown])
    typed = sequence(shown.generation.prompt, **SCORED)
    run(engine, [typed])
    assert SOFT in typed.tokens[:16]
    assert typed.generation.cached_tokens == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", HARD)
def test_a_preempted_sequence_computes_its_image_again(kind, overlap):
    model = seeing(kind)
    engine = rig_of(kind).engine(blocks=8, overlap=overlap and kind != "qwen3_5")
    sequences = [model.sequence([2, each, 2], max_tokens=70, logprobs=0) for each in (ONE, OTHER)]
    check(kind, run(engine, sequences))
    assert engine.stats().preemptions


@pytest.mark.parametrize("kind", HARD)
def test_choices_share_one_prefill_of_an_image(kind):
    fields = {"stream": "one", "temperature": 1, "seed": 1, **SCORED}
    choices = [seeing(kind).sequence([3, ONE, 28], choice=index, **fields) for index in range(3)]
    check(kind, run(rig_of(kind).engine(), choices))
    assert min(each.generation.cached_tokens for each in choices[1:]) >= 48


@pytest.mark.parametrize("kind", HARD)
def test_drafts_and_a_rollback_after_an_image_keep_the_logits(kind):
    model, engine = seeing(kind), rig_of(kind).engine()
    looper = model.sequence([3, ONE, 1], logprobs=0, **LOOP)
    check(kind, run(engine, [looper]))
    assert looper.turn.rolled_back
    assert engine.stats().accepted_tokens


@pytest.mark.parametrize("kind", HARD)
def test_a_sequence_that_is_cut_back_into_its_image_computes_the_rest_again(kind):
    model, engine = seeing(kind), rig_of(kind).engine(step_tokens=7, draft_tokens=0)
    engine.add([cut := model.sequence([3, ONE, 12], max_tokens=8, logprobs=0)])
    chunks = []
    while len(cut.turn.tokens) < 3:
        chunks += [chunk for _, chunk in engine.step()]
    engine._cache.truncate(cut.block_table, 20)
    check(kind, {cut: chunks + run(engine)[cut]})


def test_an_image_looks_ahead_in_a_pool_of_sliding_windows():
    model = Seeing("gemma3", num_hidden_layers=4, layer_types=["sliding_attention"] * 3 + ["full_attention"])
    rig = Rig(model.text_model(), None, kv_cache_gb=4096 * 4 * 28 / 2**30, step_tokens=48)
    assert rig.runner.window_pool
    engine = rig.engine(step_tokens=20)
    for words in (100, 101):
        prompt = model.sequence([60, ONE, 9, OTHER, words], **SCORED)
        model.assert_logprobs(prompt, run(engine, [prompt])[prompt])
