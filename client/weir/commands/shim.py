"""`weir shim`: the HTTP APIs in front of a Triton that runs elsewhere."""

import os
from typing import Annotated

import typer
import uvicorn

from weir.client import DEFAULT_ADDRESS
from weir.commands.terminal import ApiKey, Triton, complain, key_setting
from weir_protocol.errors import WeirError
from weir_protocol.logs import start_logging
from weir_protocol.settings import from_environment, read_settings

# Longer than a balancer keeps an idle connection, so that it never reuses one that we have closed.
_KEEP_ALIVE_SECONDS = 75
_DRAIN_SECONDS = 2


def shim(
    triton: Triton = DEFAULT_ADDRESS,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 9000,
    api_key: ApiKey = None,
) -> None:
    """Serve the OpenAI and Anthropic APIs in front of a running Triton."""
    # FastAPI is slow to import, and no other command needs it.
    from weir.shim.app import create_app

    try:
        settings = read_settings(from_environment(os.environ) | key_setting(api_key)).server
    except WeirError as error:
        complain(f"weir shim: {error}")
        raise typer.Exit(1) from None
    start_logging()
    uvicorn.run(
        create_app(triton, settings.keys),
        host=host,
        port=port,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
