"""Weir's engine against transformers on one GPU, with random weights of a real shape. Needs no network."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from weir_decoder.engine.engine import Engine, step_tokens
from weir_decoder.engine.sequence import Sequence
from weir_decoder.generation import Generation
from weir_decoder.model.loading import plug_in
from weir_decoder.model.runner import Runner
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

CONTEXT = 2048
_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {"8b": (128_256, 4096, 14_336, 32, 32, 8), "tiny": (512, 64, 128, 2, 4, 2)}


def random_model(shape: str, device: torch.device) -> Any:
    sizes: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    config = LlamaConfig(**sizes, max_position_embeddings=CONTEXT, eos_token_id=None)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def made_up_vocabulary(size: int) -> Vocabulary:
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{number}" for number in range(size - len(pieces))]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>"), size, [0])


def with_generate(model: Any, prompts: Prompts, tokens: int) -> int:
    ids = torch.tensor(prompts, device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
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


def with_weir(engine: Engine, vocabulary: Vocabulary, prompts: Prompts, tokens: int) -> int:
    # Random weights repeat themselves, and the guards would end the turn.
    options = Options(max_tokens=tokens, ignore_eos=True)
    turn = partial(Turn, options, None, vocabulary, RuleSettings(), tokens, None)
    engine.add([Sequence(Generation(prompt, SamplingParams(), turn(), vocabulary)) for prompt in prompts])
    before = engine.stats().decoded_tokens
    while engine.busy:
        for _, event in engine.step():
            if isinstance(event, WeirError):
                raise event
    return engine.stats().decoded_tokens - before


def new_runner(model: Any, settings: EngineSettings, device: torch.device) -> Runner:
    if device.type == "cuda":
        from weir_decoder.model.cuda.runner import CudaRunner

        return CudaRunner(model, settings, CONTEXT, step_tokens(settings, device))
    from weir_decoder.model.cpu.runner import CpuRunner

    return CpuRunner(model, settings, CONTEXT)


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of ten sums over a tensor far larger than the device's caches."""
    data = torch.ones(2**30 if device.type == "cuda" else 2**25, device=device)
    times = []
    for _ in range(10):
        start = clock()
        data.sum()
        times.append(clock() - start)
    return data.nbytes / min(times)


def measure(name: str, generate: Generate, arguments: argparse.Namespace, floor: float) -> None:
    """Print a row for each number of streams. `floor` is the time that it takes to read the weights once."""
    vocab, length = SHAPES[arguments.shape][0], arguments.tokens
    for streams in arguments.streams:
        rates = []
        # The first run warms up. Prompts are fresh, so no cache has seen them.
        for _ in range(1 + arguments.runs):
            prompts = torch.randint(1, vocab, (streams, length)).tolist()
            start = clock()
            made = generate(prompts, length)
            rates.append(made / (clock() - start))
            if made != streams * length:
                raise RuntimeError(f"{name} made {made} tokens of {streams * length}")
        rates = rates[1:]
        rate = statistics.median(rates)
        spread = f"{min(rates):.0f} to {max(rates):.0f}"
        print(f"| {name} | {streams} | {rate:.0f} | {spread} | {rate / streams * floor:.0%} |", flush=True)


def measure_peers(model: Any, arguments: argparse.Namespace, floor: float) -> None:
    measure("transformers generate", partial(with_generate, model), arguments, floor)
    # One manager for all runs, so that its start and its graph capture are not timed.
    config = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=arguments.tokens)
    # Left to itself, it sizes its cache and its masks to fill the memory. A page holds 256 tokens.
    pages = max(arguments.streams) * (2 * arguments.tokens // 256 + 2)
    sizes = ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=min(4096, 256 * pages))
    with model.continuous_batching_context_manager(config, continuous_batching_config=sizes) as manager:
        measure("transformers continuous batching", partial(with_batching, manager), arguments, floor)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quantize", choices=["none", "int8"], default="none", help="for Weir alone")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--tokens", type=int, default=128, help="in, and out")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    device = torch.device(arguments.device)
    torch.manual_seed(0)
    speed = bandwidth(device)
    model = random_model(arguments.shape, device)
    # A step reads every weight but the embedding.
    floor = 2 * model.num_parameters(exclude_embeddings=True) / speed
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, {speed / 1e9:.0f} GB/s\n")
    print("| engine | streams | tokens/s | range | share of bandwidth |\n| --- | --- | --- | --- | --- |")
    if not arguments.no_peers:
        measure_peers(model, arguments, floor)
    model = plug_in(model.cpu())
    gc.collect()
    settings = EngineSettings(
        quantize=arguments.quantize, max_sequences=max(arguments.streams), draft_tokens=0
    )
    runner = new_runner(model, settings, device)
    generate = partial(with_weir, Engine(runner, settings, CONTEXT), made_up_vocabulary(runner.vocab_size))
    measure("Weir", generate, arguments, floor / 2 if arguments.quantize == "int8" else floor)


if __name__ == "__main__":
    main()
