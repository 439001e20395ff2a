"""vLLM's request fields and routes, each by its effect."""

import json
import re
from importlib.metadata import version

import httpx
import pytest

from tests.client.shim.threaded import shim_on_a_thread
from weir.shim.app import create_app
from weir.shim.keys import KeyRing
from weir_protocol.settings import read_settings

ASK = [{"role": "user", "content": "When does the ferry leave?"}]
CHAT, RAW = "/v1/chat/completions", "/v1/completions"
FLAG = {
    "type": "object",
    "properties": {"late": {"type": "boolean"}},
    "required": ["late"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def web(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


def post(web, path=CHAT, **fields):
    prompt = {"messages": ASK} if path == CHAT else {"prompt": "The ferry"} if path == RAW else {}
    response = web.post(path, json=prompt | {"temperature": 0, "max_tokens": 40} | fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def text_of(reply):
    [choice] = reply["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def tokens(web, text):
    return post(web, "/tokenize", prompt=text, add_special_tokens=False)["tokens"]


@pytest.mark.parametrize("path", [CHAT, RAW])
@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("json", FLAG, r'\s*\{\s*"late"\s*:\s*(true|false)\s*\}'),
        ("json", json.dumps(FLAG), r'\s*\{\s*"late"\s*:\s*(true|false)\s*\}'),
        ("regex", r"^\d{2}:\d{2}/[ap]m$", r"\d{2}:\d{2}/[ap]m"),
        ("choice", ["at noon", "at dusk", 'never "ever"'], 'at noon|at dusk|never "ever"'),
        ("grammar", 'root ::= pier " at " [1-9]\npier ::= "East" | "West"', "(East|West) at [1-9]"),
        ("grammar", 'start: PIER "!"\nPIER: "East" | "West"', "(East|West)!"),
    ],
)
def test_structured_outputs_shape_the_answer(web, path, older, name, value, pattern):
    fields = {f"guided_{name}": value} if older else {"structured_outputs": {name: value}}
    reply = post(web, path, max_tokens=200, reasoning_effort="none", **fields)
    assert re.fullmatch(pattern, text_of(reply))
    assert reply["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_json": {"type": "strng"}}, "guided_json"),
        ({"structured_outputs": {"grammar": "root ::= absent"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ],
)
def test_a_bad_constraint_is_refused_by_the_name_that_was_sent(web, fields, param):
    response = web.post(CHAT, json={"messages": ASK, **fields})
    assert (response.status_code, response.headers["x-should-retry"]) == (400, "false")
    assert response.json()["error"]["param"].startswith(param)


def test_only_allowed_tokens_are_written_and_no_bad_word(web):
    ids = tokens(web, " red") + tokens(web, " fox")
    free = text_of(post(web, RAW, allowed_token_ids=ids, temperature=2, seed=1))
    assert set(free.split()) == {"red", "fox"}
    assert " red fox" in free
    limited = text_of(post(web, RAW, allowed_token_ids=ids, temperature=2, seed=1, bad_words=["red fox"]))
    assert (len(limited.split()), " red fox" in limited) == (40, False)
    assert text_of(post(web, RAW, allowed_token_ids=ids, bad_words=["red"])) == " fox" * 40


def test_allowed_tokens_narrow_a_grammar(web):
    for word in ("yes", "no"):
        assert (
            text_of(post(web, RAW, guided_choice=["yes", "no"], allowed_token_ids=tokens(web, word))) == word
        )


@pytest.mark.parametrize(
    ("fields", "kept"), [({}, slice(-3, None)), ({"truncation_side": "right"}, slice(3))]
)
def test_a_prompt_is_truncated_even_if_it_is_over_the_context(web, fields, kept):
    prompt = "The ferry " + "waits " * 9000 + "at the pier"
    [choice] = post(web, RAW, prompt=prompt, truncate_prompt_tokens=3, return_token_ids=True, **fields)[
        "choices"
    ]
    assert choice["prompt_token_ids"] == tokens(web, prompt)[kept]


def test_minus_one_truncates_to_what_leaves_room(web):
    reply = post(web, "/tokenize", prompt="waits " * 9000, truncate_prompt_tokens=-1, max_tokens=100)
    assert reply["count"] == reply["max_model_len"] - 100


def test_the_generation_prompt_can_be_left_off(web):
    prompts = [
        post(web, "/tokenize", messages=ASK, add_generation_prompt=on)["prompt"] for on in (True, False)
    ]
    assert prompts[0] == prompts[1] + "<|im_start|>assistant\n"


def test_reasoning_can_be_kept_from_the_client(web):
    reply = post(web, replay={"text": "<think>Hm.</think>Noon."}, include_reasoning=False)
    [choice] = reply["choices"]
    assert (text_of(reply), "reasoning_content" in choice["message"], choice["interventions"]) == (
        "Noon.",
        False,
        [],
    )
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "<|im_start|>" * 3)])
def test_a_raw_completion_goes_on_past_a_turns_start_and_shows_it_if_asked(web, skip, text):
    only = {"allowed_token_ids": tokens(web, "<|im_start|>"), "max_tokens": 3, "skip_special_tokens": skip}
    reply = post(web, RAW, **only)
    assert (text_of(reply), reply["choices"][0]["finish_reason"]) == (text, "length")
    assert post(web, CHAT, **only)["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("path", [CHAT, RAW])
def test_a_stop_token_is_named_by_its_id(web, path):
    [token] = tokens(web, " noon")
    [choice] = post(web, path, replay={"text": "At noon sharp"}, stop_token_ids=[token])["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", token)


def test_the_prompts_ids_come_once(web):
    ids = post(web, "/tokenize", messages=ASK)["tokens"]
    assert post(web, return_token_ids=True, n=2)["prompt_token_ids"] == ids
    chunks = post(web, return_token_ids=True, stream=True)
    assert chunks[0]["prompt_token_ids"] == ids
    assert "prompt_token_ids" not in chunks[-1]
    choices = post(web, RAW, prompt=["The", "A ferry"], return_token_ids=True, n=2)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [tokens(web, "The")] * 2 + [
        tokens(web, "A ferry")
    ] * 2
    assert "prompt_token_ids" not in post(web)


def test_logprobs_can_name_tokens_by_id(web):
    fields = {"return_tokens_as_token_ids": True, "return_token_ids": True, "max_tokens": 3}
    [raw] = post(web, RAW, logprobs=1, **fields)["choices"]
    assert raw["logprobs"]["tokens"] == [f"token_id:{token}" for token in raw["token_ids"]]
    assert [*raw["logprobs"]["top_logprobs"][0]] == raw["logprobs"]["tokens"][:1]
    [chat] = post(web, logprobs=True, **fields)["choices"]
    assert [each["token"] for each in chat["logprobs"]["content"]] == [
        f"token_id:{t}" for t in chat["token_ids"]
    ]


@pytest.mark.parametrize("path", [CHAT, RAW])
def test_usage_can_come_with_every_chunk(web, path):
    chunks = post(
        web,
        path,
        stream=True,
        max_tokens=200,
        ignore_eos=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
    )
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert (counts == sorted(counts), counts[0] < 200, counts[-2:]) == (True, True, [200, 200])
    assert len({chunk["usage"]["prompt_tokens"] for chunk in chunks}) == 1
    assert "token_ids" not in json.dumps(chunks)


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": "ferry"},
        {"bad_words": ["ferry", ""]},
        {"repetition_detection": {"max_pattern": 4, "min_count": 3}},
        {"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}},
        {"allowed_token_ids": "5"},
        {"allowed_token_ids": []},
        {"truncate_prompt_tokens": "all"},
        {"allowed_token_ids": [10**6]},
        {"stop_token_ids": [10**6]},
        {"truncation_side": "middle"},
        {"include_reasoning": "never"},
        {"skip_special_tokens": []},
        {"add_generation_prompt": 7},
        {"add_special_tokens": {}},
        {"return_tokens_as_token_ids": "please"},
        {"stream_options": {"continuous_usage_stats": "often"}},
        {"structured_outputs": {"regexp": "a+"}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"json_object": "no"}},
    ],
)
def test_a_value_that_cannot_be_used_is_refused_by_name(web, fields):
    response = web.post(
        CHAT, json={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | fields
    )
    assert (response.status_code, response.json()["error"]["param"].partition(".")[0]) == (400, *fields)


def test_an_ignored_field_is_logged_once(web, server):
    for _ in range(2):
        post(web, **{"length_penalty\n": 2, "top_k": 3})
    assert (server.log.count(r"field 'length_penalty\n' is ignored"), "'top_k'" in server.log) == (1, False)


def test_the_tokenizer_can_be_used_from_afar(web):
    info = web.get("/tokenizer_info").json()
    assert (info["eos_token"], "<|im_start|>" in info["chat_template"]) == ("<|im_end|>", True)
    text = "Saône <|im_end|> 字"
    assert post(web, "/detokenize", tokens=tokens(web, text)) == {"prompt": text}
    assert (post(web, "/detokenize", tokens=[]), tokens(web, "")) == ({"prompt": ""}, [])
    assert web.post("/detokenize", json={"tokens": [10**6]}).json()["error"]["param"] == "tokens"


def test_tokenize_keeps_an_anthropic_system(web):
    assert (
        "system\nBe brief."
        in post(web, "/tokenize", messages=ASK, system=[{"type": "text", "text": "Be brief."}])["prompt"]
    )


def test_probes_and_prometheus_find_their_routes(web):
    assert web.get("/version").json() == {"version": version("triton-weir")}
    assert (web.get("/ping").status_code, web.post("/ping").status_code) == (200, 200)
    assert "\nweir_" in web.get("/metrics").text


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("", None),
        ("https://b.example", None),
        ("https://b.example, https://a.example/", "https://a.example"),
        ('["HTTPS://A.example:443"]', "https://a.example"),
        ('["*"]', "*"),
    ],
)
def test_a_page_may_call_only_from_an_origin_that_was_given(server, setting, allowed):
    origins = read_settings({"allowed_origins": setting}).server.origins
    asking = {"origin": "https://a.example", "access-control-request-method": "POST"}
    app = create_app(server.grpc, KeyRing(["key"]), origins=origins)
    with shim_on_a_thread(app) as url, httpx.Client(base_url=url) as client:
        assert client.options(CHAT, headers=asking).headers.get("access-control-allow-origin") == allowed
        assert client.post(CHAT, headers=asking).status_code == (401 if allowed else 403)


def test_an_overflow_is_told_in_the_words_that_agents_look_for(web):
    for path, fields in (CHAT, "messages"), ("/v1/responses", "input"):
        error = web.post(path, json={fields: [{"role": "user", "content": "waits " * 9000}]}).json()["error"]
        assert "This model's maximum context length is 8192 tokens" in error["message"]


def test_messages_tells_a_full_context_from_max_tokens(web):
    spare = 8192 - post(web, "/tokenize", messages=[{"role": "user", "content": "a"}])["count"]
    fields = {"messages": [{"role": "user", "content": "a" + " a" * (spare - 3)}], "ignore_eos": True}
    reasons = [post(web, "/v1/messages", max_tokens=most, **fields)["stop_reason"] for most in (2, 9)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]
