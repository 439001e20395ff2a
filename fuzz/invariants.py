"""What docs/stages.md promises of any output. Each check takes a case, and raises if it is broken."""

import json
import re
import sys
from codecs import utf_8_decode
from collections import Counter
from itertools import accumulate, cycle, groupby

import msgspec
from msgspec.structs import replace

from fuzz.cases import Case, read_case
from fuzz.running import at_once, streamed
from harness.writing import QUOTINGS, markers, summary, written
from weir_formats.arguments.json.syntax import JsonArguments, JsonObject
from weir_formats.arguments.literals.syntax import Literals
from weir_formats.arguments.tagged import value_ends
from weir_formats.arguments.tagged.syntax import Tags
from weir_formats.chat_format import Syntax
from weir_formats.declared import Function
from weir_formats.markers import any_of
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind, Span
from weir_formats.tracking.tracker import Tracker
from weir_protocol.deltas import Delta, join
from weir_protocol.options import Options, Tool
from weir_protocol.settings.stages import StageSettings

_LAYOUT = (Kind.THINK_OPEN, Kind.THINK_CLOSE, Kind.LAYOUT)
_NOTE = Tool(function=Function("note", parameters={"properties": {"text": {"type": "string"}}}))


def spans_hold_each_byte_once_however_cut_or_rolled_back(case: Case) -> None:
    tools, natural = case.options.declared_tools(), case.cause == "eos"
    whole, tracker = Tracker(case.parser_config, tools), Tracker(case.parser_config, tools)
    spans: list[Span] = []
    for number, token in enumerate(case.tokens):
        if number % 4 == 1:
            state = tracker.save()
            tracker.feed(case.output[number : number + 24])
            tracker.restore(state)
        spans += tracker.feed(token)
        assert len(tracker.pending) < value_ends.LOOKAHEAD * tracker.undecided + max(
            len(marker.encode()) for marker in case.format.markers
        )
    spans += tracker.flush(natural)
    assert _merged(spans) == _merged(whole.feed(case.output) + whole.flush(natural))
    assert _place(tracker) == _place(whole)
    assert b"".join(span.data for span in spans) == case.output
    assert [span.start for span in spans] == [0, *accumulate(len(span.data) for span in spans)][:-1]


def any_tokens_of_the_same_bytes_give_the_same_reply(case: Case) -> None:
    # This limit is counted in tokens.
    case = replace(case, settings=replace(case.settings, suppress_streak=sys.maxsize))
    reply = _reply(case)
    assert summary(reply) == summary(join(at_once(case, [case.output])))
    _assert_nothing_hidden_silently(case, reply)


def a_marker_glued_to_a_word_never_shows(case: Case) -> None:
    """Apart from a block that yields no name, which is content."""
    config = replace(case.parser_config, steering=True, json_answer=False)
    names = markers(case.format.name)
    parts = re.split(f"({any_of(names)})".encode(), case.output)
    parts[::2] = [re.sub(rb"[^a-z.,\n]", b"", text) + b"x" for text in parts[::2]]
    options = replace(case.options, tools=(_NOTE,), stop=())
    reply = _reply(replace(case, output=b"".join(parts), parser_config=config, options=options, surplus=0))
    answer = re.split(any_of(case.format.calls.openers), reply.content)[0]
    # The quotation mark in a tag's start makes the rest of its line a quotation.
    if not any(part.endswith(b'"') for part in parts[1::2]):
        assert [marker for marker in names if marker in reply.reasoning or marker in answer] == []


def a_marker_that_stands_as_a_word_is_text(case: Case) -> None:
    pattern = any_of(markers(case.format.name))
    found = re.findall(pattern, case.output.decode(errors="replace"))
    forms = cycle(
        [" see {} here", ' ("{}")', " **{}**", "\n- {}\nItem", " 以{}开头 and", "\n\n    x{}\n\nSo"][
            len(found) % 3 :
        ]
    )
    text = "Well" + "".join(
        form.format(marker)
        for form, marker in zip(forms, found, strict=False)
        if "</" not in marker or "以" not in form
    )
    reply = _reply(_as_answer(replace(case, cause="eos"), text.encode(), replace(case.options, stop=())))
    assert (reply.content, reply.reasoning, reply.calls, reply.interventions) == (text, "", [], []), text


