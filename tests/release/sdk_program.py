"""A user's program. It takes Triton's address, and prints what both clients gave it as JSON."""

import asyncio
import inspect
import sys

import msgspec

import weir
import weir_protocol
from tests.release.turns import CALLS, QUESTION, TOOLS, says


async def result(value):
    """What a call gives, however its client waits."""
    if inspect.isasyncgen(value):
        return [delta async for delta in value]
    if inspect.isgenerator(value):
        return list(value)
    return await value if inspect.isawaitable(value) else value


async def use(client):
    thinks = says("<think>It rained.</think>Quite high.")
    calls = says(CALLS["hermes"], tools=TOOLS)
    sampled = weir.Options(max_tokens=3, ignore_eos=True, logprobs=2, return_token_ids=True)
    seen = {
        "ready": await result(client.ready()),
        "info": await result(client.info()),
        "tokenize": await result(client.tokenize(QUESTION)),
        "stream": weir.join(await result(client.stream(QUESTION, thinks))),
        "complete": await result(client.complete(QUESTION, thinks | {"n": 2})),
        "streamed_calls": weir.join(await result(client.stream(QUESTION, calls))),
        "whole_calls": (await result(client.complete(QUESTION, calls)))[0],
        "sampled": (await result(client.complete([1, 2, 3], sampled)))[0],
        "guard": (await result(client.complete(QUESTION, says("Checking.<tool_response>", tools=TOOLS))))[0],
    }
    try:
        await result(client.complete([1] * (seen["info"].max_model_len + 1)))
    except weir.WeirError as error:
        seen["error"] = {"code": error.code, "message": error.message}
    return seen


async def main(address):
    seen = {"files": [weir.__file__, weir_protocol.__file__]}
    with weir.Client(address) as client:
        seen["Client"] = await use(client)
    async with weir.AsyncClient(address) as client:
        seen["AsyncClient"] = await use(client)
    sys.stdout.buffer.write(msgspec.json.encode(seen))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
