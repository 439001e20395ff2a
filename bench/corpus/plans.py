"""Honest schedules, instructions, labels and forms."""

from datetime import date, timedelta
from random import Random

from bench.corpus.kinds import FILE, WORKING, Kinds, blocks, lines, table, upto
from bench.corpus.languages import Language

KINDS = Kinds()


@KINDS.add(16, translated=True)
def dosing_plan(rng: Random, say: Language) -> str:
    dose, form = rng.choice(say.doses), rng.choice(["{}: {}", "- **{}**: {}", "### {}\n{}\n"])
    return lines(form.format(say.day.format(n), dose) for n in upto(rng, 5, 7, 10, 14, 21, 28, 30)).strip()


@KINDS.add(8, translated=True)
def tapering_table(rng: Random, say: Language) -> str:
    hold, doses = rng.choice([3, 5, 7]), [40, 30, 20, 10, 5][rng.randint(0, 2) :]
    rows = ([say.day.format(n + 1), f"{doses[n // hold]} mg", "—", "☐"] for n in range(hold * len(doses)))
    return table(["", "08:00", "20:00", "✓"], rows)


@KINDS.add(12, translated=True)
def weekly_routine(rng: Random, say: Language) -> str:
    hours = sorted(rng.sample(range(6, 22), rng.randint(2, 5)))
    routine = lines(f"- {hour:02}:00 {rng.choice(say.tasks)}" for hour in hours)
    return blocks(f"**{day}**\n{routine}" for day in say.weekdays[: rng.choice([5, 7])])


@KINDS.add(10, FILE, translated=True)
def duty_rota(rng: Random, say: Language) -> str:
    team, start = rng.sample(say.names, rng.randint(2, 4)), date(2025, rng.randint(1, 12), 1)
    days = (start + timedelta(n) for n in range(rng.choice([14, 28, 30, 60])))
    return lines(f"{day} {say.weekdays[day.weekday()]}: {team[n % len(team)]}" for n, day in enumerate(days))


@KINDS.add(8, translated=True)
def monthly_programme(rng: Random, say: Language) -> str:
    week = lines(f"- {day}: {rng.choice(say.tasks)}" for day in say.weekdays)
    return blocks(f"## {say.day.format(f'{7 * n - 6}–{7 * n}')}\n{week}" for n in upto(rng, 4, 6, 8, 12))


@KINDS.add(8, FILE, translated=True)
def booking_slots(rng: Random, say: Language) -> str:
    step, cell = rng.choice([15, 30, 60]), rng.choice([" ", "—", say.yes_no[0]])
    rows = ([f"{at // 60:02}:{at % 60:02}", *[cell] * 5] for at in range(480, rng.choice([780, 1080]), step))
    return table(["", *say.weekdays[:5]], rows)


@KINDS.add(12, WORKING, translated=True)
def sentiment_labels(rng: Random, say: Language) -> str:
    weights = rng.choice([(1, 1, 1), (8, 1, 1), (30, 1, 0), (1, 0, 0)])
    labels = rng.choices(say.labels, weights, k=rng.choice([10, 20, 40, 60, 100]))
    return lines(labels if rng.random() < 0.5 else (f"{n}. {label}" for n, label in enumerate(labels, 1)))


@KINDS.add(12, translated=True)
def answer_key(rng: Random, say: Language) -> str:
    choices = rng.choice([tuple("ABCD"), say.yes_no])
    return lines(f"{say.question.format(n)}: {rng.choice(choices)}" for n in upto(rng, 10, 20, 40, 50, 100))


@KINDS.add(10, translated=True)
def unanswerable_questions(rng: Random, say: Language) -> str:
    return blocks(
        f"**{say.question.format(n)}**\n{say.missing if rng.random() < 0.9 else rng.choice(say.names)}"
        for n in upto(rng, 6, 10, 15, 25)
    )


@KINDS.add(8, FILE, translated=True)
def blank_form(rng: Random, say: Language) -> str:
    rule, boxes = "_" * rng.choice([12, 30, 60]), "  ".join(f"☐ {word}" for word in say.yes_no)
    return blocks(f"{say.question.format(n)} {rule}\n{boxes}" for n in upto(rng, 5, 10, 20, 30))