def any_chunks_of_the_same_tokens_give_the_same_ids_and_usage(case: Case) -> None:
    single, whole = _reply(case), join(at_once(case, case.tokens))
    assert (summary(single), single.usage) == (summary(whole), whole.usage)
    assert single.interventions == whole.interventions
    assert whole.usage
    assert whole.usage.reasoning_tokens <= whole.usage.completion_tokens
    assert single.token_ids == whole.token_ids == list(range(whole.usage.completion_tokens))


def plain_text_arrives_unchanged_up_to_its_first_stop_string(case: Case) -> None:
    output = _without_markers(case)
    text = utf_8_decode(output, "replace", False)[0]
    found = min(((text.find(stop), stop) for stop in case.options.stop if stop in text), default=None)
    if found:
        text = text[: found[0] + len(found[1]) * case.options.include_stop_str_in_output]
    reply = _reply(_as_answer(case, output, case.options))
    assert (reply.content, reply.stop_reason) == (text, found and found[1])
    assert (reply.reasoning, reply.calls) == ("", [])


def a_closed_fence_makes_everything_text(case: Case) -> None:
    fence = "~" * (case.output.count(b"~") + 3)
    text = f"{fence}\n{case.output.decode(errors='replace')}\n{fence}"
    reply = _reply(_as_answer(case, text.encode(), replace(case.options, stop=())))
    assert (reply.content, reply.reasoning, reply.calls) == (text, "", [])


def a_quoted_call_is_text_and_a_call_after_it_is_made(case: Case) -> None:
    form, chosen = case.format, sum(case.output)
    value = _with_one_reading(case.output.decode(errors="replace"), form.calls.syntax)
    # A quoted call is known by its markers alone, so a value that holds more of them has two readings.
    value = re.sub(any_of(marker.rstrip('"') for marker in markers(form.name)), "?", value)
    if isinstance(syntax := form.calls.syntax, Literals) and syntax.is_raw(syntax.quote):
        value = value.replace(syntax.quote, "?")
    between = form.channels.end + form.channels.start if form.channels else "\n"
    calls = between.join([written(form.name, arguments={"text": value})] * (1 + case.sizes[0] % 2))
    text = QUOTINGS[chosen % len(QUOTINGS)].replace("%s", calls.strip())
    after = [("note", "{}")] * (case.sizes[-1] % 2)
    output = text + (between + written(form.name)) * len(after)
    reply = _reply(_as_answer(replace(case, cause="eos"), output.encode(), Options(tools=(_NOTE,))))
    assert [(call.name, call.arguments) for call in reply.calls] == after, output
    assert reply.content.strip() == text, output


def any_string_survives_a_call_and_so_does_the_prose_after_it(case: Case) -> None:
    form = case.format
    text = case.output.decode(errors="replace")
    arguments = {"text": _with_one_reading(text, form.calls.syntax)}
    call = written(form.name, arguments=arguments)
    if len(text) % 2 and not form.calls.listed:
        call = call.removesuffix(form.calls.blocks[0][1])
    prose = "Done" + _without_markers(case).decode(errors="replace")
    between = form.channels.end + form.after_thinking if form.channels else "\n"
    turn = _as_answer(case, f"{call}{between}{prose}".encode(), Options(tools=(_NOTE,)), opened=False)
    reply = _reply(replace(turn, cause="eos"))
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [("note", arguments)]
    assert (reply.content, reply.finish_reason) == (prose, "tool_calls")


def _with_one_reading(text: str, syntax: Syntax) -> str:
    """With its own closer, or the start of a call to the same tool, a raw value has two readings."""
    if isinstance(syntax, JsonObject | JsonArguments) or (isinstance(syntax, Literals) and syntax.escapes):
        return text
    if isinstance(syntax, Tags):
        closers = [syntax.value_close]
    elif isinstance(syntax, Literals):
        closers = [syntax.delimiter] if syntax.delimiter else [")", "=", "\\", syntax.quote * 2]
    else:
        closers = [syntax.key_open]
    return re.sub(any_of([*closers, "note"]), "?", text)


