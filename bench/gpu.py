"""Tokens a second on one GPU, of Weir's engine or of transformers, with random weights of a real shape."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedTokenizerFast
from transformers.utils.import_utils import is_psutil_available

from bench.gpu_models import CONTEXT, SHAPES, Shape, active_bytes, make_lazy, random_model, tiny
from weir_decoder.engine.engine import Engine, step_tokens
from weir_decoder.engine.sequence import Sequence
from weir_decoder.generation import Generation
from weir_decoder.model.cuda.device import CudaDevice
from weir_decoder.model.cuda.runner import CudaRunner
from weir_decoder.model.loading import plug_in
from weir_decoder.rules.turn import Turn
from weir_decoder.sampling_params import SamplingParams
from weir_decoder.vocabulary import Vocabulary
from weir_protocol.errors import WeirError
from weir_protocol.options import Options
from weir_protocol.settings.engine import EngineSettings
from weir_protocol.settings.rules import RuleSettings

Prompts = list[list[int]]
# Generates the given number of tokens for each prompt, and returns how many it really produced.
Generate = Callable[[Prompts, int], int]

# A row gets no more runs once it has taken this many seconds.
_ENOUGH = 10


def made_up_vocabulary(size: int) -> Vocabulary:
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{number}" for number in range(size - len(pieces))]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>"), size, [0])


def with_generate(model: Any, shape: Shape, prompts: Prompts, tokens: int) -> int:
    ids = torch.tensor(prompts, device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        do_sample=True,
        **{"top_k": 0} | shape.sampling,
    )
    return int(output.numel() - ids.numel())


def with_batching(manager: Any, prompts: Prompts, tokens: int) -> int:
    manager.add_requests(inputs=prompts, max_new_tokens=tokens)
    made = 0
    for _ in prompts:
        result = manager.get_result(timeout=300)
        if result is None or result.error:
            raise RuntimeError(f"transformers' continuous batching failed: {result and result.error}")
        made += len(result.generated_tokens)
    return made


def with_weir(engine: Engine, vocabulary: Vocabulary, shape: Shape, prompts: Prompts, tokens: int) -> int:
    # Random weights repeat themselves, and the guards would end the turn.
    options = Options(max_tokens=tokens, ignore_eos=True)
    turn = partial(Turn, options, None, vocabulary, RuleSettings(), tokens, None)
    sampling = partial(SamplingParams.of, options, shape.sampling)
    engine.add([Sequence(Generation(prompt, sampling(), turn(), vocabulary)) for prompt in prompts])
    before = engine.stats().decoded_tokens
    while engine.busy:
        for _, event in engine.step():
            if isinstance(event, WeirError):
                raise event
    return engine.stats().decoded_tokens - before


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of ten sums over a tensor far larger than the device's caches."""
    data = torch.ones(2**30 if device.type == "cuda" else 2**20, device=device)
    times = []
    for _ in range(10):
        start = clock()
        data.sum()
        times.append(clock() - start)
    return data.nbytes / min(times)


def measure(name: str, generate: Generate, shape: Shape, arguments: argparse.Namespace, floor: float) -> None:
    """Print a row for each number of streams. `floor` is the time that it takes to read the weights once."""

    def rate(streams: int, length: int) -> float:
        # Prompts are fresh, so no cache has seen them.
        prompts = torch.randint(1, shape.sizes["vocab_size"], (streams, length)).tolist()
        start = clock()
        if (made := generate(prompts, length)) != streams * length:
            raise RuntimeError(f"{name} made {made} tokens of {streams * length}")
        return made / (clock() - start)

    rate(min(max(arguments.streams), 4), arguments.tokens // 4 + 1)
    for streams in arguments.streams:
        rates: list[float] = []
        start = clock()
        while len(rates) < arguments.runs and clock() - start < _ENOUGH:
            rates.append(rate(streams, arguments.tokens))
        median = statistics.median(rates)
        weights = "16-bit" if arguments.quantize == "none" else arguments.quantize
        share = f"{median * floor:.0%}" if streams == 1 else ""
        cells = (
            shape.name,
            weights,
            name,
            streams,
            f"{median:.0f}",
            ", ".join(f"{r:.0f}" for r in rates),
            share,
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure_peers(model: Any, shape: Shape, arguments: argparse.Namespace, floor: float) -> None:
    measure("transformers generate", partial(with_generate, model, shape), shape, arguments, floor)
    if arguments.rehearse and not is_psutil_available():
        print("On a CPU, transformers' continuous batching needs psutil, so it is left out.")
        return
    # One manager for all runs, so that its start and its graph capture are not timed.
    sampling = {"do_sample": True, "top_k": 0} | shape.sampling
    config = GenerationConfig(**sampling, eos_token_id=-1, max_new_tokens=arguments.tokens)
    # Left to itself, it sizes its cache and its masks to fill the memory. A page holds 256 tokens.
    pages = max(arguments.streams) * (2 * arguments.tokens // 256 + 2)
    sizes = ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=min(4096, 256 * pages))
    with model.continuous_batching_context_manager(config, continuous_batching_config=sizes) as manager:
        measure("transformers continuous batching", partial(with_batching, manager), shape, arguments, floor)


def measure_weir(
    model: Any, gpu: CudaDevice, shape: Shape, arguments: argparse.Namespace, floor: float
) -> None:
    make_lazy(plug_in(model))
    settings = EngineSettings(
        quantize=arguments.quantize,
        max_sequences=max(arguments.streams),
        draft_tokens=0,
        step_tokens=4 if arguments.rehearse else 0,
    )
    runner = CudaRunner(model, settings, CONTEXT, step_tokens(settings, gpu.device), gpu)
    engine, vocabulary = Engine(runner, settings, CONTEXT), made_up_vocabulary(runner.vocab_size)
    measure("Weir", partial(with_weir, engine, vocabulary, shape), shape, arguments, floor)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="dense")
    engines = parser.add_mutually_exclusive_group()
    engines.add_argument("--quantize", choices=["none", "int8", "int4"], default="none")
    engines.add_argument("--peers", action="store_true", help="measure transformers, and not Weir")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--tokens", type=int, default=128, help="in, and out")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="a tiny shape, with TRITON_INTERPRET=1")
    if parser.parse_args(argv).rehearse:
        parser.set_defaults(streams=[1, 2], tokens=2, runs=1)
    elif not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    shape = SHAPES[arguments.model]
    if arguments.rehearse:
        # Imported only here, since it patches the interpreter.
        from bench.host_device import HostDevice

        shape = tiny(shape)
    gpu = HostDevice() if arguments.rehearse else CudaDevice()
    torch.manual_seed(0)
    speed = bandwidth(gpu.device)
    model = random_model(shape, gpu.device, gpu.dtype)
    size = active_bytes(model, arguments.quantize)
    print(f"A token reads {size / 1e9:.2f} GB of weights, and the device sums {speed / 1e9:.0f} GB/s.\n")
    print("| model | weights | engine | streams | tokens/s | each run | share of bandwidth |")
    print("| --- " * 7 + "|")
    if arguments.peers:
        measure_peers(model, shape, arguments, size / speed)
    else:
        measure_weir(model, gpu, shape, arguments, size / speed)


if __name__ == "__main__":
    main()
