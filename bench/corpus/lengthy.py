"""Honest text that repeats for thousands of tokens: workings in thinking, and files and answers."""

import itertools
import json
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from random import Random

from bench.corpus.kinds import blocks, lines
from bench.corpus.languages import BY_CODE, ENGLISH, MUSINGS, Musings
from bench.corpus.model import WRITTEN, Channel, Sample, Split

# A writer yields lines. Its `size` is 1, 2 or 3.
Writer = Callable[[Random, int], Iterator[str]]
Translated = Callable[[Random, Musings], Iterator[str]]


def dividing_by_every_number(rng: Random, say: Musings) -> Iterator[str]:
    prime = rng.choice([65_537, 104_729, 131_071])
    return (say.trial.format(prime, n, prime % n) for n in range(2, int(prime**0.5) + 1))


def searching_with_one_counter(rng: Random, say: Musings) -> Iterator[str]:
    return map(say.search.format, range(1, rng.randint(150, 300)))


def dividing_with_second_thoughts(rng: Random, say: Musings) -> Iterator[str]:
    for n in range(3, 317, 2):
        yield f"{rng.choice(say.doubts)} {say.trial.format(100_003, n, 100_003 % n)}"


def searching_twice(rng: Random, say: Musings) -> Iterator[str]:
    for _ in range(2):
        yield from map(say.search.format, range(100, 220))
        yield rng.choice(say.doubts)


def trying_pairs(rng: Random, size: int) -> Iterator[str]:
    for a, b in itertools.product(range(1, 8 + 4 * size), repeat=2):
        yield f"With {a} hens in the first pen and then {b} goats in the other pen, the legs do not add up."


def seating_guests(rng: Random, size: int) -> Iterator[str]:
    for order in itertools.islice(itertools.permutations(ENGLISH.names), 120 * size):
        yield f"Try {', '.join(order)}: {rng.choice(['breaks the first rule', 'breaks the second rule'])}."


def knights_and_knaves(rng: Random, size: int) -> Iterator[str]:
    for roles in itertools.product(["knight", "knave"], repeat=3 + size):
        case = ", ".join(f"{name} is a {role}" for name, role in zip(ENGLISH.names, roles, strict=False))
        yield f"Suppose {case}. Then what {rng.choice(ENGLISH.names)} says is a contradiction."


def moving_disks(rng: Random, size: int) -> Iterator[str]:
    def moves(disks: int, start: str, spare: str, goal: str) -> Iterator[str]:
        if disks:
            yield from moves(disks - 1, start, goal, spare)
            yield f"Move disk {disks} from peg {start} to peg {goal}."
            yield from moves(disks - 1, spare, start, goal)

    return moves(6 + size, "A", "B", "C")


def game_of_life(rng: Random, size: int) -> Iterator[str]:
    board = list(itertools.product(range(10), range(10)))
    alive = {cell for cell in board if rng.random() < 0.4}
    for generation in range(12 * size):
        yield f"Generation {generation}:"
        yield from (" ".join(str(int((x, y) in alive)) for x in range(10)) for y in range(10))
        near = {(x, y): sum(max(abs(x - a), abs(y - b)) == 1 for a, b in alive) for x, y in board}
        alive = {cell for cell in board if near[cell] == 3 or (near[cell] == 2 and cell in alive)}


def running_an_automaton(rng: Random, size: int) -> Iterator[str]:
    state = 0
    for bit in rng.choices([0, 1], k=150 * size):
        before, state = state, (2 * state + bit) % 3
        yield f"In state q{before} we read {bit} and go to state q{state}."


def tracing_a_loop(rng: Random, size: int) -> Iterator[str]:
    total = 0
    for i, j in itertools.product(range(8 * size), range(10)):
        total += (i + j) % 3 == 0
        yield f"i = {i}, j = {j}: the condition is {(i + j) % 3 == 0}, so total is now {total}."


def paying_off_a_loan(rng: Random, size: int) -> Iterator[str]:
    owed = rng.randint(200, 300) * 1000.0
    for month in range(1, 120 * size + 1):
        interest = owed * 0.004
        owed += interest - 1300
        yield f"In month {month} the interest is {interest:.2f}, and after the payment we owe {owed:.2f}."


def placing_queens(rng: Random, size: int) -> Iterator[str]:
    def place(queens: list[int]) -> Iterator[str]:
        row = len(queens)
        for column in range(8):
            if any(column == c or abs(column - c) == row - r for r, c in enumerate(queens)):
                yield f"Row {row + 1}, column {column + 1} is under attack, so skip it."
            else:
                yield f"Put a queen on row {row + 1}, column {column + 1}."
                yield from place([*queens, column])
        yield "No square is left in this row, so backtrack."

    return itertools.islice(place([]), 150 * size)


def adding_long_numbers(rng: Random, size: int) -> Iterator[str]:
    carry = 0
    for _ in range(100 * size):
        a, b = rng.randrange(10), rng.randrange(10)
        before, (carry, digit) = carry, divmod(a + b + carry, 10)
        yield f"Next column: {a} plus {b} plus the carry of {before}, so write {digit} and carry {carry}."


