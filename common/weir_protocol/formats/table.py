"""The tracker's transitions, built from a dialect's syntax."""

from functools import cache

from weir_protocol.formats.dialects import (
    DIALECTS,
    THINK_CLOSE,
    THINK_OPEN,
    TOOL_RESPONSE_CLOSE,
    TOOL_RESPONSE_OPEN,
    Dialect,
    DialectName,
    Tags,
)
from weir_protocol.formats.modes import Check, Mode, Move
from weir_protocol.formats.spans import Kind
from weir_protocol.formats.value_ends import value_stem

Table = dict[str, Mode]
Pairs = list[tuple[str, str]]

_SPACE = " \t\r\n"
# The quote or bracket that completes a member of a JSON call.
JSON_VALUE_END = Move(Kind.VALUE, "call", then=Kind.VALUE_END)


# A call's body that starts in prose, with no opener before it.
IMPLIED_OPENER = Move(None, "block", (Kind.BLOCK_OPEN,))


@cache
def table_for(name: DialectName, thinking: bool, steering: bool, json_answer: bool, tools: bool) -> Table:
    """The modes by name. A turn begins in `start` or in `thinking`."""
    dialect = DIALECTS[name]
    body = _tagged_call(dialect, dialect.tags) if dialect.tags else _json_call(dialect)
    # Without tools, these tags can only be the answer's own XML.
    inner = _inner_pairs(dialect) if tools else []
    # Even without steering, a turn may open with thinking.
    think = Move(Kind.THINK_OPEN, "thinking", check=None if thinking else Check.OPENER, closer=THINK_CLOSE)
    start = Mode(Kind.CONTENT, {THINK_OPEN: think}, only=(_SPACE, Move(None, "answer")))
    answer = _answer(dialect, inner, steering, json_answer, tools)
    return {"start": start} | _thinking(dialect, inner) | answer | body


def _inner_pairs(dialect: Dialect) -> Pairs:
    if not (tags := dialect.tags):
        return []
    if tags.name_open:
        return [(tags.name_open, tags.call_close), (tags.key_open, tags.value_close)]
    return [(tags.key_open, tags.key_close), (tags.value_open, tags.value_close)]


def _strays(dialect: Dialect, inner: Pairs, mode: str) -> dict[str, Move]:
    closers = [closer for _, closer in (*dialect.blocks, *inner)]
    moves = dict.fromkeys([*closers, TOOL_RESPONSE_CLOSE], Move(Kind.MARKUP, mode, check=Check.CLOSER))
    result = Move(Kind.TOOL_RESPONSE, mode, check=Check.OPENER, closer=TOOL_RESPONSE_CLOSE)
    return moves | {TOOL_RESPONSE_OPEN: result}


def _thinking(dialect: Dialect, inner: Pairs) -> Table:
    moves = _strays(dialect, inner, "thinking")
    moves[THINK_OPEN] = Move(Kind.MARKUP, "thinking", check=Check.OPENER)
    moves[THINK_CLOSE] = Move(Kind.THINK_CLOSE, "answer", check=Check.THINK_CLOSER)
    for opener, closer in inner:
        to = "thinking" if opener.endswith(">") else "leaked tag"
        moves[opener] = Move(Kind.LEAK, to, check=Check.INNER_TAG, closer=closer)
    call = (
        Move(None, "answer", (Kind.THINK_CLOSE,))
        if dialect.call_closes_thinking
        else Move(Kind.LEAK, "thinking")
    )
    for opener, closer in dialect.blocks:
        moves[opener] = call._replace(check=Check.BLOCK_OPENER, closer=closer)
    # A tag with no end of its own must not take the line with it.
    has_attributes = bool(dialect.tags and dialect.tags.string_open)
    tag_ends = dict.fromkeys("<\n" if has_attributes else "<\n ", Move(None, "thinking"))
    return {
        "thinking": Mode(Kind.REASONING, moves, prose=True, thinking=True),
        "leaked tag": Mode(Kind.MARKUP, tag_ends | {">": Move(Kind.MARKUP, "thinking")}, thinking=True),
    }


def _answer(dialect: Dialect, inner: Pairs, steering: bool, json_answer: bool, tools: bool) -> Table:
    first = Kind.CALL_START if dialect.tags and not dialect.tags.name_open else None
    moves = _strays(dialect, inner, "answer")
    for opener, closer in dialect.blocks:
        moves[opener] = Move(Kind.BLOCK_OPEN, "block", then=first, check=Check.BLOCK_OPENER, closer=closer)
    if steering:
        moves[THINK_OPEN] = Move(Kind.THINK_OPEN, "thinking", check=Check.OPENER, closer=THINK_CLOSE)
        moves[THINK_CLOSE] = Move(Kind.STRAY_THINK_CLOSE, "answer", check=Check.CLOSER)
    if json_answer:
        moves['"'] = Move(Kind.CONTENT, "answer string")
    elif tools and not dialect.tags:
        moves |= dict.fromkeys("{[", Move(Kind.CONTENT, "answer", check=Check.JSON_START))
    table = {}
    # A tag that never closes must not hide a real call.
    openers = [opener for opener, _ in dialect.blocks]
    ways_out = dict.fromkeys([*openers, TOOL_RESPONSE_OPEN], Move(None, "answer"))
    for opener, closer in inner:
        moves[opener] = Move(Kind.ORPHAN, opener, check=Check.INNER_TAG, closer=closer)
        table[opener] = Mode(Kind.ORPHAN, ways_out | {closer: Move(Kind.ORPHAN, "answer")})
    string = _string(Kind.CONTENT, "answer string", Move(Kind.CONTENT, "answer"))
    return table | {
        "answer": Mode(Kind.CONTENT, moves, prose=True, calls_in_code=tools),
        "answer string": Mode(Kind.CONTENT, string, quoted=True),
    }


