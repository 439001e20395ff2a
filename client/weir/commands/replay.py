"""`weir replay`: shows a dump's records, and runs their outputs through the rules and the parsers again."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from weir.client import DEFAULT_ADDRESS, Client
from weir.commands import incident
from weir.commands.offline import offline_replayer
from weir.commands.terminal import ChatTemplate, Triton, TritonModel, complain
from weir_protocol.deltas import Delta
from weir_protocol.dump import DumpRecord, TornLine, read_numbered
from weir_protocol.errors import WeirError
from weir_protocol.guards import GUARD_NAMES
from weir_protocol.request import Request
from weir_protocol.tensors import CHAT

Complete = Callable[[Request], Delta]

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
) -> None:
    """Show what the model wrote beside what the client got, and replay it offline or with --allow-replay."""
    offline, outcomes = offline or model is not None, []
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
                if wanted(record):
                    complete = partial(_ask, client) if client else load(*_tokenizer_for(record, model))
                    incident.show_heading(number, record, show_prompt)
                    outcomes.append(_replay(complete, record))
        if not outcomes:
            raise WeirError(f"{file} has no records" + (" that match" if request_id or guard else ""))
    except WeirError as error:
        complain(error)
        if error.code == "unavailable" or error.param == "replay":
            complain("To replay with no server, add --offline.")
        raise typer.Exit(1) from None
    raise typer.Exit(0 if all(outcomes) and all(isinstance(error, TornLine) for error in unread) else 1)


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


def _replay(complete: Complete, record: DumpRecord) -> bool:
    request = record.replay_request()
    if record.reply is None:
        # The record has no marks. Logprobs bring the tokens' bytes, which place those of the replay.
        request = replace(request, options=replace(request.options, logprobs=0))
    try:
        result = complete(request)
        # A replay cannot be sampled again, so each loop that was rolled back gets a replay of its own.
        loops = [
            (run, complete(record.request_for(text, "eos"))) for run, text in record.attempts() if run.guard
        ]
    except WeirError as error:
        # These errors would recur for every record.
        if error.code == "unavailable" or error.param == "replay":
            raise
        incident.show_record(record, None)
        complain(error)
        return False
    incident.show_record(record, result)
    incident.show_verdict(record, result, loops)
    return True
