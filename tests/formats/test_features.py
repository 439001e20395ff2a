"""Every feature, in every family's format."""

import json
from random import Random

import numpy as np
import pytest

from harness.round_trip import misread
from harness.stages import chunk_per_token, header_for, postprocess
from tests.decoder.grammar.test_answers import assert_fits, record, text
from tests.decoder.grammar.test_calls import PARAMETERS
from tests.decoder.rules.play import whole_mask
from tests.formats.families import FAMILIES
from tests.formats.models import ASK, calls, family, tool
from weir_formats.markers import tags_in
from weir_protocol.frames import Ending
from weir_protocol.options import read_options
from weir_protocol.settings import Settings

every = pytest.mark.parametrize("name", FAMILIES)
thinking = pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if each.reasoning[1]])
NOTE = tool(text={"type": "string"})
JSON_ANSWER = {"type": "json_schema", "json_schema": {"schema": record(city=text(), n={"type": "integer"})}}


@every
def test_what_the_template_writes_is_read_back(name):
    assert misread(family(name).folder) == ""


@every
def test_a_long_argument_streams(name):
    model, words = family(name), "word " * 30
    output = model.turn("", "", ("note", {"text": words})).partition("word word")[0] + words
    options = read_options({"tools": [NOTE]})
    header = header_for(options, model.prompt(tools=[NOTE]).parser_config, Settings())
    texts = [model.vocabulary.texts[token] for token in model.vocabulary.encode(output)]
    *chunks, _ = chunk_per_token(texts, Ending("eos", len(output.encode())))
    fragments = [call.arguments for delta in postprocess(header, chunks) for call in delta.calls]
    assert len(fragments) > 25
    assert "".join(fragments).count("word") == 30


@every
@pytest.mark.parametrize("choice", ["auto", "required", {"function": {"name": "note"}}])
def test_a_strict_call_passes_under_any_tool_choice_and_a_wrong_one_does_not(name, choice):
    model = family(name)
    options = {
        "tools": [tool("note", True, text={"enum": ["ab", "cd"]}), tool("notes")],
        "tool_choice": choice,
    }
    reply = model.read(model.turn("", "Hm.", ("note", {"text": "cd"})), **options)
    assert (calls(reply), reply.content, reply.finish_reason) == (
        [("note", {"text": "cd"})],
        "",
        "tool_calls",
    )
    assert reply.interventions == []
    assert model.parse(model.turn("", "", ("note", {"text": "ef"})), **options).masked
    assert bool(model.parse(model.turn("Just words."), **options).masked) == (choice != "auto")


@every
@pytest.mark.parametrize("parallel", [True, False])
def test_a_second_call_comes_only_if_parallel_calls_are_on(name, parallel):
    model, made = family(name), [("note", {"text": "a"}), ("note", {"text": "b"})]
    reply = model.parse(model.turn("", "", *made), tools=[NOTE], parallel_tool_calls=parallel).reply
    assert calls(reply) == made[: 1 + (parallel and FAMILIES[name].parallel)]
    assert len({call.id for call in reply.calls}) == len(reply.calls)


@every
def test_a_call_needs_no_arguments(name):
    model = family(name)
    reply = model.read(model.turn("", "", ("ping", {})), tools=[tool("ping", strict=True)])
    assert (calls(reply), reply.finish_reason) == ([("ping", {})], "tool_calls")


@every
def test_a_call_that_is_cut_off_is_never_offered_as_whole(name):
    model = family(name)
    output = model.turn("", "", ("note", {"text": "rm -rf /tmp/x"}))
    most = len(model.vocabulary.encode(output.partition("/x")[0]))
    assert model.read(output, tools=[NOTE], max_tokens=most).finish_reason == "length"


