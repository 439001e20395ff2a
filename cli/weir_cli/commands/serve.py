"""`weir serve`: starts and stops Triton and the shim together."""

import json
import os
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from weir.shim.keys import KeyRing
from weir_cli.commands import vllm_flags
from weir_cli.commands.terminal import ApiKey, ChatFormatFile, ChatTemplate, Dialect, KeysFile, key_settings
from weir_cli.launcher.addresses import Addresses
from weir_cli.launcher.wheel import check_engine_libraries, find_wheel
from weir_protocol.errors import WeirError
from weir_protocol.settings import from_environment, read_settings
from weir_protocol.settings.engine import read_length

_PORT_SHIFT = 10


def _length(text: str) -> int:
    try:
        return int(str(read_length(text)))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a length such as 8192, 32k, 32K or auto") from None


def serve(
    context: typer.Context,
    named_model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A hub name or a folder; SmolLM3-3B if unset.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The same as MODEL.")] = None,
    revision: Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    triton_host: Annotated[
        str, typer.Option(help="That of Triton's HTTP and gRPC; --host if unset, or loopback with a key.")
    ] = "",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The OpenAI and Anthropic APIs.")] = 9000,
    http_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's HTTP.")] = 8000,
    grpc_port: Annotated[int, typer.Option(min=1, max=65535, help="Triton's gRPC.")] = 8001,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="Prometheus metrics.")] = 8002,
    api_key: ApiKey = None,
    keys: KeysFile = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="A name to answer to; repeat it for several. * takes any.")
    ] = None,
    max_model_len: Annotated[
        int | None,
        typer.Option(parser=_length, metavar="TOKENS", help="The context: 32k is 32,000 and 32K 32,768."),
    ] = None,
    max_num_seqs: Annotated[int | None, typer.Option(min=1, help="Sequences that run at once.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, typer.Option(help="The most of the device's memory to take, from 0 to 1.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="auto, bfloat16, float16 or float32.")] = None,
    override_generation_config: Annotated[
        str | None, typer.Option(metavar="JSON", help="Sampling defaults, in place of the model's.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="Template variables, unless a request sets them.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(help="fp8, int8, int4 or bf16.")] = None,
    quantization: vllm_flags.Quantization = None,
    chat_template: ChatTemplate = None,
    dialect: Dialect = None,
    allow_replay: Annotated[bool, typer.Option("--allow-replay", help="Accept the field `replay`.")] = False,
    dump: Annotated[str | None, typer.Option(help="Append each request and output to this file.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any setting; may be repeated.")
    ] = None,
    chat_format: ChatFormatFile = None,
    engine_url: Annotated[
        list[str] | None, typer.Option(help="A vLLM server that runs the model; repeat it for several.")
    ] = None,
    engine_key: Annotated[str | None, typer.Option(help="Its API key, or set WEIR_ENGINE_KEY.")] = None,
    allowed_origins: Annotated[
        str | None, typer.Option(help="Origins whose pages may call the APIs: a JSON list, or with commas.")
    ] = None,
    enforce_eager: Annotated[bool, typer.Option("--enforce-eager", help="Use no CUDA graphs.")] = False,
    enable_prefix_caching: Annotated[bool | None, typer.Option(hidden=True)] = None,
    enable_auto_tool_choice: vllm_flags.Switch = False,
    enable_chunked_prefill: Annotated[bool, typer.Option("--enable-chunked-prefill", hidden=True)] = False,
    trust_remote_code: vllm_flags.Switch = False,
    tool_call_parser: vllm_flags.Name = None,
    reasoning_parser: vllm_flags.Name = None,
    tensor_parallel_size: vllm_flags.TensorParallelSize = 1,
) -> None:
    """Serve a model: start Triton and the shim."""
    flags = {
        "model": model if named_model is None else named_model,
        "revision": revision,
        "dtype": dtype,
        "gpu_memory_utilization": gpu_memory_utilization,
        "max_sequences": max_num_seqs,
        "override_generation_config": override_generation_config,
        "default_chat_template_kwargs": default_chat_template_kwargs,
        "prefix_cache": enable_prefix_caching,
        "cuda_graphs": "false" if enforce_eager else None,
        "served_model_name": ",".join(served_model_name) if served_model_name else None,
        "max_model_len": max_model_len,
        "quantize": quantize or ("fp8" if quantization == "fp8" else None),
        "chat_template": chat_template,
        "dialect": dialect,
        "chat_format": chat_format,
        "allow_replay": "true" if allow_replay else None,
        "dump": dump,
        # An empty flag, as from an unset variable, is refused and does not choose the local engine.
        "engine_url": (",".join(engine_url) or " ") if engine_url else None,
        "engine_key": engine_key,
        "allowed_origins": allowed_origins,
        **key_settings(api_key, keys),
    }
    try:
        if None not in (model, named_model) and model != named_model:
            raise WeirError(f"names {model!r}, but {named_model!r} is given as the model too", "--model")
        settings = _assigned(assignments or []) | {k: str(v) for k, v in flags.items() if v is not None}
        remote = bool((from_environment(os.environ) | settings).get("engine_url"))
        for note in vllm_flags.notes(context.params, remote):
            typer.echo(note, err=True)
        addresses = Addresses(host, port, http_port, grpc_port, metrics_port, triton_host)
        _run(_making_way(addresses, context), settings)
    except WeirError as error:
        typer.echo(f"weir serve: {error}", err=True)
        raise typer.Exit(1) from None


def _making_way(addresses: Addresses, context: typer.Context) -> Addresses:
    """vLLM's usual port is that of Triton's HTTP, so a port of Triton's that was not given yields."""
    ports = {name: context.params[name] for name in ("http_port", "grpc_port", "metrics_port")}
    for name, port in ports.items():
        source = context.get_parameter_source(name)
        if port == addresses.port and source and source.name == "DEFAULT":
            moved: dict[str, Any] = {name: port + _PORT_SHIFT}
            typer.echo(
                f"--port takes {port}, so Triton's --{name.replace('_', '-')} is {moved[name]}.", err=True
            )
            return addresses._replace(**moved)
    return addresses


def _assigned(assignments: list[str]) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment:
            raise WeirError(f"expected NAME=VALUE, not {assignment!r}", "--set")
    return {name: value for name, _, value in (assignment.partition("=") for assignment in assignments)}


def _run(addresses: Addresses, settings: Mapping[str, str]) -> None:
    # Triton would report bad settings too, but only after the slow import of torch.
    read = read_settings({**from_environment(os.environ), **settings})
    ring = KeyRing(read.server.api_keys, read.server.keys)
    find_wheel()
    check_engine_libraries(remote=bool(read.engine.urls))
    addresses = addresses.checked(keyed=ring.required)
    # These imports need Linux and the `server` extra, which `find_wheel` has just checked for.
    from weir_cli.launcher.server import running
    from weir_runtime.lifecycle import on_stop
    from weir_runtime.logs import Output, start_logging

    # From here on, a reader that has stalled or gone must not hold up the launcher.
    errors, output = start_logging(), Output(descriptor=1)
    signals: list[bool] = []
    on_stop(signals.append)
    work = "its tokenizer only" if read.engine.urls else "a first start downloads it and compiles kernels"
    errors.say(f"Loading {read.engine.model} ({work})...")
    try:
        with running(addresses, settings) as server:
            model = server.wait_until_ready(ring.secrets, until=lambda: bool(signals))
            if model is None:
                return
            output.say(f"Weir is ready. Try: {_example(addresses, model, ring.required)}")
            server.watch(until=lambda: bool(signals))
            seconds = read.server.drain_s
            errors.say(f"Stopping. Streams get {seconds:g} s to finish; a second signal ends them now.")
            server.drain(seconds, hurry=lambda: any(signals))
    except WeirError as error:
        errors.say(f"weir serve: {error}")
        raise typer.Exit(1) from None


def _example(addresses: Addresses, model: str, keyed: bool) -> str:
    url = f"http://{addresses.shim}/v1/chat/completions"
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "stream": True}
    command = ["curl", "-N", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    return shlex.join([*command, "-H", "Authorization: Bearer YOUR_KEY"] if keyed else command)
