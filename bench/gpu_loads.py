"""The loads of the GPU benchmarks, and how each becomes a row of the report's table."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Prompts = list[list[int]]
# Generates the given number of tokens for each prompt, and returns how many it really produced.
Generate = Callable[[Prompts, int], int]

# A row gets no more runs once it has taken this many seconds.
_ENOUGH = 4
_COLUMNS = "model, weights, engine, load, tokens/s, each run, prefill in ms, step in ms, share of bandwidth"


class Load(NamedTuple):
    streams: int
    prompt: int
    output: int
    # The tokens of a cached prefix that comes before every stream's own prompt.
    shared: int = 0

    @property
    def length(self) -> int:
        return self.shared + self.prompt + self.output

    def __str__(self) -> str:
        shared = f"{self.shared:,} shared and " if self.shared else ""
        return f"{self.streams} at once, {shared}{self.prompt:,} in, {self.output} out"


SHORT_LOADS = [Load(1, 128, 129), Load(256, 128, 129)]
LOADS = [*SHORT_LOADS, Load(64, 128, 129), Load(8, 8000, 65), Load(1, 32_000, 65), Load(64, 128, 129, 16_000)]
REHEARSED_LOADS = [Load(1, 2, 2), Load(2, 2, 2, 16)]


class Contender(NamedTuple):
    model: str
    weights: str
    engine: str
    vocab_size: int
    generate: Generate
    # The seconds that it takes to read a token's weights once, if known.
    floor: float = 0.0


def add_load_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--loads", type=_read_load, nargs="+", metavar="STREAMS:IN:OUT[:SHARED]")
    parser.add_argument("--runs", type=int, default=2)


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(contender: Contender, loads: list[Load], runs: int) -> None:
    """Print a table with a row for each load."""
    columns = _COLUMNS.split(", ")
    _print_row(*columns)
    _print_row(*["---"] * len(columns))
    _timed(contender, loads[0]._replace(output=2), [])
    for load in loads:
        [prefix] = _fresh(contender, 1, load.shared)
        # A hybrid saves its state at the prefix's end only when a second prompt branches there.
        for _ in range(2 if prefix else 0):
            _timed(contender, load._replace(streams=1, output=1), prefix)
        prefills: list[float] = []
        wholes: list[float] = []
        while len(wholes) < runs and sum(prefills + wholes) < _ENOUGH:
            wholes.append(_timed(contender, load, prefix))
            prefills.append(_timed(contender, load._replace(output=1), prefix))
        prefill, whole = statistics.median(prefills), statistics.median(wholes)
        step, tokens = (whole - prefill) / (load.output - 1), load.streams * load.output
        # On a long context the keys are much of what a step reads.
        bound_by_weights = contender.floor and load.streams == 1 and load.length <= 1024
        _print_row(
            *(contender.model, contender.weights, contender.engine, str(load), f"{tokens / whole:.0f}"),
            ", ".join(f"{tokens / each:.0f}" for each in wholes),
            *(f"{prefill * 1000:.0f}", f"{step * 1000:.1f}"),
            f"{contender.floor / step:.0%}" if bound_by_weights else "",
        )


def _read_load(text: str) -> Load:
    load = Load(*map(int, text.split(":")))
    if min(load.streams, load.prompt, load.output - 1, load.shared + 1) < 1:
        raise argparse.ArgumentTypeError(f"{text} needs a stream, a token in and two tokens out")
    return load


def _fresh(contender: Contender, count: int, length: int) -> Prompts:
    """Prompts that no cache has seen."""
    return torch.randint(1, contender.vocab_size, (count, length)).tolist()


def _timed(contender: Contender, load: Load, prefix: list[int]) -> float:
    prompts = [prefix + own for own in _fresh(contender, load.streams, load.prompt)]
    start = clock()
    if (made := contender.generate(prompts, load.output)) != load.streams * load.output:
        raise RuntimeError(f"{contender.engine} made {made} tokens of {load.streams * load.output}")
    return clock() - start


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
