"""`weir replay`: sends a dump's recorded model outputs through a running server."""

from pathlib import Path
from typing import Annotated

import typer

from weir.client import DEFAULT_ADDRESS, Client
from weir.commands.terminal import Triton, complain, plain, show
from weir_protocol.deltas import summarize
from weir_protocol.dump import DumpRecord, read_records
from weir_protocol.errors import WeirError


def replay(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From `weir serve --dump`.")],
    triton: Triton = DEFAULT_ADDRESS,
) -> None:
    """Send dumped outputs through a server that has --allow-replay, and show what a client gets."""
    try:
        with Client(triton) as client:
            replayed = [_replay(client, n, record) for n, record in enumerate(read_records(file), 1)]
        if not replayed:
            raise WeirError(f"{file} has no records")
    except WeirError as error:
        complain(error)
        raise typer.Exit(1) from None
    raise typer.Exit(0 if all(replayed) else 1)


def _replay(client: Client, number: int, record: DumpRecord) -> bool:
    request = record.replay_request()
    typer.secho(plain(f"Record {number} {request.request_id}".strip()), bold=True)
    prompt = request.messages or request.token_ids or request.text or ""
    try:
        result = show(client.stream(prompt, request.options, request_id=request.request_id))
    except WeirError as error:
        # These errors would recur for every record.
        if error.code == "unavailable" or error.param == "replay":
            raise
        complain(error)
        return False
    if result.interventions:
        typer.secho(plain(f"[{summarize(result.interventions)}]"), fg="yellow")
    now, then = _ending(result.finish_reason, result.guard), _ending(record.finish_reason, record.guard)
    typer.secho(plain(f"[{now}]" if now == then else f"[{now}; the dump has {then}]") + "\n", fg="yellow")
    return True


def _ending(finish_reason: str | None, guard: str | None) -> str:
    return (finish_reason or "no finish") + (f", guard {guard}" if guard else "")
