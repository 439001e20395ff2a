"""`make soak`: sends mixed requests to a tiny model, checks each reply, and then checks for leaks."""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import httpx
import msgspec
import psutil
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from bench import servers
from bench.pipeline import save_costless_model
from loadtest.report import LEFTOVERS, Run, misses, table

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The cache is about 200 blocks: the first requests fill it, and sequences are preempted.
_SETTINGS = {"allow_replay": "true", "threads": 1, "kv_cache_gb": 0.0004, "json_whitespace": 4}
_SETTLE_SECONDS = 10
_MISSES_SHOWN = 20


def main(count: Annotated[int, typer.Option(min=10, help="How many requests to send.")] = 10_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _save_model(folder)
        with servers.weir(folder, _SETTINGS) as server:
            flags = dict(itertools.pairwise(psutil.Process(server.pid).cmdline()))
            run = _swarm(server.url, f"127.0.0.1:{flags['--grpc-port']}", server.pid, count)
            metrics = _settled(f"http://127.0.0.1:{flags['--metrics-port']}/metrics")
    missed = list(misses(run, count, metrics))
    print(*table(run, metrics), "", *missed[:_MISSES_SHOWN], sep="\n")
    print(f"Failed, with {len(missed)} misses." if missed else "Passed.")
    raise typer.Exit(bool(missed))


def _save_model(folder: str) -> None:
    save_costless_model(_TOKENIZER, folder)
    # With the default small weights, output hardly depends on the context, so a wrong KV block would go
    # unseen.
    config = AutoConfig.from_pretrained(folder, initializer_range=0.4)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _swarm(*arguments: object) -> Run:
    command = [sys.executable, "-m", "loadtest.swarm", *map(str, arguments)]
    return msgspec.json.decode(subprocess.check_output(command, cwd=Path(__file__).parents[1]), type=Run)


def _settled(url: str) -> dict[str, float]:
    """The metrics, once the last abandoned requests have had time to be noticed."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        lines = [line for line in httpx.get(url).text.splitlines() if line.startswith("weir_")]
        metrics = {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}
        if not any(metrics[name] for name in LEFTOVERS) or time.monotonic() > deadline:
            return metrics
        time.sleep(0.2)


if __name__ == "__main__":
    typer.run(main)
