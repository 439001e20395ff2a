"""Weir's features on real vLLM, through real Triton and OpenAI's SDK."""

import json
import re
import subprocess

import jsonschema
import openai
import pytest

from harness import REAL_MODEL
from harness.fake_vllm import encode
from harness.servers import WEIR, wait_for
from tests.remote.offline import json_answer
from tests.vllm.asking import chat, client, done, engine_metric
from weir_decoder.decoder import Decoder
from weir_offline.pipeline import generate
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

QUESTION = "What is a weir for?"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "city": {"enum": ["Ghent", "Malmö"]},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"repetition_penalty": 1.3},
        {"frequency_penalty": 1, "presence_penalty": 1},
        {"logit_bias": {"253": -100}},
    ],
    ids=str,
)
def test_greedy_tokens_equal_vllms_own(weir, engine, fields):
    ours, theirs = (chat(server, QUESTION, **fields).choices[0] for server in (weir, engine))
    assert (ours.token_ids, ours.message.content) == (theirs.token_ids, theirs.message.content)
    assert (len(ours.token_ids), ours.interventions) == (24, [])


def test_a_reply_ends_at_the_same_eos_as_vllms_own(weir, engine):
    ours, theirs = (chat(server, "Say hello.", max_tokens=200).choices[0] for server in (weir, engine))
    assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, "stop")
    longer = chat(weir, "Say hello.", min_tokens=len(ours.token_ids) + 5, max_tokens=len(ours.token_ids) + 5)
    assert (longer.choices[0].finish_reason, longer.choices[0].interventions) == ("length", [])


def test_logprobs_equal_vllms_own(weir, engine):
    ours, theirs = (
        chat(server, QUESTION, max_tokens=6, logprobs=True, top_logprobs=3).choices[0].logprobs.content
        for server in (weir, engine)
    )
    for one, other in zip(ours, theirs, strict=True):
        assert [top.bytes for top in one.top_logprobs] == [top.bytes for top in other.top_logprobs]
        assert one.logprob == pytest.approx(other.logprob, abs=1e-3)


def test_a_prompt_is_scored_as_vllm_scores_it(weir, engine):
    body = {"model": REAL_MODEL, "prompt": "The river is high.", "echo": True, "logprobs": 1, "max_tokens": 0}
    ours, theirs = (client(each).completions.create(**body).choices[0].logprobs for each in (weir, engine))
    assert ours.token_logprobs[1:] == pytest.approx(theirs.token_logprobs[1:], abs=1e-3)
    assert len(ours.token_logprobs) == 5


def test_tokens_that_a_grammar_forces_have_the_models_own_logprobs(weir, engine):
    body = {"model": REAL_MODEL, "temperature": 0, "logprobs": 0, "prompt": encode("The river is")}
    forced = json_answer({"const": "far too high"}) | {"return_token_ids": True}
    [ours] = client(weir).completions.create(**body, max_tokens=12, extra_body=forced).choices
    body["prompt"] += ours.token_ids
    [scored] = client(engine).completions.create(**body, max_tokens=0, echo=True).choices
    assert ours.logprobs.token_logprobs == pytest.approx(scored.logprobs.token_logprobs[3:], abs=1e-3)


def test_greedy_tokens_under_a_grammar_equal_those_of_an_engine_that_applies_its_mask(weir):
    # With logprobs, even the text that the grammar forces is split into tokens by the model.
    fields = {"temperature": 0, "max_tokens": 40, "logprobs": True, **json_answer(PERSON)}
    local = Decoder(read_settings({"model": REAL_MODEL, "kv_cache_gb": 0.1, "threads": 1}))
    messages = [{"role": "user", "content": QUESTION}]
    [masked] = generate(local, [Request(messages=messages, options=read_options(fields))])
    [choice] = chat(weir, messages, **fields).choices
    assert choice.token_ids == masked.sent
    assert "refused" in done(choice, "resubmit")


@pytest.mark.parametrize("max_tokens", range(1, 29))
def test_json_cut_at_any_length_fits_its_schema(weir, max_tokens):
    sampling = {"temperature": max_tokens % 2, "seed": max_tokens}
    [choice] = chat(
        weir, "Describe a person.", max_tokens=max_tokens, **sampling, **json_answer(PERSON)
    ).choices
    jsonschema.validate(json.loads(choice.message.content), PERSON)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_required_call_parses(weir, temperature):
    tools = [{"type": "function", "function": {"name": "add_person", "parameters": PERSON, "strict": True}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    [choice] = chat(weir, "Add Ann, 40, of Ghent.", temperature=temperature, seed=1, **fields).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("add_person", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), PERSON)


def test_a_thinking_budget_closes_and_the_model_goes_on_from_the_closer(weir):
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "<think>\nA weir is"}]
    fields = {"continue_final_message": True, "thinking_token_budget": 8, "max_tokens": 60}
    before = weir.metric('weir_resubmits_total{reason="forced"}')
    [choice] = chat(weir, messages, **fields).choices
    assert (done(choice, "thinking_closed"), done(choice, "resubmit")[0]) == (["budget"], "forced")
    assert choice.message.reasoning_content
    assert choice.message.content
    assert weir.metric('weir_resubmits_total{reason="forced"}') == before + 1


