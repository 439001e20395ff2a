"""Properties of the rules and postprocess together, over generated outputs."""

import re
from typing import get_args
from unittest.mock import patch

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.decoder.rules.play import SEVERAL, SINGLE, THINKING, Play, load, ramble, replay, replayed
from tests.postprocess.replies import TOOLS, calls, summary, written
from weir_decoder.rules.turn import Turn
from weir_formats.dialects import DIALECTS
from weir_postprocess.choice import ChoiceProcessor
from weir_protocol.deltas import join
from weir_protocol.frames import TokenChunk
from weir_protocol.guards import Guard

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
vocabularies = st.sampled_from([SINGLE, SEVERAL]).map(load)
dialects = st.sampled_from(list(DIALECTS))
LOOP = " We turn left at the old mill and walk on to the bridge."
PARTS = [
    *("<think>", "</think>", "<tool_response>", "<tool_call>", "</tool_call>", "<parameter=n>", "<tool", "<"),
    *("`", "\n```\n", "\n", " ", "Yes.", " and so", "é𠮷", "STOP", "assistant\n"),
    *('"', "**", "    ", '{"name": "note", "arguments": {}}', "<function=note>", "</function>"),
]


@st.composite
def outputs(draw, extra=()):
    dialect = draw(dialects)
    call = written(dialect, arguments={"n": 1})
    parts = draw(st.lists(st.sampled_from([*PARTS, call, call * 9, call[:40], *extra]), max_size=12))
    options = {"tools": TOOLS} if draw(st.booleans()) else {}
    options["level"] = draw(st.sampled_from(["safe", "eager"]))
    parser_config = {"dialect": dialect, "starts_in_thinking": draw(st.booleans())}
    return "".join(parts), options | {
        "parser_config": parser_config,
        "stop": "STOP",
        "return_token_ids": True,
    }


@seeded
@given(vocabularies, outputs([LOOP * 6]), st.integers(1, 60))
def test_any_framing_of_the_released_tokens_gives_the_same_reply(words, output, size):
    play = replayed(words, output[0], **output[1])
    turn, choice, deltas = play.turn, ChoiceProcessor(play.header, 0), []
    for start in range(0, turn.released, size):
        places = range(start, min(start + size, turn.released))
        ending = turn.ending if places.stop == turn.released else None
        deltas += choice.feed(
            TokenChunk(0, play.sent[start : places.stop], list(map(turn.text_of, places)), ending=ending)
        )
    framed = join(deltas)
    assert (summary(framed), framed.token_ids, framed.usage) == (
        summary(play.reply),
        play.reply.token_ids,
        play.reply.usage,
    )


@seeded
@given(outputs())
def test_any_tokenization_gives_the_same_reply_unless_a_count_of_tokens_fires(output):
    text, options = output
    wide = {
        "spontaneous_budget": 9999,
        "suppress_streak": 9999,
        "repeated_call_wait": 9999,
        "think_loop_after": 9999,
        "answer_after_thinking": False,
    }
    one, other = (replay(load(name), text, settings=wide, **options) for name in (SINGLE, SEVERAL))
    bytewise = Play(load(SEVERAL), settings=wide, grammar=False, guards=False, **options)
    for byte in text.encode():
        bytewise.take(bytewise.words.texts.index(bytes([byte])))
    assert summary(one) == summary(other)
    if one.guard not in ("content_loop", "tool_reopen_cap", "in_think_tool_leak"):
        assert summary(one) == summary(bytewise.stop().reply)


@seeded
@given(vocabularies, outputs([LOOP * 6, " " * 300]), st.integers(1, 300))
def test_every_turn_ends_with_its_cause_and_within_its_budget(words, output, max_tokens):
    play = replayed(words, output[0], max_tokens=max_tokens, **output[1])
    assert play.reply.finish_reason
    assert play.reply.usage.completion_tokens <= max_tokens
    assert play.reply.guard in (None, *get_args(Guard))
    assert play.turn.ending.offset <= sum(len(play.turn.text_of(i)) for i in range(play.turn.released))


@seeded
@given(
    vocabularies,
    dialects,
    st.text(
        st.characters(codec="utf-8", min_codepoint=32, max_codepoint=0x2FFFF) | st.sampled_from("\n<>`. ")
    ),
)
def test_text_without_markers_arrives_unchanged(words, dialect, text):
    assert replay(words, text, tools=TOOLS, parser_config={"dialect": dialect}).content == text


