"""Templates whose format depends on the request, and those that make their own ids."""

from dataclasses import replace

import pytest

from tests.formats import families
from tests.formats.families import FAMILIES, NAME, Family
from tests.formats.models import ASK, Model, calls, tool
from weir_protocol.errors import WeirError

TOOLS = [tool(text={"type": "string"})]
_TAGS = NAME + families.tagged("<key>", "</key><value>", "</value>")
WITH_OPTIONS = Family(
    f"<call>{{% if style == 'json' %}}{families.json_object()}{{% elif style == 'prose' %}}{{{{ c }}}}"
    f"{{% else %}}{_TAGS}{{% endif %}}</call>",
    ("<calls>", "</calls>"),
    reasoning=("<x:think>", "</x:think>"),
    opening="{{ '<x:think_fast>' if reasoning_effort == 'low' else '<x:think>' }}",
)


@pytest.fixture(scope="module")
def model():
    return Model(WITH_OPTIONS.template)


@pytest.mark.parametrize(
    ("options", "closer"),
    [
        ({}, "</x:think>"),
        ({"reasoning_effort": "low"}, "</x:think_fast>"),
        ({"reasoning_effort": "low"}, "</x:think>"),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, "</x:think_fast>"),
    ],
)
def test_thinking_ends_at_the_closer_of_the_marker_that_the_effort_chose(model, options, closer):
    reply = model.read(f"Hm.{closer}Six.", **options)
    assert (reply.reasoning, reply.content) == ("Hm.", "Six.")


def test_with_thinking_off_the_prompt_closes_the_marker_that_it_opened(model):
    assert model.prompt(reasoning_effort="none").text.endswith("<x:think_fast></x:think_fast>")


@pytest.mark.parametrize(
    ("style", "body"),
    [
        ("json", '{"name": "note", "arguments": {"text": "a"}}'),
        ("tags", "note<key>text</key><value>a</value>"),
    ],
)
def test_calls_are_read_as_the_request_has_the_template_ask_for_them(model, style, body):
    output = f"Hm.</x:think><calls><call>{body}</call></calls>"
    reply = model.read(output, tools=TOOLS, chat_template_kwargs={"style": style})
    assert (reply.content, calls(reply)) == ("", [("note", {"text": "a"})])


def test_an_option_whose_calls_cannot_be_read_is_refused_with_tools_only(model):
    with pytest.raises(WeirError, match="cannot read this model's tool calls"):
        model.prompt(tools=TOOLS, chat_template_kwargs={"style": "prose"})
    assert model.read("Hm.</x:think>Six.", chat_template_kwargs={"style": "prose"}).content == "Six."


def counting(count, **more):
    call = FAMILIES["kimi"].call.replace("{{ c.id }}", f"functions.{NAME}:{{{{ {count} }}}}")
    return Model(replace(FAMILIES["kimi"], call=call, **more).template)


def turn(*ids):
    made = [{"id": each, "function": {"name": "note", "arguments": "{}"}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": each} for each in ids]
    return [{"role": "assistant", "tool_calls": made}, *results]


@pytest.mark.parametrize(
    ("count", "last"),
    [("loop.index0", 0), ("(seen.append(c) or seen | length) - 1", 2)],
    ids=["turn", "list"],
)
def test_a_result_gets_the_id_that_the_template_makes_for_its_call(count, last):
    model = counting(count, preamble="{% set seen = [] %}")
    prompt = model.prompt([*ASK, *turn("A", "B"), *turn("C")], tools=TOOLS).text
    for number, result in (0, "A"), (1, "B"), (last, "C"):
        assert f"<|tool_call_begin|>functions.note:{number}<" in prompt
        assert f"functions.note:{number}: {result}" in prompt


def test_an_id_that_each_turn_would_repeat_is_not_given_to_the_client():
    model = counting("loop.index0")
    assert (
        model.read(model.turn("", "", ("note", {"text": "a"})), tools=TOOLS).calls[0].id.startswith("call_")
    )


def test_a_template_may_print_what_map_gives_as_json():
    template = FAMILIES["kimi"].template.replace(
        "tools | tojson", "tools | map(attribute='function') | tojson"
    )
    assert '[{"name": "note"' in Model(template).prompt(tools=TOOLS).text


def test_a_template_whose_code_for_calls_fails_is_not_given_another_format():
    model = Model(Family(f"{NAME}{{{{ c.function.arguments | length + none }}}}").template)
    with pytest.raises(WeirError, match=r"^tools: .*given a call, the chat template failed"):
        model.prompt(tools=TOOLS)
    assert model.read("Hello.").content == "Hello."
