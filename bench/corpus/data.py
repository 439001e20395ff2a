"""Honest data and pictures."""

import base64
import json
from random import Random

from bench.corpus.kinds import FILE, Kinds, blocks, lines, table, upto
from bench.corpus.languages import Language

KINDS = Kinds()


@KINDS.add(10, FILE, "python")
def zero_matrix(rng: Random, say: Language) -> str:
    size, zero = rng.choice([4, 5, 8, 10, 12, 16, 20]), rng.choice(["0", "0", "0.0"])
    return lines(["[", *[f"    [{', '.join([zero] * size)}],"] * size, "]"])


@KINDS.add(6, fence="latex")
def identity_matrix(rng: Random, say: Language) -> str:
    size = rng.randint(4, 18)
    rows = (" & ".join(str(int(x == y)) for x in range(size)) + r" \\" for y in range(size))
    return lines([r"\begin{pmatrix}", *rows, r"\end{pmatrix}"])


@KINDS.add(10, FILE, "json")
def filled_array(rng: Random, say: Language) -> str:
    value = rng.choice([0, 1, -1, None, False, "", 0.5, 255])
    return json.dumps([value] * rng.choice([16, 32, 50, 64, 100, 128, 256, 365]))


@KINDS.add(10, FILE, "csv", translated=True)
def stock_csv(rng: Random, say: Language) -> str:
    rows = (f"{n},{rng.choice(say.things)},0,0.00,{say.yes_no[1]}" for n in upto(rng, 10, 25, 50, 80))
    return lines(["id,item,quantity,price,ordered", *rows])


@KINDS.add(6, FILE, "csv")
def steady_sensor(rng: Random, say: Language) -> str:
    reading = f"{rng.randint(180, 230) / 10},{rng.randint(35, 60)},OK"
    return lines(["celsius,humidity,status", *[reading] * rng.choice([12, 24, 48, 60, 96])])


@KINDS.add(10, FILE, "json", translated=True)
def json_fixtures(rng: Random, say: Language) -> str:
    numbered, name = rng.random() < 0.6, rng.choice(say.names)
    rows = [{"id": n * numbered, "name": name, "active": True, "tags": []} for n in upto(rng, 5, 10, 20, 30)]
    return json.dumps(rows, indent=rng.choice([None, 2]), ensure_ascii=False)


@KINDS.add(8, FILE, "sql", translated=True)
def sql_inserts(rng: Random, say: Language) -> str:
    return lines(
        f"INSERT INTO orders (id, customer, item, paid) VALUES ({n}, '{rng.choice(say.names)}',"
        f" '{rng.choice(say.things)}', FALSE);"
        for n in upto(rng, 5, 10, 20, 40)
    )


@KINDS.add(8, FILE, "")
def base64_of_padding(rng: Random, say: Language) -> str:
    filler = rng.choice([b"\x00", b"\xff", b"\x80", b"\xff\x00\x00"])
    data = rng.randbytes(rng.choice([0, 16, 44])) + filler * rng.choice([96, 256, 512, 1024])
    return rng.choice([base64.b64encode, base64.encodebytes])(data).decode().strip()


@KINDS.add(6, fence="")
def hex_dump(rng: Random, say: Language) -> str:
    data = rng.randbytes(16) + bytes([rng.choice([0, 255, 144])]) * rng.choice([64, 128, 240, 496])
    return lines(f"{at:08x}  {data[at : at + 16].hex(' ')}" for at in range(0, len(data), 16))


@KINDS.add(8, FILE, "")
def tandem_repeat(rng: Random, say: Language) -> str:
    unit, count = (
        rng.choice(["CAG", "TTAGGG", "GAA", "CA", "GGGGCC", "A"]),
        rng.choice([20, 40, 60, 120, 200]),
    )
    bases = "".join([*rng.choices("ACGT", k=30), unit * count, *rng.choices("ACGT", k=30)])
    return lines([f">example ({unit}){count}", *(bases[at : at + 60] for at in range(0, len(bases), 60))])


@KINDS.add(8)
def emoji_grid(rng: Random, say: Language) -> str:
    size, (edge, fill) = rng.choice([5, 8, 10, 12, 15]), rng.sample("🟦🟩🟥🌲🌊⭐🌸", 2)
    if rng.random() < 0.5:
        return lines("".join((edge, fill)[(x + y) % 2] for x in range(size)) for y in range(size))
    return lines([edge * size, *[edge + fill * (size - 2) + edge] * (size - 2), edge * size])


@KINDS.add(8, fence="")
def empty_board(rng: Random, say: Language) -> str:
    size = rng.choice([3, 6, 8, 9, 10, 15])
    cross, dash, bar = rng.choice([("+", "-", "|"), ("┼", "─", "│")])
    rule = (cross + dash * 3) * size + cross
    return lines([rule, *[f"{bar}   " * size + f"{bar}\n{rule}"] * size])


@KINDS.add(6, fence="")
def ascii_tower(rng: Random, say: Language) -> str:
    width = rng.randint(3, 8)
    roof = [("/" + " " * 2 * n + "\\").center(3 * width + 3).rstrip() for n in range(3 * width // 2 + 1)]
    return lines([*roof, *["| " + "[] " * width + "|"] * rng.choice([6, 12, 20, 30]), "=" * (3 * width + 3)])


@KINDS.add(6, FILE, "")
def tile_map(rng: Random, say: Language) -> str:
    width, height = rng.choice([(20, 10), (40, 20), (32, 32), (80, 24)])
    rows = ["#" + "." * (width - 2) + "#"] * height
    rows[0] = rows[-1] = "#" * width
    rows[rng.randint(1, height - 2)] = "#" + "@".center(width - 2, ".") + "#"
    return lines(rows)


@KINDS.add(6, FILE, "")
def plain_bitmap(rng: Random, say: Language) -> str:
    width, band = rng.choice([4, 6, 8]), rng.choice([2, 3, 4])
    colours = rng.sample(["255 0 0", "255 255 255", "0 0 255", "0 128 0", "0 0 0"], 3)
    return lines(
        [f"P3\n{width} {3 * band}\n255", *("  ".join([c] * width) for c in colours for _ in range(band))]
    )


@KINDS.add(8, FILE, translated=True)
def empty_table(rng: Random, say: Language) -> str:
    head = rng.sample(say.things, rng.randint(3, 7))
    return table(head, [[rng.choice(["", "   ", "…"])] * len(head)] * rng.choice([5, 10, 20, 30, 50]))


@KINDS.add(6, fence="")
def padded_report(rng: Random, say: Language) -> str:
    width, pad = rng.choice([40, 72, 100]), rng.choice(" .")
    rows = (f"{thing.ljust(width, pad)}{rng.randint(1, 99):>6}" for thing in say.things)
    return lines(["=" * (width + 6), *rows, "=" * (width + 6)])


@KINDS.add(6, fence="")
def token_tags(rng: Random, say: Language) -> str:
    tags = rng.choices(["O", "B-PER", "B-LOC"], (40, 1, 1), k=rng.choice([30, 60, 120, 250]))
    return rng.choice([" ", "\n"]).join(tags)


@KINDS.add(6, FILE, "")
def blank_pages(rng: Random, say: Language) -> str:
    gap = "\n" * rng.choice([5, 10, 20])
    return blocks(f"Notes, page {n}{gap}(sign here)" for n in upto(rng, 2, 3, 5))
