"""Calls on a remote engine are checked as on a local one."""

import json
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import partial
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from harness.round_trip import QUESTION
from tests.decoder.rules.wishes import OnThreads, Wish, granted, mutated
from tests.formats.models import calls, tool
from tests.remote.offline import json_answer, resubmits

ARGUMENTS = {"text": "The river rose over the weir", "n": 12}
GOOD = f"<tool_call>\n{json.dumps({'name': 'note', 'arguments': ARGUMENTS})}\n</tool_call>"
TOOLS = [tool(strict=True, n={"type": "integer"}, text={"type": "string"})]


def wishing(weir, engine, good, options, change=None):
    """Makes the engine's model want this output, after a `change` to it."""
    vocabulary = weir.decoder.vocabulary
    parser = SimpleNamespace(
        decoder=weir.decoder, tokens_of=lambda text: [*vocabulary.encode(text), vocabulary.main_eos]
    )
    wish = Wish(parser, change(parser) if change else parser.tokens_of(good), good)
    start = len(weir.prepare(QUESTION, **options)[1][0].prompt)

    def model(context):
        row, ranked = np.linspace(-30, -60, vocabulary.size), wish.ranked(context[start:])
        row[ranked] = -np.arange(len(ranked))
        return row

    engine.model = model
    return wish


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_good_call_is_one_request(connect, engine, choice):
    weir, options = connect(engine), {"tools": TOOLS, "tool_choice": choice, "max_tokens": 80}
    wishing(weir, engine, GOOD, options)
    reply = weir.ask(QUESTION, **options).reply
    assert (calls(reply), reply.interventions, len(engine.requests)) == ([("note", ARGUMENTS)], [], 1)


@pytest.mark.parametrize("more", [{}, {"tool_choice": "required", "logprobs": 1}])
def test_a_slip_gets_the_reply_that_the_rules_alone_give(connect, engine, stack, more):
    weir, options = connect(engine), {"tools": TOOLS, "max_tokens": 80, "temperature": 0} | more
    overruled, rules = 0, copy(weir.decoder)
    weir.decoder.prepare = partial(rules.prepare, jobs=OnThreads(stack.enter_context(ThreadPoolExecutor(1))))
    for seed in range(6):
        wish = wishing(
            weir, engine, GOOD, options, lambda parser, seed=seed: mutated(parser, GOOD, Random(seed))
        )
        alone, remote = granted(rules, wish, options), weir.ask(QUESTION, **options)
        assert wish.spelled(remote.sent) == wish.spelled(alone.tokens), wish.spelled(wish.wanted)
        notes = [(each.name, each.detail) for each in remote.reply.interventions if each.name != "resubmit"]
        assert set(notes) == {(each.name, each.detail) for each in alone.reply.interventions}
        overruled += bool(alone.noted("overruled"))
    assert overruled


def test_a_json_answer_is_closed_at_the_limit_of_resubmissions(connect, engine):
    weir = connect(engine, max_resubmits=0)
    options = json_answer(TOOLS[0]["function"]["parameters"])
    for wanted in "Certainly!", '{"text": "a", "n": twelve}':
        wishing(weir, engine, wanted, options)
        choice = weir.ask(QUESTION, **options)
        assert json.loads(choice.reply.content).keys() == {"n", "text"}
        assert (choice.reply.finish_reason, resubmits(choice)) == ("length", [])
