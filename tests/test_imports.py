"""The tests share code with the benchmarks, the soak and the fuzzer only through the harness."""

import re

import pytest

from harness import ROOT

TOOLS = ("bench", "fuzz", "loadtest")


@pytest.mark.parametrize("package", [*TOOLS, "tests"])
def test_a_package_is_imported_only_by_itself_and_by_its_own_tests(package):
    importers = [
        file.relative_to(ROOT)
        for folder in (*TOOLS, "tests", "harness")
        for file in (ROOT / folder).rglob("*.py")
        if re.search(rf"(?m)^\s*(from|import) {package}\b", file.read_text())
    ]
    assert importers
    assert [file for file in importers if package not in file.parts[:2]] == []
