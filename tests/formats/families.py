"""Chat templates that write turns as the model families do, built from the parts in which they differ."""

import json
from dataclasses import dataclass

JSON = "{{ c.function.arguments | tojson }}"
NAME = "{{ c.function.name }}"
_ARGUMENTS = "c.function.arguments.items()"
_MACROS = """
{%- macro bare(v, q) -%}
  {%- if v is string %}{{ q ~ v ~ q }}
  {%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort -%}
    {{ k }}:{{ bare(x, q) }}{{ ',' if not loop.last }}{% endfor %}}
  {%- elif v is sequence %}[{% for x in v %}{{ bare(x, q) }}{{ ',' if not loop.last }}{% endfor %}]
  {%- else %}{{ v | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro nested(v, p) -%}
  {%- if v is string %}{{ v }}
  {%- elif v is mapping %}{% for k, x in v.items() -%}
    {{ p }}<{{ k }}>{{ nested(x, p) }}{{ p }}</{{ k }}>{% endfor %}
  {%- elif v is sequence %}{% for x in v %}{{ p }}<item>{{ nested(x, p) }}{{ p }}</item>{% endfor %}
  {%- else %}{{ v | tojson }}{% endif -%}
{%- endmacro -%}
"""


def say(text):
    """Jinja for exactly this text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


def json_object(name="name", arguments="arguments", before="", after=""):
    return f'{say("{")}{before}"{name}": "{NAME}", "{arguments}": {JSON}{after}{say("}")}'


def tagged(key_open, key_close, value_close, string_mark="", other_mark=""):
    mark = f"{{% if v is string %}}{say(string_mark)}{{% else %}}{say(other_mark)}{{% endif %}}"
    value = "{{ v if v is string else v | tojson }}"
    argument = f"{say(key_open)}{{{{ k }}}}{say(key_close)}{mark}{value}{say(value_close)}"
    return f"{{% for k, v in {_ARGUMENTS} %}}{argument}{{% endfor %}}"


def pythonic(value="{{ v | tojson }}"):
    return (
        f"({{% for k, v in {_ARGUMENTS} %}}{{{{ k }}}}={value}{{{{ ', ' if not loop.last }}}}{{% endfor %}})"
    )


def delimited(quote):
    return f"{{{{ bare(c.function.arguments, {json.dumps(quote)}) }}}}"


def elements(prefix):
    return f"{{{{ nested(c.function.arguments, {json.dumps(prefix)}) }}}}"


@dataclass(frozen=True)
class Family:
    """`call` is Jinja for the call `c`. All else is plain text."""

    call: str
    block: tuple[str, str] = ("", "")
    between: str = ""
    reasoning: tuple[str, str] = ("", "")
    answer: tuple[str, str] = ("", "")
    # After an answer that calls follow.
    before_calls: str = ""
    # `%s` is the role.
    header: str = "<|turn|>%s\n"
    ends: tuple[str, str] = ("<|done|>", "<|done|>")
    user_end: str = "<|done|>"
    key: str = "reasoning_content"
    parallel: bool = True
    # Jinja before the messages, for each message, and at the end of a prompt.
    preamble: str = ""
    check: str = ""
    opening: str = ""

    @property
    def template(self):
        start, middle = (say(part) for part in self.header.split("%s"))
        thought = f"{say(self.reasoning[0])}{{{{ m.{self.key} }}}}{say(self.reasoning[1])}" * bool(
            self.reasoning[1]
        )
        calls = "m.tool_calls" if self.parallel else "m.tool_calls[:1]"
        return "".join(
            [
                _MACROS.strip() + self.preamble,
                f"{{% if tools %}}{start}system{middle}{{{{ tools | tojson }}}}",
                f"{say(self.user_end)}{{% endif %}}",
                f"{{% for m in messages %}}{self.check}{start}{{{{ m.role }}}}{middle}",
                "{% if m.role != 'assistant' %}",
                "{% if m.role == 'tool' %}{{ m.name }} {{ m.tool_call_id }}: {% endif %}",
                f"{{{{ m.content }}}}{say(self.user_end)}{{% else %}}",
                f"{{% if m.{self.key} %}}{thought}{{% endif %}}",
                f"{{% if m.content %}}{say(self.answer[0])}{{{{ m.content }}}}",
                f"{say(self.answer[1])}{{% endif %}}",
                f"{{% if m.tool_calls %}}{{% if m.content %}}{say(self.before_calls)}{{% endif %}}",
                say(self.block[0]),
                f"{{% for c in {calls} %}}{self.call}",
                f"{{% if not loop.last %}}{say(self.between)}{{% endif %}}{{% endfor %}}",
                f"{say(self.block[1] + self.ends[1])}{{% else %}}{say(self.ends[0])}{{% endif %}}",
                "{% endif %}{% endfor %}",
                f"{{% if add_generation_prompt %}}{start}assistant{middle}{self.opening}{{% endif %}}",
            ]
        )


_THINK = ("<think>", "</think>")
_NINE = "{% for c in m.tool_calls or [] if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endfor %}"
_QUOTED = "{% if v is string %}'{{ v }}'{% else %}{{ v }}{% endif %}"
_NAMESPACE = "]<]minimax[>["
_HARMONY_NEXT, _MUSE_NEXT = "<|end|><|start|>assistant", "<|eom|><|start|>assistant"
_INKLING_NEXT = "<|end_message|><|message_model|>assistant\n"

FAMILIES = {
    "harmony": Family(
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}",
        reasoning=("<|channel|>analysis<|message|>", _HARMONY_NEXT),
        answer=("<|channel|>final<|message|>", ""),
        before_calls=_HARMONY_NEXT,
        header="<|start|>%s",
        ends=("<|return|>", "<|call|>"),
        user_end="<|end|>",
        key="thinking",
        parallel=False,
        preamble="Effort: {{ reasoning_effort | default('medium') }}.",
    ),
    "muse": Family(
        f' to={NAME}<|message|><a:calls>{say(chr(10))}<a:invoke name="{NAME}">'
        + tagged('\n<a:parameter name="', '">', "</a:parameter>")
        + say("\n</a:invoke>\n</a:calls>"),
        between=_MUSE_NEXT,
        reasoning=(" to=self<|message|>", _MUSE_NEXT),
        answer=(" to=user<|message|>", ""),
        before_calls=_MUSE_NEXT,
        header="<|start|>%s",
        ends=("<|eot|>", "<|eot|>"),
        user_end="<|eot|>",
    ),
    "inkling": Family(
        f"{NAME}<|content_invoke_tool_json|>{json_object(arguments='args')}",
        between=_INKLING_NEXT,
        reasoning=("<|content_thinking|>", _INKLING_NEXT),
        answer=("<|content_text|>", ""),
        before_calls=_INKLING_NEXT,
        header="<|message_model|>%s\n",
        ends=("<|end_message|><|end_sampling|>",) * 2,
        user_end="<|end_message|>",
    ),
    "gemma": Family(
        f"<|tool_call>call:{NAME}" + delimited('<|"|>') + "<tool_call|>",
        reasoning=("<|channel>thought\n", "\n<channel|>"),
        header="<|turn>%s\n",
        ends=("<turn|>", "<|tool_response>"),
        user_end="<turn|>",
        opening="{% if messages[-1].role == 'tool' %}" + say("<|channel>thought\n") + "{% endif %}",
    ),
    "mistral_list": Family(
        json_object(after=', "id": "{{ c.id }}"'), ("[TOOL_CALLS][", "]"), ", ", check=_NINE
    ),
    "mistral_args": Family(
        f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}",
        reasoning=("[THINK]", "[/THINK]"),
        check=_NINE,
    ),
    "llama_json": Family(json_object(arguments="parameters"), before_calls="\n", parallel=False),
    "llama_pythonic": Family(NAME + pythonic('"{{ v }}"'), ("[", "]"), ", ", before_calls="\n"),
    "lfm": Family(NAME + pythonic(_QUOTED), ("<|tool_call_start|>[", "]<|tool_call_end|>"), ", ", _THINK),
    "olmo": Family(NAME + pythonic(), ("<function_calls>", "</function_calls>"), "\n"),
    "kimi": Family(
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        reasoning=_THINK,
    ),
    "kimi_compound": Family(
        f'<|open|>call tool="{NAME}" index="{{{{ loop.index }}}}"<|sep|>'
        + tagged(
            '<|open|>argument key="',
            '"',
            "<|close|>argument<|sep|>",
            ' type="string"<|sep|>',
            ' type="json"<|sep|>',
        )
        + "<|close|>call<|sep|>",
        ("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
        reasoning=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        answer=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ends=("<|close|>message<|sep|><|done|>",) * 2,
    ),
    "deepseek": Family(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}"
        + say("\n```json\n")
        + "{{ '' + c.function.arguments }}"
        + say("\n```<｜tool▁call▁end｜>"),
        ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        "\n",
    ),
    "deepseek_tags": Family(
        say('\n<｜DSML｜ invoke name="')
        + f'{NAME}">'
        + tagged(
            '\n<｜DSML｜ parameter name="',
            '"',
            "</｜DSML｜ parameter>",
            ' string="true">',
            ' string="false">',
        )
        + say("\n</｜DSML｜ invoke>"),
        ("<｜DSML｜ calls>", "\n</｜DSML｜ calls>"),
        reasoning=_THINK,
    ),
    "seed": Family(
        say("<seed:tool_call>\n<function=")
        + f"{NAME}>"
        + tagged("\n<parameter=", ">", "</parameter>")
        + say("\n</function>\n</seed:tool_call>"),
        between="\n",
        reasoning=("<seed:think>", "</seed:think>"),
    ),
    "command": Family(
        json_object("tool_name", "parameters", before='"tool_call_id": "{{ loop.index0 }}", '),
        ("<|START_ACTION|>[\n    ", "\n]<|END_ACTION|>"),
        ",\n    ",
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    "apertus": Family(
        f'{say("{")}"{NAME}": {JSON}{say("}")}',
        ("<|tools_prefix|>[", "]<|tools_suffix|>"),
        ", ",
        ("<|inner_prefix|>", "<|inner_suffix|>"),
    ),
    "nemotron": Family(json_object(), ("<TOOLCALL>[", "]</TOOLCALL>"), ", ", _THINK),
    "minimax_elements": Family(
        f'{say(chr(10))}{_NAMESPACE}<invoke name="{NAME}">{elements(_NAMESPACE)}{_NAMESPACE}</invoke>',
        (f"{_NAMESPACE}<tool_call>", f"\n{_NAMESPACE}</tool_call>"),
        reasoning=("<mm:think>", "</mm:think>"),
    ),
    "hermes": Family(
        say("<tool_call>\n") + json_object() + say("\n</tool_call>"), between="\n", reasoning=_THINK
    ),
}
