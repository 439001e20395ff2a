"""Runs a model's output through a choice."""

import json

from harness.writing import summary
from harness.writing import written as written
from weir_formats.parser_config import ParserConfig
from weir_postprocess.choice import ChoiceProcessor
from weir_protocol.deltas import join
from weir_protocol.frames import Ending, StreamHeader, TokenChunk
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings.rules import RuleSettings
from weir_protocol.settings.stages import StageSettings


def tool(name="note", **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool(text={"type": "string"}, n={"type": "integer"})]


def choice(
    dialect="hermes",
    *,
    thinks=False,
    raw=False,
    parser_config=None,
    settings=None,
    echo="",
    level="eager",
    **options,
):
    parser_config = None if raw else ParserConfig(dialect, starts_in_thinking=thinks, **(parser_config or {}))
    request = Request(options=read_options(options))
    guards = RuleSettings(guards=level).guards_for(request.options)
    header = StreamHeader(request, parser_config, StageSettings(**(settings or {})), 5, echo, guards=guards)
    return ChoiceProcessor(header, 0)


def chunk(tokens, first=0, ending=None):
    texts = [token.encode() if isinstance(token, str) else token for token in tokens]
    return TokenChunk(0, list(range(first, first + len(texts))), texts, ending=ending)


def stream(tokens, *args, end="eos", offset=None, **kwargs):
    """The deltas for these tokens, each in a piece of its own."""
    reader = choice(*args, **kwargs)
    size = sum(map(len, chunk(tokens).texts))
    chunks = [chunk([token], at) for at, token in enumerate(tokens)]
    chunks.append(chunk([], ending=Ending(end, size if offset is None else offset)))
    return [delta for one in chunks for delta in reader.feed(one)]


def shown(tokens, *args, **kwargs):
    """What has gone out after each token, while the turn goes on."""
    reader = choice(*args, **kwargs)
    return ["".join(map(_visible, reader.feed(chunk([token])))) for token in tokens]


def _visible(delta):
    return delta.reasoning + delta.content + "".join((c.name or "") + c.arguments for c in delta.calls)


def reply(text, *args, **kwargs):
    """The joined reply, which must be the same for the text as one token and byte by byte."""
    data = text.encode() if isinstance(text, str) else text
    whole = join(stream([data], *args, **kwargs))
    bytewise = join(stream([data[at : at + 1] for at in range(len(data))], *args, **kwargs))
    assert summary(bytewise) == summary(whole)
    return whole


def calls(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.calls]
