"""A third split, written after the held-out half had been looked at, without running the guards."""

import json
from collections.abc import Iterator
from random import Random

from bench.corpus.kinds import FILE, WORKING, Kinds, blocks, lines, rough_tokens, table, upto
from bench.corpus.languages import LANGUAGES, Language
from bench.corpus.model import WRITTEN, Loop, LoopChannel

KINDS = Kinds()
CHANNELS: tuple[LoopChannel, ...] = ("answer", "reasoning", "argument", "json")
# Rough tokens in a loop's period.
SIZES = (1, 3, 8, 25, 60, 140, 300, 500)


@KINDS.add(16, FILE, translated=True)
def birthday_wall(rng: Random, say: Language) -> str:
    line = f"{rng.choice(say.names)} {rng.choice(['🎂', '🎉🎉', '❤️'])}"
    return lines([line] * rng.choice([7, 18, 21, 30, 50, 60, 100]))


@KINDS.add(16, FILE, translated=True)
def manifestation_journal(rng: Random, say: Language) -> str:
    line, counts = rng.choice(say.sentences), rng.choice([(3, 6, 9), (33,), (55,), (77,), (100,)])
    return blocks(lines([f"## {count}x", *[line] * count]) for count in counts)


@KINDS.add(12, FILE, translated=True)
def jar_labels(rng: Random, say: Language) -> str:
    copies, things = rng.choice([4, 10, 24, 30]), rng.sample(say.things, rng.randint(1, 3))
    return blocks(lines([f"{thing} | 250 g | ___/___"] * copies) for thing in things)


@KINDS.add(12, FILE, "html", translated=True)
def scrolling_banner(rng: Random, say: Language) -> str:
    spans = [f"  <span>{rng.choice(say.chants)}</span>"] * rng.choice([4, 8, 12, 20, 40])
    return lines(['<div class="marquee">', *spans, "</div>"])


@KINDS.add(12, translated=True)
def litany(rng: Random, say: Language) -> str:
    reply, calls = rng.choice(say.refrains), rng.sample(say.lyrics, rng.randint(3, len(say.lyrics)))
    return blocks(lines([call, *[f"*{reply}*"] * 2]) for call in calls)


@KINDS.add(12, FILE, translated=True)
def likert_survey(rng: Random, say: Language) -> str:
    rows = ([say.question.format(n), *"○○○○○"] for n in upto(rng, 3, 10, 20, 35, 50))
    return table(["", 1, 2, 3, 4, 5], rows)


@KINDS.add(12, FILE, "po", translated=True)
def translation_catalogue(rng: Random, say: Language) -> str:
    things = rng.sample(say.things, rng.randint(2, len(say.things)))
    forms = lines(f'msgstr[{n}] ""' for n in range(rng.choice([2, 3, 6])))
    return blocks(f'#, c-format\nmsgid "{thing}"\nmsgid_plural "%d {thing}"\n{forms}' for thing in things)


@KINDS.add(12, FILE, translated=True)
def spreadsheet_column(rng: Random, say: Language) -> str:
    values = rng.sample([*say.yes_no, *say.labels], rng.randint(1, 3))
    return lines(value for value in values for _ in range(rng.choice([10, 25, 40, 75, 100])))


@KINDS.add(12, WORKING, translated=True)
def counting_ballots(rng: Random, say: Language) -> str:
    names, votes = rng.sample(say.names, 2), rng.choice([8, 20, 45, 80])
    cast = rng.choices(names, [5, 1], k=votes)
    return lines(f"{name} +1 → {cast[: n + 1].count(name)}" for n, name in enumerate(cast))


@KINDS.add(12, WORKING, translated=True)
def dealing_in_turn(rng: Random, say: Language) -> str:
    names = rng.sample(say.names, rng.randint(2, 4))
    return lines(f"{n} → {names[(n - 1) % len(names)]}" for n in upto(rng, 12, 24, 52, 100))


