"""How `weir replay` prints one record."""

import codecs
import shutil
import sys

import typer

from weir_cli.commands.rerun import Rerun
from weir_cli.commands.terminal import one_line, plain
from weir_protocol.deltas import Delta, summarize
from weir_protocol.dump import DumpRecord, Mark, marks_of

_NARROWEST_COLUMN = 45


def show_heading(number: int, record: DumpRecord, with_prompt: bool) -> None:
    typer.secho(one_line(f"Record {number} {record.request.request_id}".strip()), bold=True)
    facts = [
        record.time and record.time.isoformat(" ", "seconds"),
        record.model,
        record.request.options.n > 1 and f"choice {record.index}",
        f"guards {record.guards}",
    ]
    typer.echo(one_line(", ".join(fact for fact in facts if fact)))
    if with_prompt:
        _show_panes({"The prompt": "(not recorded)" if record.prompt is None else plain(record.prompt)})


def show_record(record: DumpRecord, replayed: Delta | None) -> None:
    marks, got = record.interventions, record.reply
    if replayed and not got:
        marks = marks_of(replayed.interventions, (token.data for token in replayed.logprobs))
    panes = {"The model wrote": _marked(record, marks)}
    if got:
        panes["The client got"] = _reply(got)
    if replayed and not (got and _reply(got) == _reply(replayed)):
        panes["The replay gives"] = _reply(replayed)
    _show_panes(panes)


def show_verdict(record: DumpRecord, result: Rerun) -> None:
    replayed = result.reply
    for run, reply in result.loops:
        found = (
            "the replay finds that loop too" if reply.guard == run.guard else "the replay does not find it"
        )
        _note(f"{run.guard} rolled back {len(run.token_ids)} tokens at token {run.token}; {found}")
    if "interventions" in result.differences or (replayed.interventions and not record.reply):
        _note(f"in the replay: {summarize(replayed.interventions) or 'no intervention'}")
    now, then = _ending(replayed.finish_reason, replayed.guard), _ending(record.finish_reason, record.guard)
    _note(now if now == then else f"{now}; the dump has {then}")
    typer.echo()


def _ending(finish_reason: str | None, guard: str | None) -> str:
    return (finish_reason or "no finish") + (f", guard {guard}" if guard else "")


def _marked(record: DumpRecord, marks: list[Mark]) -> str:
    """The output, with the unsent text and the interventions each in its place."""
    inserts: list[tuple[int, str]] = []
    for run in record.unsent:
        # A rollback to an earlier place takes those before it along.
        inserts = [(min(offset, run.offset), text) for offset, text in inserts]
        inserts.append((run.offset, typer.style(f"«{run.fate.replace('_', ' ')}: {plain(run.text)}»", "red")))
    inserts += [
        (m.offset, typer.style(one_line(f"«{f'{m.name} {m.detail}'.strip()}»"), "yellow")) for m in marks
    ]
    # A token may end inside a character, which then follows the mark.
    decode, data = codecs.getincrementaldecoder("utf-8")("replace").decode, record.data
    pieces, start = [], 0
    for offset, text in sorted(inserts, key=lambda insert: insert[0]):
        pieces += [plain(decode(data[start:offset])), text]
        start = offset
    return "".join([*pieces, plain(decode(data[start:], True))])


def _reply(reply: Delta) -> str:
    parts = [
        reply.reasoning and "reasoning: " + typer.style(plain(reply.reasoning), dim=True),
        reply.content and "content: " + plain(reply.content),
        *("call: " + typer.style(plain(f"{call.name} {call.arguments}"), "cyan") for call in reply.calls),
    ]
    return "\n".join(filter(None, parts)) or "(nothing)"


def _show_panes(panes: dict[str, str]) -> None:
    """Side by side on a terminal that is wide enough. Otherwise one below the other, with no line wrapped."""
    if sys.stdout.isatty() and shutil.get_terminal_size().columns >= _NARROWEST_COLUMN * len(panes):
        # Slow to import, and no other command needs it.
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        table = Table(*(Column(title, ratio=1, overflow="fold") for title in panes), expand=True)
        table.add_row(*map(Text.from_ansi, panes.values()))
        Console().print(table)
        return
    for title, text in panes.items():
        typer.secho(f"--- {title}", bold=True)
        typer.echo(text)


def _note(text: str) -> None:
    typer.secho(one_line(f"[{text}]"), fg="yellow")
