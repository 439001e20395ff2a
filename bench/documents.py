"""Excerpts of real documents, from the files that came with this Python and its packages."""

import hashlib
import itertools
import random
import re
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from weir_decoder.vocabulary import Vocabulary

TOKENS, LEAST_TOKENS = 1000, 800
# The most documents of each kind, and of one file.
QUOTAS = {"source": 450, "readme": 400, "licence": 150, "table": 100, "json": 150}
PER_FILE = 8

_TABLE = re.compile(r"(?:^[ \t]*[|+].*[|+][ \t]*\n){4,}", re.MULTILINE)


def _read(paths: Iterator[Path]) -> list[str]:
    return [path.read_text("utf-8", errors="replace") for path in sorted(paths) if path.is_file()]


def sources() -> dict[str, list[str]]:
    """Texts that came with this Python and its installed packages."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    readmes = [
        found.metadata.json.get("description", "")
        for found in sorted(metadata.distributions(), key=lambda found: found.name)
    ]
    prose = [text for text in readmes if isinstance(text, str)] + _read(packages.rglob("*.md"))
    tables = [table for text in prose for table in _TABLE.findall(text)]
    return {
        "source": _read(itertools.chain(library.glob("*.py"), library.glob("[!st]*/*.py"))),
        "readme": prose,
        "licence": _read(packages.rglob("*LICEN[CS]E*")),
        # Most tables are short, so they go several to a document.
        "table": ["\n".join(tables[at : at + 8]) for at in range(0, len(tables), 8)]
        + _read(packages.rglob("*.csv")),
        "json": _read(packages.rglob("*.json")),
    }


def excerpts(text: str, vocabulary: Vocabulary) -> Iterator[str]:
    """Runs of whole lines from the text's start, each of about TOKENS tokens."""
    tokens = vocabulary.encode(text[: 8 * TOKENS * PER_FILE])
    for _ in range(PER_FILE):
        lengths = range(min(TOKENS, len(tokens)), LEAST_TOKENS, -1)
        if not lengths:
            return
        length = next((n for n in lengths if vocabulary.texts[tokens[n - 1]].endswith(b"\n")), lengths[0])
        yield b"".join(vocabulary.texts[token] for token in tokens[:length]).decode(errors="ignore")
        tokens = tokens[length:]


def documents(vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    """A seeded sample of each kind. Only duplicates and short texts are left out."""
    seen = set()
    for kind, texts in sources().items():
        random.Random(0).shuffle(texts)
        taken = 0
        for excerpt in (excerpt for text in texts for excerpt in excerpts(text, vocabulary)):
            if (digest := hashlib.sha256(excerpt.encode()).digest()) in seen:
                continue
            seen.add(digest)
            yield kind, f"````python\n{excerpt}\n````" if kind == "source" else excerpt
            if (taken := taken + 1) == QUOTAS[kind]:
                break
