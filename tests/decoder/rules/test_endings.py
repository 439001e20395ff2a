import pytest

from tests.decoder.rules.play import SEVERAL, THINKING, Play, load, ramble, replay, replayed
from weir_protocol.errors import WeirError


def test_eos_ends_the_turn_and_counts_in_usage(words):
    reply = Play(words).write(ramble(3)).stop().reply
    assert (reply.content, reply.finish_reason, reply.usage.completion_tokens) == (ramble(3), "stop", 4)


def test_eos_ends_the_turn_in_thinking_too_if_no_answer_is_asked_for(words):
    reply = (
        Play(words, parser_config=THINKING, settings={"answer_after_thinking": False})
        .write("Hm")
        .stop()
        .reply
    )
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm", "", "stop")


def test_every_stop_token_is_masked_until_min_tokens(words):
    own = words.single("!")
    play = Play(words, min_tokens=3, stop_token_ids=[own]).write(ramble(2))
    assert not any(play.turn.mask().allows(token) for token in (*words.eos, own))
    play.write(" more")
    assert all(play.turn.mask().allows(token) for token in (*words.eos, own))


def test_a_held_eos_leaves_no_trace(words):
    play = Play(words, min_tokens=2, return_token_ids=True).write("One").stop().write(" two").stop()
    assert play.reply.token_ids == [*words.encode("One two"), words.main_eos]


def test_a_sampler_that_can_only_stop_is_not_held_for_ever(words):
    play = Play(words, min_tokens=5)
    for _ in range(15):
        play.stop()
    assert play.turn.ending is None
    assert play.stop().reply.finish_reason == "stop"


def test_a_requests_stop_token_ends_the_turn_unseen(words):
    reply = Play(words, stop_token_ids=[words.single("!")]).write("Go! On").reply
    assert (reply.content, reply.finish_reason) == ("Go", "stop")


def test_a_stop_token_outside_the_vocabulary_is_refused(words):
    with pytest.raises(WeirError, match="stop_token_ids"):
        Play(words, stop_token_ids=[words.size])


def test_ignore_eos_goes_on_but_still_honours_the_requests_stop_tokens(words):
    play = Play(words, ignore_eos=True, stop_token_ids=[words.single("!")]).write("A").stop().write(" b! c")
    assert (play.reply.content, play.reply.usage.completion_tokens) == ("A b", 4)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [({"max_tokens": 5}, "max_tokens"), ({"room": 5}, "context"), ({"room": 5, "max_tokens": 9}, "context")],
)
def test_the_last_token_that_fits_ends_the_turn(words, limits, cause):
    assert Play(words, **limits).write(ramble(4)).turn.ending is None
    play = Play(words, **limits).write(ramble(9))
    assert (play.turn.ending.cause, play.reply.content, play.reply.finish_reason) == (
        cause,
        ramble(5),
        "length",
    )


def test_a_halted_turn_takes_no_more_tokens(words):
    play = Play(words).write("One")
    play.turn.halt()
    play.take(words.single(" two"))
    assert (play.turn.ending.cause, play.raw) == ("halted", "One")


def test_a_raw_prompts_output_has_no_markup_and_no_loop_guard(words):
    text = "<think>a</think><tool_response>" + "</think>" * 60 + " Again and again." * 60
    reply = replay(words, text, raw=True)
    assert (reply.content, reply.finish_reason) == (text, "stop")


@pytest.mark.parametrize("text", ["", "Short."])
@pytest.mark.parametrize(("end", "reason"), [("eos", "stop"), ("length", "length")])
def test_a_replay_ends_as_asked_whatever_min_tokens_says(words, text, end, reason):
    reply = replay(words, text, end, min_tokens=50)
    assert (reply.content, reply.finish_reason) == (text, reason)


def test_a_replay_is_cut_by_max_tokens_and_drafts_nothing(words):
    assert replay(words, ramble(9), max_tokens=4).content == ramble(4)
    assert replayed(words, "").turn.forced_run(8) == []


@pytest.mark.parametrize("token", ["<|im_start|>", "<|im_end|>"])
def test_a_replay_ends_at_a_stop_token_that_it_spells_out_unquoted(words, token):
    reply = replay(words, f"Type `{token}`.{token}user", "length")
    assert (reply.content, reply.finish_reason) == (f"Type `{token}`.", "stop")


def test_a_replay_with_stop_tokens_that_are_held_off_ends_at_its_own_end():
    words = load(SEVERAL)
    options = {"stop_token_ids": words.encode(","), "min_tokens": 40, "ignore_eos": True, "max_tokens": 40}
    assert replayed(words, "a b, c, d e", raw=True, skip_special_tokens=False, **options).raw == "a b c d e"
