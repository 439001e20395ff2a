"""The folders that a server writes to: caches of compiled kernels, and shared memory."""

import logging
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from weir_protocol.settings.limits import LimitSettings

log = logging.getLogger("weir")

# Triton passes every tensor to and from a model's process through this folder, and never gives space back.
_SHARED_MEMORY = "/dev/shm"
_BODIES_IN_SHARED_MEMORY = 32


def find_kernel_caches() -> None:
    """Where the usual places are read-only, have compiled kernels kept in the temporary folder.

    Call it before numba or the Triton language is imported. Both refuse to compile without a cache.
    """
    home = Path(os.path.expanduser("~"))
    usual = {
        "NUMBA_CACHE_DIR": [Path(__file__).parent, Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")],
        "TRITON_CACHE_DIR": [Path(os.environ.get("TRITON_HOME") or home, ".triton")],
    }
    for variable, places in usual.items():
        if not os.environ.get(variable) and not any(map(_writable, places)):
            os.environ[variable] = str(_private_folder() / variable.partition("_")[0].lower())


def check_shared_memory(limits: LimitSettings) -> None:
    needed, free = _BODIES_IN_SHARED_MEMORY * limits.max_body_bytes, shutil.disk_usage(_SHARED_MEMORY).free
    if free < needed:
        log.warning(
            "%s has %d MB free, and large requests need %d MB there or are refused; give a container "
            "--shm-size=1g, or lower max_body_bytes",
            *(_SHARED_MEMORY, free >> 20, needed >> 20),
        )


def _writable(folder: Path) -> bool:
    """Whether it can be written, or made."""
    return os.access(next(filter(os.path.exists, (folder, *folder.absolute().parents))), os.W_OK)


def _private_folder() -> Path:
    """The same at each start, unless another user could have written to it: a cache is code."""
    folder = Path(tempfile.gettempdir(), f"weir-kernels-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    private = found.st_uid == os.getuid() and found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700
    return folder if private else Path(tempfile.mkdtemp(prefix="weir-kernels-"))
