"""Pairs results with their calls, and gives both the ids that the template needs."""

import hashlib
import re
from itertools import count, groupby

from msgspec.structs import replace

from weir_decoder.prompt.messages import Message
from weir_formats.arguments.syntax import ToolCall
from weir_formats.chat_format import Calls
from weir_formats.markers import filled


def with_ids(messages: list[Message], form: Calls) -> list[Message]:
    """Results get their calls' names, and their order too, since few templates print an id."""
    numbers = count()
    fitted: list[Message] = []
    sent: tuple[ToolCall, ...] = ()
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            fitted += _paired(list(run), sent, fitted[-1].calls if fitted else ())
            continue
        for message in run:
            sent = message.calls
            numbers = count() if form.ids_restart else numbers
            calls = tuple(replace(call, id=_fitted(call, next(numbers), form)) for call in sent)
            fitted.append(replace(message, calls=calls) if calls else message)
    return fitted


def _paired(results: list[Message], sent: tuple[ToolCall, ...], calls: tuple[ToolCall, ...]) -> list[Message]:
    """A result whose id is unknown answers the first call that has no other, or else the last."""
    if not calls:
        return results
    places: dict[str, list[int]] = {}
    for at, call in reversed([*enumerate(sent)]):
        places.setdefault(call.id, []).append(at)
    known = [
        (ats.pop() if len(ats) > 1 else ats[0]) if (ats := places.get(r.call_id)) else None for r in results
    ]
    free = iter(sorted({*range(len(calls))}.difference(known)))
    answered = [next(free, len(calls) - 1) if at is None else at for at in known]
    return [
        replace(result, call_id=calls[at].id, name=result.name or calls[at].name)
        for at, result in sorted(zip(answered, results, strict=True), key=lambda pair: pair[0])
    ]


def _fitted(call: ToolCall, number: int, form: Calls) -> str:
    if form.id_form:
        return filled(form.id_form, call.name, str(number))
    if form.id_length and not re.fullmatch(f"[A-Za-z0-9]{{{form.id_length}}}", call.id):
        # The same in every request, so that the prefix cache still hits.
        return hashlib.sha256(f"{number} {call.id}".encode()).hexdigest()[: form.id_length]
    return call.id or f"call{number:05}"
