"""The memory of a server's processes, and how much it grew."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import psutil

PROCESSES = ("launcher", "Triton", "decoder", "postprocess", "shim")
PARTS = (*PROCESSES, "helpers", "workers", "/dev/shm")


def parts(pid: int) -> dict[str, psutil.Process]:
    """The processes of the server whose launcher is `pid`."""
    found = {"launcher": psutil.Process(pid)}
    for child in found["launcher"].children():
        if "shim" in child.cmdline():
            found["shim"] = child
        elif models := child.children():
            found |= {"Triton": child} | {_model_name(model): model for model in models}
    return found


def workers(decoder: psutil.Process) -> list[psutil.Process]:
    """One of the decoder's children forks them."""
    return [worker for child in decoder.children() for worker in child.children()]


def sample(pid: int) -> dict[str, int] | None:
    """Bytes by process, unless Triton is being started again.

    File-backed pages are left out, since the kernel loads and drops them at will.
    """
    try:
        processes = parts(pid)
        found = {name: _own(processes[name]) for name in PROCESSES}
        found["shim"] += sum(map(_own, processes["shim"].children()))
        # The models' watchdogs, and the workers' fork server.
        found["helpers"] = sum(
            _own(each) for name in ("decoder", "postprocess") for each in processes[name].children()
        )
        found["workers"] = sum(map(_unshared, workers(processes["decoder"])))
        files = {Path(each.path) for each in processes["Triton"].open_files()}
        found["/dev/shm"] = sum(
            file.stat().st_blocks * 512 for file in files if file.is_relative_to("/dev/shm")
        )
    except (KeyError, StopIteration, OSError, psutil.Error):
        return None
    return found


def growth(sizes: Sequence[int], part: str) -> float:
    """Growth over evenly spaced samples, from the medians of the first and last fifth to ignore spikes."""
    # Workers are often in the midst of a large job, and what they leak raises their floor.
    level = min if part == "workers" else statistics.median
    fifth = max(len(sizes) // 5, 1)
    rise = level(sizes[-fifth:]) - level(sizes[:fifth])
    # Scale up to the whole range, since the two medians lie inside its ends.
    return rise * (len(sizes) - 1) / max(len(sizes) - fifth, 1)


def _own(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _unshared(worker: psutil.Process) -> int:
    """Most of its pages are the fork server's. It may end at any moment."""
    try:
        return int(worker.memory_full_info().uss)
    except psutil.Error:
        return 0


def _model_name(process: psutil.Process) -> str:
    return next(Path(word).parents[1].name for word in process.cmdline() if word.endswith("model.py"))
