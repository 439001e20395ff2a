"""What models write and their templates never do."""

import pytest

from tests.formats.models import ASK, calls, family, tool

TOOLS = [tool(text={"type": "string"}), tool("sum", n={"type": "integer"}, of={"type": "array"})]
NOTE = [("note", {"text": "a"})]
ARGUMENTS, NEXT = '{"text": "a"}', "<|end|><|start|>assistant"
KIMI_CALL = f"<|tool_call_begin|>functions.note:7<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
GEMMA_CALL = '<|tool_call>call:note{text:<|"|>a<|"|>}<tool_call|>'


@pytest.mark.parametrize(
    ("name", "output", "reasoning", "content"),
    [
        (
            "harmony",
            f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
            "",
            "",
        ),
        ("harmony", f"<|channel|>commentary to=functions.note json<|message|>{ARGUMENTS}", "", ""),
        ("harmony", f"<|channel|>analysis to=functions.note<|message|>{ARGUMENTS}", "", ""),
        (
            "harmony",
            f"<|channel|>commentary<|message|>One moment.{NEXT}"
            f" to=functions.note<|channel|>commentary<|message|>{ARGUMENTS}",
            "",
            "One moment.",
        ),
        (
            "harmony",
            f"<|channel|>analysis<|message|>Hm.{NEXT}"
            f"<|channel|>commentary to=functions.note<|message|>{ARGUMENTS}",
            "Hm.",
            "",
        ),
        ("gemma", f"<|channel>thought\nHm.{GEMMA_CALL}", "Hm.", ""),
        ("gemma", GEMMA_CALL.replace("text", '<|"|>text<|"|>'), "", ""),
        ("gemma", GEMMA_CALL.replace("text", '"text"'), "", ""),
        ("gemma", GEMMA_CALL + "Done.", "", "Done."),
        ("kimi", f"<think>Hm.<|tool_calls_section_begin|>{KIMI_CALL}<|tool_calls_section_end|>", "Hm.", ""),
        ("kimi", f"One moment.{KIMI_CALL}", "", "One moment."),
        ("kimi", f"<|tool_calls_section_begin|>{KIMI_CALL}", "", ""),
        ("mistral_args", f"[THINK]Hm.[TOOL_CALLS]note[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", "Hm.", ""),
        ("llama_json", f'{{"type": "function", "name": "note", "parameters": {ARGUMENTS}}}', "", ""),
        ("llama_json", f'One moment.\n\n{{"name": "note", "parameters": {ARGUMENTS}}}', "", "One moment."),
        ("olmo", "<function_calls>note(text = 'a')", "", ""),
        ("olmo", '<function_calls>\nnote(\n  text="""a"""\n)\n</function_calls>', "", ""),
        ("seed", "<function=note>\n<parameter=text>a</parameter>\n</function>\n</seed:tool_call>", "", ""),
        (
            "nemotron",
            f'<think>Hm. <TOOLCALL>[{{"name": "note", "arguments": {ARGUMENTS}}}]</TOOLCALL></think>',
            "Hm.",
            "",
        ),
    ],
)
def test_a_call_in_a_form_that_the_template_does_not_show_is_read(name, output, reasoning, content):
    _, reply, masked = family(name).parse(output, tools=TOOLS)
    # A mask would have the model close its block before it ends the turn.
    assert not masked or "'<|eos|>', is forbidden" in masked
    assert (calls(reply), reply.finish_reason) == (NOTE, "tool_calls")
    assert (reply.reasoning, reply.content) == (reasoning, content)


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        (
            "olmo",
            "sum(n=3, of=[True, None, 'x', {'k': false}])",
            {"n": 3, "of": [True, None, "x", {"k": False}]},
        ),
        ("olmo", r'note(text="\u00e9\ud83d\ude00\x41\n\d\\n\'")', {"text": "é😀A\n\\d\\n'"}),
        ("olmo", "sum(n=9007199254740993)", {"n": 9007199254740993}),
        ("olmo", 'sum(n="3", of="[\'x\']")', {"n": 3, "of": ["x"]}),
        ("lfm", "[note(text='it's 'a', or (b')', n=1)]", {"text": "it's 'a', or (b')", "n": 1}),
        ("lfm", r"[note(text='C:\new')]", {"text": "C:\\new"}),
        ("gemma", 'call:sum{of:[{my key:<|"|>a}, "b":<|"|>}]}', {"of": [{"my key": 'a}, "b":'}]}),
    ],
)
def test_literals_become_json(name, written, arguments):
    opener, closer = family(name).format.calls.blocks[0]
    assert calls(family(name).read(opener + written + closer, tools=TOOLS))[0][1] == arguments


def test_a_positional_argument_is_forbidden_and_never_guessed():
    _, reply, masked = family("olmo").parse('<function_calls>note("a")</function_calls>', tools=TOOLS)
    assert (bool(masked), reply.finish_reason) == (True, "length")


def test_only_the_schema_tells_an_empty_list_from_an_empty_string():
    model, arguments = (
        family("minimax_elements"),
        {"a": [], "b": "", "c": {}, "d": [["1"], []], "e": {"item": 1}},
    )
    strings = {"type": "array", "items": {"type": "array", "items": {"type": "string"}}}
    tools = [
        tool(a={"type": "array"}, b={"type": "string"}, c={"type": "object"}, d=strings, e={"type": "object"})
    ]
    assert calls(model.read(model.turn("", "", ("note", arguments)), tools=tools)) == [("note", arguments)]


def test_the_models_own_id_is_kept_where_it_holds_the_name_and_is_new():
    reply = family("kimi").read(
        f"<|tool_calls_section_begin|>{KIMI_CALL * 2}<|tool_calls_section_end|>", tools=TOOLS
    )
    assert [call.id == "functions.note:7" for call in reply.calls] == [True, False]


def test_a_message_that_the_model_starts_for_another_role_ends_the_turn():
    reply = family("harmony").read("<|channel|>final<|message|>Yes.<|end|><|start|>user<|message|>Why?")
    assert (reply.content, reply.guard) == ("Yes.", "tool_response")


def test_a_thought_that_the_prompt_opens_after_a_result_is_reasoning():
    turns = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "note"}}]},
        {"role": "tool", "content": "R"},
    ]
    reply = family("gemma").read("Good.\n<channel|>Noted.", [*ASK, *turns], tools=TOOLS)
    assert (reply.reasoning, reply.content) == ("Good.", "Noted.")


def test_each_quotation_in_an_unescaped_string_is_counted_once():
    text = "g('a', x=1) g('b', x=2) g('c', x=3)"
    output = f"<|tool_call_start|>[note(text='{text}', n=1)]<|tool_call_end|>"
    assert calls(family("lfm").parse(output, tools=TOOLS).reply) == [("note", {"text": text, "n": 1})]
