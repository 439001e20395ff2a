"""Formats that no code knows, and what happens where learning fails."""

import json
import logging
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.round_trip import misread
from tests.formats import families
from tests.formats.families import FAMILIES, JSON, NAME, Family, say
from tests.formats.models import ASK, Model, calls, folder_for, tool
from weir_formats.dialects import DIALECTS
from weir_protocol.errors import WeirError

NOTE = tool(text={"type": "string"})
_SHAPES = [
    ("<{}>", "</{}>"),
    ("<|{}_begin|>", "<|{}_end|>"),
    ("<|{}>", "<{}|>"),
    ("[{}]", "[/{}]"),
    ("<x:{}>", "</x:{}>"),
]


@st.composite
def generated_families(draw):
    words = iter(
        draw(st.lists(st.text("abcdxyz", min_size=4, max_size=7), min_size=8, max_size=8, unique=True))
    )
    shape, gap = draw(st.sampled_from(_SHAPES)), draw(st.sampled_from(["", "\n"]))

    def pair():
        word = next(words)
        return tuple(side.format(word.upper() if side[0] == "[" else word) for side in shape)

    def maybe(value, otherwise=("", "")):
        return value if draw(st.booleans()) else otherwise

    (call_open, call_close), (key_open, key_close), (value_open, value_close) = pair(), pair(), pair()
    block, style = (
        pair(),
        draw(st.sampled_from(["object", "json", "tags", "attributes", "python", "delimited", "elements"])),
    )
    body = {
        "object": families.json_object(*draw(st.sampled_from([("name", "arguments"), ("fn", "input")]))),
        "json": f"{NAME}{key_open}{JSON}",
        "tags": NAME + families.tagged(gap + key_open, key_close + value_open, value_close),
        "attributes": f'<to name="{NAME}">' + families.tagged(f'{gap}<set key="', '">', "</set>") + "</to>",
        "python": NAME + families.pythonic(),
        "delimited": NAME + families.delimited(value_open),
        "elements": f'{key_open}<to name="{NAME}">{families.elements(key_open)}{key_open}</to>',
    }[style]
    framing = draw(st.sampled_from(["each", "both", "list" if style in ("object", "python") else "each"]))
    layout = {
        "call": body if framing == "list" else f"{call_open}{say(gap)}{body}{say(gap)}{call_close}",
        "block": {
            "each": ("", ""),
            "both": (block[0] + gap, gap + block[1]),
            "list": (block[0] + "[", "]" + maybe(block[1], "")),
        }[framing],
        "between": ", " if framing == "list" else gap,
    }
    reasoning = tuple(marker + gap for marker in pair())
    key = draw(st.sampled_from(["reasoning_content", "thinking", "reasoning"]))
    return Family(**layout, reasoning=maybe(reasoning), answer=maybe(pair()), key=key, before_calls=gap)


@settings(derandomize=True, max_examples=120, deadline=None)
@given(generated_families())
def test_any_generated_format_is_learned(family):
    assert misread(folder_for(family.template)) == ""


def test_a_fenced_list_after_a_word_is_learned_past_a_reminder_in_the_prompt():
    family = Family(families.json_object("tool_name", "parameters"), ("\nAction:\n```json\n[", "]```"), ", ")
    asking = "{% if add_generation_prompt %}"
    model = Model(family.template.replace(asking, asking + "<|turn|>system Be exact.<|done|>"))
    output = 'I will.\nAction:\n```json\n[{"tool_name": "note", "parameters": {"text": "a"}}]```'
    reply = model.read(output, tools=[NOTE])
    assert (reply.content, calls(reply)) == ("I will.", [("note", {"text": "a"})])
    assert model.read("Action: none today.", tools=[NOTE]).content == "Action: none today."


def test_a_template_that_writes_a_dialect_gets_that_dialect():
    config = Model(FAMILIES["hermes"].template).prompt().parser_config
    assert (config.dialect, config.format) == ("hermes", None)


def test_the_start_log_names_the_format(caplog):
    with caplog.at_level(logging.INFO, "weir"):
        Model(FAMILIES["mistral_args"].template)
    assert "chat format: json_arguments calls after [TOOL_CALLS]; reasoning after [THINK]" in caplog.messages


UNREADABLE = Family(
    "Do " + NAME + " with {% for k, v in c.function.arguments.items() %}{{ v }} for {{ k }}; {% endfor %}"
)


@pytest.mark.parametrize(
    "family",
    [
        UNREADABLE,
        replace(FAMILIES["hermes"], block=("<|done|><|turn|>caller\n", "")),
        Family(f"<go>{NAME} {{{{ c.function.arguments | string | replace('\"', '') }}}}"),
    ],
    ids=["prose", "after the turn's end", "garbled"],
)
def test_calls_that_cannot_be_read_are_refused_and_chat_goes_on(family, caplog):
    model = Model(family.template)
    assert "requests with tools will be refused" in caplog.text
    with pytest.raises(WeirError, match=r"^tools: .*probeTool.*--dialect.*--chat-format"):
        model.prompt(tools=[NOTE])
    assert model.read("Hello.", tools=[NOTE], tool_choice="none").content == "Hello."


