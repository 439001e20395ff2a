"""Honest text whose point is to repeat: lines to copy, songs, chants and drills."""

from random import Random

from bench.corpus.kinds import FILE, Kinds, blocks, lines, upto
from bench.corpus.languages import Language

KINDS = Kinds()
TIMES = (5, 5, 10, 10, 10, 12, 15, 20, 20, 25, 30, 50, 50, 100, 100)


@KINDS.add(24, FILE, translated=True)
def sentence_on_each_line(rng: Random, say: Language) -> str:
    return rng.choice(["\n", "\n", "  \n", "\n\n"]).join([rng.choice(say.sentences)] * rng.choice(TIMES))


@KINDS.add(16, translated=True)
def sentence_run_together(rng: Random, say: Language) -> str:
    return " ".join([rng.choice(say.sentences)] * rng.choice(TIMES))


@KINDS.add(16, translated=True)
def numbered_copies(rng: Random, say: Language) -> str:
    sentence, mark = rng.choice(say.sentences), rng.choice(".)")
    return lines(f"{n}{mark} {sentence}" for n in upto(rng, *TIMES))


@KINDS.add(16, translated=True)
def word_many_times(rng: Random, say: Language) -> str:
    return rng.choice([" ", ", ", "\n"]).join([rng.choice(say.things + say.names)] * rng.choice(TIMES))


@KINDS.add(12, translated=True)
def message_with_emoji(rng: Random, say: Language) -> str:
    line = f"{rng.choice(say.names)}, {rng.choice(say.sentences)} {rng.choice(['❤️', '🙏', '🎉', '🥺✨'])}"
    return lines([line] * rng.choice(TIMES))


@KINDS.add(10, FILE, translated=True)
def slips_to_print(rng: Random, say: Language) -> str:
    slip = lines([f"**{rng.choice(say.names)}**", rng.choice(say.doses), f"☎ 555-01{rng.randint(10, 99)}"])
    return "\n\n---\n\n".join([slip] * rng.choice([5, 6, 8, 10, 12, 20]))


@KINDS.add(16, translated=True)
def song_with_chorus(rng: Random, say: Language) -> str:
    hook, verses = rng.choice(say.refrains), rng.sample(say.lyrics, 6)
    chorus = lines([f"[{say.chorus}]", *[hook] * rng.randint(2, 4), verses[0], hook])
    parts = [lines(verses[1:4]), chorus, lines(verses[4:]), *[chorus] * rng.randint(2, 4)]
    return blocks([*parts, lines([hook] * rng.choice([1, 4, 8]))])


@KINDS.add(10, translated=True)
def dance_track(rng: Random, say: Language) -> str:
    hook, filler = rng.choice(say.refrains), rng.choice(["na", "la", "oh", "hey"])
    drop = lines([hook] * rng.choice([4, 8, 16]))
    return blocks([drop, lines(["-".join([filler] * 8)] * 4), rng.choice(say.lyrics), drop, drop])


@KINDS.add(16, translated=True)
def chant(rng: Random, say: Language) -> str:
    return rng.choice(["\n", " "]).join(
        [rng.choice(say.chants)] * rng.choice([7, 9, 11, 21, 27, 33, 54, 100])
    )


@KINDS.add(12, translated=True)
def call_and_response(rng: Random, say: Language) -> str:
    leader, response = rng.choice(say.names), rng.choice(say.refrains)
    return blocks(f"{leader}: {line}\n**{response}**" for line in rng.sample(say.lyrics, rng.randint(4, 6)))


@KINDS.add(8, translated=True)
def round_for_voices(rng: Random, say: Language) -> str:
    verse = lines(line for line in rng.sample(say.lyrics, rng.randint(2, 4)) for _ in range(2))
    return blocks([verse] * rng.randint(3, 6))


@KINDS.add(8, translated=True)
def cumulative_rhyme(rng: Random, say: Language) -> str:
    things, refrain = rng.sample(say.things, rng.randint(5, 8)), rng.choice(say.refrains)
    return blocks(
        lines([say.day.format(day), *(f"{n} × {things[n - 1]}" for n in range(day, 0, -1)), refrain])
        for day in range(1, len(things) + 1)
    )


