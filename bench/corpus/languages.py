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


class Musings(msgspec.Struct, frozen=True):
    doubts: Phrases
    claims: Phrases
    objections: Phrases
    conclusions: Phrases
    stalls: Phrases
    trial: str
    search: str


def _tables(file: str) -> dict[str, dict[str, object]]:
    tables = tomllib.loads(Path(__file__).with_name(file).read_text("utf-8"))
    return {
        code: {name: text.split("|") if "|" in text else text for name, text in table.items()}
        for code, table in tables.items()
    }


BY_CODE = msgspec.convert(_tables("languages.toml"), dict[str, Language])
LANGUAGES = tuple(BY_CODE.values())
ENGLISH = LANGUAGES[0]
MUSINGS = msgspec.convert(_tables("musings.toml"), dict[str, Musings])
