import asyncio
from contextlib import aclosing

import pytest

from harness.servers import free_ports, wait_for
from tests.client.samples import CHAT_TOOLS, ENDLESS, HELLO, THOUGHT, TWO_CALLS, assert_cancelled, replay
from weir import AsyncClient, Client, Options, WeirError, join


def test_a_stream_joined_is_the_whole_reply(sdk):
    options = replay(TWO_CALLS, tools=CHAT_TOOLS)
    for reply in (join(list(sdk.stream(HELLO, options))), *sdk.complete(HELLO, options)):
        assert (reply.reasoning, reply.content, reply.finish_reason) == (THOUGHT, "Checking.", "tool_calls")
        assert ["Saône" in call.arguments for call in reply.calls] == [True, False]


def test_token_ids_give_the_same_reply_as_their_text(sdk):
    options = Options(temperature=0, max_tokens=5, n=2, return_token_ids=True)
    from_text = sdk.complete("The river", options)
    from_ids = sdk.complete(sdk.tokenize("The river").tokens, options)
    assert [choice.index for choice in from_ids] == [0, 1]
    assert from_ids[1].token_ids == from_text[0].token_ids != []


def test_the_server_describes_itself(sdk):
    assert sdk.ready()
    assert (sdk.info().names, sdk.info().max_model_len) == (("tiny", "*"), 8192)
    assert "<|im_start|>user\nHello<|im_end|>" in sdk.tokenize(HELLO).prompt


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        (HELLO, {"temperature": 3}, "temperature"),
        ([{"role": "otter", "content": "Hi"}], {}, "messages[0].role"),
        ([{"role": "user", "content": object()}], {}, "messages"),
        ([1, 2**40], {}, "input_ids[1]"),
        ("half a pair: \ud83d", {}, "text_input"),
    ],
)
def test_bad_input_raises_an_error_that_names_the_field(sdk, prompt, options, param):
    with pytest.raises(WeirError) as raised:
        sdk.complete(prompt, options)
    assert (raised.value.param, raised.value.code) == (param, "invalid_request")


def test_closing_a_stream_cancels_it(server, sdk):
    before = server.metric("weir_decoded_tokens_total")
    stream = sdk.stream("Go", ENDLESS)
    next(stream)
    wait_for(lambda: server.metric("weir_running_sequences") == 1)
    stream.close()
    assert_cancelled(server, before)


def test_the_async_client_completes_and_cancels(server):
    async def use():
        async with AsyncClient(server.grpc) as client:
            [reply] = await client.complete(HELLO, replay("Good day."))
            assert reply.content == "Good day."
            async with aclosing(client.stream("Go", ENDLESS)) as stream:
                await anext(stream)
                await asyncio.to_thread(wait_for, lambda: server.metric("weir_running_sequences") == 1)
            await asyncio.to_thread(assert_cancelled, server, before)

    before = server.metric("weir_decoded_tokens_total")
    asyncio.run(use())


def test_a_server_that_is_not_there_is_unavailable():
    with Client(f"127.0.0.1:{free_ports(1)[0]}") as client:
        assert not client.ready()
        with pytest.raises(WeirError, match="is not serving") as raised:
            client.info()
    assert raised.value.code == "unavailable"
