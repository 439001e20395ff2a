"""What the token rules and postprocess together cost a token, grammar aside, as the output grows."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

from bench.pairs import row
from bench.workload import TOKENIZERS
from harness.playback import Playback, load_vocabulary
from weir_decoder.vocabulary import Vocabulary
from weir_formats.declared import Function
from weir_formats.parser_config import ParserConfig
from weir_protocol.options import Options, Tool

ROUNDS = 4
OPTIONS = Options(
    tools=(Tool(function=Function("save", parameters={"type": "object"})),), stop=("\n\nEND\n",)
)


def outputs(vocabulary: Vocabulary) -> Iterator[tuple[str, list[int], ParserConfig]]:
    """Python's language reference as an answer, as reasoning and as one argument."""
    # Its topics quote one another, which the guards would rightly take for a loop.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    text = "\n\n".join(paragraphs)
    tokens = vocabulary.encode(text)
    for length in (2_000, 20_000):
        yield f"answer of {length:,} tokens", tokens[:length], ParserConfig()
    yield "reasoning of 20,000 tokens", tokens[:20_000], ParserConfig(starts_in_thinking=True)
    value = "".join(itertools.islice(itertools.cycle(text), 2**20))
    call = json.dumps({"name": "save", "arguments": {"text": value}}, ensure_ascii=False)
    yield "JSON argument of 1 MB", vocabulary.encode(f"<tool_call>{call}</tool_call>"), ParserConfig()
    tags = f"<tool_call><function=save><parameter=text>{value}</parameter></function></tool_call>"
    yield "XML argument of 1 MB", vocabulary.encode(tags), ParserConfig("qwen3_xml")


def microseconds(playback: Playback, tokens: list[int]) -> list[float]:
    marks = [time.perf_counter()]
    marks += (time.perf_counter() for _ in playback.steps(tokens))
    return [1e6 * (after - before) for before, after in itertools.pairwise(marks)]


def main() -> None:
    """A shared machine changes speed from one second to the next, so each case runs several times."""
    vocabulary = load_vocabulary(TOKENIZERS[1])
    cases = list(outputs(vocabulary))
    medians: dict[str, list[tuple[float, float]]] = {name: [] for name, _, _ in cases}
    for name, tokens, parser_config in cases * ROUNDS:
        playback = Playback(vocabulary, OPTIONS, parser_config)
        costs = microseconds(playback, tokens)
        if playback.turn.tokens[: len(tokens)] != tokens:
            sys.exit(f"{name} was cut after {len(costs)} tokens, so it cannot be timed")
        medians[name].append((statistics.median(costs), statistics.median(costs[-1000:])))
    row("median µs a token, least to most", "all tokens", "the last 1,000")
    for name, rounds in medians.items():
        columns = list(zip(*rounds, strict=True))
        row(name, *(f"{min(column):.0f}–{max(column):.0f}" for column in columns))


if __name__ == "__main__":
    main()
