"""The flags of `vllm serve` that `weir serve` accepts though it has no use for them."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from weir_protocol.errors import WeirError

Switch = Annotated[bool, typer.Option(hidden=True)]
Name = Annotated[str | None, typer.Option(hidden=True)]
TensorParallelSize = Annotated[int, typer.Option("--tensor-parallel-size", "-tp", min=1, hidden=True)]
Quantization = Annotated[str | None, typer.Option("--quantization", "-q", hidden=True)]

# Besides fp8, vLLM's names for formats that Weir reads from a checkpoint.
_STORED_FORMATS = ("awq", "compressed-tensors", "gguf", "gptq", "modelopt", "mxfp4")
_NEEDLESS = {
    "enable_auto_tool_choice": "tool calls are always on",
    "tool_call_parser": "Weir learns the format of calls from the chat template",
    "reasoning_parser": "Weir learns the format of reasoning from the chat template",
    "enable_prefix_caching": "the prefix cache is on by default",
    "enable_chunked_prefill": "prefill is always chunked",
    "trust_remote_code": "Weir never runs a checkpoint's own code",
}


def notes(parameters: Mapping[str, Any], remote: bool) -> Iterator[str]:
    """One line for each of these flags among the command's `parameters`."""
    if parameters["tensor_parallel_size"] > 1:
        if not remote:
            advice = "Run vLLM with this flag, and put Weir in front of it with --engine-url http://HOST:PORT"
            raise WeirError(f"Weir's own engine uses one GPU. {advice}", "--tensor-parallel-size")
        yield "--tensor-parallel-size is ignored: give it to the vLLM server at --engine-url."
    if method := parameters["quantization"]:
        if method.startswith(_STORED_FORMATS):
            yield "--quantization is not needed: Weir reads the format from the checkpoint."
        elif method != "fp8":
            raise WeirError(f"Weir has no {method!r}; --quantize takes fp8, int8 or int4", "--quantization")
        elif parameters["quantize"] not in (None, "fp8"):
            raise WeirError(f"is fp8, but --quantize is {parameters['quantize']}", "--quantization")
    for name, reason in _NEEDLESS.items():
        if parameters[name]:
            yield f"--{name.replace('_', '-')} is not needed: {reason}."
