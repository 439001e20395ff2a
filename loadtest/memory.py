"""The memory of a server's processes, and how much it grew."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import psutil

PROCESSES = ("launcher", "Triton", "decoder", "postprocess", "shim")


def parts(pid: int) -> dict[str, psutil.Process]:
    """The processes of the server whose launcher is `pid`."""
    found = {"launcher": psutil.Process(pid)}
    for child in found["launcher"].children():
        if "shim" in child.cmdline():
            found["shim"] = child
        elif models := child.children():
            found |= {"Triton": child} | {_model_name(model): model for model in models}
    return found


def sample(pid: int) -> dict[str, int] | None:
    """Bytes by process, unless Triton is being started again.

    File-backed pages are left out, since the kernel loads and drops them at will.
    """
    try:
        processes = parts(pid)
        found = {name: _own(processes[name]) for name in PROCESSES}
        found["shim"] += sum(map(_own, processes["shim"].children()))
        # The schema trial compilers: one process for each schema that was compiled concurrently.
        found["largest schema trial"] = max(map(_own, processes["decoder"].children()), default=0)
        files = {Path(each.path) for each in processes["Triton"].open_files()}
        found["/dev/shm"] = sum(
            file.stat().st_blocks * 512 for file in files if file.is_relative_to("/dev/shm")
        )
    except (KeyError, StopIteration, OSError, psutil.Error):
        return None
    return found


def growth(sizes: Sequence[int]) -> float:
    """Growth over evenly spaced samples, from the medians of the first and last fifth to ignore spikes."""
    fifth = max(len(sizes) // 5, 1)
    rise = statistics.median(sizes[-fifth:]) - statistics.median(sizes[:fifth])
    # Scale up to the whole range, since the two medians lie inside its ends.
    return rise * (len(sizes) - 1) / max(len(sizes) - fifth, 1)


def _own(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _model_name(process: psutil.Process) -> str:
    return next(Path(word).parents[1].name for word in process.cmdline() if word.endswith("model.py"))
