"""`make fuzz`. Flags that are not listed here go to libFuzzer."""

import argparse
import os
import sys
import time
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["weir_postprocess", "weir_protocol"]):
    from fuzz.cases import seeds
    from fuzz.invariants import check


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for the corpus and faults")
    parser.add_argument("--replay", type=Path, help="check one saved input")
    arguments, flags = parser.parse_known_args()
    if arguments.replay:
        check(arguments.replay.read_bytes())
        return
    corpus = arguments.folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(300)):
        (corpus / f"seed-{number}").write_bytes(seed)
    runs, start = 0, time.process_time()

    def run(data: bytes) -> None:
        nonlocal runs
        check(data)
        runs += 1
        # libFuzzer's own limit is wall time, of which a busy machine gives only a share.
        if (spent := time.process_time() - start) >= arguments.seconds:
            print(f"No fault in {runs} inputs and {spent:.0f} s of CPU time.", flush=True)
            # libFuzzer takes any other exit for a crash.
            os._exit(0)

    defaults = ["-max_len=48", "-len_control=0", "-timeout=60", f"-artifact_prefix={arguments.folder}/"]
    atheris.Setup([sys.argv[0], *defaults, *flags, str(corpus)], run)
    atheris.Fuzz()


main()