@seeded
@given(
    vocabularies, dialects, st.lists(st.lists(st.sampled_from([*PARTS, LOOP * 6])).map("".join), max_size=4)
)
def test_calls_come_back_with_their_arguments(words, dialect, texts):
    made = [("note", {"text": f"a{text}"}) for text in texts]
    # This can also be read as a value with no closer, and then another argument or call.
    assume(
        not any(
            re.search(r"</function>\s*(</tool_call>\s*<tool_call>\s*)?<function=note>|\n<parameter=n>", text)
            for text in texts
        )
    )
    output = "".join(written(dialect, *call) for call in made)
    assert calls(replay(words, output, tools=TOOLS, parser_config={"dialect": dialect})) == made


@seeded
@given(
    vocabularies,
    st.lists(st.sampled_from(["Yes.\n", "`a` ", "```\nb\n```\n", written("hermes"), " Fine."]), max_size=4),
    st.sampled_from([LOOP, " very", " \n", " Go on.\n"]),
    st.lists(st.sampled_from([*PARTS, written("hermes"), LOOP * 6, LOOP]), max_size=8),
)
def test_after_a_rollback_a_turn_goes_on_like_a_fresh_one_on_the_kept_tokens(words, before, loop, after):
    options = {"tools": TOOLS, "parser_config": THINKING, "max_tokens": 700}
    rolled = Play(words, settings={"max_rollbacks": 1}, **options).write("Hm.</think>" + "".join(before))
    while not rolled.turn.rolled_back and not rolled.turn.ending:
        rolled.write(loop)
    # In an open fence, the budget may run out before the repeats count as a loop.
    assume(rolled.turn.rolled_back)
    fresh = Play(words, settings={"max_rollbacks": 0}, **options)
    for token in rolled.turn.tokens:
        fresh.take(token)
    for token in [*words.encode(ramble(1) + "".join(after)), words.main_eos]:
        assert rolled.turn.mask().allows(token) == fresh.turn.mask().allows(token)
        if not fresh.turn.mask().allows(token):
            continue
        assert rolled.take(token) == fresh.take(token)
        assert (rolled.turn.released, rolled.turn.ending) == (fresh.turn.released, fresh.turn.ending)
    assert summary(rolled.reply) == summary(fresh.reply)


def _trace(words, text, **options):
    """All that a backend and a client can see of a turn, token by token."""
    play, seen = Play(words, **options), []
    for token in [*words.encode(text), words.main_eos]:
        mask = play.turn.mask()
        kept = play.take(token if mask.forced is None else mask.forced)
        seen.append((mask.forced, mask.banned, kept, play.turn.released, play.turn.rollback_lengths()))
    play.turn.halt()
    return seen, play.turn.ending, play.raw, play.turn.interventions


@seeded
@given(
    vocabularies,
    outputs([LOOP * 3, LOOP * 40, " very" * 400]),
    st.integers(1, 900),
    st.integers(0, 60),
    st.integers(0, 60),
    st.booleans(),
)
def test_text_that_skips_the_rules_ends_as_if_they_had_seen_it(words, output, most, least, budget, as_json):
    text, options = output
    options |= {"max_tokens": most, "min_tokens": min(least, most), "thinking_token_budget": budget}
    options |= {"level": "safe", "settings": {"cycle_prose_span": 300}}
    if as_json:
        options["response_format"] = {"type": "json_object"}
    skimmed = _trace(words, text, **options)
    with patch.object(Turn, "skim", lambda *_: False):
        assert skimmed == _trace(words, text, **options)


def test_most_prose_skips_the_rules_in_thinking_and_after_it():
    play = Play(load(SINGLE), level="safe", tools=TOOLS, parser_config=THINKING)
    for marker in ("Hm", ".</think>So"):
        play.write(marker + " then")
        tokens = play.words.encode(ramble(64))
        assert sum(play.turn.skim(token) or play.turn.take(token) < 0 for token in tokens) >= 60


ROLES = ["useruser ", "\nuser\n", " tool", " user", "assistant", " ST", "OP", LOOP]


@seeded
@given(vocabularies, outputs(ROLES * 3), st.booleans(), st.booleans())
def test_runs_read_as_one_give_the_same_reply_and_interventions(words, output, stop, role_lines):
    options = output[1] | {"level": "safe", "stop": ["STOP", "user w"] if stop else None}
    play = replayed(words, output[0], settings={"drop_role_lines": role_lines}, **options)
    turn, choice = play.turn, ChoiceProcessor(play.header, 0)
    chunk = TokenChunk(0, play.sent, turn.texts_of(0, len(play.sent)), ending=turn.ending)
    chunk.interventions = tuple(turn.interventions)
    whole = join(choice.feed(chunk))
    assert (summary(whole), whole.usage, whole.interventions) == (
        summary(play.reply),
        play.reply.usage,
        play.reply.interventions,
    )
