"""The prompt is the one that the model was trained on."""

import json
import re
from dataclasses import replace

import pytest

from tests.formats.families import FAMILIES
from tests.formats.models import ASK, Model, tool

TOOLS = [tool(text={"type": "string"})]
HERMES = FAMILIES["hermes"]


def call(id_, text):
    return {"id": id_, "function": {"name": "note", "arguments": {"text": text}}}


def result(id_, text):
    return {"role": "tool", "tool_call_id": id_, "content": text}


TWO_CALLS = [
    *ASK,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [call("toolu_1", "A"), call("toolu_2", "B")],
    },
    result("toolu_2", "of B"),
    result("toolu_1", "of A"),
]


def after_question(family, messages=TWO_CALLS):
    return Model(family.template).prompt(messages, tools=TOOLS).text.partition(ASK[0]["content"])[2]


def only(words, name="reasoning_effort", default="high"):
    value = f"{name} | default('{default}')"
    return (
        f"{{% if ({value}) not in {words} %}}{{{{ raise_exception('no') }}}}{{% endif %}}({{{{ {value} }}}})"
    )


@pytest.mark.parametrize(
    ("preamble", "options", "shown"),
    [
        ("({{ reasoning_effort }})", {"reasoning_effort": "high"}, "high"),
        ("({{ reasoning_effort }})", {"reasoning_effort": "max"}, "high"),
        ("({{ reasoning_effort }})", {"reasoning_effort": "none"}, "low"),
        ("({{ reasoning_effort }})", {}, ""),
        (
            "({{ reasoning_effort }})",
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": 7}},
            "7",
        ),
        ("({{ reasoning_strength }})", {"reasoning_effort": "medium"}, "medium"),
        (only(["low", "medium", "xhigh"], default="low"), {"reasoning_effort": "high"}, "xhigh"),
        (only(["none", "high"], default="none"), {"reasoning_effort": "low"}, "high"),
        (only(["none", "high"], default="none"), {"thinking_token_budget": 9}, "high"),
        (only(["none", "high"]), {"chat_template_kwargs": {"enable_thinking": False}}, "none"),
        ("({{ 'high' if reasoning_effort == 'high' else 'max' }})", {"reasoning_effort": "low"}, "high"),
        ("({{ 'most' if reasoning_effort == 'max' else 'usual' }})", {"reasoning_effort": "low"}, "usual"),
        (only(["thinking", "chat"], "thinking_mode", "chat"), {"reasoning_effort": "low"}, "thinking"),
        (only(["enabled", "disabled"], "thinking_mode", "enabled"), {"reasoning_effort": "none"}, "disabled"),
        ("({{ thinking_budget }})", {"thinking_token_budget": 512}, "512"),
        ("({{ thinking_budget }})", {"reasoning_effort": "none"}, "0"),
        ("({{ low_effort }})", {"reasoning_effort": "low"}, "True"),
        ("({{ medium_effort }})", {"reasoning_effort": "high"}, ""),
    ],
)
def test_the_effort_reaches_the_template_in_words_that_it_accepts(preamble, options, shown):
    assert Model(replace(HERMES, preamble=preamble).template).prompt(**options).text.startswith(f"({shown})")


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", "tool_plan"])
def test_earlier_reasoning_goes_under_the_key_that_the_template_reads(key):
    assert "<think>Hm.</think>Wait." in after_question(replace(HERMES, key=key))


def test_earlier_reasoning_becomes_a_part_of_the_content_where_only_that_is_read():
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    )
    model = Model(FAMILIES["mistral_list"].template.replace("{{ m.content }}", parts))
    assert "[THINK]Hm.[/THINK]Wait." in model.prompt(TWO_CALLS).text
    assert model.read("[THINK]So.[/THINK]Yes.").reasoning == "So."


@pytest.mark.parametrize(
    ("name", "form"), [("mistral_list", "[A-Za-z0-9]{9}"), ("kimi", r"functions\.note:\d")]
)
def test_ids_from_another_provider_take_the_templates_form_in_calls_and_results(name, form):
    text = after_question(FAMILIES[name])
    first, second = re.findall(rf"note ({form}): of", text)
    assert (first != second, text.count(first), text.count(second)) == (True, 2, 2)
    assert (
        text.index('"A"') < text.index('"B"') < text.index(f"{first}: of A") < text.index(f"{second}: of B")
    )
    assert text == after_question(FAMILIES[name])


@pytest.mark.parametrize(
    "check", ["", "{% if (m.tool_calls or []) | length > 1 %}{{ raise_exception('one') }}{% endif %}"]
)
def test_each_call_gets_a_turn_where_the_template_drops_or_refuses_a_second(check):
    text = after_question(replace(FAMILIES["llama_json"], check=check))
    assert re.findall(r'"[AB]"|of [AB]', text) == ['"A"', "of A", '"B"', "of B"]


def test_text_joins_the_reasoning_where_the_template_refuses_both_beside_a_call():
    check = "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    assert "analysis<|message|>Hm.\n\nWait.<|end|>" in after_question(
        replace(FAMILIES["harmony"], check=check)
    )


def test_text_gets_a_message_of_its_own_where_calls_are_written_only_without_it():
    template = HERMES.template.replace("{% if m.tool_calls %}", "{% if m.tool_calls and m.content is none %}")
    text = Model(template).prompt(TWO_CALLS).text
    assert "assistant\nWait.<|done|><|turn|>assistant\n<think>Hm.</think><tool_call>" in text


