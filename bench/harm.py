"""What each guard level does to honest output, and how soon it ends an endless loop."""

import itertools
import json
import statistics
import sys
from collections.abc import Iterable
from typing import Annotated, NamedTuple, cast, get_args

import typer

from bench.corpus import Loop, Sample, Split, honest, long_honest, loops, thought_circles
from bench.documents import documents
from bench.pairs import row
from bench.workload import TOKENIZERS
from harness.playback import Playback, load_vocabulary
from weir_decoder.grammar.compiler import GrammarCompiler
from weir_decoder.grammar.request import RequestGrammars
from weir_decoder.rules.cycles import LONGEST_PERIOD
from weir_decoder.vocabulary import Vocabulary
from weir_formats.declared import Function
from weir_formats.parser_config import ParserConfig
from weir_protocol.guards import GuardLevel
from weir_protocol.options import Options, Replay, ResponseFormat, Tool
from weir_protocol.settings.rules import RuleSettings

LEVELS: tuple[GuardLevel, ...] = get_args(GuardLevel)
# A token is late if the client does not have it this many steps after it was sampled.
LATE_STEPS = 8
# A loop is missed if it is still running after this many tokens.
LOOP_TOKENS = 12_000

_TOOLS = (Tool(function=Function("save", parameters={"properties": {"text": {"type": "string"}}})),)
_CALL = '<tool_call>\n{"name": "save", "arguments": {"text": "'


class Outcome(NamedTuple):
    harm: str
    tokens: int
    late: int


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def play(sample: Sample, vocabulary: Vocabulary, level: GuardLevel) -> Outcome:
    """Harm is any intervention, any token that a mask forbids, and any other change to the text."""
    channel, text = sample.channel, sample.text
    output = {
        "answer": text,
        "reasoning": f"{text}\n</think>\nDone.",
        "argument": f'{_CALL}{_escaped(text)}"}}}}\n</tool_call>',
    }[channel]
    config = ParserConfig(starts_in_thinking=channel == "reasoning")
    playback = Playback(vocabulary, Options(tools=_TOOLS, guards=level), config)
    tokens = vocabulary.encode(output)
    ends = list(itertools.accumulate(len(vocabulary.texts[token]) for token in tokens))
    shown = late = 0
    for step, deltas in enumerate(playback.steps([*tokens, vocabulary.main_eos])):
        shown += sum(len(delta.content.encode()) for delta in deltas)
        # Counted at the client, so that what postprocess holds back counts too.
        late += channel == "answer" and step >= LATE_STEPS and ends[step - LATE_STEPS] > shown
    reply = playback.choice.reply
    if done := [*playback.turn.interventions, *reply.interventions]:
        harm = f"{done[0].name} ({done[0].detail})"
    elif playback.first_masked is not None:
        harm = "masked"
    elif channel == "argument":
        harm = "" if json.loads(reply.calls[0].arguments) == {"text": text} else "changed"
    else:
        harm = "" if (reply.content == text or reply.reasoning.strip() == text.strip()) else "changed"
    return Outcome(harm, len(tokens) * (channel == "answer"), late)


def _as_written(loop: Loop) -> tuple[str, str]:
    """Its lead and its period, as they stand in the model's output."""
    if loop.channel == "argument":
        return _CALL + _escaped(loop.lead), _escaped(loop.period)
    return loop.lead, loop.period


def wasted(loop: Loop, vocabulary: Vocabulary, grammars: GrammarCompiler, level: GuardLevel) -> int | None:
    """The loop's tokens until a guard first acts, or None if none does."""
    lead, period = _as_written(loop)
    copies = 1
    while (tokens := len(vocabulary.encode(period * copies))) < LOOP_TOKENS // 8:
        copies *= 2
    copies = copies * LOOP_TOKENS // tokens + 1
    as_json = loop.channel == "json"
    options = Options(
        tools=() if as_json else _TOOLS,
        response_format=ResponseFormat("json_object") if as_json else None,
        guards=level,
        replay=Replay(lead + period * copies, "length"),
    )
    config = ParserConfig(starts_in_thinking=loop.channel == "reasoning", json_answer=as_json)
    grammar = RequestGrammars(grammars, options, config)
    playback = Playback(vocabulary, options, config, grammar=grammar)
    playback.pipeline.run()
    reply = playback.choice.reply
    closed = [each.token for each in reply.interventions if each.detail == "think_loop"]
    if not (closed or reply.guard):
        return None
    return min(closed, default=playback.choice.generation.draws) - len(vocabulary.encode(lead))


