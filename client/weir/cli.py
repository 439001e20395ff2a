"""The `weir` command."""

import typer

from weir.commands.chat import chat
from weir.commands.offline import inspect, parse
from weir.commands.replay import replay
from weir.commands.serve import serve
from weir.commands.shim import shim

app = typer.Typer(
    help="Serve reasoning and tool-calling models on NVIDIA Triton.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, shim, chat, replay, parse, inspect):
    app.command()(command)
