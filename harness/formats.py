"""A format for each point on the axes along which models differ, with the markers that such models use."""

from msgspec.structs import replace

from weir_formats.arguments.elements.syntax import Elements
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Calls, Channels, ChatFormat, Pair, Syntax
from weir_formats.dialects import DIALECTS

_NAMESPACE = "]<]minimax[>["


def _listed(syntax: Syntax, block: Pair, id_length: int = 0) -> Calls:
    return Calls(syntax, (block,), many_a_block=True, listed=True, separator=",", id_length=id_length)


def _attributes(
    name_open: str, key_open: str, value_close: str, call_close: str, cdata: bool = False
) -> Tags:
    return Tags(
        name_open=name_open,
        name_close='">',
        key_open=key_open,
        key_close='">',
        value_close=value_close,
        call_close=call_close,
        verbatim=True,
        cdata=cdata,
    )


LEARNED: dict[str, ChatFormat] = {
    "harmony": ChatFormat(
        Calls(
            JsonArguments(
                name_close="<|channel|>commentary json<|message|>",
                other_name_closes=(" <|constrain|>json<|message|>", "<|message|>"),
            ),
            ((" to=functions.", ""), ("<|channel|>commentary to=functions.", "")),
            in_header=True,
        ),
        reasoning=("<|channel|>analysis<|message|>", "<|end|>"),
        answer=("<|channel|>final<|message|>", "<|end|>"),
        channels=Channels("<|end|>", "<|start|>assistant", "<|message|>"),
    ),
    "muse": ChatFormat(
        Calls(
            _attributes(
                '<atem:invoke name="', '<atem:parameter name="', "</atem:parameter>", "</atem:invoke>"
            ),
            (("<atem:function_calls>", "</atem:function_calls>"),),
            header=" to={name}<|message|>",
        ),
        reasoning=(" to=self<|message|>", "<|eom|>"),
        answer=(" to=user<|message|>", "<|eom|>"),
        channels=Channels("<|eom|>", "<|start|>assistant", "<|message|>"),
    ),
    "inkling": ChatFormat(
        Calls(
            JsonObject(arguments_key="args"),
            (("<|content_invoke_tool_json|>", ""),),
            header="{name}",
            in_header=True,
        ),
        reasoning=("<|content_thinking|>", "<|end_message|>"),
        answer=("<|content_text|>", "<|end_message|>"),
        channels=Channels("<|end_message|>", "<|message_model|>"),
    ),
    "gemma": ChatFormat(
        Calls(
            Literals(name_open="call:", brackets="{}", assign=":", quote='<|"|>', escapes=False),
            (("<|tool_call>", "<tool_call|>"),),
            closes_thinking=True,
        ),
        reasoning=("<|channel>thought\n", "<channel|>"),
    ),
    "mistral_list": ChatFormat(_listed(JsonObject(trailing=("id",)), ("[TOOL_CALLS]", ""), id_length=9)),
    "mistral_args": ChatFormat(
        Calls(JsonArguments(name_close="[CALL_ID]{id}[ARGS]"), (("[TOOL_CALLS]", ""),), closes_thinking=True),
        reasoning=("[THINK]", "[/THINK]"),
    ),
    "llama_json": ChatFormat(Calls(JsonObject(arguments_key="parameters"))),
    "llama_pythonic": ChatFormat(_listed(Literals(escapes=False), ("", ""))),
    "lfm": ChatFormat(
        _listed(Literals(quote="'", escapes=False), ("<|tool_call_start|>", "<|tool_call_end|>"))
    ),
    "olmo": ChatFormat(Calls(Literals(), (("<function_calls>", "</function_calls>"),), many_a_block=True)),
    "kimi": ChatFormat(
        Calls(
            JsonArguments(
                name_open="<|tool_call_begin|>functions.",
                name_close=":{id}<|tool_call_argument_begin|>",
                call_close="<|tool_call_end|>",
            ),
            (("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),),
            many_a_block=True,
            id_form="functions.{name}:{id}",
        )
    ),
    "deepseek": ChatFormat(
        Calls(
            JsonArguments(
                name_open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                name_close="\n```json\n",
                call_close="\n```<｜tool▁call▁end｜>",
            ),
            (("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),),
            many_a_block=True,
        )
    ),
    "command": ChatFormat(
        _listed(
            JsonObject(name_key="tool_name", arguments_key="parameters", leading=("tool_call_id",)),
            ("<|START_ACTION|>", "<|END_ACTION|>"),
        ),
        reasoning=("<|START_THINKING|>", "<|END_THINKING|>"),
        answer=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    "apertus": ChatFormat(
        _listed(
            JsonArguments(name_open='{"', name_close='": ', call_close="}"),
            ("<|tools_prefix|>", "<|tools_suffix|>"),
        ),
        reasoning=("<|inner_prefix|>", "<|inner_suffix|>"),
    ),
    "minimax_elements": ChatFormat(
        Calls(
            Elements(
                name_open=f'{_NAMESPACE}<invoke name="',
                name_close='">',
                call_close=f"{_NAMESPACE}</invoke>",
                key_open=f"{_NAMESPACE}<",
                end_open=f"{_NAMESPACE}</",
            ),
            ((f"{_NAMESPACE}<tool_call>", f"{_NAMESPACE}</tool_call>"),),
            many_a_block=True,
        ),
        reasoning=("<mm:think>", "</mm:think>"),
    ),
    "cdata": ChatFormat(
        Calls(
            _attributes("", '<param name="', "</param>", "", cdata=True),
            (('<function name="', "</function>"),),
        )
    ),
}
FORMATS = {form.name: form for form in DIALECTS.values()} | {
    name: replace(form, name=name) for name, form in LEARNED.items()
}