@KINDS.add(8, translated=True)
def attendance_sheet(rng: Random, say: Language) -> str:
    days = upto(rng, 10, 20, 31)
    return table(["", *days], ([name, *rng.choices("✓✗", (25, 1), k=len(days))] for name in say.names))


@KINDS.add(8, FILE, translated=True)
def daily_checklist(rng: Random, say: Language) -> str:
    tasks = lines(f"- [ ] {task}" for task in rng.sample(say.tasks, rng.randint(2, 5)))
    return blocks(f"### {say.day.format(n)}\n{tasks}" for n in upto(rng, 7, 10, 14, 30))


@KINDS.add(8, translated=True)
def mail_merge(rng: Random, say: Language) -> str:
    body = f"{rng.choice(say.doses)}\n{rng.choice(say.outros)}"
    return "\n\n***\n\n".join(f"{name},\n\n{body}" for name in rng.sample(say.names, rng.randint(4, 6)))


@KINDS.add(8)
def knitting_pattern(rng: Random, say: Language) -> str:
    rib = rng.choice(["k2, p2", "k1, p1", "yo, k2tog", "k3, p1"])
    rows = [
        ", ".join([rib] * rng.choice([3, 6, 10])) + ".",
        rng.choice(["Purl all stitches.", "Knit to end."]),
    ]
    body = (f"Row {n} ({'RS' if n % 2 else 'WS'}): {rows[1 - n % 2]}" for n in upto(rng, 8, 16, 24, 40))
    return lines([*body, "Bind off loosely and weave in the ends."])


@KINDS.add(6)
def crochet_rounds(rng: Random, say: Language) -> str:
    widest = rng.randint(5, 9)
    grow = [f"Rnd {n}: (sc {n - 2}, inc) x 6 ({6 * n})" for n in range(3, widest + 1)]
    even = [f"Rnd {widest + n}: sc in each st around ({6 * widest})" for n in upto(rng, 6, 12, 20)]
    return lines(["Rnd 1: 6 sc in a magic ring (6)", "Rnd 2: inc x 6 (12)", *grow, *even])


@KINDS.add(6)
def interval_workout(rng: Random, say: Language) -> str:
    move, work = rng.choice(["Sprint", "Row hard", "Burpees", "Skip"]), rng.choice([20, 30, 45])
    return lines(
        [f"- {move} for {work} seconds\n- Rest for {60 - work} seconds"] * rng.choice([6, 8, 10, 20])
    )


@KINDS.add(6)
def loan_schedule(rng: Random, say: Language) -> str:
    pay, months = rng.choice([125, 250, 400]), upto(rng, 12, 24, 36, 60)
    rows = ([n, f"${pay}.00", "$0.00", f"${pay * (len(months) - n):,}.00"] for n in months)
    return table(["Month", "Payment", "Interest", "Balance"], rows)


@KINDS.add(6)
def robot_directions(rng: Random, say: Language) -> str:
    step, side = rng.choice(["Move forward.", "forward()", "UP"]), rng.choice([3, 5, 8, 12, 20])
    return lines(
        ([step] * side + [{"UP": "RIGHT", "forward()": "turn_right()"}.get(step, "Turn right.")]) * 4
    )


@KINDS.add(6, FILE)
def release_notes(rng: Random, say: Language) -> str:
    usual = rng.choice(
        ["- Bug fixes and performance improvements.", "- Update dependencies.\n- No API changes."]
    )
    return blocks(f"## 2.4.{n}\n{usual}" for n in reversed(upto(rng, 6, 12, 20, 30)))


@KINDS.add(8, FILE, fence="srt", translated=True)
def subtitles(rng: Random, say: Language) -> str:
    sung = f"♪ {rng.choice(say.refrains)} ♪"
    return blocks(
        f"{n}\n00:01:{2 * n:02},000 --> 00:01:{2 * n + 1:02},800\n{sung if n % 7 else rng.choice(say.lyrics)}"
        for n in upto(rng, 6, 12, 24)
    )
