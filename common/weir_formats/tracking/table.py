"""The tracker's transitions, built from a format."""

from functools import lru_cache

from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Calls, Channels, ChatFormat
from weir_formats.markers import SPACE, TAG, is_distinct, tags_in
from weir_formats.spans import Kind
from weir_formats.tracking.blocks import Block, string_moves
from weir_formats.tracking.headers import bare_recipients, channel_in
from weir_formats.tracking.misspellings import stems_of
from weir_formats.tracking.modes import Check, Mode, Move, Table

Pairs = list[tuple[str, str]]

# A call's body that starts in prose, with no opener before it.
IMPLIED_OPENER = Move(None, "block", (Kind.BLOCK_OPEN,))
_OPENER = Move(Kind.BLOCK_OPEN, "block")
_TO_ANSWER = Move(None, "answer")


@lru_cache(maxsize=256)
def table_for(form: ChatFormat, thinking: bool, steering: bool, json_answer: bool, tools: bool) -> Table:
    """The modes by name. A turn begins in `start`, `thinking` or `answer`."""
    calls, channels = form.calls, form.channels
    block = Block(
        _openers(calls),
        calls.closers,
        channels.end if channels else "",
        channels.header_end if channels and calls.in_header else "",
        calls.many_a_block,
        calls.listed,
        calls.separator,
    )
    # Without tools, these tags can only be the answer's own XML.
    inner = calls.syntax.inner_pairs if tools else []
    table = _thinking(form, inner, tools) | _answer(form, inner, steering, json_answer, tools)
    starts = _headers(form, channels) if channels else _starts(form, thinking)
    return table | starts | calls.syntax.modes(block)


def _openers(calls: Calls) -> list[str]:
    """Those that count outside a header."""
    return [] if calls.in_header else calls.openers


def _starts(form: ChatFormat, thinking: bool) -> Table:
    """Where a turn starts, and where its answer does after thinking."""
    # Even without steering, a turn may open with thinking.
    think = Move(
        Kind.THINK_OPEN, "thinking", check=None if thinking else Check.OPENER, closer=form.think_close
    )
    wrapper = {form.answer_open: Move(Kind.LAYOUT, "answer")}
    thoughts = dict.fromkeys(form.think_openers, think)
    # A model that leaves out the opener's tag may still write its word, on a line of its own.
    if thinking and (word := form.think_open.removeprefix(form.think_openers[0])):
        thoughts[f"{word}\n"] = think
    return {
        "start": Mode(Kind.CONTENT, wrapper | thoughts, only=(SPACE, _TO_ANSWER)),
        "before answer": Mode(Kind.CONTENT, wrapper, only=(SPACE, _TO_ANSWER)),
    }


def _headers(form: ChatFormat, channels: Channels) -> Table:
    """Before each message. A header that the format does not name leads to an answer."""
    # A message that starts as another's than the assistant's is made up.
    moves = dict.fromkeys(tags_in(channels.start)[:1], Move(Kind.TOOL_RESPONSE, "answer"))
    moves |= dict.fromkeys([channels.end, channels.start.strip()], Move(Kind.LAYOUT, "header"))
    moves |= dict.fromkeys([channels.header_end, form.answer_open], Move(Kind.LAYOUT, "answer"))
    moves |= dict.fromkeys(form.calls.openers, _OPENER)
    moves[form.think_open] = think = Move(Kind.THINK_OPEN, "thinking")
    # Once it has named its channel, a header may go on in other ways than the template's, or never end.
    named = {start: Move(Kind.LAYOUT, "header") for start in _channel_starts(form)}
    named |= dict.fromkeys(channel_in(form.think_open, form), Move(Kind.LAYOUT, "thought header"))

    def mode(name: str, own: dict[str, Move], text: Move) -> Mode:
        more = Move(Kind.LAYOUT, name)
        recipients = dict.fromkeys(
            bare_recipients(form), _OPENER._replace(check=Check.RECIPIENT, otherwise=more)
        )
        other = more._replace(check=Check.HEADER, otherwise=text)
        return Mode(Kind.LAYOUT, named | recipients | moves | own, only=(SPACE, other))

    thought = mode("thought header", {channels.header_end: think}, Move(None, "thinking", (Kind.THINK_OPEN,)))
    return dict.fromkeys(["start", "header"], mode("header", {}, _TO_ANSWER)) | {"thought header": thought}


def _channel_starts(form: ChatFormat) -> list[str]:
    headers = [form.think_open, form.answer_open, *filter(TAG.match, form.calls.openers)]
    return [start for header in headers for start in channel_in(header, form)]


def _strays(form: ChatFormat, inner: Pairs, mode: str) -> dict[str, Move]:
    calls, (result_open, result_close) = form.calls, form.tool_response
    markers = [*calls.closers, *(closer for _, closer in inner), *calls.syntax.strays, result_close]
    markers += [form.answer[1].strip(), form.ending]
    if form.channels:
        markers += tags_in(*form.reasoning, *form.answer, form.channels.start, calls.header)
    moves = dict.fromkeys(filter(is_distinct, markers), Move(Kind.MARKUP, mode, check=Check.CLOSER))
    return moves | {result_open: Move(Kind.TOOL_RESPONSE, mode, check=Check.OPENER, closer=result_close)}