def test_a_loop_is_rolled_back(weir):
    sentence = "The water is high and rising. "
    messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": sentence * 12}]
    fields = {"continue_final_message": True, "max_tokens": 200}
    [looping] = chat(weir, messages, guards=False, **fields).choices
    [guarded] = chat(weir, messages, guards="eager", **fields).choices
    assert looping.message.content.count(sentence) > 20
    assert guarded.message.content.count(sentence) < looping.message.content.count(sentence) / 2
    assert done(guarded, "rollback")
    assert "rollback" in done(guarded, "resubmit")
    at = next(each["token"] for each in guarded.interventions if each["name"] == "rollback")
    assert guarded.token_ids[:at] == looping.token_ids[:at]
    assert guarded.token_ids[at] != looping.token_ids[at]


def test_seeded_choices_differ_from_one_another_and_repeat_across_resubmits(weir):
    fields = {"n": 3, "temperature": 1, "seed": 7, "max_tokens": 12, **json_answer(PERSON)}
    first, second = ([c.token_ids for c in chat(weir, "Describe a person.", **fields).choices] for _ in "12")
    assert first == second
    assert len(set(map(tuple, first))) == 3


def test_a_top_p_of_zero_is_greedy(weir):
    assert (
        chat(weir, QUESTION, temperature=1, top_p=0).choices[0].token_ids
        == chat(weir, QUESTION).choices[0].token_ids
    )


def test_a_stop_string_cuts_the_reply_and_frees_the_request(weir, engine):
    whole = chat(weir, QUESTION).choices[0].message.content
    [choice] = chat(weir, QUESTION, stop=[whole[30:36]], max_tokens=1900, ignore_eos=True).choices
    assert choice.message.content.rstrip() == whole[:30].rstrip()
    assert_freed(engine)


def test_a_client_that_leaves_frees_its_requests(weir, engine):
    with chat(weir, QUESTION, stream=True, n=2, max_tokens=1900, ignore_eos=True) as stream:
        for _ in range(6):
            next(stream)
        wait_for(lambda: engine_metric(engine, "num_requests_running") == 2, every=0.2)
    assert_freed(engine)


def assert_freed(engine):
    """Counted in tokens, of which a request that ran on would make 1,900."""
    before = engine_metric(engine, "generation_tokens_total")
    wait_for(lambda: not engine_metric(engine, "num_requests_running"), seconds=60, every=0.2)
    assert engine_metric(engine, "generation_tokens_total") - before < 100


def test_a_reply_ends_at_the_engines_context(weir):
    assert client(weir).models.list().data[0].max_model_len == 2048
    body = {"model": REAL_MODEL, "max_tokens": 100, "extra_body": {"ignore_eos": True}}
    assert client(weir).completions.create(prompt=[1000] * 2045, **body).usage.completion_tokens == 3
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        client(weir).completions.create(prompt=[1000] * 2048, **body)


def test_a_dump_replays_to_the_same_reply(weir, tmp_path):
    answer = chat(weir, "Name a river.", max_tokens=10).choices[0].message.content
    wait_for(lambda: "Name a river." in weir.dump_file.read_text())
    (file := tmp_path / "one.jsonl").write_text(weir.dump_file.read_text().splitlines()[-1])
    assert answer in subprocess.check_output([WEIR, "replay", file, "--triton", weir.grpc], text=True)


@pytest.mark.parametrize(
    "fields",
    [{"bad_words": ["weir", "is a"]}, {"truncate_prompt_tokens": 9}, {"stop_token_ids": [253]}],
    ids=str,
)
def test_a_field_of_vllms_gives_vllms_own_tokens(weir, engine, fields):
    ours, theirs = (chat(server, QUESTION, **fields).choices[0] for server in (weir, engine))
    assert (ours.token_ids, ours.stop_reason) == (theirs.token_ids, theirs.stop_reason)
    assert ours.token_ids != chat(weir, QUESTION).choices[0].token_ids


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[A-F]{2}"}}, r"\d{3}-[A-F]{2}"),
        ({"guided_choice": ["floods", "fishing"]}, "floods|fishing"),
        ({"allowed_token_ids": encode(" red fox"), "max_tokens": 5}, "( ?(red|fox)){5}"),
        (
            {"allowed_token_ids": [1, 3], "max_tokens": 2, "skip_special_tokens": False, "ignore_eos": True},
            "(<.+>){2}",
        ),
    ],
    ids=str,
)
def test_a_constraint_of_vllms_holds(weir, fields, pattern):
    assert re.fullmatch(pattern, chat(weir, QUESTION, **fields).choices[0].message.content)
