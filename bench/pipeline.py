"""The server's own ceiling, with a model that costs nothing: `make bench-pipeline`."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import typer

from bench import servers
from bench.pairs import spread
from bench.servers import Endpoint
from bench.workload import Prompts, Round
from harness.models import ONE_LAYER, save_tiny_model, small_tokenizer

_TOKENS = 512


@contextmanager
def _costless_server(model: str, vocabulary: int) -> Iterator[Endpoint]:
    with tempfile.TemporaryDirectory() as folder:
        texts = [message["content"] for message in Prompts(model).fresh(4000)]
        # With small weights every token is as likely, so the output has no loops for a guard to stop.
        save_tiny_model(
            Path(folder), small_tokenizer(texts, vocabulary, model), **ONE_LAYER, initializer_range=0.02
        )
        with servers.weir(folder, {"draft_tokens": 0, "threads": 1, "allow_replay": True}) as server:
            yield server


def cpu_by_part(server: Endpoint) -> Counter[str]:
    """The CPU time so far, in microseconds."""
    used = Counter[str]()
    for process in psutil.Process(server.pid).children(recursive=True):
        # With that of its children that have ended.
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


def measure(server: Endpoint, streams: int, rounds: int, **fields: object) -> str:
    batch = [[{"role": "user", "content": f"Go on, {number}."}] for number in range(streams)]
    server(batch[:8], 16, **fields)
    results: list[Round] = []
    costs, parts = [], Counter[str]()
    for _ in range(rounds):
        before = cpu_by_part(server)
        results.append(server(batch, _TOKENS, **fields))
        parts += (used := cpu_by_part(server) - before)
        costs.append(used.total() / sum(stream.tokens for stream in results[-1].streams))
    gaps = [np.percentile(np.concatenate([np.diff(s.chunks) for s in of.streams]), 99) for of in results]
    shares = ", ".join(f"{part} {used / parts.total():.0%}" for part, used in parts.most_common())
    return (
        f"{spread([each.rate for each in results], 0)} tokens/s; "
        f"p99 gap {spread([gap * 1e3 for gap in gaps], 0)} ms; "
        f"the server's CPU {spread(costs)} µs a token ({shares})"
    )


def first_token(server: Endpoint, requests: int = 100) -> str:
    question = [{"role": "user", "content": "Go on."}]
    times = [
        server([question], 8, replay={"text": "Yes, it goes on and on."}).first_token * 1e3
        for _ in range(requests)
    ]
    return f"{spread(times)} ms"


def logprobs_memory(server: Endpoint, stream: bool) -> str:
    """What all the server's processes grow by, at the most, during one request."""
    fields = {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": _TOKENS, "min_tokens": _TOKENS}
    body = {"messages": [{"role": "user", "content": "Go on."}], "stream": stream, **fields}
    processes = psutil.Process(server.pid).children(recursive=True)

    def resident() -> int:
        return sum(each.memory_info().rss for each in processes)

    peak = before = resident()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(httpx.post, f"{server.url}/v1/chat/completions", json=body, timeout=600)
        while wait([reply], 0.02).not_done:
            peak = max(peak, resident())
    reply.result().raise_for_status()
    return f"{(peak - before) / 128 / _TOKENS / 1e3:.1f} KB a token"


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", streams: int = 256, rounds: int = 5) -> None:
    with _costless_server(model, 1024) as server:
        print(f"{streams} streams, sampled:", measure(server, streams, rounds, temperature=1), flush=True)
        print("128 choices with 20 logprobs, streamed:", logprobs_memory(server, stream=True))
        print("128 choices with 20 logprobs, blocking:", logprobs_memory(server, stream=False), flush=True)
    replay = {"text": Prompts(model).fresh(_TOKENS + 64)[-1]["content"]}
    with _costless_server(model, 512) as server:
        print(f"{streams} streams, replayed:", measure(server, streams, rounds, replay=replay))
        print("one stream's first token:", first_token(server))


if __name__ == "__main__":
    typer.run(main)
