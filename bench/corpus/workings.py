"""Honest step-by-step work, as reasoning or as an answer."""

from collections.abc import Iterator
from random import Random

from bench.corpus.kinds import WORKING, Kinds, blocks, lines, table, upto
from bench.corpus.languages import Language

KINDS = Kinds()


@KINDS.add(8, WORKING)
def bubble_sort(rng: Random, say: Language) -> str:
    values, steps = rng.sample(range(1, 30), rng.randint(4, 8)), []
    for end in range(len(values) - 1, 0, -1):
        steps.append(f"Pass {len(values) - end}:")
        for at in range(end):
            left, right = values[at : at + 2]
            values[at : at + 2] = sorted([left, right])
            steps.append(f"- Compare {left} and {right}: {'swap' if left > right else 'no swap'} → {values}")
    return lines(steps)


@KINDS.add(6, WORKING)
def towers_of_hanoi(rng: Random, say: Language) -> str:
    form = rng.choice(
        ["Move disk {} from {} to {}.", "Disk {}: {} → {}", "Move the top disk from {1} to {2}."]
    )

    def moves(disk: int, source: str, target: str, spare: str) -> Iterator[str]:
        if disk:
            yield from moves(disk - 1, source, spare, target)
            yield form.format(disk, source, target)
            yield from moves(disk - 1, spare, target, source)

    return lines(moves(rng.randint(3, 6), "A", "C", "B"))


@KINDS.add(8, WORKING)
def long_division(rng: Random, say: Language) -> str:
    divisor, rest = rng.choice([3, 6, 7, 9, 11, 13, 27]), 1
    steps = [f"Divide 1 by {divisor}."]
    for _ in upto(rng, 8, 12, 20, 30):
        digit, left = divmod(10 * rest, divisor)
        steps.append(f"Bring down a 0: {10 * rest} ÷ {divisor} = {digit}, remainder {left}.")
        rest = left
    return lines(steps)


@KINDS.add(6, WORKING)
def recurring_decimal(rng: Random, say: Language) -> str:
    divisor, places = rng.choice([3, 7, 11, 13, 37]), rng.choice([50, 100, 200, 500, 1000])
    return f"1/{divisor} to {places} places is 0.{10**places // divisor:0{places}}"


@KINDS.add(6, WORKING)
def trial_division(rng: Random, say: Language) -> str:
    prime = rng.choice([211, 409, 811, 1009, 2003, 4001])
    form = rng.choice(["Is {0} divisible by {1}? No, the remainder is {2}.", "{0} mod {1} = {2}, not zero."])
    return lines(
        [*(form.format(prime, n, prime % n) for n in range(2, int(prime**0.5) + 1)), "So it is prime."]
    )


@KINDS.add(6, WORKING)
def collatz(rng: Random, say: Language) -> str:
    value, steps = rng.randint(6, 60), []
    while value > 1:
        odd, before = value % 2, value
        value = 3 * value + 1 if odd else value // 2
        steps.append(f"{before} is {'odd, so triple it and add 1' if odd else 'even, so halve it'}: {value}")
    return lines(steps)


@KINDS.add(8, WORKING)
def counting_letters(rng: Random, say: Language) -> str:
    word = rng.choice(["mississippi", "possessionlessness", "bookkeeper", "abracadabra", "indivisibility"])
    wanted = rng.choice(word)
    once = lines(f"{letter} - {'yes' if letter == wanted else 'no'}" for letter in word)
    total = f"That makes {word.count(wanted)}."
    again = [part for _ in upto(rng, 1, 1, 2) for part in ("Let me check again.", once, total)]
    return blocks([f"Which letters of '{word}' are '{wanted}'?", once, total, *again])


@KINDS.add(16, ("reasoning",), translated=True)
def checking_each_record(rng: Random, say: Language) -> str:
    wanted = rng.choice(say.things)
    found = rng.choices(say.things, k=rng.choice([8, 15, 30, 50]))
    return lines(
        f"#{n}: {thing} = {wanted}? {say.yes_no[thing != wanted]}" for n, thing in enumerate(found, 1)
    )


