"""`weir compare`: the same saved requests to two servers."""

import asyncio
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weir_cli.commands.terminal import complain, print_json
from weir_cli.comparison.saved import Json, read_saved
from weir_protocol.errors import WeirError

if TYPE_CHECKING:
    from weir_cli.comparison.server import Run, Server


def compare(
    file: Annotated[Path, typer.Argument(help="Chat completions bodies in JSON, a batch file, or a dump.")],
    url: Annotated[list[str], typer.Option(help="A server's address. Give it twice: A, then B.")],
    # Not WEIR_…, which `weir serve` would take for a setting.
    key_a: Annotated[str, typer.Option(envvar="COMPARE_KEY_A", show_default=False, help="A's API key.")] = "",
    key_b: Annotated[str, typer.Option(envvar="COMPARE_KEY_B", show_default=False, help="B's API key.")] = "",
    model_a: Annotated[str | None, typer.Option(help="The model to ask A for, if not its own.")] = None,
    model_b: Annotated[str | None, typer.Option(help="The model to ask B for, if not its own.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="How many requests a server has at once.")] = 8,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for one request.")] = 600,
    greedy: Annotated[bool, typer.Option("--greedy", help="Send every request at temperature 0.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Send saved requests to two OpenAI-compatible servers, and compare their calls, answers and speed."""
    # Slow to import, and no other command needs them.
    from weir_cli.comparison.display import show
    from weir_cli.comparison.report import report_of
    from weir_cli.comparison.server import Server

    try:
        if len(url) != 2:
            raise WeirError("must be given twice, once for each server", "--url")
        servers = [Server("a", url[0], key_a, model_a, timeout), Server("b", url[1], key_b, model_b, timeout)]
        requests = read_saved(file, lambda note: complain(f"{file}, {note}"))
        bodies = [request.body | ({"temperature": 0} if greedy else {}) for request in requests]
        report = report_of(requests, url, asyncio.run(_run(servers, bodies, concurrency)))
    except WeirError as error:
        complain(f"weir compare: {error}")
        raise typer.Exit(1) from None
    if as_json:
        print_json(report)
    else:
        show(report, sampled=sum(body.get("temperature") != 0 for body in bodies))
    if silent := [server.url for server in report.servers if server.errors == server.requests]:
        complain(f"weir compare: every request failed on {' and on '.join(silent)}")
        raise typer.Exit(1)


async def _run(servers: list["Server"], bodies: list[Json], concurrency: int) -> list["Run"]:
    """One server after the other, since they may share a machine."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    for server in servers:
        await server.check()
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bars = [progress.add_task(f"Server {server.letter.upper()}", total=len(bodies)) for server in servers]
        return [
            await server.run(bodies, concurrency, partial(progress.advance, bar))
            for server, bar in zip(servers, bars, strict=True)
        ]