def at_random(model, random):
    """A model that takes any token that it may, with a liking for those that close something."""
    phrases = [*"\"'}]),\n\\", *model.format.markers, "é😀"]
    liked = [tokens for phrase in sorted(phrases) if (tokens := model.vocabulary.encode(phrase))]
    queue = []

    def choose(turn):
        mask = whole_mask(turn)
        if mask.forced is not None:
            return mask.forced
        # It would stop at once, so it writes only what it is made to.
        if turn.mask().allows(model.vocabulary.main_eos):
            return model.vocabulary.main_eos
        if not (queue and mask.allows(queue[0])):
            queue[:] = next((each for each in random.sample(liked, 6) if mask.allows(each[0])), [])
        if queue:
            return queue.pop(0)
        if mask.allowed is None:
            return random.choice([token for token in range(200, 400) if mask.allows(token)])
        allowed = np.flatnonzero(np.unpackbits(mask.allowed.view(np.uint8), bitorder="little")).tolist()
        return next(token for token in random.sample(allowed, min(len(allowed), 64)) if mask.allows(token))

    return choose


@every
@pytest.mark.parametrize("shape", PARAMETERS)
def test_a_model_that_writes_at_random_is_brought_to_a_call_that_fits(name, shape):
    model, schema, random = family(name), PARAMETERS[shape], Random(name + shape)
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    options = {"tools": tools, "tool_choice": "required", "reasoning_effort": "none", "max_tokens": 300}
    for _ in range(30):
        reply, output = model.generate(
            at_random(model, random), parallel_tool_calls=False, guards=False, **options
        )
        # A raw value may be read to end elsewhere than its grammar has it. The reply then says so.
        if reply.finish_reason != "length" and "call_invalid" not in [e.name for e in reply.interventions]:
            assert (reply.finish_reason, reply.content) == ("tool_calls", ""), repr(output)
            assert_fits(reply.calls[0].arguments, schema or {"type": "object"})
            return
    pytest.fail(f"no call ended: {output!r}")


@every
@pytest.mark.parametrize("tools", [[], [NOTE]])
def test_a_json_answer_fits_its_schema_wherever_it_is_cut(name, tools):
    model = family(name)
    output = model.turn('{"city": "Ghent", "n": 12}')
    whole = model.read(output, response_format=JSON_ANSWER, tools=tools)
    assert (json.loads(whole.content), whole.finish_reason) == ({"city": "Ghent", "n": 12}, "stop")
    first = len(model.vocabulary.encode(output.partition("{")[0] + '{"city'))
    for most in range(first, whole.usage.completion_tokens, 2):
        reply = model.read(output, response_format=JSON_ANSWER, tools=tools, max_tokens=most)
        assert_fits(reply.content, JSON_ANSWER["json_schema"]["schema"])
    assert model.parse(model.turn("Ghent."), response_format=JSON_ANSWER, tools=tools).masked


@every
def test_a_call_may_stand_in_for_a_json_answer(name):
    model = family(name)
    reply = model.read(
        model.turn("", "Hm.", ("note", {"text": "a"})), response_format=JSON_ANSWER, tools=[NOTE]
    )
    assert (calls(reply), reply.content) == ([("note", {"text": "a"})], "")


def scripted(model, before, after):
    """A model that writes `before` until a rule forces or refuses a token, and then `after`."""
    script, state = model.parser.tokens_of(before), {"at": 0}

    def choose(turn):
        nonlocal script
        if "after" not in state and (len(turn.tokens) != state["at"] or turn.interventions):
            script, state["after"] = model.parser.tokens_of(after), True
        state["at"] += 1
        assert turn.mask().allows(script[0])
        return script.pop(0)

    return choose


def answer_after_thought(model, answer):
    return model.turn(answer, "Hm.").partition("Hm.")[2].partition(model.format.think_close)[2]


@thinking
@pytest.mark.parametrize("options", [{}, {"response_format": JSON_ANSWER}])
def test_a_thinking_budget_closes_the_thought_and_the_answer_follows(name, options):
    model, answer = family(name), '{"city": "Ghent", "n": 1}'
    thought = " ".join(f"Step {number} is done." for number in range(60))
    choose = scripted(model, model.turn(answer, thought), answer_after_thought(model, answer))
    reply, _ = model.generate(choose, thinking_token_budget=20, max_tokens=400, **options)
    assert reply.content == answer
    assert thought.startswith(reply.reasoning)
    assert 10 < len(reply.reasoning) < 150
    assert [each.name for each in reply.interventions] == ["thinking_closed", "overruled"]


