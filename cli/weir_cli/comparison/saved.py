"""Saved requests as chat completions bodies: from plain bodies, OpenAI's batch lines, or a dump."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from weir_protocol.errors import WeirError, checked
from weir_protocol.request import Request

Json = dict[str, Any]

# After a power cut, a dump may end in zeros.
_SPACE = re.compile("[ \t\r\n\0\ufeff]*")
_DUMP_LINE = re.compile(r'\{"version":[^\n]*')
# The options that the shim sets, or that the chat API does not have.
_NOT_FOR_CHAT = "announce", "left_out", "echo", "prompt_logprobs", "logprobs"


class Saved(NamedTuple):
    # Where it is in the file, and its id if it has one.
    place: str
    id: str
    body: Json


class _Record(msgspec.Struct):
    """What is needed of a dump's line."""

    request: Request
    index: int
    group: str = ""
    abridged: bool = False


def chat_body(request: Request) -> Json:
    """The body that asks for what a dump's request did."""
    options = request.options
    body: Json = msgspec.json.decode(msgspec.json.encode(options))
    for name in _NOT_FOR_CHAT:
        body.pop(name, None)
    if options.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": options.logprobs}
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"]["type"] = "function"
    if options.response_format and options.response_format.json_schema:
        # OpenAI and vLLM want one.
        body["response_format"]["json_schema"].setdefault("name", "response")
    return body | {"messages": request.messages, "stream": request.stream}


def read_saved(path: Path, note: Callable[[str], None]) -> list[Saved]:
    """A fault anywhere refuses the file. `note` is told of a dump's records that cannot be sent."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise WeirError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise WeirError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    found: list[Saved] = []
    groups: set[str] = set()
    try:
        for place, value in _values(text, note):
            if not isinstance(value, dict):
                raise WeirError("a request must be a JSON object", place)
            saved = _from_dump(place, value, groups, note) if "framing" in value else _from_body(place, value)
            found += [saved] if saved else []
    except WeirError as error:
        raise WeirError(f"{path}, {error}") from None
    if not found:
        raise WeirError(f"{path} has no chat requests")
    return found


def _values(text: str, note: Callable[[str], None]) -> Iterator[tuple[str, object]]:
    """JSON values that follow one another, on one line or on many. An array stands for its items."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        record = _DUMP_LINE.match(text, start)
        try:
            value, end = (json.loads(record[0]), record.end()) if record else decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if not record:
                raise WeirError(f"not JSON: {error}", f"line {line}") from None
            note(f"line {line}: the record is cut off or damaged; skipped")
            end = record.end()
            continue
        if isinstance(value, list):
            yield from ((f"line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _from_body(place: str, value: Json) -> Saved:
    body = value if "messages" in value else value.get("body", value.get("request"))
    if not (isinstance(body, dict) and isinstance(body.get("messages"), list)):
        raise WeirError("not a chat completions request, which has a list of `messages`", place)
    # Half a surrogate pair could not be printed.
    return Saved(place, str(value.get("custom_id") or "").encode(errors="replace").decode(), body)


def _from_dump(place: str, value: Json, groups: set[str], note: Callable[[str], None]) -> Saved | None:
    """Each choice has a record, and only one of them stands for the request."""
    try:
        record = checked(value, _Record)
    except WeirError as error:
        raise WeirError(f"not a dump record: {error}", place) from None
    if record.group in groups or (record.index and not record.group):
        return None
    if record.group:
        groups.add(record.group)
    if record.abridged:
        note(f"{place}: its request is missing, with the first line of its group; skipped")
    elif record.request.raw:
        note(f"{place}: a raw prompt is no chat request; skipped")
    else:
        return Saved(place, record.request.request_id, chat_body(record.request))
    return None