@pytest.mark.parametrize("family", [UNREADABLE, FAMILIES["harmony"]], ids=["unreadable", "channels"])
def test_a_dialect_replaces_the_calls_and_keeps_the_rest(family):
    model = Model(family.template, dialect="hermes")
    call = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call>'
    prompt, reply, masked = model.parse(model.turn(call, "Hm."), tools=[NOTE], tool_choice="required")
    assert "Write each call like this:\n<tool_call>" in prompt
    assert (calls(reply), reply.content, masked) == ([("note", {"text": "a"})], "", "")
    assert reply.reasoning == "Hm." * bool(family.reasoning[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_format_file_stands_in_for_learning(name, tmp_path):
    learned = Model(FAMILIES[name].template)
    (file := tmp_path / "format.json").write_bytes(b"\xef\xbb\xbf" + msgspec.json.encode(learned.format))
    model = Model(FAMILIES[name].template, chat_format=str(file))
    assert (model.format, model.prompts.chat.traits) == (learned.format, learned.prompts.chat.traits)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("", "truncated"),
        ('{"calls": {"syntax": {"style": "yaml"}}}', "yaml"),
        ('{"calls": {"syntax": {"style": "json_object"}}, "resoning": []}', "resoning"),
        ('{"calls": {"syntax": {"style": "literals"}}}', "no opener"),
    ],
)
def test_a_bad_format_file_stops_the_start(content, says, tmp_path):
    (file := tmp_path / "format.json").write_text(content)
    with pytest.raises(WeirError, match=rf"^chat_format: .*format\.json.*{says}"):
        Model(UNREADABLE.template, chat_format=str(file))


NO_CALLS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}<|turn|>assistant\n"
)


def no_calls(before="", opening=""):
    return before + NO_CALLS.replace(
        "<|turn|>assistant\n",
        "{% if add_generation_prompt %}<|turn|>assistant" + say("\n") + opening + "{% endif %}",
    )


@pytest.mark.parametrize(
    ("template", "reasoning"),
    [
        (no_calls(opening="{{ '<muse>' if enable_thinking else '<muse></muse>' }}"), ("<muse>", "</muse>")),
        (no_calls(opening="{{ '' if enable_thinking else '<|a>x\n<a|>' }}"), ("<|a>x", "<a|>")),
        (
            no_calls(opening="<muse>").replace("m.content", "m.content.split('</muse>')[-1]"),
            ("<muse>", "</muse>"),
        ),
        (no_calls("Put your thoughts in [THINK] and [/THINK]."), ("[THINK]", "[/THINK]")),
        (no_calls("Use <b> and </b> for bold."), ("<think>", "</think>")),
    ],
    ids=["switch", "empty thought", "dropped from history", "asked for", "other tags"],
)
def test_reasoning_that_is_never_rendered_is_found_by_its_traces(template, reasoning):
    form = Model(template).format
    assert (form.think_open, form.think_close) == reasoning
    assert form.calls == DIALECTS["hermes"].calls


@pytest.mark.parametrize(
    ("asked", "output"),
    [
        (
            "Reply with <|tool_call|> followed by a JSON list.",
            '<|tool_call|>[{"name": "note", "arguments": {"text": "a"}}]',
        ),
        (
            "{# <|tool_call_start|> <|tool_call_end|> #}",
            '<|tool_call_start|>[note(text="a")]<|tool_call_end|>',
        ),
    ],
)
def test_calls_that_are_never_rendered_are_known_by_their_token(asked, output):
    model = Model(no_calls("{% if tools %}{{ tools | tojson }}" + asked + "{% endif %}"))
    assert calls(model.read(output, tools=[NOTE])) == [("note", {"text": "a"})]
    sent = {"role": "assistant", "tool_calls": [{"function": {"name": "note", "arguments": {"text": "a"}}}]}
    prompt = model.prompt([*ASK, sent, {"role": "tool", "content": "R"}], tools=[NOTE])
    assert f"{output}<|done|><|turn|>tool\nR" in prompt.text
    assert model.vocabulary.single(model.format.calls.openers[0]) in prompt.ids


@pytest.mark.parametrize(
    ("name", "stops"),
    [("harmony", {"<|return|>", "<|call|>"}), ("gemma", {"<turn|>", "<|turn>", "<|tool_response>"})],
)
def test_a_turn_ends_at_the_templates_stop_tokens_and_at_none_that_it_uses_within(name, stops):
    vocabulary = Model(FAMILIES[name].template).vocabulary
    assert {vocabulary.spelling(token).decode() for token in vocabulary.eos} == stops | {"<|eos|>"}


def test_the_checkpoints_stop_tokens_count():
    template = no_calls("{# <|observation|> #}")
    token = Model(template).vocabulary.tokenizer.convert_tokens_to_ids("<|observation|>")
    assert Model(template).read("Yes.<|observation|> No.").content == "Yes. No."
    (Model(template).folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [token]}))
    assert Model(template).read("Yes.<|observation|> No.").content == "Yes."
