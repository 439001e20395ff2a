"""Thinking is closed when a long stretch of it says nothing new, and left alone while it moves on."""

import itertools
from random import Random

import pytest

from tests.decoder.rules.play import THINKING, Play, ramble, replay

SAFE = {"level": "safe", "parser_config": THINKING, "room": 99999}
ENGLISH = (
    ["Wait, let me count again.", "Hmm, that seems off.", "No, once more.", "Let me read it slowly."],
    [" Each side has {} trees,", " One could say there are {},", " I got {} before,"],
    [" but the corners are shared.\n", " unless the gate takes a place.\n", " or is it one more?\n"],
)
CHINESE = (
    ["等等，再数一遍。", "嗯，好像不对。", "不，重新来。"],
    ["每边有{}棵树，", "之前算出来是{}，"],
    ["但角上的重复了。", "除非门占了一个位置。"],
)
HINDI = (
    ["रुको, फिर से गिनता हूँ।", "यह ठीक नहीं लगता।"],
    [" हर तरफ़ {} पेड़ हैं,", " पहले मुझे {} मिला था,"],
    [" पर कोने साझा हैं।\n", " या एक और है?\n"],
)


def circle(slots=ENGLISH, numbers=(14,), turns=300):
    rng = Random(0)
    return "".join("".join(map(rng.choice, slots)).format(rng.choice(numbers)) for _ in range(turns))


def hanoi(disks, start="left", spare="middle", goal="right"):
    if not disks:
        return ""
    move = f"Move disk {disks} from the {start} peg to the {goal} peg.\n"
    return hanoi(disks - 1, start, goal, spare) + move + hanoi(disks - 1, spare, start, goal)


@pytest.mark.parametrize(
    "text",
    [
        circle(),
        circle(numbers=(14, 15, 16)),
        circle(numbers=("4 * 4 - 2 = 14", "14 + 2 = 4 * 4")),
        circle(CHINESE),
        circle(HINDI),
        ramble(1500) + circle(),
    ],
    ids=["reworded", "changing numbers", "arithmetic", "Chinese", "Hindi", "after real thought"],
)
def test_a_circle_of_thought_is_closed_and_an_answer_follows(single, text):
    play = Play(single, **SAFE).write(text)
    assert len(play.turn.tokens) < 5000
    reply = play.obey().write("14.").stop().reply
    assert (reply.content, reply.finish_reason, reply.guard) == ("14.", "stop", None)
    assert ("thinking_closed", "think_loop") in [(each.name, each.detail) for each in reply.interventions]


WORKINGS = {
    "trial division": "".join(f"Try {n}: 104729 / {n} leaves {104729 % n}, so no.\n" for n in range(2, 324)),
    "one counter": "".join(
        f"Now I look at whether {n} would do. It does not, so I go on to the next one.\n" for n in range(300)
    ),
    "pairs": "".join(
        f"With {a} coins in the left hand and also {b} coins in the right hand, it fails.\n"
        for a, b in itertools.product(range(16), repeat=2)
    ),
    "a trace": hanoi(8),
    "four drafts": "".join(ramble(1200, f".\nDraft {n} needs work.\n") for n in range(4)),
}


@pytest.mark.parametrize("name", WORKINGS)
def test_working_that_moves_on_is_left_alone(single, name):
    reply = replay(single, WORKINGS[name] + "</think>Yes.", **SAFE)
    assert (reply.content, reply.interventions) == ("Yes.", [])


def test_the_tokenizer_hardly_moves_the_close(single, several):
    closed = [len(Play(words, **SAFE).write(circle()).raw) for words in (single, several)]
    assert max(closed) < 12_000
    assert abs(closed[0] - closed[1]) < 400


@pytest.mark.parametrize("off", [{"guards": False}, {"settings": {"disabled_guards": "think_loop"}}])
def test_it_can_be_switched_off(single, off):
    assert replay(single, circle() + "</think>Yes.", **SAFE, **off).interventions == []


def test_an_answer_that_says_nothing_new_is_left_alone(single):
    assert replay(single, "Hm.</think>" + circle(), **SAFE).content.strip() == circle().strip()