def test_tools_are_described_in_the_models_own_format_where_the_template_ignores_them():
    model = Model(FAMILIES["deepseek"].template.replace("{% if tools %}", "{% if false %}"))
    prompt = model.prompt(tools=TOOLS)
    example = prompt.text.partition("like this:\n")[2].partition("\nThe results")[0]
    assert model.read(example, tools=[tool("function_name")]).calls[0].name == "function_name"
    assert model.vocabulary.single("<｜tool▁sep｜>") in prompt.ids


def test_a_thought_that_the_client_starts_is_continued():
    model = Model(FAMILIES["mistral_args"].template)
    messages = [*ASK, {"role": "assistant", "content": "[THINK]First,"}]
    reply = model.read(" look.[/THINK]Yes.", messages, continue_final_message=True)
    assert (reply.reasoning, reply.content) == (" look.", "Yes.")
    assert model.vocabulary.single("[THINK]") in model.prompt(messages, continue_final_message=True).ids


def test_short_ids_are_replaced_where_the_template_refuses_only_those():
    check = "{% for c in m.tool_calls or [] if c.id | length < 9 %}{{ raise_exception('id') }}{% endfor %}"
    assert re.search(r"note \w{9}: of A", after_question(replace(HERMES, check=check)))


def test_answers_with_and_without_reasoning_all_become_blocks_where_the_two_may_not_mix():
    blocks = (
        "{% if m.role == 'assistant' %}{% set seen.kinds = seen.kinds + [m.content is string] %}{% endif %}"
        "{% if seen.kinds | unique | list | length > 1 %}{{ raise_exception('mixed') }}{% endif %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content.blocks %}"
        "{{ '<think>' ~ b.text ~ '</think>' if b.type == 'thoughts' else b.text }}{% endfor %}{% endif %}"
    )
    family = replace(FAMILIES["mistral_list"], preamble="{% set seen = namespace(kinds=[]) %}")
    model = Model(family.template.replace("{{ m.content }}", blocks))
    text = model.prompt([*TWO_CALLS, {"role": "assistant", "content": "Done."}, *ASK]).text
    assert "<think>Hm.</think>Wait." in text
    assert "assistant\nDone." in text


NEEDS_TEXT = "{% if not (m.content or m.tool_calls) %}{{ raise_exception('empty') }}{% endif %}"


def test_an_empty_answer_stays_empty_where_the_template_refuses_one():
    messages = [*ASK, {"role": "assistant", "content": None}, *ASK]
    assert after_question(replace(HERMES, check=NEEDS_TEXT), messages) == after_question(HERMES, messages)


ALTERNATING = replace(
    HERMES,
    preamble="{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('order') }}{% endif %}{% endfor %}",
    check=NEEDS_TEXT,
)
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("kept", [2, 4])
def test_a_user_may_interrupt_calls_where_the_template_wants_an_answer_first(kept):
    text = after_question(ALTERNATING, [*TWO_CALLS[:kept], {"role": "user", "content": "Stop."}])
    assert "<|turn|>assistant\n<|done|><|turn|>user\nStop." in text


def test_text_beside_calls_keeps_the_order_of_roles_with_an_empty_question():
    template = ALTERNATING.template.replace("{% if m.content %}", "{% if m.content and not m.tool_calls %}")
    text = Model(template).prompt([*TWO_CALLS, {"role": "assistant", "content": "Done."}, *ASK]).text
    assert "assistant\nWait.<|done|><|turn|>user\n<|done|><|turn|>assistant\n" in text
    assert "Done." in text


def test_a_merged_system_message_does_not_part_calls_from_their_results():
    assert "note toolu_1: of A" in after_question(ALTERNATING, [*TWO_CALLS[:2], SYSTEM, *TWO_CALLS[2:]])


@pytest.mark.parametrize(("messages", "role"), [(ASK, "system"), (TWO_CALLS, "user")])
def test_the_system_message_outlasts_a_result_where_the_template_shows_it_only_at_a_question(messages, role):
    loop = "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    model = Model(HERMES.template.replace("{% for m in messages %}", loop))
    assert f"{role}\nBe brief." in model.prompt([SYSTEM, *messages]).text


def test_calls_with_no_text_get_no_empty_answer_before_them():
    family = FAMILIES["inkling"]
    model = Model(family.template.replace("{% if m.content %}", "{% if m.content is string %}"))
    messages = [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": [call("a", "A")]},
        result("a", "R"),
    ]
    assert model.prompt(messages).text == Model(family.template).prompt(messages).text


def test_a_tool_with_only_a_name_is_written_by_a_template_that_needs_the_other_fields():
    listing = "{% for t in tools or [] %}{{ '// ' + t.function.description }}{{ t.function.parameters.type }}"
    model = Model(replace(HERMES, preamble=listing + "{% endfor %}").template)
    assert model.prompt(tools=[{"type": "function", "function": {"name": "now"}}]).text.startswith(
        "// object"
    )


def test_a_template_that_counts_the_tools_serves_a_chat_with_none():
    assert Model(replace(HERMES, preamble="({{ tools | length }})").template).prompt().text.startswith("(0)")


def test_definitions_are_written_out_where_the_template_shows_only_properties():
    shown = (
        "{% for t in tools %}{{ t.function.name }}{{ t.function.parameters.properties | tojson }}{% endfor %}"
    )
    model = Model(HERMES.template.replace("{{ tools | tojson }}", shown))
    berth = {"properties": {"pier": {"type": "string"}, "next": {"$ref": "#/$defs/Berth"}}}
    schema = {"properties": {"at": {"$ref": "#/$defs/Berth", "title": "At"}}, "$defs": {"Berth": berth}}
    text = model.prompt(tools=[{"function": {"name": "book", "parameters": schema}}]).text
    assert "book" + json.dumps({"at": berth | {"title": "At"}}) in text
