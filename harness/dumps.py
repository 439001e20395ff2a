"""Reads a dump in which every line must be a record."""

from collections.abc import Iterator
from pathlib import Path

from weir_protocol.dump import DumpRecord, read_numbered
from weir_protocol.errors import WeirError


def read_records(path: Path) -> Iterator[DumpRecord]:
    def refuse(error: WeirError) -> None:
        raise error

    return (record for _, record in read_numbered(path, refuse))
