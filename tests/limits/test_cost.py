"""With the default limits: what agents send is served, and the dearest requests hold up nobody."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.servers import wait_for
from tests.decoder.prompt.models import SMOL2, prompter, small_prompter
from tests.limits.asking import CHAT, COMPLETIONS, MESSAGES, ROUTES, answering, body, refusal, said, tools
from weir import WeirError
from weir_protocol.request import Request


def fields(count, name="field"):
    return {"type": "object", "properties": {f"{name}{at}": {"type": "string"} for at in range(count)}}


@pytest.mark.parametrize(
    ("route", "unit"), list(zip(ROUTES, ["<", "a b ", "<|im_end|>", "river "], strict=True))
)
def test_a_prompt_of_megabytes_is_refused_without_being_counted_to_its_end(http, route, unit):
    message = refusal(http.post(route, json=body(route, unit * (8_000_000 // len(unit)))), 400)
    assert int(message.partition("more than ")[2].split()[0]) < 50_000


@pytest.mark.parametrize("unit", [" ", "=", "<", " information", "\n\n\t", "水é"])
def test_a_long_prompt_that_just_fits_is_not_refused(unit):
    request = Request(messages=said(unit * (140_000 // len(unit))))
    whole = prompter(SMOL2).build(request)
    assert prompter(SMOL2).build(request, len(whole.ids)) == whole
    with pytest.raises(WeirError, match="more than"):
        prompter(SMOL2).build(request, len(whole.ids) // 2)


def test_reasoning_that_the_template_drops_does_not_count(http):
    old = {"role": "assistant", "content": "Yes.", "reasoning_content": "if a < b " * 50_000}
    assert http.post(CHAT, json=body(CHAT, messages=[*said("Hi"), old, *said("And?")])).status_code == 200


def test_a_typed_control_token_stays_text_wherever_it_falls_in_a_long_prompt():
    through = small_prompter("{% for m in messages %}{{ m.content }}{% endfor %}")
    control = through.vocabulary.tokenizer.convert_tokens_to_ids("<|im_end|>")
    for before in (65_530, 65_535, 65_536):
        text = "a" * before + "<|im_end|><think>."
        prompt = through.build(Request(messages=said(text)))
        assert (prompt.text, control in prompt.ids) == (text, False)


def test_tokens_are_counted_past_the_context(http):
    response = http.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES, " river" * 40_000))
    assert 40_000 < response.json()["input_tokens"] < 40_100


def test_a_long_session_with_hundreds_of_tools_is_within_the_limits(http):
    use = {"type": "tool_use", "id": "a", "name": "tool0", "input": {"path": "a", "line": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "ok"}]}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}] * 1000
    request = body(MESSAGES, messages=said("Hi") + turns, tools=tools(MESSAGES, [fields(12)] * 300))
    assert http.post(f"{MESSAGES}/count_tokens", json=request).json()["input_tokens"] > 100_000


def test_forty_strict_tools_compile(http):
    offered = tools(CHAT, [fields(5, f"of{at}_") for at in range(40)], strict=True)
    assert http.post(CHAT, json=body(CHAT, tools=offered, tool_choice="required", n=8)).status_code == 200


def test_the_most_and_longest_stop_strings_still_match(http):
    stops = [f"{at:03}".ljust(4096, "~") for at in range(256)]
    request = body(COMPLETIONS, stop=stops, max_tokens=4000, replay={"text": f"007~~ {stops[200]} after"})
    (choice,) = http.post(COMPLETIONS, json=request).json()["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("007~~ ", stops[200])


def test_schemas_that_would_compile_for_minutes_are_refused_while_others_are_served(server, http):
    patterns = {"patternProperties": {f"^a{at}_": {} for at in range(4000)}}
    slow = [answering(fields(7000, f"f{at}_")) for at in range(8)]
    slow += [answering(patterns)]
    with ThreadPoolExecutor(len(slow)) as pool:
        pending = [pool.submit(http.post, CHAT, json=body(CHAT) | each) for each in slow]
        wait_for(lambda: any(future.done() for future in pending), seconds=120)
        assert http.post(CHAT, json=body(CHAT)).status_code == 200
        # Had it waited its turn for one of four workers, three at most would be left.
        assert sum(not future.done() for future in pending) > 3
    messages = [refusal(future.result(), 400) for future in pending]
    assert [message.split(".")[0].split(":")[0] for message in messages] == ["response_format"] * 9
    assert all("max_compile_s" in message for message in messages)
    assert http.post(CHAT, json=body(CHAT) | answering(fields(3))).status_code == 200
