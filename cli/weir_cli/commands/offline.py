"""`weir parse`, `weir inspect` and an offline replay, which need a tokenizer's files and no server."""

import os
import sys
import textwrap
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from weir_cli.commands.terminal import ChatFormatFile, ChatTemplate, Dialect, complain, plain, print_json
from weir_cli.comparison.saved import chat_body
from weir_protocol.aliases import without_nulls
from weir_protocol.deltas import Delta
from weir_protocol.errors import WeirError, checked
from weir_protocol.request import Request
from weir_protocol.settings import Settings, from_environment, read_settings

if TYPE_CHECKING:
    from weir_offline.parsing import OutputParser

_MODEL = "A hub name or a folder. No weights are read."


class _Line(msgspec.Struct):
    request: dict[str, object]
    output: str
    # Only a dump's line has these.
    framing: object = msgspec.UNSET
    abridged: bool = False


def parse(
    model: Annotated[str, typer.Option(help=_MODEL)],
    chat_template: ChatTemplate = None,
    dialect: Dialect = None,
    chat_format: ChatFormatFile = None,
) -> None:
    """Show what a client would get for a model's output. Reads lines of `request` and `output`, or a dump."""
    with _reporting("parse"):
        from weir_offline.parsing import OutputParser

        parser = OutputParser(_settings(model, chat_template, dialect, chat_format))
    for line in sys.stdin.buffer:
        if line := line.removeprefix(BOM_UTF8).strip():
            try:
                reply = _reply(parser, line)
            except WeirError as error:
                reply = {"error": str(error)}
            print_json(reply)


def inspect(
    model: Annotated[str, typer.Argument(help=_MODEL)],
    chat_template: ChatTemplate = None,
    dialect: Dialect = None,
    chat_format: ChatFormatFile = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only the format, for --chat-format.")
    ] = False,
) -> None:
    """Show the format that Weir learns for a model, and whether it can serve the weights."""
    with _reporting("inspect"):
        from weir_offline.inspection import describe, weights_verdict
        from weir_offline.loading import offline_decoder

        settings = _settings(model, chat_template, dialect, chat_format)
        decoder = offline_decoder(settings)
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(decoder.prompts.format)))
        return
    for heading, text in *describe(decoder), ("weights", weights_verdict(model, settings.engine.revision)):
        typer.secho(heading, bold=True)
        typer.echo(textwrap.indent(plain(text), "  "))


def offline_replayer(model: str, revision: str, chat_template: str | None) -> Callable[[Request], Delta]:
    with _reporting("replay"):
        from weir_offline.replaying import Replayer

        try:
            return Replayer(_settings(model, chat_template, None, None, revision or None)).complete
        except WeirError as error:
            if error.param != "model":
                raise
            raise WeirError(f"{error.message}. To use another model's tokenizer, give --model") from None


@contextmanager
def _reporting(command: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        complain(f"weir {command}: needs {error.name}; install Weir with its `core` extra")
        raise typer.Exit(1) from None
    except WeirError as error:
        complain(f"weir {command}: {error}")
        raise typer.Exit(1) from None


def _settings(
    model: str,
    chat_template: str | None,
    dialect: str | None,
    chat_format: str | None,
    revision: str | None = None,
) -> Settings:
    flags = {
        "model": model,
        "chat_template": chat_template,
        "dialect": dialect,
        "chat_format": chat_format,
        "revision": revision,
    }
    return read_settings(
        {**from_environment(os.environ), **{k: v for k, v in flags.items() if v is not None}}
    )


def _body(line: _Line) -> dict[str, object]:
    if line.framing is msgspec.UNSET and "options" not in line.request:
        return line.request
    if line.abridged:
        raise WeirError("the record is abridged, and its request is on another line; use `weir replay`")
    if (request := checked(line.request, Request, "request")).raw:
        raise WeirError("the record has a raw prompt, whose output is not parsed; use `weir replay`")
    return chat_body(request)


def _reply(parser: "OutputParser", line: bytes) -> dict[str, object]:
    from weir.shim import chat
    from weir.shim.api import ApiRequest

    try:
        given = checked(msgspec.json.decode(line), _Line, "line")
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise WeirError(f"the line is not JSON in UTF-8: {error}") from None
    job = chat.translate(ApiRequest(without_nulls(_body(given)), "", "", {}, []))
    prompt, reply, masked = parser.parse(
        Request(messages=list(job.prompts[0]), options=job.options), given.output
    )
    [choice] = job.encoder.whole([reply])["choices"]
    fields = ("message", "finish_reason", "guard", "interventions")
    return {"prompt": prompt, **{field: choice[field] for field in fields}, "masked": masked or False}
