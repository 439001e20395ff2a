"""A stand-in for vLLM, in a process that the soak can kill. Its next token depends on the context alone."""

import asyncio
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import typer
from aiohttp import web
from tokenizers import Tokenizer

_CONTEXT = 2048
# Each is an order of preference among the tokens. A checksum of the context picks one.
_RANKINGS = 251
_BANNED = -100
_TOKENS_A_WRITE, _SECONDS_A_WRITE = 4, 0.005


class Engine:
    def __init__(self, folder: str) -> None:
        self._folder, self._tokenizer = folder, Tokenizer.from_file(f"{folder}/tokenizer.json")
        chance, size = np.random.default_rng(0), self._tokenizer.get_vocab_size()
        self._rankings: list[list[int]] = [chance.permutation(size).tolist() for _ in range(_RANKINGS)]

    async def health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self._folder, "max_model_len": _CONTEXT}]})

    async def detokenize(self, request: web.Request) -> web.Response:
        return web.json_response({"prompt": self._tokenizer.decode((await request.json())["tokens"], False)})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for count, choice in enumerate(self._choices(body), 1):
                await response.write(b"data: %b\n\n" % msgspec.json.encode({"choices": [choice]}))
                if not count % _TOKENS_A_WRITE:
                    await asyncio.sleep(_SECONDS_A_WRITE)
        return response

    def _choices(self, body: dict[str, Any]) -> Iterator[dict[str, object]]:
        allowed, stops = set(body["allowed_token_ids"] or ()), body["stop_token_ids"]
        banned = {int(token) for token, bias in (body["logit_bias"] or {}).items() if bias <= _BANNED}
        checksum = zlib.crc32(np.array(body["prompt"], np.int32).tobytes())
        for count in range(1, body["max_tokens"] + 1):
            ranking = self._rankings[checksum % _RANKINGS]
            token = next(t for t in ranking if t not in banned and (t in allowed or not allowed))
            checksum = zlib.crc32(np.int32(token).tobytes(), checksum)
            finish = "stop" if token in stops else "length" if count == body["max_tokens"] else None
            choice: dict[str, object] = {"token_ids": [token], "finish_reason": finish}
            if (top := body["logprobs"]) is not None:
                likeliest = {f"token_id:{each}": -1.0 - rank for rank, each in enumerate(ranking[:top])}
                choice["logprobs"] = {"token_logprobs": [-1.0], "top_logprobs": [likeliest]}
            yield choice
            if finish:
                return


def main(folder: str, port: int) -> None:
    engine, app = Engine(folder), web.Application()
    app.router.add_get("/health", engine.health)
    app.router.add_get("/v1/models", engine.models)
    app.router.add_post("/detokenize", engine.detokenize)
    app.router.add_post("/v1/completions", engine.complete)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, handler_cancellation=True)


if __name__ == "__main__":
    typer.run(main)
