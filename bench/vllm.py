"""`make bench-vllm`: the same load on vLLM's own chat route and through Weir, in one run."""

import functools
import json
import signal
import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any, NamedTuple

import typer
from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

from bench import servers
from bench.pairs import interleave, interval, ratio, row, spread
from bench.servers import Endpoint
from bench.workload import Messages, Prompts, Round, StreamTiming
from harness import vllm_server

# Only vLLM's own chat route needs these.
_CHAT_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
_LONGEST_REPLY = 128
_FIRST_TOKEN_PAIRS = 50

_TRIP = {
    "type": "object",
    "properties": {
        "passenger": {"type": "string"},
        "destination": {"type": "string"},
        "seats": {"type": "integer"},
        "travel_class": {"enum": ["first", "second"]},
    },
    "required": ["passenger", "destination", "seats", "travel_class"],
    "additionalProperties": False,
}
_BOOK = {"name": "book_train", "description": "Book seats on a train.", "parameters": _TRIP}
_PASSENGERS = ("Alice", "Bob", "Carol", "Dave", "Erin", "Frank", "Grace")
_CITIES = ("Ghent", "Lyon", "Porto", "Graz", "Turin", "Leeds", "Malmö", "Kraków", "Basel", "Cork", "Split")


class Task(NamedTuple):
    instruction: str
    fields: Mapping[str, Any]


_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": _TRIP}}}
_STRICT_TOOLS = [{"type": "function", "function": _BOOK | {"strict": True}}]
_TASKS = {
    "a call, `auto`": Task("Book this.", {"tools": [{"type": "function", "function": _BOOK}]}),
    "a strict call, `required`": Task("Book this.", {"tools": _STRICT_TOOLS, "tool_choice": "required"}),
    "JSON, schema in the prompt": Task(f"Answer in JSON with this schema: {json.dumps(_TRIP)}", _JSON),
    "JSON, schema not shown": Task("Write this as JSON.", _JSON),
}


