"""The memory of a server's processes, and how much it grew."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import psutil


def sample(pid: int) -> dict[str, int]:
    """Bytes by process. File-backed pages are left out, since the kernel loads and drops them at will."""
    launcher = psutil.Process(pid)
    found = {"launcher": _own(launcher)}
    for child in launcher.children():
        if "shim" in child.cmdline():
            found["shim"] = _own(child)
        elif models := child.children():
            found["Triton"] = _own(child)
            found |= {_model_name(model): _own(model) for model in models}
            # The schema trial compilers: one process for each schema that was compiled concurrently.
            trials = [trial for model in models for trial in model.children()]
            found["largest schema trial"] = max(map(_own, trials), default=0)
            shared = [Path(each.path) for each in child.memory_maps() if each.path.startswith("/dev/shm/")]
            found["/dev/shm"] = sum(file.stat().st_blocks * 512 for file in shared)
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
