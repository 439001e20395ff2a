"""What one key's backlog costs another key, and what an idle server costs: `make bench-fairness`."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Annotated

import psutil
import typer

from bench import servers
from bench.pairs import beside_heading, beside_row, interleave, row
from bench.servers import Endpoint
from bench.workload import Messages, Prompts
from harness import REAL_MODEL
from harness.servers import metric, wait_for

_SLOTS, _WAITING = 2, 12
# An older server takes `api_key` too, though it does not tell the keys apart.
_BUSY_KEY, _OTHER_KEY = "the-busy-key", "the-other-key"
_SETTINGS = {"max_sequences": _SLOTS, "device": "cpu", "api_key": f"{_BUSY_KEY},{_OTHER_KEY}"}
_PROMPT_TOKENS = 40
# Threads spin for a while before they sleep, and would slow the other side.
_REST_SECONDS = 0.05


def _first_token_ms(server: Endpoint, questions: list[Messages], number: int) -> float:
    time.sleep(_REST_SECONDS)
    return server([questions[number]], 1).first_token * 1e3


def _open_streams(server: Endpoint) -> float:
    return metric(f"{server.url}/metrics", "weir_open_streams")


@contextmanager
def _backlog(server: Endpoint, questions: list[Messages], tokens: int) -> Iterator[None]:
    """The busy key's requests, until they are dropped."""
    with ExitStack() as stack:
        for messages in questions:
            body = {"messages": messages, "max_tokens": tokens, "min_tokens": tokens, "stream": True}
            connection = stack.enter_context(closing(HTTPConnection(server.url.removeprefix("http://"))))
            connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-api-key": _BUSY_KEY})
        waiting = partial(metric, f"{server.url}/metrics", "weir_waiting_sequences")
        wait_for(lambda: waiting() >= _WAITING)
        yield
    wait_for(lambda: not _open_streams(server))


def _behind_backlog(
    server: Endpoint, questions: list[list[Messages]], tokens: int, number: int
) -> tuple[float, float]:
    """A first token on the idle server, and another behind the backlog."""
    idle = _first_token_ms(server, questions[number], 0)
    with _backlog(server, questions[number][2:], tokens):
        return idle, _first_token_ms(server, questions[number], 1)


def _megabytes(server: Endpoint, kind: str) -> str:
    root = psutil.Process(server.pid)
    return (
        f"{sum(getattr(each.memory_full_info(), kind) for each in (root, *root.children(True))) / 1e6:,.0f}"
    )


def main(
    model: str = REAL_MODEL,
    rounds: int = 5,
    tokens: Annotated[int, typer.Option(help="In each reply to the busy key.")] = 64,
    peer: servers.PeerProgram = None,
) -> None:
    fresh = partial(Prompts(model).fresh, _PROMPT_TOKENS)
    with servers.beside_peer(model, _SETTINGS, peer, _OTHER_KEY) as sides:
        for server in sides.values():
            server([fresh()], 4)
        beside_heading(list(sides))
        # With a peer, each side's PSS has half of the libraries' pages, and not all of them.
        for kind in ("pss", "rss"):
            row(
                f"idle, all processes: {kind.upper()}, MB",
                *(_megabytes(each, kind) for each in sides.values()),
            )
        questions = [fresh() for _ in range(8 * rounds)]
        jobs = {name: partial(_first_token_ms, each, questions) for name, each in sides.items()}
        beside_row("a small request's first token, ms", interleave(jobs, len(questions)))
        batches = [[fresh() for _ in range(2 + _SLOTS + _WAITING)] for _ in range(rounds)]
        pairs = interleave(
            {name: partial(_behind_backlog, each, batches, tokens) for name, each in sides.items()}, rounds
        )
        title = f"the same, with {_SLOTS} slots and {_WAITING} of another key's requests waiting"
        beside_row(title, {name: [busy for _, busy in of] for name, of in pairs.items()})
        beside_row(
            "that over its idle time",
            {name: [busy / idle for idle, busy in of] for name, of in pairs.items()},
            2,
        )


if __name__ == "__main__":
    typer.run(main)