_CHECKS = (
    spans_hold_each_byte_once_however_cut_or_rolled_back,
    # This one reaches the most code.
    *[any_tokens_of_the_same_bytes_give_the_same_reply] * 4,
    any_chunks_of_the_same_tokens_give_the_same_ids_and_usage,
    a_marker_glued_to_a_word_never_shows,
    a_marker_that_stands_as_a_word_is_text,
    plain_text_arrives_unchanged_up_to_its_first_stop_string,
    a_closed_fence_makes_everything_text,
    a_quoted_call_is_text_and_a_call_after_it_is_made,
    any_string_survives_a_call_and_so_does_the_prose_after_it,
)


def check(data: bytes) -> None:
    """One check an input, which its first byte chooses: short runs let the fuzzer learn sooner."""
    case = read_case(data[1:])
    try:
        _CHECKS[sum(data[:1]) % len(_CHECKS)](case)
    except Exception as error:
        error.add_note(repr(case))
        raise


def _reply(case: Case) -> Delta:
    """The stream, joined, once it is seen to be well formed."""
    deltas = streamed(case)
    assert msgspec.json.decode(msgspec.json.encode(deltas), type=list[Delta]) == deltas
    assert Delta() not in deltas
    assert [bool(delta.finish_reason) for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    reply = join(deltas)
    _assert_calls_can_be_run(case, reply)
    assert reply.stop_reason is None or reply.stop_reason in case.options.stop
    assert reply.finish_reason != "stop" or (not reply.guard and not reply.calls)
    assert (
        reply.finish_reason != "stop"
        or reply.stop_reason
        or case.cause in ("eos", "complete")
        or reply.interventions
    )
    assert case.parser_config.thinking or not reply.reasoning
    return reply


def _assert_calls_can_be_run(case: Case, reply: Delta) -> None:
    calls = reply.calls
    assert len(calls) <= (case.settings.tool_call_cap if case.options.callable_tools else 0)
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    assert all(call.id and call.name for call in calls)
    if reply.finish_reason == "tool_calls":
        assert calls
        assert all(isinstance(json.loads(call.arguments, parse_constant=_refuse), dict) for call in calls)


def _refuse(constant: str) -> None:
    raise AssertionError(f"{constant} is not JSON")


def _assert_nothing_hidden_silently(case: Case, reply: Delta) -> None:
    """With no intervention, call or stop string, all but white space and the turn's layout is shown."""
    if reply.interventions or reply.calls or reply.stop_reason or case.surplus:
        return

    def letters(text: str) -> Counter[str]:
        return Counter(re.sub(r"[\s\ufffd]", "", text))

    tracker = Tracker(case.parser_config, case.options.declared_tools())
    spans = tracker.feed(case.output) + tracker.flush(case.cause in ("eos", "complete"))
    text = b"".join(span.data for span in spans if span.kind not in _LAYOUT).decode(errors="ignore")
    assert not letters(text) - letters(f"{reply.reasoning} {reply.content}")


def _without_markers(case: Case) -> bytes:
    """Nor the tool's name, which can make a call with no marker."""
    pattern = any_of([*(marker.rstrip('"') for marker in markers(case.format.name)), "note"])
    return re.sub(pattern.encode(), b"<_>", case.output)


def _as_answer(case: Case, output: bytes, options: Options, opened: bool = True) -> Case:
    """`output` as the answer, with the stages off that are meant to change prose."""
    parser_config = ParserConfig(
        steering=case.parser_config.steering,
        starts_in_answer=bool(case.format.channels) and opened,
        format=case.format,
    )
    settings = StageSettings(drop_echoed_header=b"assistant" not in output)
    return Case(output, case.sizes, parser_config, replace(options, guards=False), settings, case.cause)


def _merged(spans: list[Span]) -> list[tuple[object, bytes]]:
    runs = groupby(spans, lambda span: (span.kind, span.code))
    return [(key, b"".join(span.data for span in run)) for key, run in runs]


def _place(tracker: Tracker) -> tuple[bool, ...]:
    return tracker.thinking, tracker.in_block, tracker.in_call, tracker.in_code, tracker.in_fence
