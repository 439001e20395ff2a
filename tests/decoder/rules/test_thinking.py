import pytest

from tests.decoder.rules.play import THINKING, Play, ramble, replay

CIRCLE = " Let me weigh the second option once more."


def thought(play):
    """The reasoning up to a forced close."""
    assert play.turn.forced_run(8) == play.words.encode("</think>")
    return play.obey().write("Done.").stop().reply.reasoning.strip()


def test_a_model_may_think_again_or_close_twice(single):
    play = Play(single, parser_config=THINKING).write("Hm.</think>\n<think>More.</think></think>Yes.")
    reply = play.stop().reply
    assert (reply.reasoning.split(), reply.content) == (["Hm.", "More."], "Yes.")


def test_a_forced_close_cannot_be_undone_before_the_answer_has_begun(single):
    play = Play(single, parser_config=THINKING, thinking_token_budget=2).write("Hm. So").obey()
    assert not play.write("\n\n").may("<think>")
    assert play.write("Yes.\n").may("<think>")


@pytest.mark.parametrize("start", ["Write `", "```\n", '<tool_call>{"name": "f", "arguments": {"a": "'])
def test_think_markers_may_be_written_in_code_and_in_arguments(single, start):
    play = Play(single, parser_config=THINKING, grammar=False, tools=[{"function": {"name": "f"}}])
    play.write(f"Hm.</think>{start}<think> and </think>")
    assert play.raw.endswith("<think> and </think>")


@pytest.mark.parametrize("text", ["17 * 3 = 51", "So it is odd", "Всё", "所以是五十一", "Whole.", ""])
def test_thinking_may_close_after_any_word(single, text):
    reply = Play(single, parser_config=THINKING).write(f"{text}</think>51").stop().reply
    assert (reply.reasoning, reply.content, reply.interventions) == (text, "51", [])


def test_markers_of_several_tokens_mask_no_ordinary_text(several):
    assert Play(several, parser_config=THINKING).write("a").may("</b>")
    assert Play(several, parser_config=THINKING).write("Hm.</think>").may("<b>")


@pytest.mark.parametrize("gap", ["", "\n"])
def test_49_stray_closes_pass_and_the_50th_cuts(words, gap):
    passed, cut = (replay(words, "A" + f"</think>{gap}" * count + "B") for count in (49, 50))
    assert (passed.content.split(), passed.guard) == (["AB"] if not gap else ["A", "B"], None)
    assert (cut.content.strip(), cut.guard) == ("A", "think_skip")


def test_text_between_stray_closes_restarts_their_count(words):
    assert replay(words, "</think>" * 30 + "A" + "</think>" * 30 + "B").content == "AB"


def test_a_spent_budget_waits_for_the_end_of_the_sentence(words):
    play = Play(words, parser_config=THINKING, thinking_token_budget=10).write(
        "Yes." + ramble(20, '."') + " More."
    )
    assert thought(play) == "Yes." + ramble(20, '."')


@pytest.mark.parametrize("number", ["3.14", "1,000.5", ".75", "٣.١٤", "5! / 2", "v1.2.3"])
def test_a_decimal_point_does_not_end_the_sentence(words, number):
    play = Play(words, parser_config=THINKING, thinking_token_budget=1).write(f"It is {number} then. More.")
    assert thought(play) == f"It is {number} then."


def test_a_close_whose_wait_is_over_still_lets_a_number_end(words):
    play = Play(words, parser_config=THINKING, thinking_token_budget=4, settings={"close_wait": 0})
    assert thought(play.write("It is 3.1415 or so.")) == "It is 3.1415 or"


@pytest.mark.parametrize(("budget", "reasoning"), [(4, "One. Two."), (5, "One. Two. Three."), (0, "")])
def test_a_budget_is_spent_by_its_last_token(words, budget, reasoning):
    play = Play(words, parser_config=THINKING, thinking_token_budget=budget).write("One. Two. Three. Four.")
    assert thought(play) == reasoning


@pytest.mark.parametrize(("max_tokens", "length"), [(1000, 74), (50, 30)])
def test_the_wait_lasts_64_tokens_or_half_of_what_is_left(words, max_tokens, length):
    play = Play(words, parser_config=THINKING, thinking_token_budget=10, max_tokens=max_tokens).write(
        ramble(99)
    )
    assert thought(play) == ramble(length).strip()


def test_the_wait_passes_over_boundaries_in_a_fence(words):
    code = "```\na.\nb.\n```\n"
    assert (
        thought(Play(words, parser_config=THINKING, thinking_token_budget=3).write(code + "On."))
        == code.strip()
    )


def test_a_forced_close_does_not_split_a_character(several):
    play = Play(several, parser_config=THINKING, thinking_token_budget=1, settings={"close_wait": 0}).write(
        "𠮷𠮷"
    )
    assert thought(play) == "𠮷"