def circled(circle: Sample, vocabulary: Vocabulary, level: GuardLevel) -> int | None:
    """The tokens of thinking until a guard closes it, or None if none does."""
    playback = Playback(vocabulary, Options(guards=level), ParserConfig(starts_in_thinking=True))
    for _ in playback.steps(vocabulary.encode(circle.text)[:LOOP_TOKENS]):
        if done := playback.turn.interventions:
            return done[0].token if done[0].detail == "think_loop" else None
    return None


def report_harm(title: str, samples: Iterable[Sample], vocabulary: Vocabulary, verbose: bool) -> bool:
    """Returns whether `safe` harmed none."""
    samples = list(samples)
    outcomes = {level: [play(sample, vocabulary, level) for sample in samples] for level in LEVELS}
    row(f"{title}: changed, of {len(samples)}", *(sum(bool(o.harm) for o in of) for of in outcomes.values()))
    unharmed = [[each for each in of if not each.harm] for of in outcomes.values()]
    shares = (sum(o.late for o in of) / max(sum(o.tokens for o in of), 1) for of in unharmed)
    row(f"{title}: tokens late", *(f"{share:.2%}" for share in shares))
    for sample, outcome in zip(samples, outcomes["safe"], strict=True):
        if verbose and outcome.harm:
            print(f"  {outcome.harm}: {sample.kind}, {sample.script}, {sample.channel}: {sample.text[:70]!r}")
    return not any(outcome.harm for outcome in outcomes["safe"])


def _report_ended(title: str, results: dict[GuardLevel, list[int | None]]) -> None:
    ended = [[tokens for tokens in of if tokens is not None] for of in results.values()]
    row(f"{title}: ended, of {len(results['safe'])}", *map(len, ended))
    row(f"{title}: median tokens until then", *(f"{statistics.median(of or [0]):,.0f}" for of in ended))
    row(f"{title}: most tokens until then", *(f"{max(of, default=0):,}" for of in ended))


def report_circles(circles: list[Sample], vocabulary: Vocabulary, verbose: bool) -> None:
    results = {level: [circled(circle, vocabulary, level) for circle in circles] for level in LEVELS}
    _report_ended("circles of thought", results)
    for circle, tokens in zip(circles, results["safe"], strict=True):
        if verbose and tokens is None:
            print(f"  missed: {circle.kind}, {circle.script}")


def report_loops(endless: list[Loop], vocabulary: Vocabulary, verbose: bool) -> bool:
    """Returns whether `safe` ended every loop whose period is within its limit."""
    within = [loop for loop in endless if len(vocabulary.encode(_as_written(loop)[1])) <= LONGEST_PERIOD]
    grammars = GrammarCompiler(vocabulary, RuleSettings())
    results = {level: [wasted(loop, vocabulary, grammars, level) for loop in within] for level in LEVELS}
    _report_ended("exact loops", results)
    row("exact loops: left out, for too long a period", len(endless) - len(within))
    for loop, tokens in zip(within, results["safe"], strict=True):
        if verbose and tokens is None:
            print(f"  missed: {loop.kind}, {loop.channel}: {loop.period[:70]!r}")
    return None not in results["safe"]


def main(
    split: Annotated[str, typer.Option(help="tune, test or fresh")] = "fresh",
    with_documents: Annotated[bool, typer.Option(help="Also run excerpts of real documents.")] = True,
    verbose: Annotated[bool, typer.Option(help="Show each sample that `safe` gets wrong.")] = False,
) -> None:
    """Exits with 1 if `safe` changes an honest sample or misses an exact loop."""
    if split not in get_args(Split):
        raise typer.BadParameter("must be tune, test or fresh", param_hint="--split")
    half, right = cast(Split, split), True
    for name in TOKENIZERS:
        vocabulary = load_vocabulary(name)
        print()
        row(name, *LEVELS)
        right &= report_harm("honest repeats", honest(half), vocabulary, verbose)
        right &= report_loops(loops(half), vocabulary, verbose)
        if long := long_honest(half):
            right &= report_harm("long honest repeats", long, vocabulary, verbose)
            report_circles(thought_circles(half), vocabulary, verbose)
        if with_documents:
            excerpts = (Sample(kind, "", "", "answer", text) for kind, text in documents(vocabulary))
            right &= report_harm("documents", excerpts, vocabulary, verbose)
    sys.exit(not right)


if __name__ == "__main__":
    typer.run(main)
