"""`make bench`: the full Weir server against other engines, in one run."""

import functools
import statistics
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from matplotlib.figure import Figure
from transformers import AutoConfig, AutoModelForCausalLM

from bench import servers
from bench.local import BareEngine, Generate
from bench.pairs import interleave, ratio, row, spread
from bench.workload import Contender, Messages, Prompts, Round
from weir_engine.cpu.vectors import HOST

Results = dict[str, list[Round]]
# Of a weight in a layer, and in the output layer, with its share of a scale.
_BITS = {"none": (16, 16), "bf16": (16, 16), "int8": (8.25, 8.25), "int4": (4.5, 8.25)}
# Of a bf16 weight, as it is held with AVX-512.
_SHORT_BITS = 12.1


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: Annotated[str, typer.Option(help="With commas, the first is compared to the rest.")] = "none",
    streams: Annotated[str, typer.Option(help="The numbers of streams, with commas between.")] = "1,16",
    tokens: Annotated[
        str, typer.Option(help="In a prompt and in an answer, or one for each number.")
    ] = "128",
    pairs: Annotated[str, typer.Option(help="Rounds of each side, or one for each number.")] = "10",
    llama_server: Annotated[Path | None, typer.Option(help="llama.cpp's server, built natively.")] = None,
    gguf: Annotated[Path | None, typer.Option(help="The same model for llama.cpp.")] = None,
    same_file: Annotated[bool, typer.Option(help="Weir serves the GGUF file too.")] = False,
    url: Annotated[list[str] | None, typer.Option(help="Any other OpenAI-style server that runs.")] = None,
    peer: servers.PeerProgram = None,
    generate: Annotated[bool, typer.Option(help="Measure transformers' generate.")] = True,
    engine: Annotated[bool, typer.Option(help="Measure Weir's engine without its server.")] = True,
    plot: Path | None = None,
) -> None:
    if (llama_server is None) != (gguf is None):
        raise typer.BadParameter("--llama-server and --gguf go together")
    if same_file and not gguf:
        raise typer.BadParameter("--same-file needs --gguf")
    served, (own, *others) = str(gguf) if same_file else model, quantize.split(",")
    lists = ([int(each) for each in text.split(",")] for text in (streams, tokens, pairs))
    counts, lengths, rounds = (each.tolist() for each in np.broadcast_arrays(*lists))
    settings = {"quantize": own, "draft_tokens": 0, "device": "cpu"}
    prompts, bandwidths = Prompts(model), list[float]()
    results: dict[int, Results] = {}
    with ExitStack() as stack:
        contenders: dict[str, Contender] = {
            **stack.enter_context(servers.beside_peer(served, settings, peer))
        }
        for other in others:
            contenders[f"Weir, {other}"] = stack.enter_context(
                servers.weir(served, settings | {"quantize": other})
            )
        if llama_server and gguf:
            contenders["llama.cpp"] = stack.enter_context(servers.llama_cpp(llama_server, gguf, max(counts)))
        contenders |= {each: servers.running(each) for each in url or ()}
        if engine:
            contenders["bare engine"] = BareEngine(served, settings)
        if generate:
            contenders["transformers"] = Generate(model)
        for contender in contenders.values():
            contender([prompts.fresh(lengths[0])], 8)
        for count, length, repeats in zip(counts, lengths, rounds, strict=True):
            batches = [[prompts.fresh(length) for _ in range(count)] for _ in range(repeats)]
            jobs = {
                name: functools.partial(_round, each, batches, length) for name, each in contenders.items()
            }
            if count == 1:
                jobs["Weir"] = functools.partial(_beside_bandwidth, jobs["Weir"], bandwidths)
            results[count] = interleave(jobs, repeats)
            _report(count, results[count])
    if 1 in results:
        size = _active_bytes(model, own, gguf if same_file else None)
        shares = ratio([size / each.between_tokens for each in results[1]["Weir"]], bandwidths)
        measured = spread([each / 1e9 for each in bandwidths], 0)
        print(f"\nAt 1 stream Weir reads weights at {shares} of the measured bandwidth, {measured} GB/s.")
    if plot:
        _plot(results, Path(served).name if same_file else f"{model}, {own.replace('none', '16-bit')}", plot)


def memory_bandwidth() -> float:
    """Bytes a second that all cores read, at best."""
    data = torch.ones(1 << 28)
    return data.nbytes / min(timeit.repeat(data.sum, number=1, repeat=5))


def _beside_bandwidth(job: Callable[[int], Round], bandwidths: list[float], number: int) -> Round:
    """On a shared machine the bandwidth changes by the minute, so each round has its own measure."""
    result = job(number)
    bandwidths.append(memory_bandwidth())
    return result


def _round(contender: Contender, batches: list[list[Messages]], tokens: int, number: int) -> Round:
    # The last contender's threads spin for a while before they sleep.
    time.sleep(0.2)
    return contender(batches[number], tokens)


def _active_bytes(name: str, quantize: str, file: Path | None) -> float:
    """The weights that one token reads: its share of the experts, and no embedding of its own."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    config, whole = model.config.get_text_config(decoder=True), model.num_parameters()
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    active = whole - (0 if embedding is head else embedding.numel())
    for experts in (each for each in model.modules() if hasattr(each, "is_transposed")):
        idle = 1 - config.num_experts_per_tok / len(experts.down_proj)
        active -= idle * sum(each.numel() for each in experts.parameters())
    if file:
        return float(file.stat().st_size * active / whole)
    short = quantize == "none" and model.dtype is torch.bfloat16 and HOST.has("avx512bw")
    body, vocabulary = (_SHORT_BITS, _SHORT_BITS) if short else _BITS[quantize]
    return float((active - head.numel()) * body + head.numel() * vocabulary) / 8


def _report(count: int, results: Results) -> None:
    print()
    row(
        f"streams: {count}",
        "tokens/s",
        "first token, ms",
        "between tokens, ms",
        "Weir's rate ÷",
        "first token ÷",
    )
    row(*["---"] * 6)
    ours = results["Weir"]
    for name, rounds in results.items():
        rates, firsts = [each.rate for each in rounds], [each.first_token * 1e3 for each in rounds]
        ratios = (
            ratio([each.rate for each in ours], rates),
            ratio([e.first_token * 1e3 for e in ours], firsts),
        )
        between = spread([each.between_tokens * 1e3 for each in rounds])
        row(name, spread(rates), spread(firsts, 0), between, *(("", "") if rounds is ours else ratios))


def _plot(results: dict[int, Results], title: str, path: Path) -> None:
    figure = Figure((4.5 * len(results), 2.4), layout="constrained")
    figure.suptitle(title)
    for place, (count, rounds) in enumerate(results.items(), 1):
        axes = figure.add_subplot(1, len(results), place, title=f"streams: {count}", xlabel="tokens a second")
        for name, of in reversed(rounds.items()):
            rates = [each.rate for each in of]
            axes.barh(name, statistics.median(rates), color="#2a6f97" if name == "Weir" else "#b8c4cc")
            axes.plot(rates, [name] * len(rates), "k|")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    typer.run(main)