def test_a_close_that_the_model_has_begun_is_not_doubled(several):
    reply = replay(
        several, "Hm</think>Yes", parser_config=THINKING, thinking_token_budget=2, settings={"close_wait": 0}
    )
    assert (reply.reasoning, reply.content) == ("Hm", "Yes")


@pytest.mark.parametrize(("effort", "length"), [("minimal", 256), ("low", 1024), ("xhigh", 1800)])
def test_effort_sets_the_budget_of_thinking_that_opens_the_turn(words, effort, length):
    play = Play(words, reasoning_effort=effort, max_tokens=2000, settings={"close_wait": 0}).write("<think>")
    spent = len(play.turn.tokens) if effort == "xhigh" else 0
    assert thought(play.write(ramble(1900))) == ramble(length - spent).strip()


@pytest.mark.parametrize("max_tokens", range(4, 40, 5))
def test_an_answer_comes_however_small_max_tokens_is(words, max_tokens):
    reply = replay(words, ramble(50), parser_config=THINKING, max_tokens=max_tokens)
    assert reply.content.strip()
    assert "<" not in reply.reasoning + reply.content


def test_thinking_that_does_not_open_the_turn_gets_256_tokens(words):
    play = Play(words, thinking_token_budget=900, settings={"close_wait": 0}).write("So<think>" + ramble(400))
    assert thought(play) == ramble(256).strip()


def test_thinking_that_was_turned_off_is_counted_but_not_shown(words):
    reply = replay(
        words, "<think>So" + ramble(300), parser_config={"thinking": False}, settings={"close_wait": 0}
    )
    assert (reply.reasoning, reply.content.split()) == ("", ramble(300).split()[256:])
    assert reply.usage.reasoning_tokens > 256


def test_a_setting_ends_the_turn_at_unwanted_thinking(words):
    off = {"parser_config": {"thinking": False}, "settings": {"think_marker_ends_turn": True}}
    reply = replay(words, "Yes.<think>No.</think>Maybe.", **off)
    assert (reply.content, reply.finish_reason) == ("Yes.", "stop")


def test_each_think_loop_halves_the_spontaneous_budget_four_times_at_most(several):
    settings = {"close_wait": 0, "think_loop_after": 8, "think_loop_stride": 1}
    play = Play(several, settings=settings).write("So")
    budgets = []
    for _ in range(6):
        start = len(play.write("<think>").turn.tokens)
        budgets.append(len(play.write(ramble(300)).turn.tokens) - start)
        play.obey().write("<think>" + " ho hum" * 20).obey()
    assert budgets == [256, 128, 64, 32, 16, 16]


def test_three_copies_close_thinking_and_two_do_not(words):
    start = ramble(60, ".")
    assert (
        Play(words, parser_config=THINKING).write(start + CIRCLE * 2 + ramble(20)).turn.mask().forced is None
    )
    assert thought(Play(words, parser_config=THINKING).write(start + CIRCLE * 9)).count(CIRCLE) in (3, 4)


def test_a_think_loop_is_not_sought_in_the_first_48_tokens(words):
    assert thought(Play(words, parser_config=THINKING).write(" Go on now." * 30)).count("Go") == 12


def test_a_think_loop_of_a_whole_paragraph_is_closed(words):
    assert thought(Play(words, parser_config=THINKING).write(ramble(120, ".") * 6)).count(".") in (3, 4)


@pytest.mark.parametrize("data", ["0, " * 150, "```\n" + "row = next(rows)\n" * 40])
def test_data_and_code_in_thinking_are_no_loop(words, data):
    assert replay(words, data + "</think>Yes", parser_config=THINKING).content == "Yes"


@pytest.mark.parametrize(
    "off",
    [
        {"guards": False},
        {"ignore_eos": True},
        {"repetition_detection": {"max_pattern_size": 20, "min_count": 30}},
    ],
)
def test_a_request_can_let_thinking_repeat(words, off):
    assert replay(words, CIRCLE * 20 + "</think>Yes", parser_config=THINKING, **off).content == "Yes"


@pytest.mark.parametrize(("probability", "closed"), [(0.95, True), (0.94, False)])
def test_a_long_run_of_sure_tokens_closes_thinking_if_set(words, probability, closed):
    play = Play(words, parser_config=THINKING, settings={"confident_run": 30, "close_wait": 0})
    assert play.turn.needs_probability
    assert len(play.write(ramble(500), probability).turn.tokens) == (430 if closed else 500)
    assert not Play(words, parser_config=THINKING).turn.needs_probability


def test_without_steering_markers_are_text_and_a_budget_closes_at_once(words):
    off = {"steering": False}
    text = "A" + "</think>" * 60 + "<think>B"
    assert replay(words, text, parser_config=off).content == text
    play = Play(words, parser_config=THINKING | off, thinking_token_budget=5).write(ramble(4))
    assert play.may("</think>")
    assert thought(play.write(" and more.")) == ramble(4).strip() + " and"
