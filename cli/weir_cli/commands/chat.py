"""`weir chat`: a conversation in the terminal."""

import select
import sys
from contextlib import closing
from typing import Annotated

import typer

from weir.client import DEFAULT_ADDRESS, Client
from weir_cli.commands.terminal import Triton, TritonModel, complain, plain, show
from weir_protocol.deltas import summarize
from weir_protocol.errors import WeirError
from weir_protocol.options import Options
from weir_protocol.tensors import CHAT

_KEYS = "Ctrl-C stops a reply, /clear starts afresh, /exit or Ctrl-D leaves."
# Nobody types a line this soon after another.
_PASTE_SECONDS = 0.05


def chat(
    triton: Triton = DEFAULT_ADDRESS,
    triton_model: TritonModel = CHAT,
    system: Annotated[str, typer.Option(help="A system message.")] = "",
    think: Annotated[bool, typer.Option(help="Let the model reason before it answers.")] = True,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2, help="0 is greedy.")] = None,
) -> None:
    """Chat with a running server. Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves."""
    options = Options(
        max_tokens=max_tokens, temperature=temperature, reasoning_effort=None if think else "none"
    )
    initial = [{"role": "system", "content": system}] if system else []
    with Client(triton, triton_model) as client:
        _greet(client)
        history = initial
        while (line := _ask()) not in (None, "/exit"):
            if line == "/clear":
                history = initial
            elif line:
                history = _turn(client, history, line, options)


def _greet(client: Client) -> None:
    try:
        name = client.info().names[0]
    except WeirError as error:
        complain(f"{error}\nStart a server with `weir serve`, or name one with --triton.")
        raise typer.Exit(1) from None
    if sys.stdin.isatty():
        if sys.platform != "win32":
            # It gives `input` line editing and history.
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")
        typer.secho(f"{plain(name)}. {_KEYS}", dim=True)


def _ask() -> str | None:
    """One message: a line, or all the lines of a paste."""
    try:
        lines = [input("\n> " if sys.stdin.isatty() else "")]
        while _paste_goes_on():
            lines.append(input())
    except (EOFError, KeyboardInterrupt):
        typer.echo()
        return None
    text = "\n".join(lines).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # A block keeps the indentation of its first line.
    return text.rstrip().lstrip("\n") if "\n" in text.strip() else text.strip()


def _paste_goes_on() -> bool:
    """For a terminal that does not mark its pastes. From a pipe, each line is a message."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        return False
    return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])


def _turn(client: Client, history: list[dict[str, str]], line: str, options: Options) -> list[dict[str, str]]:
    """The history after this turn. A turn that failed or was interrupted is left out."""
    messages = [*history, {"role": "user", "content": line}]
    try:
        with closing(client.stream(messages, options)) as deltas:
            reply = show(deltas)
    except KeyboardInterrupt:
        typer.secho("\n[stopped]", fg="yellow")
        return history
    except WeirError as error:
        complain(error)
        return history
    if others := [each for each in reply.interventions if each.name != "guard_stop"]:
        typer.secho(plain(f"[{summarize(others)}]"), fg="yellow")
    if reply.finish_reason == "length":
        typer.secho(f"[cut short: {reply.guard or 'out of tokens'}]", fg="yellow")
    return [*messages, {"role": "assistant", "content": reply.content}]
