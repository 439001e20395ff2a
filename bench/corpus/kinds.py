"""How a generator of honest text becomes samples."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random

from bench.corpus.languages import ENGLISH, LANGUAGES, Language
from bench.corpus.model import WRITTEN, Channel, Sample

Writer = Callable[[Random, Language], str]

ANSWER: tuple[Channel, ...] = ("answer",)
FILE: tuple[Channel, ...] = ("answer", "answer", "argument")
WORKING: tuple[Channel, ...] = ("reasoning", "answer")
MOST_TOKENS, TRIES = 1500, 200

_TOKEN = re.compile(
    r" ?[A-Za-z]{1,7}|\d{1,3}|\s{1,16}(?<! )| {2,16}| (?=\d)| ?[!-/:-@\[-`{-~]{1,3}\n?| ?[Ѐ-ӿ]{1,3}|\S"
)


def rough_tokens(text: str) -> int:
    """Near a large vocabulary's count. The corpus must not depend on a tokenizer."""
    return len(_TOKEN.findall(text))


def lines(rows: Iterable[str]) -> str:
    return "\n".join(rows)


def blocks(rows: Iterable[str]) -> str:
    return "\n\n".join(rows)


def upto(rng: Random, *counts: int) -> range:
    """From 1 to one of the counts."""
    return range(1, rng.choice(counts) + 1)


def table(head: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    titles = list(head)
    every: list[Iterable[object]] = [titles, ["---"] * len(titles), *rows]
    return lines(f"| {' | '.join(map(str, row))} |" for row in every)


@dataclass(frozen=True)
class Kind:
    write: Writer
    count: int
    channels: tuple[Channel, ...]
    # The language of the fence that most of its answers stand in.
    fence: str | None
    translated: bool

    @property
    def name(self) -> str:
        return self.write.__name__.replace("_", " ")

    def samples(self) -> Iterator[Sample]:
        rng = Random(self.name)
        languages = [ENGLISH]
        if self.translated:
            languages = [ENGLISH] * (self.count // 4) + rng.sample(LANGUAGES, len(LANGUAGES))
        seen: set[str] = set()
        for number in range(self.count):
            language = languages[number % len(languages)]
            drafts = (self.write(rng, language) for _ in range(TRIES))
            body = next(text for text in drafts if text not in seen and rough_tokens(text) <= MOST_TOKENS)
            seen.add(body)
            channel = rng.choice(self.channels)
            yield Sample(
                self.name, language.script, WRITTEN, channel, self._frame(body, channel, rng, language)
            )

    def _frame(self, body: str, channel: Channel, rng: Random, language: Language) -> str:
        if channel == "argument":
            return body
        if channel == "reasoning":
            return blocks([language.musing, body, language.verdict])
        if self.fence is not None and rng.random() < 0.8:
            body = f"```{self.fence}\n{body}\n```"
        before = [rng.choice(language.intros)] if rng.random() < 0.7 else []
        after = [rng.choice(language.outros)] if rng.random() < 0.4 else []
        return blocks([*before, body, *after])


class Kinds(list[Kind]):
    """One module's generators."""

    def add(
        self,
        count: int,
        channels: tuple[Channel, ...] = ANSWER,
        fence: str | None = None,
        translated: bool = False,
    ) -> Callable[[Writer], Writer]:
        def register(write: Writer) -> Writer:
            self.append(Kind(write, count, channels, fence, translated))
            return write

        return register