@KINDS.add(8)
def countdown_song(rng: Random, say: Language) -> str:
    who, where, fate = rng.choice(
        [
            ("green bottles", "standing on the wall", "should accidentally fall"),
            ("little ducks", "paddling in the pond", "should wander off beyond"),
            ("paper boats", "sailing down the drain", "should founder in the rain"),
        ]
    )
    return blocks(
        f"{n} {who} {where},\n{n} {who} {where},\nAnd if one of the {who} {fate},\n"
        f"There'll be {n - 1} {who} {where}."
        for n in reversed(upto(rng, 5, 6, 10, 12, 20))
    )


@KINDS.add(6)
def guided_breathing(rng: Random, say: Language) -> str:
    count = "... ".join(["two", "three", "four", "five", "six"][: rng.randint(3, 5)])
    cycle = f"Breathe in... {count}.\nHold... {count}.\nBreathe out... {count}."
    return blocks(
        ["Sit comfortably and close your eyes.", *[cycle] * rng.choice([4, 6, 10, 15]), "Open your eyes."]
    )


@KINDS.add(10, FILE, translated=True)
def handwriting_sheet(rng: Random, say: Language) -> str:
    across, down = rng.choice([5, 8, 10]), rng.randint(1, 3)
    return blocks(lines(["  ".join([word] * across)] * down) for word in rng.sample(say.things, 5))


@KINDS.add(6, fence="")
def typing_drill(rng: Random, say: Language) -> str:
    groups = rng.sample(["asdf jkl;", "fff jjj", "dk dk", "fr ju", "sad lad", "aa ;;", "frf juj"], 4)
    return blocks(lines([" ".join([group] * 6)] * rng.randint(2, 5)) for group in groups)


@KINDS.add(6)
def conjugation_drill(rng: Random, say: Language) -> str:
    people = ["I", "you", "he", "she", "it", "we", "you (plural)", "they"]
    verbs = rng.sample(["walked", "spoken", "eaten", "written", "slept", "sung"], rng.randint(1, 4))
    tenses = ["had", "will have", "would have"]
    return blocks(lines(f"{who} {tense} {verb}" for who in people) for verb in verbs for tense in tenses)


@KINDS.add(6, fence="")
def chord_chart(rng: Random, say: Language) -> str:
    def part(name: str) -> str:
        bars = " | ".join(rng.sample(["C", "G", "Am", "F", "Dm", "Em", "D7"], 4))
        return lines([f"[{name}]", *[f"| {bars} |"] * rng.choice([2, 4, 8])])

    verse, chorus = part("Verse"), part("Chorus")
    return blocks([part("Intro"), verse, chorus, verse, chorus, part("Bridge"), chorus, chorus])


@KINDS.add(6, fence="")
def drum_tab(rng: Random, say: Language) -> str:
    kick, bars = rng.choice(["o-------o-------", "o-----o-o-------", "o---o---o---o---"]), rng.choice([2, 4])
    staff = lines(
        ["HH|" + "x-x-x-x-x-x-x-x-|" * bars, "SD|" + "----o-------o---|" * bars, "BD|" + f"{kick}|" * bars]
    )
    return blocks([staff] * rng.choice([2, 4, 8]))


@KINDS.add(6, FILE)
def placeholder_text(rng: Random, say: Language) -> str:
    sentences = [
        "Lorem ipsum dolor sit amet, consectetur adipiscing elit.",
        "Sed do eiusmod tempor incididunt ut labore et dolore magna aliqua.",
        "Ut enim ad minim veniam, quis nostrud exercitation ullamco laboris.",
        "Duis aute irure dolor in reprehenderit in voluptate velit esse.",
    ]
    return blocks([" ".join(sentences[: rng.randint(2, 4)])] * rng.choice([3, 5, 5, 8, 10]))


@KINDS.add(6)
def drawn_out_sound(rng: Random, say: Language) -> str:
    start, middle, end = rng.choice(
        [("G", "O", "AL!"), ("N", "o", "!"), ("Ha", "ha", "!"), ("Z", "z", "...")]
    )
    return start + middle * rng.choice([20, 50, 100, 200]) + end
