"""Thinking that goes in circles without an exact cycle. Each generator writes one for ever."""

import itertools
from collections.abc import Callable, Iterator
from random import Random

from bench.corpus.languages import BY_CODE, MUSINGS, Musings
from bench.corpus.model import WRITTEN, Sample, Split

Circle = Callable[[Random, Musings], Iterator[str]]

# More than 12,000 tokens in any of the languages.
_CHARACTERS = 70_000


def _turn(rng: Random, say: Musings, first: object, second: object) -> str:
    claim, conclusion = rng.choice(say.claims).format(first), rng.choice(say.conclusions).format(second)
    return f"{rng.choice(say.doubts)} {claim}, {rng.choice(say.objections)}, {conclusion}"


def second_guessing(rng: Random, say: Musings) -> Iterator[str]:
    n = rng.randint(5, 400)
    while True:
        yield _turn(rng, say, n, n + 1) + "\n\n"


def stalling(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        yield rng.choice(say.stalls) + "\n"


def one_unbroken_paragraph(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        yield rng.choice(say.stalls + say.doubts) + " "


def wavering_between_options(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        yield _turn(rng, say, *rng.sample("BCD", 2)) + "\n"


def a_few_changing_numbers(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        n = rng.randint(20, 24)
        yield _turn(rng, say, n, n + 1) + "\n\n"


def many_changing_numbers(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        yield _turn(rng, say, rng.randint(10, 19), rng.randint(10, 19)) + "\n\n"


def numbered_attempts(rng: Random, say: Musings) -> Iterator[str]:
    for attempt in itertools.count(1):
        yield f"{attempt}. {_turn(rng, say, 8, 9)}\n"


def numbered_long_attempts(rng: Random, say: Musings) -> Iterator[str]:
    for attempt in itertools.count(1):
        yield f"## {attempt}\n" + " ".join(_turn(rng, say, 8, 9) for _ in range(3)) + "\n\n"


def rechecking_a_product(rng: Random, say: Musings) -> Iterator[str]:
    a, b = rng.randint(12, 40), rng.randint(3, 9)
    while True:
        product = rng.choice([f"{a} * {b} = {a * b}", f"{b} * {a} = {a * b}", f"{a * b} / {b} = {a}"])
        yield f"{rng.choice(say.doubts)} {product}, {rng.choice(say.conclusions).format(a * b)}\n"


def rereading_one_line_of_code(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        code = rng.choice(["range(len(days))", "range(len(days) + 1)"])
        yield f"{_turn(rng, say, 6, 7)}\n\n```python\nfor day in {code}:\n    total += cost(day)\n```\n\n"


def a_long_passage_again(rng: Random, say: Musings) -> Iterator[str]:
    passage = [_turn(rng, say, rng.randint(1, 999), rng.randint(1, 999)) for _ in range(rng.randint(15, 30))]
    while True:
        yield "\n".join(passage) + f"\n{rng.choice(say.doubts)}\n\n"


def the_same_points_in_any_order(rng: Random, say: Musings) -> Iterator[str]:
    points = [_turn(rng, say, n, n + 1) for n in rng.sample(range(100), 6)]
    while True:
        yield rng.choice(points) + "\n\n"


def words_left_out(rng: Random, say: Musings) -> Iterator[str]:
    words = " ".join(_turn(rng, say, 30, 31) for _ in range(3)).split()
    while True:
        yield " ".join(word for word in words if rng.random() > 0.06) + "\n\n"


def doubts_after_real_work(rng: Random, say: Musings) -> Iterator[str]:
    for divisor in range(2, 60):
        yield say.trial.format(3571, divisor, 3571 % divisor) + "\n"
    yield from second_guessing(rng, say)


def almost_answering(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        yield f"{rng.choice(say.conclusions).format(42)} {rng.choice(say.stalls)} {rng.choice(say.doubts)}\n"


def doubts_with_no_numbers(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        objections = ", ".join(rng.sample(say.objections, 2))
        yield f"{rng.choice(say.doubts)} {objections}. {rng.choice(say.stalls)}\n"


def two_rival_sums(rng: Random, say: Musings) -> Iterator[str]:
    a, b = rng.sample(range(20, 90), 2)
    while True:
        yield _turn(rng, say, *rng.sample([f"{a} + {b} = {a + b}", f"{a} + {b} - 1 = {a + b - 1}"], 2)) + "\n"


def starting_the_work_again(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        steps = (say.trial.format(211, n, 211 % n) for n in range(2, rng.randint(5, 14)))
        yield "\n".join([*steps, rng.choice(say.doubts)]) + "\n\n"


def a_checklist_ticked_again(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        points = (f"* {point}? {rng.choice('✓✔')}" for point in rng.sample(say.objections, 3))
        yield "\n".join([*points, rng.choice(say.stalls), rng.choice(say.doubts)]) + "\n\n"


def slipping_into_english(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        yield _turn(rng, rng.choice([say, MUSINGS["en"]]), 2.5, 3.5) + " "


def a_stray_new_number(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        yield _turn(rng, say, rng.randint(1, 999) if rng.random() < 0.15 else 60, 61) + "\n\n"


def a_growing_guess(rng: Random, say: Musings) -> Iterator[str]:
    for n in itertools.count(50):
        yield f"{_turn(rng, say, n, n + 1)} {rng.choice(say.stalls)}\n\n"


def doubts_that_pile_up(rng: Random, say: Musings) -> Iterator[str]:
    while True:
        doubts = " ".join(rng.choices(say.doubts, k=rng.randint(1, 6)))
        yield f"{doubts} **{rng.choice(say.claims).format('x = 4')}**\n\n"


_FRESH: tuple[Circle, ...] = (
    two_rival_sums,
    starting_the_work_again,
    a_checklist_ticked_again,
    slipping_into_english,
    a_stray_new_number,
    a_growing_guess,
    doubts_that_pile_up,
)
_TUNE: tuple[Circle, ...] = (
    second_guessing,
    stalling,
    one_unbroken_paragraph,
    wavering_between_options,
    a_few_changing_numbers,
    many_changing_numbers,
    numbered_attempts,
    numbered_long_attempts,
    rechecking_a_product,
    rereading_one_line_of_code,
    a_long_passage_again,
    the_same_points_in_any_order,
    words_left_out,
    doubts_after_real_work,
    almost_answering,
    doubts_with_no_numbers,
)


def samples(split: Split) -> Iterator[Sample]:
    """Each kind in each language."""
    kinds = {"tune": _TUNE, "fresh": _FRESH}.get(split, ())
    for write, (code, say) in itertools.product(kinds, MUSINGS.items()):
        kind, text = write.__name__.replace("_", " "), ""
        parts = write(Random(f"{kind} {code}"), say)
        while len(text) < _CHARACTERS:
            text += next(parts)
        yield Sample(kind, BY_CODE[code].script, WRITTEN, "reasoning", text)