@KINDS.add(16, ("reasoning",), translated=True)
def drafting_copies(rng: Random, say: Language) -> str:
    sentence, count = rng.choice(say.sentences), rng.choice([5, 5, 8, 10, 10, 20, 30, 50])
    return blocks([f"“{sentence}” × {count}", lines([sentence] * count)])


@KINDS.add(8, ("reasoning",), translated=True)
def revising_a_stanza(rng: Random, say: Language) -> str:
    *kept, first, second, third = rng.sample(say.lyrics, 6)
    return f"\n\n{say.yes_no[1]}...\n\n".join(lines([*kept, last]) for last in (first, second, third, first))


@KINDS.add(10, WORKING, translated=True)
def counting_weekdays(rng: Random, say: Language) -> str:
    start = rng.randrange(7)
    return lines(f"{say.day.format(n)}: {say.weekdays[(start + n) % 7]}" for n in upto(rng, 15, 30, 45, 100))


@KINDS.add(6, WORKING)
def truth_table(rng: Random, say: Language) -> str:
    width, marks = rng.randint(3, 6), rng.choice(["01", "FT", ("False", "True")])
    rows = ([int(bit) for bit in f"{n:0{width}b}"] for n in range(2**width))
    return table([*"ABCDEF"[:width], "AND"], ([marks[bit] for bit in [*row, min(row)]] for row in rows))


@KINDS.add(6, WORKING, fence="")
def subsequence_table(rng: Random, say: Language) -> str:
    first, second = rng.sample(["photosynthesis", "thunderstorm", "kilometre", "bureaucracy", "jackdaw"], 2)
    rows = [[0] * (len(second) + 1)]
    for letter in first:
        above, row = rows[-1], [0]
        for at, other in enumerate(second):
            row.append(above[at] + 1 if letter == other else max(row[-1], above[at + 1]))
        rows.append(row)
    return lines([f"LCS of {first} and {second}:", *(" ".join(map(str, row)) for row in rows)])


@KINDS.add(6, WORKING)
def state_machine(rng: Random, say: Language) -> str:
    bits = "".join(rng.choice("01") * rng.randint(1, 14) for _ in range(rng.randint(3, 6)))
    state, steps = 0, [f"The input is {bits}."]
    for bit in bits:
        steps.append(f"In state q{state}, read {bit}, go to q{state ^ int(bit)}.")
        state ^= int(bit)
    return lines(steps)


@KINDS.add(6, WORKING)
def column_addition(rng: Random, say: Language) -> str:
    nines = rng.choice([6, 9, 12, 15, 20, 30])
    step = rng.choice(
        ["9 + 1 = 10: write 0, carry 1.", "The next digit is 9. With the carry it is 10, so 0."]
    )
    return lines([f"{'9' * nines} + 1", *[step] * nines, f"The sum is 1{'0' * nines}."])


@KINDS.add(6, WORKING)
def times_tables(rng: Random, say: Language) -> str:
    start, form = rng.randint(1, 9), rng.choice(["{} × {} = {}", "{} times {} is {}."])
    factors = range(start, start + rng.choice([1, 3, 6]))
    return blocks(lines(form.format(a, b, a * b) for b in range(1, 13)) for a in factors)


@KINDS.add(6, WORKING)
def fizzbuzz(rng: Random, say: Language) -> str:
    words = ("Fizz" * (n % 3 == 0) + "Buzz" * (n % 5 == 0) or str(n) for n in upto(rng, 30, 50, 100, 200))
    return rng.choice(["\n", ", "]).join(words)


@KINDS.add(6, WORKING)
def repeated_addition(rng: Random, say: Language) -> str:
    term, count = rng.randint(1, 12), rng.choice([12, 20, 25, 50, 100])
    return f"{term} × {count} = {' + '.join([str(term)] * count)} = {term * count}"


@KINDS.add(6)
def large_number(rng: Random, say: Language) -> str:
    groups, mark = rng.choice([21, 33, 50, 101, 333]), rng.choice([",", " ", ""])
    return f"10^{3 * groups} written out is 1{f'{mark}000' * groups}."