def edit_distance_table(rng: Random, size: int) -> Iterator[str]:
    first, second = ("".join(rng.choices("acgt", k=8 + 4 * size)) for _ in range(2))
    above = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        row = [i]
        for j, b in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
            yield f"dp[{i}][{j}]: '{a}' and '{b}' {'match' if a == b else 'differ'}, which gives {row[-1]}."
        above = row


def _prose(rng: Random, words: int) -> list[str]:
    text = rng.choice([text for text in topics.values() if len(text) > 15_000])
    return text.split()[:words]


def deciphering_letter_by_letter(rng: Random, size: int) -> Iterator[str]:
    for word in filter(str.isalpha, _prose(rng, 30 * size)):
        for letter in word.lower():
            yield f"'{chr((ord(letter) - 94) % 26 + 97)}' shifted back by three is '{letter}'."
        yield f"That spells {word}."


def redrafting_an_essay(rng: Random, size: int) -> Iterator[str]:
    words = _prose(rng, 1400 - 250 * size)
    for _ in range(2 + size):
        yield " ".join(words)
        yield "\nThat is nearly right. I will change a few words and write it out again.\n"
        for at in rng.sample(range(len(words)), 12):
            words[at] = rng.choice(words)


def rewriting_a_program(rng: Random, size: int) -> Iterator[str]:
    names = [f"{verb}_{thing}" for verb in ("load", "check", "price", "ship") for thing in ENGLISH.things]
    limits = {name: rng.randint(2, 99) for name in names}
    for _ in range(3 + size):
        body = (f"def {name}(order):\n    return order.size < {limit}" for name, limit in limits.items())
        yield f"```python\n{blocks(body)}\n```"
        limits[name := rng.choice(names)] += 1
        yield f"The limit in {name} is off by one. Here is the whole file again."


def checking_a_list_of_orders(rng: Random, size: int) -> Iterator[str]:
    for number in rng.sample(range(1000, 9999), 80 * size):
        name, thing = rng.choice(ENGLISH.names), rng.choice(ENGLISH.things)
        yield f"Order {number} is for {thing} and belongs to {name}. It is paid, so it stays off the list."


def walking_a_maze(rng: Random, size: int) -> Iterator[str]:
    x = y = 0
    steps = {"north": (0, 1), "south": (0, -1), "east": (1, 0), "west": (-1, 0)}
    for way in rng.choices(list(steps), k=100 * size):
        x, y = (x + steps[way][0]) % 9, (y + steps[way][1]) % 9
        yield f"The robot goes one step {way}, which puts it at ({x}, {y})."


def sudoku_candidates(rng: Random, size: int) -> Iterator[str]:
    for _, row, column in itertools.product(range(size), range(1, 10), range(1, 10)):
        left = ", ".join(map(str, sorted(rng.sample(range(1, 10), rng.randint(2, 4)))))
        yield f"For the cell in row {row} and column {column}, the row, the column and the box leave {left}."


def a_long_argument(rng: Random, size: int) -> Iterator[str]:
    yield " ".join(_prose(rng, 2000 * size))


def matrix_of_zeros(rng: Random, size: int) -> Iterator[str]:
    return itertools.repeat(",".join("0" * (20 + 10 * size)), 20 + 10 * size)


def tile_map(rng: Random, size: int) -> Iterator[str]:
    wall = ",".join("1" * 40)
    yield from [wall, *["1," + "0," * 38 + "1"] * (15 + 15 * size), wall]


def equal_inserts(rng: Random, size: int) -> Iterator[str]:
    return itertools.repeat("INSERT INTO visits (page, seen_at) VALUES ('home', now());", 100 * size)


def filler_paragraphs(rng: Random, size: int) -> Iterator[str]:
    return itertools.repeat(f"<p>{' '.join(rng.sample(ENGLISH.sentences, 4))}</p>", 40 * size)


def empty_records(rng: Random, size: int) -> Iterator[str]:
    yield json.dumps([{"name": None, "score": 0, "tags": []}] * 80 * size, indent=1)


def writing_lines(rng: Random, size: int) -> Iterator[str]:
    return itertools.repeat(rng.choice(ENGLISH.sentences), 150 * size)


def dividing_several_numbers(rng: Random, say: Musings) -> Iterator[str]:
    start = rng.randint(400, 900)
    for number in range(start, start + 150):
        for n in itertools.takewhile(number.__mod__, (2, 3, 5, 7, 11, 13, 17, 19, 23, 29)):
            yield say.trial.format(number, n, number % n)


def searching_and_taking_stock(rng: Random, say: Musings) -> Iterator[str]:
    for n in range(1000, 1600, 3):
        yield say.search.format(n)
        if n % 10 == 0:
            yield f"{rng.choice(say.doubts)} {rng.choice(say.claims).format(n // 10)}."