def _next_message(form: ChatFormat, *implied: Kind) -> dict[str, Move]:
    """A header that comes before the last message has ended."""
    if not form.channels:
        return {}
    markers = [
        form.channels.start,
        form.answer[0],
        form.think_open,
        *form.calls.openers * form.calls.in_header,
        *_channel_starts(form),
    ]
    move = Move(None, "header", implied, check=Check.OPENER)
    return dict.fromkeys([marker for marker in markers if TAG.match(marker)], move)


def _thinking(form: ChatFormat, inner: Pairs, tools: bool) -> Table:
    calls = form.calls
    moves = _strays(form, inner, "thinking") | _next_message(form, Kind.THINK_CLOSE)
    after = "header" if form.channels else "before answer" if form.answer[0] else "answer"
    if is_distinct(form.answer_open) and not form.channels:
        moves[form.answer_open] = Move(None, after, (Kind.THINK_CLOSE,), check=Check.OPENER)
    for opener, closer in inner:
        to = "thinking" if TAG.fullmatch(opener) or opener.endswith(">") else "leaked tag"
        moves[opener] = Move(Kind.LEAK, to, check=Check.INNER_TAG, closer=closer)
    call = Move(None, "answer", (Kind.THINK_CLOSE,)) if calls.closes_thinking else Move(Kind.LEAK, "thinking")
    moves |= _block_openers(calls, call)
    moves |= dict.fromkeys(form.think_openers, Move(Kind.MARKUP, "thinking", check=Check.OPENER))
    closers = [form.think_close, *form.other_think_closers]
    moves |= dict.fromkeys(closers, Move(Kind.THINK_CLOSE, after, check=Check.THINK_CLOSER))
    # A tag with no end of its own must not take the line with it.
    has_attributes = bool(isinstance(calls.syntax, Tags) and calls.syntax.string_open)
    ends = [*("<\n" if has_attributes else "<\n "), form.think_close]
    tag_ends = dict.fromkeys(ends, Move(None, "thinking")) | {">": Move(Kind.MARKUP, "thinking")}
    return {
        "thinking": Mode(Kind.REASONING, moves, prose=True, thinking=True, calls_in_code=tools),
        "leaked tag": Mode(Kind.MARKUP, tag_ends, thinking=True),
    }


def _block_openers(calls: Calls, move: Move) -> dict[str, Move]:
    return {
        opener.strip(): move._replace(
            check=Check.BLOCK_OPENER if is_distinct(opener) else Check.PLAIN_OPENER, closer=closer.strip()
        )
        for opener, closer in calls.blocks
        if not calls.in_header
    }


def _misspelt(calls: Calls) -> dict[str, Move]:
    """The opener that such a tag implies has no bytes, so the call is reported as mended."""
    opener = Move(Kind.LAYOUT, "block", then=Kind.BLOCK_OPEN, check=Check.MISSPELT_OPENER)
    closer = Move(Kind.MARKUP, "answer", check=Check.MISSPELT_CLOSER)
    return dict.fromkeys(stems_of(_openers(calls)), opener) | dict.fromkeys(stems_of(calls.closers), closer)


def _answer(form: ChatFormat, inner: Pairs, steering: bool, json_answer: bool, tools: bool) -> Table:
    calls, answer_close = form.calls, form.answer[1].strip()
    moves = _strays(form, inner, "answer") | _next_message(form) | _block_openers(calls, _OPENER)
    if form.channels:
        moves[form.channels.end] = Move(Kind.LAYOUT, "header", check=Check.ANSWER_CLOSER)
    else:
        if is_distinct(form.answer_open):
            moves[form.answer_open] = Move(Kind.MARKUP, "answer", check=Check.OPENER, closer=answer_close)
        moves[answer_close] = Move(Kind.LAYOUT, "answer", check=Check.ANSWER_CLOSER)
        if steering:
            think = Move(Kind.THINK_OPEN, "thinking", check=Check.OPENER, closer=form.think_close)
            moves |= dict.fromkeys(form.think_openers, think)
            moves[form.think_close] = Move(Kind.STRAY_THINK_CLOSE, "answer", check=Check.CLOSER)
    moves[form.ending] = Move(Kind.LAYOUT, "answer", check=Check.ANSWER_CLOSER)
    if json_answer:
        moves['"'] = Move(Kind.CONTENT, "answer string")
    if tools and calls.bare:
        moves |= dict.fromkeys(calls.first_characters, IMPLIED_OPENER._replace(check=Check.BARE_CALL))
    elif tools and not json_answer:
        moves |= dict.fromkeys(calls.own_start, Move(Kind.CONTENT, "answer", check=Check.NO_OPENER))
    if tools:
        moves = _misspelt(calls) | moves
    table = {}
    # A tag that never closes must not hide a real call.
    ways_out = dict.fromkeys([*_openers(calls), form.tool_response[0]], _TO_ANSWER)
    for opener, closer in inner:
        moves[opener] = Move(Kind.ORPHAN, f"orphan {opener}", check=Check.INNER_TAG, closer=closer)
        table[f"orphan {opener}"] = Mode(Kind.ORPHAN, ways_out | {closer: Move(Kind.ORPHAN, "answer")})
    string = string_moves(Kind.CONTENT, "answer string", Move(Kind.CONTENT, "answer"))
    return table | {
        "answer": Mode(Kind.CONTENT, moves, prose=True, calls_in_code=tools),
        "answer string": Mode(Kind.CONTENT, string, quoted=True),
    }
