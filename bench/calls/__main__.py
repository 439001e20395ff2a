"""Runs some arms, saves their replies under `build/calls`, and scores all that are saved for the sample."""

import hashlib
import signal
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from bench.calls import bfcl, files
from bench.calls.arms import ARMS, Bench, Run
from bench.calls.question import Split
from bench.calls.report import report

_SAVED = Path(__file__).parents[2] / "build" / "calls"


def main(
    split: Split = "test",
    count: Annotated[int, typer.Option(min=0, help="How many of BFCL's questions.")] = 200,
    file_count: Annotated[int, typer.Option("--files", min=0, help="How many files to write.")] = 100,
    arms: Annotated[str, typer.Option(help="Those to run now. `none` only scores.")] = ",".join(ARMS),
    url: Annotated[
        list[str] | None, typer.Option(metavar="ARM=URL", help="A running server, without /v1.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, help="For each model that is started here.")] = 1,
    vllm_dtype: str = "bfloat16",
    model: str = "ibm-granite/granite-4.0-350m",
    saved: Annotated[Path, typer.Option(help="The folder for the replies.")] = _SAVED,
) -> None:
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    wanted = [] if arms == "none" else arms.split(",")
    urls = {arm: address for arm, _, address in (each.partition("=") for each in url or ())}
    if unknown := {*wanted, *urls} - ARMS.keys():
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(ARMS)}")
    questions = bfcl.questions(split, count) + files.questions(split, file_count)
    # Replies to other requests, or from another model, are never scored with these.
    sample = hashlib.sha256(msgspec.json.encode([model, *(each.body() for each in questions)])).hexdigest()
    folder = saved / f"{split}-{len(questions)}-{sample[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = {arm: folder / f"{arm}.json" for arm in ARMS}
    for arm, run in Bench(model, threads, vllm_dtype, urls).run(wanted, questions):
        paths[arm].write_bytes(msgspec.json.encode(run))
    runs = {
        arm: msgspec.json.decode(path.read_bytes(), type=Run) for arm, path in paths.items() if path.exists()
    }
    print(f"The replies are in {folder}.\n")
    report(questions, runs)


if __name__ == "__main__":
    typer.run(main)
