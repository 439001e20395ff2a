import os
import stat

import pytest

from weir_postprocess.service.dump import Dump
from weir_postprocess.service.dump_file import DumpFile
from weir_protocol.errors import WeirError


def readable_by_all(path):
    path.touch()
    path.chmod(0o644)
    return path


def test_a_file_that_was_there_before_or_that_rotation_made_becomes_private(tmp_path):
    path = readable_by_all(tmp_path / "dump.jsonl")
    file = DumpFile(str(path))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.rename(tmp_path / "dump.1")
    readable_by_all(path)
    file.open()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_file_that_cannot_be_made_private_is_refused_and_a_device_is_left_alone(tmp_path, monkeypatch):
    def not_the_owner(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "fchmod", not_the_owner)
    DumpFile(os.devnull)
    with pytest.raises(WeirError, match="other users can read it"):
        Dump(str(readable_by_all(tmp_path / "dump.jsonl")))
