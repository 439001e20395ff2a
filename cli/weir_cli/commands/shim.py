"""`weir shim`: the HTTP APIs in front of a Triton that runs elsewhere."""

import os
from typing import Annotated

import typer

from weir.client import DEFAULT_ADDRESS
from weir.shim.keys import KeyRing
from weir_cli.commands.terminal import ApiKey, KeysFile, Triton, TritonModel, complain, key_settings
from weir_protocol.errors import WeirError
from weir_protocol.settings import from_environment, read_settings
from weir_protocol.tensors import CHAT


def shim(
    triton: Triton = DEFAULT_ADDRESS,
    triton_model: TritonModel = CHAT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 9000,
    api_key: ApiKey = None,
    keys: KeysFile = None,
    metrics: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Triton's metrics; its host and 8002 if unset.")
    ] = "",
) -> None:
    """Serve the OpenAI and Anthropic APIs in front of a running Triton."""
    # These are slow to import, and no other command needs them.
    from weir.shim.app import create_app
    from weir.shim.server import Server, listen
    from weir.shim.workers import default_workers, serve
    from weir_runtime.logs import start_logging
    from weir_runtime.resources import raise_file_limit

    try:
        settings = read_settings(from_environment(os.environ) | key_settings(api_key, keys)).server
        ring = KeyRing(settings.api_keys, settings.keys)
    except WeirError as error:
        complain(f"weir shim: {error}")
        raise typer.Exit(1) from None
    errors = start_logging()
    try:
        sockets = listen(host, port)
    except OSError as error:
        errors.say(f"weir shim: cannot listen on {host}:{port}: {error.strerror}")
        raise typer.Exit(1) from None
    raise_file_limit()
    workers = settings.shim_workers or default_workers()
    app = create_app(
        triton, ring, metrics=metrics, origins=settings.origins, model=triton_model, workers=workers
    )
    raise typer.Exit(0 if serve(Server(app, settings.drain_s, ring.refresh), sockets, workers) else 1)
