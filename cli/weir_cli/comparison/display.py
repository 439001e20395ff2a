"""A comparison on a terminal. Nothing that a file or a server said is read as markup."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from weir_cli.commands.terminal import counted, one_line
from weir_cli.comparison.report import Difference, Failure, Report, Totals, aspects

# Of an excerpt: how much comes before the first difference, and its whole length.
_BEFORE, _LENGTH = 40, 140


def show(report: Report, sampled: int) -> None:
    for difference in report.differences:
        _show_pair(difference, f"the replies differ in {difference.differs_in}", _excerpts(difference))
    for failure in report.failures:
        _show_pair(failure, "both servers failed", failure.errors)
    for letter, server in zip("AB", report.servers, strict=True):
        typer.echo(one_line(f"{letter} is {server.url}, with {', '.join(server.models) or 'no model named'}"))
    table = Table("", box=None)
    for letter in "AB":
        table.add_column(letter, justify="right", overflow="fold")
    first, second = map(_cells, report.servers)
    for title in first:
        table.add_row(title, Text(one_line(first[title])), Text(one_line(second[title])))
    Console(highlight=False).print("", table, "")
    typer.echo(f"Replies that differ: {len(report.differences)} of {report.servers[0].requests}.")
    if sampled and report.differences:
        typer.echo(f"Requests that may differ by chance: {sampled}. --greedy sends all at temperature 0.")


def _show_pair(of: Difference | Failure, verdict: str, texts: list[str]) -> None:
    typer.secho(one_line(f"{of.place}{f' ({of.id})' if of.id else ''}: {verdict}"), bold=True)
    for letter, text in zip("AB", texts, strict=True):
        typer.echo(f"  {letter}: {one_line(text)}")
    typer.echo()


def _excerpts(difference: Difference) -> list[str]:
    """A reply that has nothing of the kind that differs shows what it has instead."""
    both = list(map(aspects, difference.replies))
    texts = [each[difference.differs_in] or each["calls"] or each["answer"] or "(nothing)" for each in both]
    shared = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = max(shared - _BEFORE, 0) if max(map(len, texts)) > _LENGTH else 0
    end = start + _LENGTH
    return ["…" * (start > 0) + text[start:end] + "…" * (len(text) > end) for text in texts]


def _cells(of: Totals) -> dict[str, str]:
    return {
        "requests": str(of.requests),
        "errors": str(of.errors),
        "valid calls": f"{of.valid_calls} of {of.calls}",
        "why calls fail": counted(of.call_faults) or "-",
        "markup in answers": str(of.markup_in_answers),
        "cut replies": str(of.cut_replies),
        "interventions": counted(of.interventions) or "-",
        "seconds": _figure(of.seconds, 2),
        "requests a second": _figure(of.requests_per_second, 2),
        "tokens a second": _figure(of.tokens_per_second, 0),
        "median reply, s": _figure(of.median_seconds, 3),
        "median first token, s": _figure(of.median_first_token_seconds, 3),
    }


def _figure(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"