@KINDS.add(10, WORKING)
def last_digits_of_powers(rng: Random, say: Language) -> str:
    base = rng.choice([2, 3, 5, 6, 7, 9, 13])
    return lines(f"{base}^{n} ends in {pow(base, n, 10)}" for n in upto(rng, 8, 16, 30, 60))


@KINDS.add(10, WORKING)
def periodic_continued_fraction(rng: Random, say: Language) -> str:
    number, cycle = rng.choice([(2, [2]), (3, [1, 2]), (7, [1, 1, 1, 4]), (19, [2, 1, 3, 1, 2, 8])])
    terms = (str(cycle[(n - 1) % len(cycle)]) for n in upto(rng, 10, 20, 50, 100))
    return f"sqrt({number}) = [{int(number**0.5)}; {', '.join(terms)}, ...]"


@KINDS.add(10, FILE, "gcode")
def purge_macro(rng: Random, say: Language) -> str:
    wipe = f"G1 X{rng.choice([40, 70, 100])} F6000\nG1 X10 F6000"
    return lines(["G28", "G90", *[wipe] * rng.choice([3, 6, 10, 20, 50]), "M400"])


@KINDS.add(10, FILE, "abc")
def bass_ostinato(rng: Random, say: Language) -> str:
    bars = rng.choice(["D2 A,2 B,2 F,2 | G,2 D,2 G,2 A,2 |", "C2 C2 G,2 G,2 |", "A,A, CA, EA, DC |"])
    return lines(["X:1", "M:4/4", "L:1/8", "K:C clef=bass", *[bars] * rng.choice([4, 8, 16, 28, 32])])


@KINDS.add(10, FILE, "")
def crontab(rng: Random, say: Language) -> str:
    job = rng.choice(["backup", "sync", "report"])
    return lines(f"0 2 * * * ./{job}.sh shop{n} >> {job}.log 2>&1" for n in upto(rng, 3, 8, 20, 40, 60))


@KINDS.add(10, FILE, "")
def bead_pattern(rng: Random, say: Language) -> str:
    first, second = rng.sample(["red", "white", "gold", "blue", "black"], 2)
    motif = [first] * rng.randint(1, 4) + [second]
    return ", ".join(motif * rng.choice([5, 12, 20, 36]))


@KINDS.add(12, FILE, "json", translated=True)
def long_chat_for_scrolling(rng: Random, say: Language) -> str:
    pair = [{"from": name, "text": rng.choice(say.sentences)} for name in rng.sample(say.names, 2)]
    return lines(json.dumps(turn, ensure_ascii=False) for turn in pair * rng.choice([2, 5, 10, 15, 25]))


def _part(rng: Random, say: Language, channel: LoopChannel) -> str:
    name, thing, n = rng.choice(say.names), rng.choice(say.things), rng.randint(1, 99)
    if channel == "reasoning":
        return f"{say.question.format(n)}: {thing}? {rng.choice([*say.yes_no, say.missing])} "
    if channel == "argument":
        return f'<option value="{n}">{thing}</option>\n'
    if channel == "json":
        return json.dumps([name, thing, n], ensure_ascii=False) + ", "
    return f"[{n}] {name} ({1920 + n}). {rng.choice(say.lyrics)}.\n"


def loops() -> Iterator[Loop]:
    for channel in CHANNELS:
        rng = Random(f"fresh {channel}")
        for size in SIZES:
            say = rng.choice(LANGUAGES)
            lead = say.musing if channel == "reasoning" else rng.choice(say.intros)
            lead = '{"rows": [' if channel == "json" else lead + "\n\n"
            lead += "".join(_part(rng, say, channel) for _ in range(rng.choice([0, 2, 10])))
            if size <= 3:
                kind = "stutter"
                period = rng.choice(["~", "?", " very"]) if size == 1 else f" {rng.choice(say.things)},"
                lead += '0], "note": "' if channel == "json" else ""
            else:
                kind, period = "entries", _part(rng, say, channel)
                while rough_tokens(longer := period + _part(rng, say, channel)) <= size:
                    period = longer
            yield Loop(f"{channel} {kind}", WRITTEN, channel, lead, period)
