"""One record of a dump through the rules and parsers again, and how the result differs from the record."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from weir_protocol.deltas import Delta, Intervention
from weir_protocol.dump import DumpRecord, Mark, Unsent
from weir_protocol.request import Request

Complete = Callable[[Request], Delta]

# Weir steered the model, or wrote in its place. The output has the result, so a replay has no cause to.
_STEERING = {
    *("rollback", "overruled", "thinking_closed", "eos_refused", "json_closed"),
    *("resubmit", "resubmit_limit"),
}
_NO_BUDGET = 2**31 - 1


class Rerun(NamedTuple):
    reply: Delta
    # Each loop that was rolled back, with its own replay.
    loops: list[tuple[Unsent, Delta]]
    # Among `reply`, `interventions` and `ending`.
    differences: list[str]


def rerun(complete: Complete, record: DumpRecord) -> Rerun:
    def play(request: Request) -> Delta:
        reply = complete(request := _adjusted(request, record))
        if (again := _without_forced_closers(request, record, reply)) is not None:
            return complete(again)
        return reply

    reply = play(record.replay_request())
    # A replay cannot be sampled again, so each loop that was rolled back gets a replay of its own.
    loops = [(run, play(record.request_for(text, "eos"))) for run, text in record.attempts() if run.guard]
    return Rerun(reply, loops, _differences(record, reply))


def _adjusted(request: Request, record: DumpRecord) -> Request:
    options, config = request.options, record.parser_config
    if config and config.thinking and (options.thinking_token_budget is not None or options.reasoning_effort):
        # The output already has any closer that the budget forced, and this model counts other tokens.
        options = replace(options, thinking_token_budget=_NO_BUDGET)
    if record.reply is None:
        # The record has no marks. Logprobs bring the tokens' bytes, which place those of the replay.
        options = replace(options, logprobs=0)
    return replace(request, options=options)


def _without_forced_closers(request: Request, record: DumpRecord, reply: Delta) -> Request | None:
    """Where a rule closed thinking then and does so again, the recorded closer would be one too many."""
    given, config = request.options.replay, record.parser_config
    again = {kind for kind in _kinds(reply.interventions) if kind[0] == "thinking_closed"}
    offsets = [mark.offset for mark in record.interventions if (mark.name, mark.detail) in again]
    if not (given and config and offsets):
        return None
    data, closer = given.text.encode(), config.chat_format.think_close.encode()
    for offset in reversed(offsets):
        data = data[:offset] + data[offset:].replace(closer, b"", 1)
    given = replace(given, text=data.decode(errors="replace"))
    return replace(request, options=replace(request.options, replay=given))


def _differences(record: DumpRecord, reply: Delta) -> list[str]:
    # The client left, or the request failed, so the record stops short of whatever was to come.
    if record.finish_reason is None:
        return []
    now, then = _kinds(reply.interventions), _kinds(record.interventions)
    differs = {
        # Version 1 has neither a reply nor interventions.
        "reply": record.reply and _shown(record.reply) != _shown(reply),
        "interventions": record.reply and (now - then or {name for name, _ in then - now} - _STEERING),
        "ending": (reply.finish_reason, reply.guard) != (record.finish_reason, record.guard),
    }
    return [name for name, found in differs.items() if found]


def _kinds(interventions: Iterable[Intervention | Mark]) -> set[tuple[str, str]]:
    return {(each.name, each.detail) for each in interventions}


def _shown(reply: Delta) -> tuple[object, ...]:
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]
