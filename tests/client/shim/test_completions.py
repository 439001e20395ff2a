import pytest
from openai.types import Completion

from tests.client.samples import events, replay, strictly

# The SDK marks this whole API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TEXT = "The café by the weir"


def test_a_raw_reply_keeps_its_markers(http):
    response = http.post("/v1/completions", json={"prompt": TEXT, **replay("<think>a</think>b")})
    [completion] = strictly(Completion, [response.json()])
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == ("<think>a</think>b", "stop")


def test_several_prompts_number_their_choices_in_order(oai, sdk):
    prompts = [TEXT, "Rain"]
    ids = [sdk.tokenize(prompt).tokens for prompt in prompts]
    options = {"model": "tiny", "n": 2, "temperature": 0, "max_tokens": 4, "echo": True}
    whole = oai.completions.create(prompt=prompts, **options)
    assert [(c.index, c.text[:4]) for c in whole.choices] == [
        (0, "The "),
        (1, "The "),
        (2, "Rain"),
        (3, "Rain"),
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, ids)), 16)

    texts = [""] * 4
    for chunk in oai.completions.create(prompt=ids, stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_harness_can_score_a_prompt(oai, sdk, max_tokens):
    ids = sdk.tokenize(TEXT).tokens
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    [choice] = oai.completions.create(model="tiny", prompt=[ids], **options).choices
    scores = choice.logprobs
    assert (
        len(scores.tokens) == len(scores.token_logprobs) == len(scores.top_logprobs) == len(ids) + max_tokens
    )
    assert "".join(scores.tokens[: len(ids)]) == choice.text[: len(TEXT)] == TEXT
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    for token, score, top in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == score <= max(top.values()) < 0
    for token, offset in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False):
        assert choice.text[offset:].startswith(token)


def test_a_token_scores_the_same_generated_and_in_a_prompt(oai, sdk):
    ids = sdk.tokenize(TEXT).tokens
    options = {"model": "tiny", "logprobs": 0, "temperature": 0, "extra_body": {"return_token_ids": True}}
    [first] = oai.completions.create(prompt=ids, max_tokens=3, **options).choices
    [again] = oai.completions.create(prompt=ids + first.token_ids, max_tokens=0, echo=True, **options).choices
    assert again.logprobs.token_logprobs[-3:] == pytest.approx(first.logprobs.token_logprobs, abs=1e-2)


def test_streamed_logprobs_join_to_the_blocking_ones(http):
    body = {"prompt": "Look: 🦦", "echo": True, "logprobs": 0, **replay(" and 🦦 too", "length")}
    [whole] = http.post("/v1/completions", json=body).json()["choices"]
    chunks = events(http.post("/v1/completions", json=body | {"stream": True}))
    for key in ("tokens", "text_offset"):
        assert [x for chunk in chunks for x in chunk["choices"][0]["logprobs"][key]] == whole["logprobs"][key]
    assert whole["text"][whole["logprobs"]["text_offset"][-1] :] == " too"


def test_prompt_logprobs_come_by_token_id_as_in_vllm(http, sdk):
    ids = sdk.tokenize(TEXT).tokens
    [choice] = http.post(
        "/v1/completions", json={"prompt": ids, "prompt_logprobs": 1, "max_tokens": 1}
    ).json()["choices"]
    first, *rest = choice["prompt_logprobs"]
    assert first is None
    assert [int(next(iter(entry))) for entry in rest] == ids[1:]
    assert all(1 in [token["rank"] for token in entry.values()] for entry in rest)
