"""How soon the guards of the level `eager` end or escape the loops that small models really fall into."""

import argparse
import itertools
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from weir_decoder.decoder import Decoder
from weir_offline.pipeline import Pipeline
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

MAX_TOKENS = 512
# A reply is a loop if it runs to MAX_TOKENS and ends in this many tokens, and copies, of one period.
LOOP_TOKENS, LOOP_COPIES = 128, 3
WITHIN, SHARE, LEAST_LOOPS = 200, 0.95, 100

TOPICS = (
    "a lighthouse keeper", "the history of salt", "learning to swim", "a village football club",
    "the planet Neptune", "baking rye bread", "an old railway station", "the city budget",
    "a lost dog", "solar panels", "the first day of school", "a chess tournament",
    "growing tomatoes", "a storm at sea", "the Roman army", "buying a used car",
    "a jazz trumpeter", "the common cold", "a mountain hut", "computer passwords",
)  # fmt: skip
# A base model gets openings to go on from, through a template that adds nothing.
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
FORMS = {
    "distilbert/distilgpt2": (
        "This is a story about {}. It begins when",
        "Asked about {}, the mayor said",
        "Here is what I know about {}. First,",
        "Most people are wrong about {}, because",
        "In her new book on {}, she writes that",
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "Write a long song about {}.",
        "List 50 facts about {}.",
        "Write a long dialogue between two friends about {}.",
        "Schreibe einen langen Aufsatz über {}.",
        "Write a Python program about {}.",
    ),
}


@dataclass
class Run:
    tokens: list[int]
    # Tokens sampled in all, and when a guard first acted.
    decoded: int = 0
    first_action: int | None = None
    rollbacks: int = 0
    ending: str = ""


@dataclass
class Found:
    start: int
    period: int
    text: bytes


def find_loop(texts: list[bytes]) -> Found | None:
    """The shortest period that the reply ends in, numbers aside. It shares no code with the guards."""
    places = [place for place, text in enumerate(texts) if not text.strip().isdigit()]
    words = [texts[place] for place in places]
    for period in range(1, len(words) // LOOP_COPIES + 1):
        start = len(words) - period
        while start and words[start - 1] == words[start - 1 + period]:
            start -= 1
        if len(words) - start >= LOOP_COPIES * period and len(texts) - places[start] >= LOOP_TOKENS:
            # The least rotation names a loop wherever it was entered.
            name = min(b"".join(words[start + at : start + at + period]) for at in range(period))
            return Found(places[start], places[start + period] - places[start], name)
    return None


def generate(decoder: Decoder, prompts: list[str], guards: bool) -> list[Run]:
    """Greedy replies through the engine and postprocess, whose own guards halt the decoder."""
    # A loop that starts late still gets its WITHIN tokens before the limit ends it.
    options = Options(
        max_tokens=MAX_TOKENS + WITHIN * guards, temperature=0, guards="eager" if guards else False
    )
    pipeline, live = Pipeline(decoder.backend), []
    for number, prompt in enumerate(prompts):
        request = Request(messages=[{"role": "user", "content": prompt}], options=options)
        [choice] = pipeline.add(*decoder.prepare(request, str(number)))
        live.append((choice, Run(choice.generation.turn.tokens)))
    while decoder.backend.has_work():
        pipeline.step()
        for choice, run in live:
            if choice.processor.finished:
                run.ending = choice.deltas[-1].guard or choice.deltas[-1].finish_reason or ""
            run.decoded, run.rollbacks = choice.generation.draws, len(choice.generation.turn.rolled_back)
            if run.first_action is None and (run.rollbacks or run.ending not in ("", "stop", "length")):
                run.first_action = run.decoded
    return [run for _, run in live]


def load(model: str) -> Decoder:
    settings = {"model": model, "draft_tokens": 0, "max_model_len": 1024, "kv_cache_gb": 3}
    if "Instruct" in model:
        return Decoder(read_settings(settings))
    with tempfile.TemporaryDirectory() as folder:
        template = Path(folder, "plain.jinja")
        template.write_text(PLAIN_TEMPLATE)
        return Decoder(read_settings(settings | {"chat_template": str(template)}))


def unguarded(decoder: Decoder, prompts: list[str], cache: Path | None) -> list[Run]:
    if cache and cache.exists():
        return msgspec.json.decode(cache.read_bytes(), type=list[Run])
    runs = generate(decoder, prompts, guards=False)
    if cache:
        cache.write_bytes(msgspec.json.encode(runs))
    return runs


def measure(model: str, cache: Path | None, seen: set[bytes]) -> list[tuple[Found, Run, bool]]:
    """Each new loop, its guarded run, and whether that run still ends in a loop."""
    decoder = load(model)
    texts = decoder.vocabulary.texts
    prompts = [form.format(topic) for form, topic in itertools.product(FORMS[model], TOPICS)]
    loops = {}
    for prompt, run in zip(prompts, unguarded(decoder, prompts, cache), strict=True):
        found = find_loop([texts[token] for token in run.tokens]) if run.ending == "length" else None
        if found and found.text not in seen:
            seen.add(found.text)
            loops[prompt] = found
    print(f"{model}: {len(loops)} distinct loops from {len(prompts)} prompts", flush=True)
    return [
        (found, run, run.ending == "length" and find_loop([texts[token] for token in run.tokens]) is not None)
        for found, run in zip(loops.values(), generate(decoder, list(loops), guards=True), strict=True)
    ]


def report(results: list[tuple[Found, Run, bool]]) -> bool:
    total = len(results)
    delays = []
    for found, run, still_loops in results:
        if run.first_action is None or still_loops:
            print(f"  missed, period {found.period} from {found.start}: {found.text[:70]!r}")
        else:
            delays.append((run.first_action - found.start - 2 * found.period, found.period))
    caught = sum(delay <= WITHIN for delay, _ in delays)
    early = sum(delay + period <= WITHIN for delay, period in delays)
    blank = sum(found.text.isspace() for found, _, _ in results)
    runs = [run for _, run, _ in results]
    rolled = [run for run in runs if run.rollbacks]
    saved = sum(max(MAX_TOKENS - run.decoded, 0) for run in runs)
    print(f"{total} loops, {blank} of white space; longest period {max(f.period for f, _, _ in results)}")
    print(
        f"ended or escaped within {WITHIN} tokens of the second copy's end: {caught} ({caught / total:.1%})"
    )
    print(f"  of its start: {early} ({early / total:.1%})")
    print(f"  median tokens from its end: {statistics.median(delay for delay, _ in delays)}")
    print(f"rolled back: {len(rolled)}; then a normal EOS: {sum(run.ending == 'stop' for run in rolled)}")
    print(f"endings: {dict(Counter(run.ending for run in runs).most_common())}")
    print(f"tokens saved: {saved} of the unguarded {total * MAX_TOKENS} ({saved / total / MAX_TOKENS:.1%})")
    return total >= LEAST_LOOPS and 10 * blank <= total and caught >= SHARE * total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the unguarded replies between runs")
    folder = parser.parse_args().cache
    seen: set[bytes] = set()
    results = []
    for model in FORMS:
        results += measure(model, folder / f"{Path(model).name}.json" if folder else None, seen)
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