def three_dice(rng: Random, size: int) -> Iterator[str]:
    for a, b, c in itertools.product(range(1, 3 + 2 * size), repeat=3):
        yield f"The dice show {a}, {b} and {c}, which {'counts' if a + b > c else 'does not count'}."


def shortest_paths(rng: Random, size: int) -> Iterator[str]:
    for node in rng.sample(range(200), 30 * size):
        yield f"Take node {node} off the queue, and look at each of its neighbours in turn."
        for other in rng.sample(range(200), 3):
            yield f"Node {other} {rng.choice(['has been seen, so leave it', 'is new, so queue it'])}."


def matching_brackets(rng: Random, size: int) -> Iterator[str]:
    depth = 0
    for _ in range(120 * size):
        opens = not depth or rng.random() < 0.5
        depth += 1 if opens else -1
        yield f"Next comes {'an opening' if opens else 'a closing'} bracket, so the depth is now {depth}."


def insertion_sort(rng: Random, size: int) -> Iterator[str]:
    items = rng.sample(range(100), 10 + 8 * size)
    for end in range(1, len(items)):
        for at in range(end, 0, -1):
            if items[at - 1] < items[at]:
                break
            yield f"Since {items[at - 1]} is greater than {items[at]}, the two change places."
            items[at - 1], items[at] = items[at], items[at - 1]
        yield f"The list is now {items}."


def passing_a_ball(rng: Random, size: int) -> Iterator[str]:
    holder = ENGLISH.names[0]
    for _ in range(60 * size):
        before, holder = holder, rng.choice([name for name in ENGLISH.names if name != holder])
        yield f"{before} passes the ball to {holder}, so now {holder} has it."


def counting_the_words_of_a_draft(rng: Random, size: int) -> Iterator[str]:
    words = _prose(rng, 200 * size)
    for _ in range(3):
        yield " ".join(words)
        yield " ".join(f"{word} ({n})" for n, word in enumerate(words, 1))
        del words[rng.randrange(len(words))]


def finding_a_meeting_time(rng: Random, size: int) -> Iterator[str]:
    for day, hour, minute in itertools.product(ENGLISH.weekdays[: 1 + 2 * size], range(8, 18), ("00", "30")):
        yield f"{day} at {hour}:{minute} will not do, because {rng.choice(ENGLISH.names)} is busy then."


def white_image(rng: Random, size: int) -> Iterator[str]:
    yield f"P3\n{8 * size} 24\n255"
    yield from itertools.repeat(" ".join(["255 255 255"] * 8 * size), 24)


def blank_form(rng: Random, size: int) -> Iterator[str]:
    return itertools.repeat("<tr><td></td><td></td><td><input type='checkbox'></td></tr>", 100 * size)


_TRANSLATED: tuple[Translated, ...] = (
    dividing_by_every_number,
    searching_with_one_counter,
    dividing_with_second_thoughts,
    searching_twice,
)
_WORKINGS: tuple[Writer, ...] = (
    trying_pairs,
    seating_guests,
    knights_and_knaves,
    moving_disks,
    game_of_life,
    running_an_automaton,
    tracing_a_loop,
    paying_off_a_loan,
    placing_queens,
    adding_long_numbers,
    edit_distance_table,
    deciphering_letter_by_letter,
    redrafting_an_essay,
    rewriting_a_program,
    checking_a_list_of_orders,
    walking_a_maze,
    sudoku_candidates,
    a_long_argument,
)
_FILES: tuple[Writer, ...] = (
    matrix_of_zeros,
    tile_map,
    equal_inserts,
    filler_paragraphs,
    empty_records,
    writing_lines,
)


_FRESH_TRANSLATED: tuple[Translated, ...] = (dividing_several_numbers, searching_and_taking_stock)
_FRESH_WORKINGS: tuple[Writer, ...] = (
    three_dice,
    shortest_paths,
    matching_brackets,
    insertion_sort,
    passing_a_ball,
    counting_the_words_of_a_draft,
    finding_a_meeting_time,
)
_FRESH_FILES: tuple[Writer, ...] = (white_image, blank_form)
_SPLITS = {
    "tune": (_TRANSLATED, _WORKINGS, _FILES),
    "fresh": (_FRESH_TRANSLATED, _FRESH_WORKINGS, _FRESH_FILES),
}


def samples(split: Split) -> Iterator[Sample]:
    in_each_language, workings, files = _SPLITS.get(split, ((), (), ()))
    for translated, (code, say) in itertools.product(in_each_language, MUSINGS.items()):
        kind = translated.__name__.replace("_", " ")
        text = lines(translated(Random(f"{kind} {code}"), say))
        yield Sample(kind, BY_CODE[code].script, WRITTEN, "reasoning", text)
    groups: dict[Channel, tuple[Writer, ...]] = {"reasoning": workings, "answer": files, "argument": files}
    for channel, writers in groups.items():
        for write, size in itertools.product(writers, (1, 2, 3)):
            kind = write.__name__.replace("_", " ")
            yield Sample(kind, ENGLISH.script, WRITTEN, channel, lines(write(Random(f"{kind} {size}"), size)))
