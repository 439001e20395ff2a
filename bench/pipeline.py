"""The server's own ceiling, with a model that costs nothing: `make bench-pipeline`."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import psutil
import typer

from bench import servers
from bench.pairs import beside_heading, beside_row, interleave, row
from bench.servers import Endpoint
from bench.workload import Messages, Prompts
from harness import REAL_MODEL
from harness.models import ONE_LAYER, save_tiny_model, small_tokenizer

_TOKENS = 512
Sides = dict[str, Endpoint]


@contextmanager
def _costless_servers(model: str, vocabulary: int, peer: Path | None) -> Iterator[Sides]:
    with tempfile.TemporaryDirectory() as folder:
        texts = [message["content"] for message in Prompts(model).fresh(4000)]
        # With small weights every token is as likely, so the output has no loops for a guard to stop.
        save_tiny_model(
            Path(folder), small_tokenizer(texts, vocabulary, model), **ONE_LAYER, initializer_range=0.02
        )
        with servers.beside_peer(
            folder, {"draft_tokens": 0, "threads": 1, "allow_replay": True}, peer
        ) as sides:
            yield sides


def cpu_by_part(server: Endpoint) -> Counter[str]:
    """The CPU time so far, in microseconds."""
    used = Counter[str]()
    for process in psutil.Process(server.pid).children(recursive=True):
        # With that of its children that have ended, as a worker may at any time.
        with suppress(psutil.NoSuchProcess):
            used[_part_of(process)] += round(sum(process.cpu_times()[:4]) * 1e6)
    return used


def _part_of(process: psutil.Process) -> str:
    """A process that one of Triton's models started counts as that model."""
    for each in process, *process.parents():
        program, *arguments = each.cmdline() or [""]
        if "backend_stub" in program:
            return Path(arguments[0]).parents[1].name
        if "tritonserver" in program:
            return "Triton"
    return "shim"


class Measured(NamedTuple):
    rate: float
    gap_ms: float
    # Microseconds a token.
    cpu: dict[str, float]


def _round(server: Endpoint, batch: list[Messages], fields: dict[str, object], _number: int) -> Measured:
    before = cpu_by_part(server)
    done = server(batch, _TOKENS, **fields)
    used, tokens = cpu_by_part(server) - before, sum(stream.tokens for stream in done.streams)
    gap = np.percentile(np.concatenate([np.diff(stream.chunks) for stream in done.streams]), 99)
    return Measured(done.rate, float(gap) * 1e3, {part: time / tokens for part, time in used.items()})


def measure(way: str, sides: Sides, streams: int, rounds: int, **fields: object) -> None:
    batch = [[{"role": "user", "content": f"Go on, {number}."}] for number in range(streams)]
    for server in sides.values():
        server(batch[:8], 16, **fields)
    results = interleave({name: partial(_round, each, batch, fields) for name, each in sides.items()}, rounds)

    def show(title: str, value: Callable[[Measured], float], digits: int) -> None:
        values = {name: list(map(value, of)) for name, of in results.items()}
        beside_row(f"{streams} streams, {way}: {title}", values, digits)

    show("tokens/s", lambda each: each.rate, 0)
    show("p99 gap, ms", lambda each: each.gap_ms, 0)
    show("the server's CPU, µs a token", lambda each: sum(each.cpu.values()), 1)
    row("of that CPU", *map(_shares, results.values()))


def _shares(rounds: list[Measured]) -> str:
    parts = sum((Counter(each.cpu) for each in rounds), Counter[str]())
    return ", ".join(f"{part} {used / parts.total():.0%}" for part, used in parts.most_common())


def first_token_ms(server: Endpoint, _number: int) -> float:
    question = [{"role": "user", "content": "Go on."}]
    return server([question], 8, replay={"text": "Yes, it goes on and on."}).first_token * 1e3


def logprobs_memory(server: Endpoint, stream: bool) -> str:
    """What all the server's processes grow by, at the most, during one request."""
    fields = {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": _TOKENS, "min_tokens": _TOKENS}
    body = {"messages": [{"role": "user", "content": "Go on."}], "stream": stream, **fields}
    processes = psutil.Process(server.pid).children(recursive=True)
    # A worker that ends keeps its last size, so that it hides no growth.
    sizes: dict[int, int] = {}

    def resident() -> int:
        for each in processes:
            with suppress(psutil.NoSuchProcess):
                sizes[each.pid] = each.memory_info().rss or sizes.get(each.pid, 0)
        return sum(sizes.values())

    peak = before = resident()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(httpx.post, f"{server.url}/v1/chat/completions", json=body, timeout=600)
        while wait([reply], 0.02).not_done:
            peak = max(peak, resident())
    if reply.result().is_error:
        return f"refused: {reply.result().json()['error']['message']}"
    return f"{(peak - before) / 128 / _TOKENS / 1e3:.1f}"


def main(
    model: str = REAL_MODEL, streams: int = 256, rounds: int = 7, peer: servers.PeerProgram = None
) -> None:
    with _costless_servers(model, 1024, peer) as sides:
        beside_heading(list(sides))
        measure("sampled", sides, streams, rounds, temperature=1)
        for way, stream in ("streamed", True), ("blocking", False):
            sizes = (logprobs_memory(server, stream) for server in sides.values())
            row(f"128 choices with 20 logprobs, {way}: KB a token", *sizes)
    replay = {"text": Prompts(model).fresh(_TOKENS + 64)[-1]["content"]}
    with _costless_servers(model, 512, peer) as sides:
        measure("replayed", sides, streams, rounds, replay=replay)
        jobs = {name: partial(first_token_ms, server) for name, server in sides.items()}
        beside_row("one stream's first token, ms", interleave(jobs, 100))


if __name__ == "__main__":
    typer.run(main)
