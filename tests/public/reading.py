"""Finds the names that the docs show."""

import re
from importlib.util import find_spec


def shown(root):
    """By kind, for the README and docs/ of the checkout `root`."""
    pages = {page.name: page.read_text() for page in (root / "README.md", *root.glob("docs/*.md"))}
    text = "\n".join(pages.values())
    found = {
        "imports": _imports(text),
        "commands": _commands(text),
        "settings": [
            *_first_cells(pages["settings.md"]),
            *re.findall(r"--set ([a-z_]+)=", text),
            *(name.lower() for name in re.findall(r"\bWEIR_([A-Z_]+)=", text)),
        ],
        "routes": [
            f"{method} {path}"
            for method, paths in re.findall(r"(?m)^\| `(GET|POST) (.*?) \|", text)
            for path in re.findall(r"/[^`]*", paths)
        ],
        "fields": _first_cells(_table(pages["api.md"], "field")),
        "inputs": _first_cells(_table(pages["triton.md"], "input")),
        "outputs": _first_cells(_table(pages["triton.md"], "output")),
        # The packages' names begin as the metrics' do.
        "metrics": [
            name + labels
            for name, labels in re.findall(r"`(weir_\w+)(\{[\w, ]+\})?`", text)
            if not find_spec(name)
        ],
        "interventions": _first_cells(_table(text, "`name` | what happened")),
    }
    return {kind: sorted(set(names) - {"name"}) for kind, names in found.items()}


def _imports(text):
    yield from re.findall(r"\bweir(?:_[a-z]+)?(?:\.[a-z_]+)*\.[A-Z]\w+", text)
    for module, names in re.findall(r"(?m)^from (weir[\w.]*) import (.+)", text):
        yield from (f"{module}.{name}" for name in names.split(", "))


def _commands(text):
    for command, rest in re.findall(r"(?m)(?:`|^ *|bin/|=\S+ )weir ([a-z]+)([^`#>|\n]*)", text):
        yield command
        yield from (f"{command} {flag}" for flag in re.findall(r" (--[a-z-]+)", rest))


def _table(page, heading):
    return "".join(re.findall(rf"(?m)^\| {re.escape(heading)} \|.*\n((?:\|.*\n)+)", page))


def _first_cells(text):
    return [name for cell in re.findall(r"(?m)^\| (`.*?) \|", text) for name in re.findall(r"`(\w+)`", cell)]
