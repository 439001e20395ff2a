"""The `weir` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from weir_cli.commands.chat import chat
from weir_cli.commands.compare import compare
from weir_cli.commands.offline import inspect, parse
from weir_cli.commands.replay import replay
from weir_cli.commands.serve import serve
from weir_cli.commands.shim import shim

app = typer.Typer(
    help="Serve reasoning and tool-calling models on NVIDIA Triton.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # vLLM's flags may be written with underscores.
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)
for command in (serve, shim, chat, compare, replay, parse, inspect):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"weir {version('triton-weir')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
