import pytest

from tests.postprocess.replies import TOOLS, choice, chunk, reply, shown, stream, written
from weir_protocol.deltas import Logprob, Usage, join
from weir_protocol.frames import Ending, TokenChunk

CALL = written("hermes")


def test_a_character_goes_out_whole():
    assert shown([b"x\xe4", b"\xb8", b"\xad"]) == ["x", "", "中"]


def test_a_broken_character_is_replaced_but_one_cut_off_at_the_end_is_dropped():
    got = reply(b"<think>a\xe4</think>b\xffc\xe4\xb8", end="max_tokens")
    assert (got.reasoning, got.content) == ("a\ufffd", "b\ufffdc")


@pytest.mark.parametrize(
    ("output", "end", "reason", "guard"),
    [
        ("a", "eos", "stop", None),
        ("a", "complete", "stop", None),
        ("a", "max_tokens", "length", None),
        ("a", "context", "length", None),
        ("a", "content_loop", "length", "content_loop"),
        ("aEND", "max_tokens", "stop", None),
        ("aEND", "content_loop", "stop", None),
        (CALL, "eos", "tool_calls", None),
        (CALL, "max_tokens", "length", None),
        (CALL, "tool_response", "tool_calls", "tool_response"),
        (CALL + '<tool_call>{"name": "note", "argu', "eos", "length", None),
    ],
)
def test_the_finish_reason_is_the_first_that_fits(output, end, reason, guard):
    got = reply(output, end=end, tools=TOOLS, stop=["END"])
    assert (got.finish_reason, got.guard) == (reason, guard)


def test_nothing_past_the_endings_offset_is_shown():
    reader = choice()
    deltas = reader.feed(chunk(["Up.<tool_", "res"]))
    deltas += reader.feed(chunk(["ponse>down"], ending=Ending("tool_response", 3)))
    assert join(deltas).content == "Up."
    assert join(choice(raw=True).feed(chunk(["ab", "cd"], ending=Ending("complete", 3)))).content == "abc"


def test_the_first_cut_fixes_ids_logprobs_and_usage():
    reader = choice(stop=["\n"], return_token_ids=True)
    tokens = chunk(["<think>", "Hm", "</think>", "Yes", "\n", "late"], ending=Ending("content_loop", 99))
    tokens.logprobs = [Logprob(number, b"", -1.0) for number in tokens.ids]
    tokens.cached_tokens = 2
    got = join(reader.feed(tokens))
    assert got.token_ids == [entry.id for entry in got.logprobs] == [0, 1, 2, 3, 4]
    assert (got.usage, got.guard) == (Usage(5, 5, 3, 2), None)
    assert reader.finished
    assert reader.feed(chunk(["later"])) == []


def test_hidden_reasoning_and_the_eos_are_counted():
    deltas = stream(["<think>", "Hm", "</think>", "Yes", b""], parser_config={"thinking": False})
    assert deltas[-1].usage == Usage(5, 5, 3)


def test_ids_ride_on_the_next_visible_delta():
    deltas = stream(["<think>", "Hm", "</think>", "\n", "Yes", b""], return_token_ids=True)
    assert [delta.token_ids for delta in deltas] == [[0, 1], [2, 3, 4], [5]]
    assert join(stream(["Yes"])).token_ids == []


def test_deltas_keep_the_order_of_the_output():
    deltas = choice(tools=TOOLS).feed(chunk([f"One{CALL}Two<think>Hm"]))
    seen = [(delta.reasoning, delta.content, len(delta.calls)) for delta in deltas]
    assert seen == [("", "One", 1), ("", "Two", 0), ("Hm", "", 0)]


def test_a_raw_prompt_gets_stop_strings_and_nothing_else():
    text = f"assistant\n<think>a</think>\n{CALL}\n"
    assert reply(f"{text}END more", raw=True, stop=["END"]).content == text


def test_the_echo_comes_first_and_matches_no_stop_string():
    assert reply("b END", raw=True, echo="END a", stop=["END"]).content == "END ab "


def test_a_prompt_can_be_scored_without_a_token():
    scores = [Logprob(1, b"a", None), Logprob(2, b"b", -1.0)]
    (delta,) = choice(raw=True).feed(
        TokenChunk(0, [], [], ending=Ending("max_tokens", 0), prompt_logprobs=scores)
    )
    assert (delta.prompt_logprobs, delta.finish_reason, delta.usage) == (scores, "length", Usage(5))
