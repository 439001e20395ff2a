"""Runs a case through postprocess."""

from collections.abc import Sequence

from fuzz.cases import Case
from weir_postprocess.choice import Choice
from weir_protocol.deltas import Delta
from weir_protocol.frames import Ending, Opening, Piece
from weir_protocol.request import Request


def streamed(case: Case) -> list[Delta]:
    """Each token in a piece of its own, but for those that the ending cuts, which come with it."""
    tokens = case.tokens
    choice, ending = _start(case)
    deltas: list[Delta] = []
    sent = size = 0
    while sent < len(tokens) and (size := size + len(tokens[sent])) <= ending.offset:
        deltas += choice.feed(Piece(0, [sent], [tokens[sent]]))
        sent += 1
    return deltas + choice.feed(Piece(0, list(range(sent, len(tokens))), tokens[sent:], ending=ending))


def at_once(case: Case, tokens: Sequence[bytes]) -> list[Delta]:
    choice, ending = _start(case)
    return choice.feed(Piece(0, list(range(len(tokens))), list(tokens), ending=ending))


def summary(reply: Delta) -> tuple[object, ...]:
    """All of a reply that does not depend on tokens or on chance."""
    calls = [(call.index, call.name, call.arguments) for call in reply.calls]
    return reply.reasoning, reply.content, calls, reply.finish_reason, reply.stop_reason, reply.guard


def _start(case: Case) -> tuple[Choice, Ending]:
    opening = Opening(Request(options=case.options), case.framing, case.settings, prompt_tokens=1)
    return Choice(opening, 0), Ending(case.cause, max(len(case.output) - case.surplus, 0))
