"""The speed on one GPU of Weir's engine or of transformers, with random weights of a real shape."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.utils.import_utils import is_psutil_available

from bench.gpu_loads import (
    LOADS,
    REHEARSED_LOADS,
    SHORT_LOADS,
    Contender,
    Generate,
    Load,
    Prompts,
    add_load_options,
    clock,
    measure,
)
from bench.gpu_models import (
    BITS,
    CONTEXT,
    SHAPES,
    Shape,
    active_bytes,
    make_lazy,
    random_model,
    tiny,
)
from harness.models import made_up_tokenizer
from weir_decoder.generation import Generation
from weir_decoder.rules.turn import Turn
from weir_decoder.vocabulary import Vocabulary
from weir_engine.cuda.device import CudaDevice
from weir_engine.cuda.runner import CudaRunner
from weir_engine.engine import Engine
from weir_engine.loading.load import plug_in
from weir_engine.sampling_params import SamplingParams
from weir_engine.scheduling.sequence import Sequence
from weir_protocol.errors import WeirError
from weir_protocol.options import Options
from weir_protocol.settings.engine import EngineSettings
from weir_protocol.settings.rules import RuleSettings


def made_up_vocabulary(size: int) -> Vocabulary:
    return Vocabulary(made_up_tokenizer(size), size, [0])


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


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of ten sums over a tensor far larger than the device's caches."""
    data = torch.ones(2**30 if device.type == "cuda" else 2**20, device=device)
    times = []
    for _ in range(10):
        start = clock()
        data.sum()
        times.append(clock() - start)
    return data.nbytes / min(times)


def peers(model: Any, shape: Shape, loads: list[Load]) -> Iterator[tuple[str, Generate]]:
    yield "transformers generate", partial(with_generate, model, shape)
    if model.device.type == "cpu" and not is_psutil_available():
        print("On a CPU, transformers' continuous batching needs psutil, so it is left out.")
        return
    # One manager for all runs, so that its start and its graph capture are not timed.
    sampling = {"do_sample": True, "top_k": 0} | shape.sampling
    config = GenerationConfig(**sampling, eos_token_id=-1, max_new_tokens=max(load.output for load in loads))
    # Left to itself, it sizes its cache and its masks to fill the memory. A page holds 256 tokens.
    pages = max(load.streams * (load.length // 256 + 2) for load in loads)
    sizes = ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=min(4096, 256 * pages))
    with model.continuous_batching_context_manager(config, continuous_batching_config=sizes) as manager:
        yield "transformers continuous batching", partial(with_batching, manager)


def weir(model: Any, gpu: CudaDevice, shape: Shape, arguments: argparse.Namespace) -> Generate:
    make_lazy(plug_in(model))
    settings = EngineSettings(
        quantize=arguments.quantize,
        max_sequences=max(load.streams for load in arguments.loads),
        draft_tokens=0,
        step_tokens=8 if arguments.rehearse else 0,
    )
    context, start = shape.sizes["max_position_embeddings"], clock()
    runner = CudaRunner(model, settings, context, settings.step_tokens or CudaRunner.usual_step_tokens, gpu)
    print(f"The runner starts in {clock() - start:.0f} s.\n")
    engine = Engine(runner, settings, context)
    return partial(with_weir, engine, made_up_vocabulary(runner.vocab_size), shape)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="dense")
    engines = parser.add_mutually_exclusive_group()
    engines.add_argument("--quantize", choices=BITS, default="none")
    engines.add_argument("--peers", action="store_true", help="measure transformers, and not Weir")
    add_load_options(parser)
    parser.add_argument("--rehearse", action="store_true", help="a tiny shape, with TRITON_INTERPRET=1")
    arguments = parser.parse_args(argv)
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device")
    if not arguments.loads:
        arguments.loads = REHEARSED_LOADS if arguments.rehearse else SHORT_LOADS if arguments.peers else LOADS
    if max(load.length for load in arguments.loads) > CONTEXT:
        parser.error(f"a load is longer than the context of {CONTEXT} tokens")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    shape = SHAPES[arguments.model]
    if arguments.rehearse:
        # Imported only here, since it patches the interpreter.
        from harness.host_device import HostDevice

        shape = tiny(shape)
    gpu = HostDevice() if arguments.rehearse else CudaDevice()
    torch.manual_seed(0)
    speed = bandwidth(gpu.device)
    model = random_model(shape, gpu.device, gpu.dtype)
    size = active_bytes(model, arguments.quantize)
    print(f"A token reads {size / 1e9:.2f} GB of weights, and the device sums {speed / 1e9:.0f} GB/s.\n")
    weights = "16-bit" if arguments.quantize == "none" else arguments.quantize
    engines = (
        peers(model, shape, arguments.loads)
        if arguments.peers
        else [("Weir", weir(model, gpu, shape, arguments))]
    )
    for name, generate in engines:
        contender = Contender(shape.name, weights, name, shape.sizes["vocab_size"], generate, size / speed)
        measure(contender, arguments.loads, arguments.runs)


if __name__ == "__main__":
    main()
