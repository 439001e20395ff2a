"""What `weir replay` found: a summary, and with `--json` each record too."""

from collections import Counter

import typer
from msgspec import Struct, field
from msgspec.structs import replace

from weir_cli.commands.rerun import Rerun
from weir_cli.commands.terminal import counted, one_line
from weir_protocol.deltas import Delta, Intervention
from weir_protocol.dump import DumpRecord
from weir_protocol.errors import WeirError

_MOST_NUMBERS = 20


class Entry(Struct):
    number: int
    request_id: str
    output: str
    recorded: Delta
    replayed: Delta | None
    differences: list[str]
    error: str | None


class Summary(Struct):
    records: int = 0
    same: int = 0
    # The numbers of those records.
    different: list[int] = []
    refused: list[int] = []
    skipped_lines: int = 0
    # How many records have each, as they were recorded.
    finish_reasons: Counter[str] = field(default_factory=Counter)
    guards: Counter[str] = field(default_factory=Counter)
    interventions: Counter[str] = field(default_factory=Counter)

    def add(self, number: int, record: DumpRecord, result: Rerun | WeirError) -> None:
        self.records += 1
        if isinstance(result, WeirError):
            self.refused.append(number)
        elif result.differences:
            self.different.append(number)
        else:
            self.same += 1
        self.finish_reasons[record.finish_reason or "none"] += 1
        self.guards.update(sorted(record.guards_that_acted))
        self.interventions.update(sorted({mark.name for mark in record.interventions}))

    def show(self) -> None:
        typer.secho("Summary", bold=True)
        lines = {
            "records": self.records,
            "the replay agrees": self.same,
            "the replay differs": _numbers(self.different) or "0",
            "refused": _numbers(self.refused),
            "lines skipped": self.skipped_lines or "",
            "finish reasons": counted(self.finish_reasons),
            "guards": counted(self.guards),
            "interventions": counted(self.interventions),
        }
        for title, text in lines.items():
            if text != "":
                typer.echo(one_line(f"  {title}: {text}"))


def entry_of(number: int, record: DumpRecord, result: Rerun | WeirError) -> Entry:
    recorded = replace(
        record.reply or Delta(index=record.index),
        finish_reason=record.finish_reason,
        guard=record.guard,
        interventions=[Intervention(mark.name, mark.token, mark.detail) for mark in record.interventions],
    )
    known = number, record.request.request_id, record.output, recorded
    if isinstance(result, WeirError):
        return Entry(*known, None, [], str(result))
    return Entry(*known, replace(result.reply, token_ids=[], logprobs=[]), result.differences, None)


def _numbers(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:_MOST_NUMBERS])) + ", …" * (len(numbers) > _MOST_NUMBERS)
    return f"{len(numbers)} (record {listed})" if numbers else ""
