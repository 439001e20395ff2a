"""Reads any bytes as a case: a request, a model's output, and how that is cut and ends."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from harness.formats import FORMATS
from harness.writing import cut, fragments
from weir_formats.chat_format import ChatFormat
from weir_formats.declared import Function
from weir_formats.parser_config import ParserConfig
from weir_protocol.frames import Cause
from weir_protocol.guards import GuardLevel
from weir_protocol.options import Options, Tool
from weir_protocol.settings.stages import StageSettings

T = TypeVar("T")

_HEADER_SIZE = 23
# A byte from here up stands for one of the format's fragments, so one mutation writes a whole marker.
_FIRST_FRAGMENT = 0x80

_CAUSES: list[Cause] = ["eos", "eos", "eos", "complete", "max_tokens", "halted", "content_loop"]
_LEVELS: list[GuardLevel] = ["safe", "safe", "eager"]
_STOPS = [(), (), (), ("END", "\n\n"), ("word.", "d<", "or"), ("é", "``", "aab", "a"), ("er\n", " ")]
_SCHEMAS: list[Any] = [
    *({"type": name} for name in ("string", "integer", "number", "boolean", "array", "dict")),
    {},
    True,
    {"type": ["string", "null", "boolean"]},
    {"type": "string", "nullable": True},
    {"anyOf": [{"const": "a"}, {"items": {}}, {"enum": [1, 2.5]}]},
    {"$ref": "#/properties/n"},
    {"$ref": "#/properties/text/anyOf/1"},
    {"type": [{}], "oneOf": 3, "$ref": 4},
]
_SETTINGS = [
    StageSettings(),
    StageSettings(think_leak_openers=0),
    StageSettings(think_leak_openers=0, drop_role_lines=True),
    StageSettings(think_leak_openers=3, clean_reasoning=False, drop_echoed_header=False),
    StageSettings(tool_call_cap=2, suppress_streak=5, line_loop_count=2, drop_role_lines=True),
]


class Case(Struct, frozen=True):
    output: bytes
    # The lengths of its tokens, over and over.
    sizes: Sequence[int] = (1,)
    parser_config: ParserConfig = ParserConfig()
    options: Options = Options()
    settings: StageSettings = StageSettings()
    cause: Cause = "eos"
    # How many of the last bytes lie past the ending's offset.
    surplus: int = 0

    @property
    def format(self) -> ChatFormat:
        return self.parser_config.chat_format

    @property
    def tokens(self) -> list[bytes]:
        return cut(self.output, self.sizes)


def read_case(data: bytes) -> Case:
    """The first bytes each make one choice, and the rest are the output."""
    header = iter(data[:_HEADER_SIZE])

    def pick(choices: Sequence[T]) -> T:
        return choices[next(header, 0) % len(choices)]

    def rarely() -> bool:
        return pick([False, False, False, True])

    form = pick(list(FORMATS.values()))
    parser_config = ParserConfig("hermes", not rarely(), rarely(), not rarely(), rarely(), format=form)
    properties = {"text": pick(_SCHEMAS), "n": pick(_SCHEMAS)}
    schema = pick([{"properties": properties}] * 3 + [{"additionalProperties": properties["n"]}, None])
    note = Tool(function=Function("note", parameters=schema))
    options = Options(
        tools=() if rarely() else (note,),
        tool_choice="none" if pick(range(8)) == 7 else "auto",
        stop=pick(_STOPS),
        include_stop_str_in_output=rarely(),
        continue_final_message=rarely(),
        return_token_ids=True,
        guards=pick(_LEVELS),
        parallel_tool_calls=not rarely(),
    )
    words = fragments(form.name)
    # A format may have more fragments than there are such bytes.
    shift = pick([0, len(words) // 2]) - _FIRST_FRAGMENT
    output = b"".join(
        bytes([byte]) if byte < _FIRST_FRAGMENT else words[(byte + shift) % len(words)]
        for byte in data[_HEADER_SIZE:]
    )
    sizes = [pick(range(1, 9)), pick(range(1, 25))]
    return Case(
        output, sizes, parser_config, options, pick(_SETTINGS), pick(_CAUSES), pick([0] * 9 + [1, 4, 13])
    )


def seeds(count: int) -> Iterator[bytes]:
    """The same inputs every time: a byte to choose the check, a header, and a few fragments."""
    chance = random.Random(0)
    for _ in range(count):
        body = chance.choices(range(_FIRST_FRAGMENT, 256), k=chance.randint(1, 14))
        yield chance.randbytes(1 + _HEADER_SIZE) + bytes(body)
