"""Runs a model's output through a choice, and writes calls as each model family does."""

import json

from weir_postprocess.choice import Choice
from weir_protocol.deltas import join
from weir_protocol.frames import Ending, Framing, Opening, Piece
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings.stages import StageSettings


def tool(name="note", **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool(text={"type": "string"}, n={"type": "integer"})]


def choice(dialect="hermes", *, thinks=False, raw=False, framing=None, settings=None, echo="", **options):
    framing = None if raw else Framing(dialect, starts_in_thinking=thinks, **(framing or {}))
    request = Request(options=read_options(options))
    return Choice(Opening(request, framing, StageSettings(**(settings or {})), 5, echo), 0)


def piece(tokens, first=0, ending=None):
    texts = [token.encode() if isinstance(token, str) else token for token in tokens]
    return Piece(0, list(range(first, first + len(texts))), texts, ending=ending)


def stream(tokens, *args, end="eos", offset=None, **kwargs):
    """The deltas for these tokens, each in a piece of its own."""
    reader = choice(*args, **kwargs)
    size = sum(map(len, piece(tokens).texts))
    pieces = [piece([token], at) for at, token in enumerate(tokens)]
    pieces.append(piece([], ending=Ending(end, size if offset is None else offset)))
    return [delta for one in pieces for delta in reader.feed(one)]


def shown(tokens, *args, **kwargs):
    """What has gone out after each token, while the turn goes on."""
    reader = choice(*args, **kwargs)
    return ["".join(map(_visible, reader.feed(piece([token])))) for token in tokens]


def _visible(delta):
    return delta.reasoning + delta.content + "".join((c.name or "") + c.arguments for c in delta.calls)


def summary(delta):
    calls = [(call.index, call.name, call.arguments) for call in delta.calls]
    return delta.reasoning, delta.content, calls, delta.finish_reason, delta.stop_reason, delta.guard


def reply(text, *args, **kwargs):
    """The joined reply, which must be the same for the text as one token and byte by byte."""
    data = text.encode() if isinstance(text, str) else text
    whole = join(stream([data], *args, **kwargs))
    bytewise = join(stream([data[at : at + 1] for at in range(len(data))], *args, **kwargs))
    assert summary(bytewise) == summary(whole)
    return whole


def calls(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.calls]


def _raw(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def written(dialect, name="note", arguments=None):
    """One call in a block of its own."""
    items = (arguments or {}).items()
    if dialect == "hermes":
        return f"<tool_call>\n{_raw({'name': name, 'arguments': dict(items)})}\n</tool_call>"
    if dialect == "qwen3_xml":
        body = "".join(f"<parameter={key}>\n{_raw(value)}\n</parameter>\n" for key, value in items)
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    if dialect == "glm47":
        body = "".join(f"<arg_key>{key}</arg_key><arg_value>{_framed(v)}</arg_value>" for key, v in items)
        return f"<tool_call>{name}{body}</tool_call>"
    if dialect == "minimax":
        body = "".join(f'<parameter name="{key}">{_framed(value)}</parameter>\n' for key, value in items)
        return f'<minimax:tool_call>\n<invoke name="{name}">\n{body}</invoke>\n</minimax:tool_call>'
    body = "".join(
        f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
        f"{_framed(value)}</｜DSML｜parameter>\n"
        for key, value in items
    )
    invoke = f'<｜DSML｜invoke name="{name}">\n{body}</｜DSML｜invoke>'
    return f"<｜DSML｜tool_calls>\n{invoke}\n</｜DSML｜tool_calls>"


def _framed(value):
    text = _raw(value)
    return f"\n{text}\n" if text.startswith("\n") else text
