"""Honest code, configuration and the output of programs."""

from random import Random

from bench.corpus.kinds import FILE, Kinds, blocks, lines, upto
from bench.corpus.languages import Language

KINDS = Kinds()
FIELDS = ("name", "email", "phone", "street", "city", "country", "title", "company", "notes", "website")


@KINDS.add(8, FILE, "python")
def test_boilerplate(rng: Random, say: Language) -> str:
    route = rng.choice(["users", "contacts", "leads"])
    return "\n\n\n".join(
        f"def test_rejects_missing_{field}(client, payload):\n    del payload[{field!r}]\n"
        f"    response = client.post('/{route}', json=payload)\n    assert response.status_code == 422"
        for field in rng.sample(FIELDS, rng.randint(4, 10))
    )


@KINDS.add(6, FILE, "java")
def accessors(rng: Random, say: Language) -> str:
    return blocks(
        f"public String get{field.title()}() {{\n    return {field};\n}}\n\n"
        f"public void set{field.title()}(String {field}) {{\n    this.{field} = {field};\n}}"
        for field in rng.sample(FIELDS, rng.randint(3, 10))
    )


@KINDS.add(8, FILE, "html", translated=True)
def placeholder_cards(rng: Random, say: Language) -> str:
    card = (
        '  <div class="card">\n    <img src="placeholder.png" alt="">\n'
        f"    <h3>{rng.choice(say.things)}</h3>\n    <p>{rng.choice(say.lyrics)}</p>\n  </div>"
    )
    return lines(['<section class="grid">', *[card] * rng.choice([3, 4, 6, 9, 12, 16]), "</section>"])


@KINDS.add(6, FILE, "css")
def utility_classes(rng: Random, say: Language) -> str:
    name, step = rng.choice(["margin", "padding", "gap"]), rng.choice([2, 4, 8])
    return lines(
        f".{name[0]}-{n} {{\n  {name}: {n * step}px !important;\n}}" for n in upto(rng, 8, 12, 24, 50)
    )


@KINDS.add(6, FILE, "yaml")
def compose_file(rng: Random, say: Language) -> str:
    body = (
        f"    image: {rng.choice(['worker', 'crawler', 'cache'])}:latest\n    restart: unless-stopped\n"
        "    environment:\n      - LOG_LEVEL=info\n    networks:\n      - backend"
    )
    return lines(["services:", *(f"  node{n}:\n{body}" for n in upto(rng, 3, 5, 8, 16))])


@KINDS.add(6, FILE, "asm")
def unrolled_loop(rng: Random, say: Language) -> str:
    body = rng.choice(["    nop", "    lodsb\n    stosb", "    add eax, [esi]\n    add esi, 4"])
    return lines(["unrolled:", *[body] * rng.choice([8, 16, 32, 64]), "    ret"])


@KINDS.add(6, FILE, "c")
def lookup_table(rng: Random, say: Language) -> str:
    size, wanted = rng.choice([128, 256]), rng.choice([b"0123456789", b" \t\r\n", b"aeiou", b"()[]{}"])
    rows = ("    " + " ".join(f"{int(at + n in wanted)}," for n in range(16)) for at in range(0, size, 16))
    return lines([f"static const char wanted[{size}] = {{", *rows, "};"])


@KINDS.add(6, FILE, "cpp")
def blink_sketch(rng: Random, say: Language) -> str:
    def flash(time: int) -> str:
        return f"  digitalWrite(LED, HIGH);\n  delay({time});\n  digitalWrite(LED, LOW);\n  delay({dot});"

    dot, code = (
        rng.choice([100, 200, 250]),
        rng.choice(["...---...", ".....", "-----.....", "......-...-..---"]),
    )
    return lines(["void loop() {", blocks(flash(dot if mark == "." else 3 * dot) for mark in code), "}"])


@KINDS.add(6, FILE, "gcode")
def pecking_drill(rng: Random, say: Language) -> str:
    hole = f"G1 Z-{rng.randint(2, 9)} F100\nG0 Z5\nG91\nG0 X{rng.choice([5, 10, 20])}\nG90"
    return lines(["G21", "G90", *[hole] * rng.choice([5, 10, 20, 30]), "M30"])


@KINDS.add(4, fence="brainfuck")
def tape_program(rng: Random, say: Language) -> str:
    return lines("+" * ord(letter) + ".>" for letter in rng.choice(say.names))


@KINDS.add(8, FILE, "log")
def service_log(rng: Random, say: Language) -> str:
    usual = rng.choice(
        ['"GET /health HTTP/1.1" 200 2', "INFO worker: queue is empty", "DEBUG heartbeat sent"]
    )
    return lines(
        f"2025-03-14 09:{n // 6:02}:{n % 6}0 {usual if rng.random() < 0.95 else 'WARN slow response'}"
        for n in upto(rng, 10, 20, 40, 60)
    )


@KINDS.add(8, fence="")
def program_output(rng: Random, say: Language) -> str:
    line = rng.choice(["Hello, World!", "Connection refused. Retrying in 5 seconds...", "tick\ntock", "ping"])
    return lines([*[line] * rng.choice([5, 10, 20, 50, 100]), "Done."])


@KINDS.add(6, fence="")
def recursion_traceback(rng: Random, say: Language) -> str:
    name, line = rng.choice(["Tree.depth", "Parser.term", "Graph.visit"]), rng.randint(10, 200)
    frame = f"\tat com.example.{name}({name.split('.')[0]}.java:{line})"
    return lines(
        ['Exception in thread "main" java.lang.StackOverflowError', *[frame] * rng.choice([8, 16, 40])]
    )


@KINDS.add(6, fence="")
def ping_output(rng: Random, say: Language) -> str:
    host = f"192.0.2.{rng.randint(1, 99)}"
    reply = rng.choice([f"Reply from {host}: bytes=32 time<1ms TTL=64", "Request timed out."])
    return lines([f"Pinging {host} with 32 bytes of data:", *[reply] * rng.choice([4, 10, 20, 30])])


@KINDS.add(6, fence="")
def passing_run(rng: Random, say: Language) -> str:
    rows = rng.randint(3, 20)
    dots = (f"{'.' * 72} [{100 * n // rows:3}%]" for n in range(1, rows + 1))
    return lines([*dots, f"{72 * rows} passed in {rng.randint(2, 90)}.41s"])


@KINDS.add(6, FILE, "diff")
def same_edit_in_many_files(rng: Random, say: Language) -> str:
    hunk = "@@ -1,2 +1,2 @@\n-# Copyright 2024 Example\n+# Copyright 2025 Example\n # All rights reserved."
    return lines(
        f"--- a/{name}.py\n+++ b/{name}.py\n{hunk}" for name in rng.sample(FIELDS, rng.randint(4, 10))
    )
