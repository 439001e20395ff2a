"""The last release: its commit, what was recorded from it, and how to run its code."""

import subprocess
import sysconfig
import tomllib
import venv
from pathlib import Path

COMMIT = "b2c27c6"

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SNAPSHOT = HERE / "surface.json"


def unpack(folder):
    """Write the release's files to `folder`, and return a Python that has them and today's dependencies."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this clone needs the commit {COMMIT}: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    # A venv, since the Python inside Triton ignores PYTHONPATH.
    venv.create(folder / ".venv", symlinks=True)
    [site] = folder.glob(".venv/lib/*/site-packages")
    paths = [*((folder / package).parent for package in packages), sysconfig.get_path("purelib")]
    (site / "released.pth").write_text("".join(f"{path}\n" for path in paths))
    return folder / ".venv" / "bin" / "python"
