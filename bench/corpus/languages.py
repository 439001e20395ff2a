"""The phrases that the generators draw on, in each language."""

import tomllib
from pathlib import Path

import msgspec

Phrases = tuple[str, ...]


class Language(msgspec.Struct, frozen=True):
    script: str
    # What stands around an answer, and around reasoning.
    intros: Phrases
    outros: Phrases
    musing: str
    verdict: str
    # These two take a number.
    day: str
    question: str
    chorus: str
    weekdays: Phrases
    names: Phrases
    things: Phrases
    sentences: Phrases
    doses: Phrases
    tasks: Phrases
    lyrics: Phrases
    refrains: Phrases
    chants: Phrases
    labels: Phrases
    yes_no: Phrases
    missing: str


def _read(table: dict[str, str]) -> Language:
    fields = {name: text.split("|") if "|" in text else text for name, text in table.items()}
    return msgspec.convert(fields, Language)


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
LANGUAGES = tuple(map(_read, _TABLES.values()))
ENGLISH = LANGUAGES[0]
