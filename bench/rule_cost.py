"""What the token rules and postprocess together cost a token, grammar aside, as the output grows."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

from bench.playback import TOKENIZERS, Playback, load_vocabulary
from weir_decoder.vocabulary import Vocabulary
from weir_protocol.frames import Framing
from weir_protocol.options import Function, Options, Tool

MOST_MICROSECONDS = 30
OPTIONS = Options(
    tools=(Tool(function=Function("save", parameters={"type": "object"})),), stop=("\n\nEND\n",)
)


def outputs(vocabulary: Vocabulary) -> Iterator[tuple[str, list[int], Framing]]:
    """Python's language reference as an answer, as reasoning and as one argument."""
    # Its topics quote one another, which the guards would rightly take for a loop.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    text = "\n\n".join(paragraphs)
    tokens = vocabulary.encode(text)
    for length in (2_000, 20_000):
        yield f"answer of {length:,} tokens", tokens[:length], Framing()
    yield "reasoning of 20,000 tokens", tokens[:20_000], Framing(starts_in_thinking=True)
    value = "".join(itertools.islice(itertools.cycle(text), 2**20))
    call = json.dumps({"name": "save", "arguments": {"text": value}}, ensure_ascii=False)
    yield "JSON argument of 1 MB", vocabulary.encode(f"<tool_call>{call}</tool_call>"), Framing()
    tags = f"<tool_call><function=save><parameter=text>{value}</parameter></function></tool_call>"
    yield "XML argument of 1 MB", vocabulary.encode(tags), Framing("qwen3_xml")


def microseconds(playback: Playback) -> list[float]:
    marks = [time.perf_counter()]
    marks += (time.perf_counter() for _ in playback.steps())
    return [1e6 * (after - before) for before, after in itertools.pairwise(marks)]


def main() -> int:
    vocabulary = load_vocabulary(TOKENIZERS[1])
    print(f"{'µs a token':28} {'median':>7} {'mean':>7} {'median of the last 1,000':>25}")
    worst = 0.0
    for name, tokens, framing in outputs(vocabulary):
        playback = Playback(vocabulary, tokens, OPTIONS, framing)
        costs = microseconds(playback)
        if playback.turn.tokens[: len(tokens)] != tokens:
            sys.exit(f"{name} was cut after {len(costs)} tokens, so it cannot be timed")
        median, last = statistics.median(costs), statistics.median(costs[-1000:])
        print(f"{name:28} {median:7.1f} {statistics.fmean(costs):7.1f} {last:25.1f}")
        worst = max(worst, median, last)
    return 0 if worst < MOST_MICROSECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