def _string(kind: Kind, mode: str, end: Move) -> dict[str, Move]:
    return {'\\"': Move(kind, mode), "\\\\": Move(kind, mode), '"': end}


def _block_ends(dialect: Dialect, *implied: Kind) -> dict[str, Move]:
    """A block ends at its closer, or at the next opener if the model forgot to close it."""
    moves = {}
    for opener, closer in dialect.blocks:
        moves[closer] = Move(Kind.BLOCK_CLOSE, "answer", implied)
        moves[opener] = Move(None, "answer", (*implied, Kind.BLOCK_CLOSE))
    return moves


def _between_calls(dialect: Dialect, start: dict[str, Move], filler: str) -> Table:
    moves = _block_ends(dialect) | start
    # Prose after a whole call means that the closer was forgotten.
    prose = Move(None, "answer", (Kind.BLOCK_CLOSE,))
    return {
        "block": Mode(Kind.FILLER, moves, in_block=True),
        "after call": Mode(Kind.FILLER, moves, in_block=True, only=(filler, prose)),
    }


def _in_call(kind: Kind, moves: dict[str, Move], quoted: bool = False) -> Mode:
    return Mode(kind, moves, in_call=True, quoted=quoted)


def _json_call(dialect: Dialect) -> Table:
    broken = _block_ends(dialect)
    deeper = dict.fromkeys("{[", Move(Kind.VALUE, "nested", nesting=1))
    members = {
        '"': Move(Kind.KEY_START, "key"),
        ":": Move(Kind.VALUE_START, "value"),
        "}": Move(Kind.CALL_END, "after call"),
    }
    value = dict.fromkeys(",}", Move(None, "call", (Kind.VALUE_END,)))
    value['"'] = Move(Kind.VALUE, "string")
    nested = dict.fromkeys("}]", Move(Kind.VALUE, "nested", nesting=-1))
    nested['"'] = Move(Kind.VALUE, "nested string")
    return _between_calls(dialect, {"{": Move(Kind.CALL_START, "call")}, _SPACE + ",[]}`") | {
        "call": _in_call(Kind.FILLER, members | _block_ends(dialect, Kind.CALL_END)),
        "key": _in_call(Kind.KEY, _string(Kind.KEY, "key", Move(Kind.FILLER, "call"))),
        "value": _in_call(Kind.VALUE, value | deeper | broken),
        "string": _in_call(Kind.VALUE, _string(Kind.VALUE, "string", JSON_VALUE_END)),
        "nested": _in_call(Kind.VALUE, nested | deeper | broken),
        "nested string": _in_call(
            Kind.VALUE, _string(Kind.VALUE, "nested string", Move(Kind.VALUE, "nested")), quoted=True
        ),
    }


def _value_ends(dialect: Dialect, tags: Tags) -> dict[str, Move]:
    """All that may end a raw value, and the tags that bear on whether its closer does."""
    unclosed = Move(None, "call", (Kind.VALUE_END,))
    moves = {"</": Move(Kind.VALUE_END, "call", check=Check.OTHER_CLOSER)}
    for check, markers in (
        (Check.NESTED_TAG, [value_stem(tags), "" if tags.name_open else tags.key_open]),
        (Check.NESTED_CALL, [tags.name_start or dialect.blocks[0][0]]),
        (Check.CALL_CLOSER, [tags.call_close, *(closer for _, closer in dialect.blocks)]),
    ):
        moves |= dict.fromkeys(filter(None, markers), unclosed._replace(check=check))
    return moves | {tags.value_close: Move(Kind.VALUE_END, "call", check=Check.VALUE_CLOSER)}


def _tagged_call(dialect: Dialect, tags: Tags) -> Table:
    broken = _block_ends(dialect)
    whole = _block_ends(dialect, Kind.CALL_END)
    value = _in_call(Kind.VALUE, _value_ends(dialect, tags))
    name_open, key_open = tags.name_start, tags.key_start
    key = {key_open: Move(Kind.KEY_START, "key")}
    if not name_open:
        name_ends = dict.fromkeys([key_open, dialect.blocks[0][1]], Move(None, "call", (Kind.NAME_END,)))
        doubled = {tags.value_close: Move(Kind.FILLER, "call")}
        # The body has no closer of its own, so prose after a value ends it.
        prose = (_SPACE + ",", Move(None, "answer", (Kind.CALL_END, Kind.BLOCK_CLOSE)))
        return {
            "block": _in_call(Kind.NAME, broken | name_ends),
            "call": Mode(Kind.FILLER, whole | key | doubled, in_call=True, only=prose),
            "key": _in_call(Kind.KEY, broken | {tags.key_close: Move(Kind.FILLER, "after key")}),
            "after key": _in_call(Kind.FILLER, broken | {tags.value_open: Move(Kind.VALUE_START, "value")}),
            "value": value,
        }
    call_ends = {
        tags.call_close: Move(Kind.CALL_END, "after call"),
        name_open: Move(None, "block", (Kind.CALL_END,)),
    }
    return _between_calls(dialect, {name_open: Move(Kind.CALL_START, "name")}, _SPACE) | {
        "name": _in_call(Kind.NAME, broken | {">": Move(Kind.NAME_END, "call")}),
        "call": _in_call(Kind.FILLER, whole | key | call_ends),
        "key": _in_call(Kind.KEY, broken | {">": Move(Kind.VALUE_START, "value")}),
        "value": value,
    }
