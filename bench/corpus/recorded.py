"""What the test models wrote live. Each prompt is a kind of its own."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from bench.corpus.model import Loop, Sample

FOLDER = Path(__file__).parent


class RecordedReply(msgspec.Struct, frozen=True, omit_defaults=True):
    """It ended in the model's own EOS, and is model-labelled as honest, which need not mean right."""

    model: str
    prompt: str
    answer: str
    # The start of the answer, where the model was given one to go on from.
    begun: str = ""


class RecordedLoop(msgspec.Struct, frozen=True):
    """Greedy output that was still repeating exactly when it was cut off."""

    model: str
    prompt: str
    lead: str
    period: str


def script_of(text: str) -> str:
    """The script of most of the letters."""
    names = Counter(unicodedata.name(letter).split()[0] for letter in text if letter.isalpha())
    if names["HIRAGANA"] or names["KATAKANA"]:
        return "Japanese"
    name = max(names, key=names.__getitem__, default="LATIN")
    return {"CJK": "Chinese", "HANGUL": "Korean"}.get(name, name.title())


def samples() -> Iterator[Sample]:
    lines = (FOLDER / "live_honest.jsonl").read_bytes()
    for reply in msgspec.json.Decoder(RecordedReply).decode_lines(lines):
        yield Sample(f"live: {reply.prompt}", script_of(reply.answer), reply.model, "answer", reply.answer)


def loops() -> Iterator[Loop]:
    lines = (FOLDER / "live_loops.jsonl").read_bytes()
    for loop in msgspec.json.Decoder(RecordedLoop).decode_lines(lines):
        yield Loop(f"live: {loop.prompt}", loop.model, "answer", loop.lead, loop.period)
