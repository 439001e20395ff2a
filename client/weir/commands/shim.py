"""`weir shim`: the HTTP APIs in front of a Triton that runs elsewhere."""

import logging
from typing import Annotated

import typer
import uvicorn

from weir.client import DEFAULT_ADDRESS
from weir.commands.terminal import Triton

# Longer than a balancer keeps an idle connection, so that it never reuses one that we have closed.
_KEEP_ALIVE_SECONDS = 75
_DRAIN_SECONDS = 2


def shim(
    triton: Triton = DEFAULT_ADDRESS,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 9000,
) -> None:
    """Serve the OpenAI and Anthropic APIs in front of a running Triton."""
    # FastAPI is slow to import, and no other command needs it.
    from weir.shim.app import create_app

    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    logging.getLogger("weir.shim").setLevel(logging.INFO)
    uvicorn.run(
        create_app(triton),
        host=host,
        port=port,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
