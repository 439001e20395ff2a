import calendar

import pytest

from tests.decoder.rules.play import NO_TEXT_GUARDS, Play, ramble, replay, replayed
from tests.postprocess.replies import TOOLS, calls, written

START = "Here is the route."
AGAIN = " Then we walk down to the harbour and look at the boats for a little while."


def alone(words, text, **options):
    """The reply with postprocess's own loop guards off."""
    return replay(words, text, settings=NO_TEXT_GUARDS, **options)


def visits(places):
    return "".join(
        f" After that we go on to see the{place} and stay there for most of the day." for place in places
    )


def test_a_looping_sentence_is_taken_back_and_the_client_sees_one_copy(words):
    play = Play(words).write(START + AGAIN * 9)
    assert (play.raw, play.shown, len(play.turn.rolled_back)) == (START + AGAIN, START + AGAIN, 1)
    assert not play.may(" Then")
    reply = play.write(" At").write(" last we rest. Then home.").stop().reply
    assert (reply.content, reply.finish_reason) == (START + AGAIN + " At last we rest. Then home.", "stop")
    assert reply.usage.completion_tokens == len(play.turn.tokens)


def test_the_third_loop_ends_the_turn(words):
    play = Play(words).write(START + AGAIN * 9).write(" Go up the hill again." * 20)
    assert (play.turn.ending, len(play.turn.rolled_back)) == (None, 2)
    reply = play.write(" Sit by the well again." * 20).reply
    assert reply.content == START + AGAIN + " Go up the hill again. Sit by the well again."
    assert (reply.finish_reason, reply.guard) == ("length", "content_loop")


def test_a_second_rollback_to_the_same_place_bans_both_tokens(words):
    other = " Next comes the long climb to the old fort."
    play = Play(words).write(START + (other + AGAIN) * 9).write(AGAIN * 9)
    assert (play.raw, play.may(" Then"), play.may(" Next")) == (START + other + AGAIN, False, False)


def test_tokens_taken_back_are_refunded(words):
    play = Play(words, max_tokens=100).write(START + AGAIN * 9).write(ramble(200))
    assert play.reply.content == START + AGAIN + ramble(100 - len(words.encode(START + AGAIN)))


def test_a_replay_cannot_be_resampled_so_it_ends(words):
    play = replayed(words, AGAIN.strip() + AGAIN * 9)
    assert (play.reply.content, play.reply.guard, len(play.turn.rolled_back)) == (
        AGAIN.strip(),
        "content_loop",
        0,
    )


def test_a_repeat_that_breaks_off_is_released_at_once(words):
    play = Play(words).write(START + AGAIN + " Then we walk down")
    assert play.shown == START + AGAIN
    assert play.write(" again").shown == START + AGAIN + " Then we walk down again"


@pytest.mark.parametrize(("distance", "withheld"), [(64, True), (65, False)])
def test_a_sentence_is_withheld_only_if_it_repeats_one_nearby(words, distance, withheld):
    play = Play(words).write(ramble(distance - 1, ".") + ramble(20))
    assert play.shown == ramble(distance - 1, ".") + ("" if withheld else ramble(20))


@pytest.mark.parametrize("end", ["eos", "length"])
def test_two_copies_are_an_ordinary_answer(words, end):
    assert replay(words, START + AGAIN * 2, end).content == START + AGAIN * 2


def test_a_halt_sends_nothing_that_was_withheld(words):
    play = Play(words).write(START + AGAIN * 2)
    play.turn.halt()
    assert play.turn.ending.offset == len(START + AGAIN)


@pytest.mark.parametrize(("copies", "guard"), [(47, None), (48, "content_loop")])
def test_a_loop_in_prose_spans_48_tokens(words, copies, guard):
    assert alone(words, " very" * copies).guard == guard


def test_a_loop_with_no_sentence_end_is_withheld_too(words):
    play = Play(words).write("It was" + " very" * 99)
    assert play.turn.rolled_back == ["content_loop"]
    assert play.shown == play.raw
    assert play.raw.count("very") < 24


@pytest.mark.parametrize(("period", "guard"), [(256, "content_loop"), (257, None)])
def test_the_longest_period_is_256_tokens(words, period, guard):
    assert alone(words, ramble(period) * 4).guard == guard


@pytest.mark.parametrize(
    ("start", "row"),
    [
        ("```\n", "keep the line as it is\n"),
        ("", "| open | open | shut |\n"),
        ("[", "0, "),
        ("", "yes,no,yes\n"),
    ],
)
def test_code_tables_and_data_may_repeat_for_1024_tokens(words, start, row):
    size = len(words.encode(row * 100)) / 100
    short, long = (start + row * int(tokens / size) for tokens in (1000, 1060))
    assert alone(words, short).content == short
    assert alone(words, long).guard == "content_loop"