def main(
    text_model: Annotated[
        str, typer.Option(help="For free text, where a fast model shows Weir's cost most; '' skips it.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tool_model: Annotated[
        str, typer.Option(help="For tool calls and JSON; '' skips them.")
    ] = "ibm-granite/granite-4.0-350m",
    url: Annotated[str, typer.Option(help="A vLLM that already serves the model.")] = "",
    streams: Annotated[str, typer.Option(help="The numbers of streams, with commas between.")] = "1,16",
    tokens: Annotated[int, typer.Option(help="In each prompt of free text, and in each answer.")] = 128,
    pairs: int = 6,
    pin: Annotated[bool, typer.Option(help="Give the model a core of its own, unless --url is set.")] = True,
) -> None:
    # vLLM has a process group of its own, and would outlive a sudden exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if text_model:
        with _contenders(text_model, url, pin) as contenders:
            _free_text(
                contenders, Prompts(text_model), [int(each) for each in streams.split(",")], tokens, pairs
            )
    if tool_model:
        with _contenders(tool_model, url, pin) as contenders:
            _structured(contenders, pairs)


@contextmanager
def _contenders(model: str, url: str, pin: bool) -> Iterator[dict[str, Endpoint]]:
    with ExitStack() as stack:
        if not url:
            engine = stack.enter_context(vllm_server.launch(model, _CHAT_FLAGS))
            engine.wait_until_ready()
            url = engine.url
            if pin:
                stack.enter_context(engine.on_its_own_core())
        print(f"\n{model}\n")
        yield {
            "Weir": stack.enter_context(servers.weir(model, {"engine_url": url})),
            "vLLM": Endpoint(url, {}),
        }


def _free_text(
    contenders: Mapping[str, Endpoint], prompts: Prompts, counts: list[int], tokens: int, pairs: int
) -> None:
    row(
        "streams",
        "Weir, tokens/s",
        "vLLM, tokens/s",
        "ratio",
        "first token, ms: Weir / vLLM",
        "later by, ms",
        "Weir's CPU a token, ms",
    )
    row(*["---"] * 7)
    for contender in contenders.values():
        contender([prompts.fresh(tokens)], 8)
    for count in counts:
        batches = [[prompts.fresh(tokens) for _ in range(count)] for _ in range(pairs)]
        before = contenders["Weir"].cpu_seconds()
        ours, theirs = _compare(contenders, batches, tokens, {})
        cpu = (contenders["Weir"].cpu_seconds() - before) / (pairs * count * tokens)
        row(
            count,
            *_rates(ours, theirs),
            *_first_tokens(ours, theirs),
            f"{cpu * 1e3:.1f}",
        )
    # A prefill's time varies by more than Weir adds to it, so this takes many short replies.
    batches = [[prompts.fresh(tokens)] for _ in range(_FIRST_TOKEN_PAIRS)]
    row("1, first token only", "", "", "", *_first_tokens(*_compare(contenders, batches, 2, {})), "")


def _structured(contenders: Mapping[str, Endpoint], pairs: int) -> None:
    columns = "Weir, tokens/s", "vLLM, tokens/s", "ratio", "resubmits a reply", "valid: Weir / vLLM"
    row("reply", "temperature", *columns)
    row(*["---"] * 7)
    for name, task in _TASKS.items():
        fields = {**task.fields, "min_tokens": 0}
        # Each side compiles the grammar, and has the instruction cached.
        for contender in contenders.values():
            contender([_trip(task, 0)], 4, **fields)
        for index, temperature in enumerate((0, 0.7)):
            batches = [[_trip(task, 1 + index * pairs + number)] for number in range(pairs)]
            both = _compare(contenders, batches, _LONGEST_REPLY, fields | {"temperature": temperature})
            replies = [[each.streams[0] for each in rounds] for rounds in both]
            resubmits = [reply.resubmits for reply in replies[0]]
            row(
                name,
                temperature,
                *_rates(*both),
                f"{statistics.mean(resubmits):.1f} ({min(resubmits)}–{max(resubmits)})",
                " / ".join(f"{sum(_valid(reply, task) for reply in of)}" for of in replies) + f" of {pairs}",
            )


def _compare(
    contenders: Mapping[str, Endpoint], batches: list[list[Messages]], tokens: int, fields: Mapping[str, Any]
) -> tuple[list[Round], list[Round]]:
    """Weir salts its prompts, so neither side finds the other's in vLLM's cache."""

    def run(contender: Endpoint, number: int) -> Round:
        return contender(batches[number], tokens, **fields)

    jobs = {name: functools.partial(run, contender) for name, contender in contenders.items()}
    results = interleave(jobs, len(batches))
    return results["Weir"], results["vLLM"]


def _rates(ours: list[Round], theirs: list[Round]) -> tuple[str, str, str]:
    one, other = ([each.rate for each in rounds] for rounds in (ours, theirs))
    return spread(one), spread(other), ratio(one, other)


def _first_tokens(ours: list[Round], theirs: list[Round]) -> tuple[str, str]:
    times = [[each.first_token * 1e3 for each in rounds] for rounds in (ours, theirs)]
    later = [one - other for one, other in zip(*times, strict=True)]
    return " / ".join(f"{statistics.median(each):,.0f}" for each in times), interval(later, 0)


def _trip(task: Task, number: int) -> Messages:
    passenger, city = _PASSENGERS[number % len(_PASSENGERS)], _CITIES[number % len(_CITIES)]
    wish = f"{passenger} wants {2 + number % 4} seats to {city}, in {('first', 'second')[number % 2]} class."
    return [{"role": "user", "content": f"{task.instruction}\n{wish}"}]


def _valid(reply: StreamTiming, task: Task) -> bool:
    try:
        value = json.loads(reply.arguments if "tools" in task.fields else reply.text)
    except ValueError:
        return False
    return bool(Draft202012Validator(_TRIP).is_valid(value))


if __name__ == "__main__":
    typer.run(main)