@thinking
def test_a_turn_that_would_end_inside_its_thought_gets_an_answer(name):
    model = family(name)
    choose = scripted(
        model, model.turn("x", "Hm.").partition("Hm.")[0] + "Hm.", answer_after_thought(model, "Yes.")
    )
    reply, _ = model.generate(choose)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm.", "Yes.", "stop")


@thinking
def test_with_thinking_off_no_reasoning_is_written(name):
    model = family(name)
    prompt, reply, masked = model.parse(model.turn("Yes.", "Hm."), reasoning_effort="none")
    assert reply.reasoning == ""
    assert masked if model.format.channels else prompt.rstrip().endswith(model.format.think_close)
    assert model.read(model.turn("Yes."), reasoning_effort="none").content == "Yes."


@every
def test_a_loop_is_rolled_back(name):
    model, line = family(name), "We row out at dawn and come back at dusk. "
    choose = scripted(model, model.turn(line * 40), "Enough." + model.turn("x").rpartition("x")[2])
    reply, _ = model.generate(choose, guards="eager")
    assert "rollback" in [each.name for each in reply.interventions]
    assert reply.content.endswith("Enough.")
    assert reply.content.count("dawn") < 6


@every
def test_markers_that_the_answer_only_mentions_stay_text(name):
    model = family(name)
    markers = sorted(set(tags_in(*model.format.markers)))
    answer = "Markers: " + ", ".join(f"`{marker}`" for marker in markers) + " and no others."
    reply = model.read(model.turn(answer), tools=[NOTE])
    assert (reply.content, reply.calls, reply.interventions) == (answer, [], [])


@every
@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Ana", "parameters": {"age": 3}}',
        '{"name": "note", "description": "Takes one."}',
        '[{"name": "Ana"}, 2]',
        "[notes(a=1)] and [note] are not calls",
        'Write {"name": "note", "parameters": {"text": "a"}} or [note(text="a")] to call it.',
    ],
)
def test_an_answer_that_resembles_a_call_stays_an_answer(name, answer):
    model = family(name)
    reply = model.read(model.turn(answer), tools=[NOTE])
    assert (reply.content, reply.calls, reply.finish_reason) == (answer, [], "stop")


@every
def test_a_control_token_that_a_client_types_is_text(name):
    model = family(name)
    added = model.vocabulary.tokenizer.get_added_vocab()
    typed = " ".join(
        token
        for token in added
        if token in FAMILIES[name].template.replace('\\"', '"') and token != "｜DSML｜"
    )

    def controls(words):
        call = {"id": "abcdefghi", "function": {"name": "note", "arguments": json.dumps({"text": words})}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": words}]
        prompt = model.prompt([{"role": "user", "content": words}, *turns], tools=[NOTE])
        return [token for token in prompt.ids if token in added.values()]

    assert controls(typed) == controls("plain")


@every
def test_a_reply_sent_back_is_rendered_as_the_model_wrote_it(name):
    model = family(name)
    output = model.turn("", "Hm.", ("note", {"text": "a"}))
    prompt, reply, _ = model.parse(output, tools=[NOTE])
    [call] = reply.calls
    sent = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}]
    turns = [
        {"role": "assistant", "reasoning_content": reply.reasoning, "tool_calls": sent},
        {"role": "tool", "tool_call_id": call.id, "content": "Noted."},
    ]
    again = model.prompt([*ASK, *turns], tools=[NOTE]).text
    own_id = (
        model.format.calls.id_length and output.partition('id": "' if "list" in name else "[CALL_ID]")[2][:9]
    )
    assert again.startswith(prompt + (output.replace(own_id, call.id) if own_id else output))
    assert f"note {call.id}: Noted." in again


@every
def test_a_partial_answer_is_continued(name):
    model = family(name)
    messages = [*ASK, {"role": "assistant", "content": "The tide is"}]
    rest = model.turn("The tide is high.").partition("The tide is")[2]
    assert model.read(rest, messages, continue_final_message=True).content == " high."
