"""Options that the commands share, and safe printing of model output to a terminal."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
import typer

from weir_formats.dialects import DIALECTS
from weir_protocol.deltas import Delta, join

Triton = Annotated[str, typer.Option(metavar="HOST:PORT", help="Triton's gRPC address.")]
TritonModel = Annotated[str, typer.Option(metavar="NAME", help="The name of Weir's ensemble on Triton.")]
ApiKey = Annotated[
    list[str] | None,
    typer.Option(help="A key that clients must send; repeat it for several, or set WEIR_API_KEY."),
]
KeysFile = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A JSON file of named keys and their limits, or set WEIR_KEYS."),
]
ChatTemplate = Annotated[str | None, typer.Option(help="A Jinja file to replace the model's.")]
Dialect = Annotated[
    str | None, typer.Option(help=f"Tool-call syntax, in place of the template's: {', '.join(DIALECTS)}.")
]
ChatFormatFile = Annotated[str | None, typer.Option(help="A JSON file to replace the learned format.")]

# Control characters other than tab and newline, and the Unicode overrides of text direction.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def key_settings(api_keys: list[str] | None, file: str | None) -> dict[str, str]:
    """An empty flag becomes a blank value, which is refused, rather than no key at all."""
    given = {"api_key": ",".join(api_keys) if api_keys else None, "keys": file}
    return {name: value or " " for name, value in given.items() if value is not None}


def plain(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return plain(text).replace("\n", r"\n")


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


def print_json(value: object) -> None:
    """JSON escapes only some of the control characters by itself."""
    text = msgspec.json.encode(value).decode()
    typer.echo(_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode())


def complain(problem: object) -> None:
    typer.secho(plain(str(problem)), fg="red", err=True)


def show(deltas: Iterable[Delta]) -> Delta:
    """Print one choice as it arrives, its reasoning dimmed, and return it joined."""
    seen = []
    last = None
    for delta in deltas:
        seen.append(delta)
        pieces = [("reasoning", delta.reasoning), ("content", delta.content)]
        pieces += [
            (f"call {c.index}", f"{c.name} {c.arguments}" if c.name else c.arguments) for c in delta.calls
        ]
        for kind, text in pieces:
            if not text:
                continue
            if last not in (None, kind):
                typer.echo("\n")
            last = kind
            color = "cyan" if kind.startswith("call") else None
            typer.secho(plain(text), nl=False, dim=kind == "reasoning", fg=color)
    typer.echo()
    return join(seen)
