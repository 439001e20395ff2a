"""The two kinds of record, and the half that each belongs to."""

import hashlib
from dataclasses import dataclass
from typing import Literal

Split = Literal["tune", "test", "fresh"]
Channel = Literal["answer", "reasoning", "argument"]
LoopChannel = Literal["answer", "reasoning", "argument", "json"]

WRITTEN = "written"


@dataclass(frozen=True, slots=True)
class Sample:
    """Honest text that repeats itself. An argument's is a string value, not yet escaped."""

    kind: str
    script: str
    source: str
    channel: Channel
    text: str


@dataclass(frozen=True, slots=True)
class Loop:
    """`lead`, then `period` for ever.

    In an argument both are part of a string value, not yet escaped. In `json` they are raw JSON: the lead
    opens an object, and the period repeats inside a string or an array.
    """

    kind: str
    source: str
    channel: LoopChannel
    lead: str
    period: str


def half(kind: str) -> Split:
    """Fixed before any tuning. To rename a kind may move it, and spoil the held-out half."""
    return "test" if hashlib.sha256(kind.encode()).digest()[0] % 2 else "tune"
