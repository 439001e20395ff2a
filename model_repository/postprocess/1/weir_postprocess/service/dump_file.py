"""The dump's file, which may be rotated, emptied or left with a torn line, or be a pipe."""

import errno
import os
import stat
from contextlib import suppress

_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT


class DumpFile:
    """Any call but the constructor may block."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._number = self._size = 0
        try:
            self._reopen(os.O_NONBLOCK)
        except OSError as error:
            # A pipe's reader may come later.
            if error.errno != errno.ENXIO:
                raise

    def open(self) -> int:
        """Call it before each `append`. The number changes whenever earlier lines may be gone."""
        if not self._unchanged():
            self._reopen()
        return self._number

    def append(self, line: bytes) -> None:
        assert self._descriptor is not None
        rest = memoryview(b"\n" * self._ends_in_a_torn_line() + line + b"\n")
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
            self._size = os.fstat(self._descriptor).st_size
        except OSError:
            self._close()
            raise

    def _unchanged(self) -> bool:
        with suppress(FileNotFoundError):
            if self._descriptor is not None:
                named, held = os.stat(self._path), os.fstat(self._descriptor)
                emptied = stat.S_ISREG(held.st_mode) and held.st_size < self._size
                return os.path.samestat(named, held) and not emptied
        return False

    def _reopen(self, flags: int = 0) -> None:
        self._close()
        self._descriptor = os.open(self._path, _FLAGS | flags, 0o600)
        try:
            _make_private(self._descriptor)
        except OSError as error:
            self._close()
            raise OSError(error.errno, "other users can read it, and its mode cannot be changed") from None
        os.set_blocking(self._descriptor, True)
        self._number, self._size = self._number + 1, 0

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _ends_in_a_torn_line(self) -> bool:
        """After a crash or a full disk. The next record must not be lost with it."""
        if not (os.path.isfile(self._path) and os.access(self._path, os.R_OK)):
            return False
        with open(self._path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            return file.read(1) not in (b"", b"\n")


def _make_private(descriptor: int) -> None:
    """It holds users' text, so only its owner reads it, whoever made it. A device is not ours to change."""
    mode = os.fstat(descriptor).st_mode
    if mode & (stat.S_IRGRP | stat.S_IROTH) and (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
        os.fchmod(descriptor, mode & stat.S_IRWXU)
