"""Each server's totals, and the replies that differ. `--json` prints these structs."""

import statistics
from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from weir_cli.comparison.faults import fault_of, has_markup, tools_of
from weir_cli.comparison.replies import Call, Choice, Reply
from weir_cli.comparison.saved import Saved
from weir_cli.comparison.server import Run
from weir_protocol.errors import WeirError, parse_json


class Totals(Struct, kw_only=True):
    url: str
    models: list[str]
    requests: int
    errors: int
    calls: int
    valid_calls: int
    # How many calls fail for each reason.
    call_faults: dict[str, int]
    markup_in_answers: int
    cut_replies: int
    interventions: dict[str, int]
    seconds: float
    # These four leave the errors out. None is where nothing was measured.
    requests_per_second: float
    tokens_per_second: float | None
    median_seconds: float | None
    median_first_token_seconds: float | None


class Difference(Struct):
    place: str
    id: str
    # The first that differs of `error`, `calls`, `answer` and `finish_reason`.
    differs_in: str
    replies: tuple[Reply, Reply]


class Failure(Struct):
    """A request that neither server answered."""

    place: str
    id: str
    errors: list[str]


class Report(Struct):
    servers: list[Totals]
    differences: list[Difference]
    failures: list[Failure]


def report_of(requests: list[Saved], urls: Sequence[str], runs: Sequence[Run]) -> Report:
    report = Report([_totals(url, requests, run) for url, run in zip(urls, runs, strict=True)], [], [])
    for request, one, other in zip(requests, *(run.replies for run in runs), strict=True):
        if one.error and other.error:
            report.failures.append(Failure(request.place, request.id, [one.error, other.error]))
            continue
        first, second = aspects(one), aspects(other)
        if name := next((name for name in first if first[name] != second[name]), None):
            report.differences.append(Difference(request.place, request.id, name, (one, other)))
    return report


def aspects(reply: Reply) -> dict[str, str]:
    """What is compared. Reasoning, ids, the order of keys and white space at an answer's ends are not."""
    return {
        "error": reply.error or "",
        "calls": " | ".join(", ".join(map(_canonical, choice.calls)) for choice in reply.choices),
        "answer": " | ".join(choice.content.strip() for choice in reply.choices),
        "finish_reason": " | ".join(str(choice.finish_reason) for choice in reply.choices),
    }


def _canonical(call: Call) -> str:
    try:
        arguments = msgspec.json.encode(parse_json(call.arguments, ""), order="sorted").decode()
    except WeirError:
        arguments = call.arguments
    return f"{call.name} {arguments}"


def _totals(url: str, requests: list[Saved], run: Run) -> Totals:
    faults: list[str | None] = []
    choices: list[Choice] = []
    markup = 0
    for request, reply in zip(requests, run.replies, strict=True):
        tools = tools_of(request.body)
        choices += reply.choices
        faults += [fault_of(call, tools) for choice in reply.choices for call in choice.calls]
        markup += sum(has_markup(choice.content, tools) for choice in reply.choices)
    answered = [reply for reply in run.replies if not reply.error]
    tokens = [reply.tokens for reply in answered if reply.tokens is not None]
    return Totals(
        url=url,
        models=run.models,
        requests=len(requests),
        errors=len(requests) - len(answered),
        calls=len(faults),
        valid_calls=faults.count(None),
        call_faults=dict(Counter(filter(None, faults)).most_common()),
        markup_in_answers=markup,
        cut_replies=sum(choice.finish_reason == "length" for choice in choices),
        interventions=dict(Counter(name for each in choices for name in each.interventions).most_common()),
        seconds=run.seconds,
        requests_per_second=len(answered) / run.seconds,
        tokens_per_second=sum(tokens) / run.seconds if tokens and len(tokens) == len(answered) else None,
        median_seconds=_median([reply.seconds for reply in answered]),
        median_first_token_seconds=_median([reply.first_token_seconds for reply in answered]),
    )


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
