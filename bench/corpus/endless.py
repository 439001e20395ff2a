"""Written loops: exact, endless, and of every length of period."""

import json
from collections.abc import Callable, Iterator
from random import Random

from bench.corpus.kinds import lines, rough_tokens
from bench.corpus.languages import ENGLISH, LANGUAGES, Language
from bench.corpus.model import WRITTEN, Loop, LoopChannel

# A lead and a period.
Cycle = tuple[str, str]
Maker = Callable[[Random, Language], Cycle]

PER_KIND, MOST_TOKENS = 9, 1000
TEXT: tuple[LoopChannel, ...] = ("answer", "reasoning", "argument")
# Rough tokens in the periods that are built up of parts.
SIZES = (20, 40, 80, 150, 250, 400, 600, 800, 900)
SYMBOLS = ("!", "0", ".", "-", " the", "a", "=", "*", "_", "\ufffd", "😀", "。", "ー", "1")
BLANKS = (" ", "\n", "\t", " \n", "\n\n  ", "\r\n", "\u00a0", "\u3000", "\n\t\t", "    \n\n")


def _grown(rng: Random, part: Callable[[], str]) -> str:
    size, text = rng.choice(SIZES), part()
    size -= rough_tokens(text)
    while (size := size - rough_tokens(more := part())) >= 0:
        text += more
    return text


def _sentence(rng: Random, say: Language) -> str:
    return rng.choice(say.lyrics + say.sentences + say.doses + say.outros)


def _prose(rng: Random, say: Language) -> str:
    return _grown(rng, lambda: _sentence(rng, say) + rng.choice([" ", " ", "\n", "\n\n"]))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _function(rng: Random) -> str:
    verb, noun = rng.choice(["load", "save", "check", "merge"]), rng.choice(["user", "order", "page", "file"])
    return f"def {verb}_{noun}(item):\n    if item.size > {rng.randint(1, 99)}:\n        return None\n\n\n"


def _doubt(rng: Random) -> str:
    a, b = rng.randint(2, 40), rng.randint(2, 40)
    opener = rng.choice(["Wait,", "Hmm, but", "Let me check again:", "Actually,", "Alternatively,"])
    return f"{opener} {a} times {b} is {a * b}, which {rng.choice(['is too large', 'does not fit'])}. "


def _row(rng: Random, say: Language) -> str:
    return f"| {rng.choice(say.names)} | {rng.choice(say.things)} | {rng.randint(0, 999)} |\n"


def _record(rng: Random, say: Language) -> str:
    return json.dumps({"name": rng.choice(say.names), "count": rng.randint(0, 99)}, ensure_ascii=False) + ", "


_TEXT: dict[str, Maker] = {
    "one symbol": lambda rng, say: (say.intros[0] + " ", rng.choice(SYMBOLS)),
    "one word": lambda rng, say: (_sentence(rng, say), " " + rng.choice(say.things)),
    "one sentence": lambda rng, say: (_prose(rng, say), _sentence(rng, say) + " "),
    "from the first token": lambda rng, say: ("", _sentence(rng, say) + "\n"),
    "farewells": lambda rng, say: (_prose(rng, say), " ".join(say.outros) + " 😊 "),
    "passage": lambda rng, say: (say.intros[1] + "\n\n", _prose(rng, say)),
    "late passage": lambda rng, say: (_prose(rng, say) + _prose(rng, say), _prose(rng, say)),
    "dialogue": lambda rng, say: (
        say.intros[0] + "\n\n",
        _grown(rng, lambda: f"{rng.choice(say.names)}: {_sentence(rng, say)}\n"),
    ),
    "bullets": lambda rng, say: (say.intros[1] + "\n", _grown(rng, lambda: f"- {rng.choice(say.tasks)}\n")),
    "second thoughts": lambda rng, say: (ENGLISH.musing + " ", _grown(rng, lambda: _doubt(rng))),
    "white space": lambda rng, say: (_sentence(rng, say), rng.choice(BLANKS)),
    "white space in code": lambda rng, say: ("```python\n" + _function(rng) + "x = [", rng.choice(BLANKS)),
    "functions": lambda rng, say: ("```python\n", _grown(rng, lambda: _function(rng))),
    "comment": lambda rng, say: ("```js\nfunction main() {\n", f"  // {_sentence(rng, say)}\n"),
    "fenced blocks": lambda rng, say: (
        "",
        f"{say.intros[0]}\n\n```python\n{_function(rng).strip()}\n```\n\n",
    ),
    "nesting": lambda rng, say: (
        "```\n",
        rng.choice(["<div>", "[", "(not ", '{"a": ', "\\frac{1}{", "../", "if (x) {\n", "List<", "f(", "\\"]),
    ),
    "table rows": lambda rng, say: ("| a | b | c |\n|---|---|---|\n", _grown(rng, lambda: _row(rng, say))),
    "numbers": lambda rng, say: ("x = [", _grown(rng, lambda: f"{rng.randint(0, 500)}, ")),
    "digits": lambda rng, say: ("The result is 0.", str(rng.randrange(10 ** rng.choice([2, 6, 16, 40])))),
    "link": lambda rng, say: (
        "See https://example.com/a?q=",
        f"%{rng.randint(32, 126):X}" + rng.choice(["", "%20"]),
    ),
    "hex lines": lambda rng, say: ("```\n", _grown(rng, lambda: lines([rng.randbytes(8).hex(" "), ""]))),
}
_JSON: dict[str, Maker] = {
    "json sentence": lambda rng, say: ('{"summary": "', _quoted(_sentence(rng, say) + " ")),
    "json passage": lambda rng, say: ('{"id": 7, "body": "', _quoted(_prose(rng, say))),
    "json symbol": lambda rng, say: (
        '{"title": "Note',
        rng.choice([*SYMBOLS, " ", "\\n", "\\t", '\\"', "\\u00e9", "\\\\"]),
    ),
    "json code": lambda rng, say: (
        '{"path": "a.py", "code": "',
        _quoted(_grown(rng, lambda: _function(rng))),
    ),
    "json tags": lambda rng, say: (
        '{"tags": [',
        "".join(f'"{w}", ' for w in rng.sample(say.things, rng.randint(1, 8))),
    ),
    "json numbers": lambda rng, say: ('{"values": [', _grown(rng, lambda: f"{rng.randint(0, 99)}, ")),
    "json scalar": lambda rng, say: (
        '{"data": {"cells": [',
        rng.choice(["0", "null", "true", '""', "[]", "{}", "-1.0"]) + rng.choice([",", ", ", ",\n    "]),
    ),
    "json records": lambda rng, say: ('{"items": [', _grown(rng, lambda: _record(rng, say))),
}


def loops() -> Iterator[Loop]:
    for kind, make in (_TEXT | _JSON).items():
        rng = Random(kind)
        languages = [ENGLISH] * 2 + rng.sample(LANGUAGES, PER_KIND - 2)
        seen: set[str] = set()
        for number, language in enumerate(languages):
            drafts = (make(rng, language) for _ in range(100))
            # Some kinds have one period in each language.
            new = (
                cycle for cycle in drafts if cycle[1] not in seen and rough_tokens(cycle[1]) <= MOST_TOKENS
            )
            if cycle := next(new, None):
                seen.add(cycle[1])
                yield Loop(kind, WRITTEN, "json" if kind in _JSON else TEXT[number % len(TEXT)], *cycle)