@pytest.mark.parametrize(
    "text",
    [
        ", ".join(map(str, range(900))),
        "".join(f"| {n} | free | free |\n" for n in range(200)),
        "".join(f"{n} times 7 is {n * 7}.\n" for n in range(99)),
        "".join(f"- Room {n} is free for the whole of the night.\n" for n in range(10, 60)),
        "".join(
            f"In {n} the club won {n % 7} of its games at home and none away. " for n in range(1990, 2020)
        ),
        "".join(
            f"On {day} the shop opens at nine and shuts at five in the afternoon. "
            for day in calendar.day_name
        ),
        "".join(
            f"- The{word} room is free for the whole of the night and the next day.\n"
            for word in ramble(30).split()
        ),
        "".join(f'"font{n}" is a name that is kept for this family and no other.\n' for n in range(40)),
        "| a |" + " " * 400 + "|\n",
        "A heading\n" + "=" * 400,
    ],
    ids=["count", "table", "sums", "rooms", "years", "week", "list", "names", "padding", "rule"],
)
def test_text_that_is_alike_but_says_something_new_passes(words, text):
    reply = replay(words, text)
    assert (reply.content, reply.guard) == (text, None)


@pytest.mark.parametrize(("items", "guard"), [(3, None), (5, "content_loop")])
def test_a_list_in_which_only_the_numbers_change_is_a_loop(words, items, guard):
    assert alone(words, "".join(f"{n + 1}.{AGAIN}\n" for n in range(items))).guard == guard


@pytest.mark.parametrize(("period", "guard"), [(" for...", "content_loop"), (" 0...", None)])
def test_a_word_that_trails_off_again_and_again_is_a_loop_in_prose(words, period, guard):
    assert alone(words, "I have waited" + period * 60).guard == guard


def test_item_10_is_a_copy_of_item_9_whatever_else_they_count(words):
    text = "".join(f"{n}. The mill was built in 1850 and shut in 1961.\n" for n in range(8, 13))
    assert alone(words, text).guard == "content_loop"


@pytest.mark.parametrize(("copies", "guard"), [(4, None), (6, "content_loop")])
def test_a_long_block_of_code_is_a_loop_from_five_copies(words, copies, guard):
    block = "def area(self):\n    size = self.width * self.height - self.hole\n    size += self.rim / 2\n"
    block += "    if size < self.least:\n        raise ValueError(size)\n    return size * self.scale\n\n"
    assert alone(words, "```python\n" + block * copies).guard == guard


@pytest.mark.parametrize(("copies", "guard"), [(7, None), (13, "content_loop")])
def test_a_short_block_of_code_needs_more_copies(words, copies, guard):
    block = "def area(self):\n    return self.width * self.height - self.hole\n\n"
    assert alone(words, "```python\n" + block * copies).guard == guard


@pytest.mark.parametrize(("steps", "guard"), [(7, None), (9, "content_loop")])
def test_one_sentence_with_a_counter_in_it_is_a_loop_from_eight_copies(words, steps, guard):
    assert (
        alone(words, "".join(f" Try {n + 1} failed so we will try it again." for n in range(steps))).guard
        == guard
    )


@pytest.mark.parametrize(("count", "guard"), [(7, None), (10, "fuzzy_repetition")])
def test_one_sentence_with_a_new_word_each_time_is_a_loop_from_eight_copies(words, count, guard):
    assert alone(words, visits(f" {word}" for word in ramble(count).split())).guard == guard


def test_near_copies_that_bring_nothing_new_are_a_loop_from_three(words):
    assert alone(words, visits([" mill", " farm"] * 2 + [" farm"])).guard == "fuzzy_repetition"


@pytest.mark.parametrize(("size", "guard"), [(255, None), (256, "content_loop")])
def test_256_bytes_of_white_space_are_a_loop(words, size, guard):
    assert alone(words, "Yes" + " " * size).guard == guard


def test_endless_blank_lines_are_taken_back(words):
    play = Play(words).write("Yes")
    while not play.turn.rolled_back:
        play.write("\n")
    assert play.raw == "Yes\n"
    assert not play.may("\n")


@pytest.mark.parametrize("off", [{"guards": False}, {"ignore_eos": True}])
def test_a_request_can_turn_the_guards_off_and_then_nothing_is_withheld(words, off):
    assert Play(words, **off).write(START + AGAIN * 9).shown == START + AGAIN * 9


@pytest.mark.parametrize(
    ("wanted", "copies", "guard"),
    [
        ({"max_pattern_size": 40, "min_count": 10}, 9, None),
        ({"max_pattern_size": 40, "min_count": 10}, 11, "content_loop"),
        ({"max_pattern_size": 5, "min_count": 2}, 20, None),
        ({"min_pattern_size": 40, "max_pattern_size": 60, "min_count": 3}, 6, None),
    ],
)
def test_a_request_can_set_the_periods_and_the_count(words, wanted, copies, guard):
    assert alone(words, START + AGAIN * copies, repetition_detection=wanted).guard == guard


def test_an_argument_may_repeat_itself(words):
    reply = replay(
        words,
        written("qwen3_xml", arguments={"text": AGAIN * 90}),
        tools=TOOLS,
        parser_config={"dialect": "qwen3_xml"},
    )
    assert calls(reply) == [("note", {"text": AGAIN * 90})]


def test_a_loop_cannot_hide_behind_stray_markers(words):
    assert alone(words, (AGAIN + "</think>") * 9).guard == "content_loop"
