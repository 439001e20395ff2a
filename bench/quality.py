"""`make bench-quality`: what each form of weights costs in perplexity, and how exactly Weir computes it."""

import gc
import math
import statistics
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from transformers import AutoModelForCausalLM

from bench.local import BareEngine
from bench.pairs import row
from bench.workload import Prompts
from weir_offline.pipeline import generate
from weir_protocol.options import Options
from weir_protocol.request import Request


class Reading(NamedTuple):
    """For each token of a text but the first: its logprob, and the token that the model would choose."""

    logprobs: list[float]
    choices: list[int]

    @property
    def perplexity(self) -> float:
        return math.exp(-statistics.mean(self.logprobs))

    def agreement(self, other: "Reading") -> str:
        return f"{statistics.mean(a == b for a, b in zip(self.choices, other.choices, strict=True)):.1%}"


def main(
    files: Annotated[list[Path] | None, typer.Argument(help="GGUF files of the same model.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: Annotated[
        str, typer.Option(help="Settings to measure, with commas between.")
    ] = "none,bf16,int8,int4",
    passages: int = 12,
    tokens: Annotated[int, typer.Option(help="In each passage.")] = 512,
) -> None:
    texts = Prompts(model).passages(passages, tokens)
    exact = _by_transformers(texts, model)
    print(f"{len(exact.choices)} tokens, with a perplexity of {exact.perplexity:.3f} in float32.\n")
    row("weights", "perplexity", "change", "top token as float32's", "as the same file's in float32")
    row(*["---"] * 5)

    def report(name: str, ours: Reading, same_file: str) -> None:
        change = ours.perplexity / exact.perplexity - 1
        row(name, f"{ours.perplexity:.3f}", f"{change:+.1%}", ours.agreement(exact), same_file)

    for setting in quantize.split(","):
        report(setting, _by_weir(texts, model, setting), "")
    for file in files or ():
        ours = _by_weir(texts, str(file), "none")
        report(
            file.name, ours, ours.agreement(_by_transformers(texts, str(file.parent), gguf_file=file.name))
        )


@torch.inference_mode()
def _by_transformers(texts: list[list[int]], name: str, **options: Any) -> Reading:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    reading = Reading([], [])
    for ids in map(torch.tensor, texts):
        logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1)
        reading.logprobs.extend(logprobs.gather(1, ids[1:, None]).flatten().tolist())
        reading.choices.extend(logprobs.argmax(-1).tolist())
    return reading


def _by_weir(texts: list[list[int]], name: str, quantize: str) -> Reading:
    gc.collect()
    decoder = BareEngine(name, {"quantize": quantize, "device": "cpu"}).decoder
    options, reading = Options(max_tokens=0, prompt_logprobs=1), Reading([], [])
    for ids in texts:
        [choice] = generate(decoder, [Request(token_ids=ids, options=options)])
        for entry in choice.reply.prompt_logprobs[1:]:
            assert entry.logprob is not None
            reading.logprobs.append(entry.logprob)
            reading.choices.append(entry.top[0].id)
    return reading


if __name__ == "__main__":
    typer.run(main)
