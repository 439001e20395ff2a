"""`weir replay`: shows a dump's records, and runs their outputs through the rules and the parsers again."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer

from weir.client import DEFAULT_ADDRESS, Client
from weir_cli.commands import incident
from weir_cli.commands.offline import offline_replayer
from weir_cli.commands.replay_report import Entry, Summary, entry_of
from weir_cli.commands.rerun import Complete, Rerun, rerun
from weir_cli.commands.terminal import ChatTemplate, Triton, TritonModel, complain, print_json
from weir_protocol.deltas import Delta
from weir_protocol.dump import DumpRecord, TornLine, read_numbered
from weir_protocol.errors import WeirError
from weir_protocol.guards import GUARD_NAMES
from weir_protocol.request import Request
from weir_protocol.tensors import CHAT

# The HTTP APIs put one of these before the request id, to make the id of a reply.
_REPLY_PREFIX = re.compile("^(chatcmpl-|cmpl-|msg_|resp_)")


def replay(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From `weir serve --dump`.")],
    triton: Triton = DEFAULT_ADDRESS,
    triton_model: TritonModel = CHAT,
    request_id: Annotated[
        list[str] | None, typer.Option(help="Only this request, by its id or its reply's; may be repeated.")
    ] = None,
    guard: Annotated[
        list[str] | None, typer.Option(help="Only where this guard acted, or `any`; may be repeated.")
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Use no server, only the recorded model's tokenizer.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="Replay offline with this model's tokenizer.")] = None,
    chat_template: ChatTemplate = None,
    show_prompt: Annotated[bool, typer.Option("--prompt", help="Show the rendered prompt too.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the records and the summary as JSON.")
    ] = False,
) -> None:
    """Show what the model wrote beside what the client got, and replay it offline or with --allow-replay."""
    offline, summary = offline or model is not None, Summary()
    entries: list[Entry] = []
    unread: list[WeirError] = []

    def skip(error: WeirError) -> None:
        complain(f"{error}; skipped")
        unread.append(error)

    try:
        wanted = _selection(request_id or [], guard or [])
        if chat_template and not offline:
            raise WeirError("has an effect only with --offline", "--chat-template")
        with ExitStack() as stack:
            client = None if offline else stack.enter_context(Client(triton, triton_model))
            load = cache(partial(offline_replayer, chat_template=chat_template))
            for number, record in read_numbered(file, skip):
                if not wanted(record):
                    continue
                complete = partial(_ask, client) if client else load(*_tokenizer_for(record, model))
                summary.add(number, record, result := _replay(complete, record))
                if as_json:
                    entries.append(entry_of(number, record, result))
                else:
                    incident.show_heading(number, record, show_prompt)
                    _show(record, result)
        if not summary.records:
            raise WeirError(f"{file} has no records" + (" that match" if request_id or guard else ""))
    except WeirError as error:
        complain(error)
        if error.code == "unavailable" or error.param == "replay":
            complain("To replay with no server, add --offline.")
        raise typer.Exit(1) from None
    summary.skipped_lines = len(unread)
    if as_json:
        print_json({"records": entries, "summary": summary})
    else:
        summary.show()
    raise typer.Exit(1 if summary.refused or not all(isinstance(error, TornLine) for error in unread) else 0)


def _selection(request_ids: list[str], guards: list[str]) -> Callable[[DumpRecord], bool]:
    if unknown := set(guards) - {"any", *GUARD_NAMES}:
        raise WeirError(f"{min(unknown)!r} is not one of any, {', '.join(GUARD_NAMES)}", "--guard")
    ids = {*request_ids, *(_REPLY_PREFIX.sub("", each) for each in request_ids)}
    names = set(GUARD_NAMES if "any" in guards else guards)
    return lambda record: bool(
        (not ids or record.request.request_id in ids) and (not names or names & record.guards_that_acted)
    )


def _tokenizer_for(record: DumpRecord, model: str | None) -> tuple[str, str]:
    """A model and its revision."""
    if model is not None:
        return model, ""
    if not record.checkpoint:
        raise WeirError(f"is needed, since this version {record.version} record names no model", "--model")
    return record.checkpoint, record.revision


def _ask(client: Client, request: Request) -> Delta:
    prompt = request.messages or request.token_ids or request.text or ""
    return client.complete(prompt, request.options, request_id=request.request_id)[0]


def _replay(complete: Complete, record: DumpRecord) -> Rerun | WeirError:
    try:
        return rerun(complete, record)
    except WeirError as error:
        # These errors would recur for every record.
        if error.code == "unavailable" or error.param == "replay":
            raise
        return error


def _show(record: DumpRecord, result: Rerun | WeirError) -> None:
    if isinstance(result, WeirError):
        incident.show_record(record, None)
        complain(result)
    else:
        incident.show_record(record, result.reply)
        incident.show_verdict(record, result)
