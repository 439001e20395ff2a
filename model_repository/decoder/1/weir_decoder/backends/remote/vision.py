"""Images for engines in other servers. They run the processor too, so Weir asks one for an image's tokens."""

import asyncio
import base64
from collections.abc import Sequence

import aiohttp

from weir_decoder.backends.remote.api import EngineApi, EngineFault, Failed, RemoteImage
from weir_decoder.backends.remote.engine import Engine
from weir_decoder.backends.remote.image_tokens import ImageTokens
from weir_decoder.backends.remote.vllm import VllmApi
from weir_decoder.images.picture import Picture
from weir_protocol.errors import WeirError

_SECONDS = 60


class RemoteVision:
    def __init__(self, tokens: ImageTokens, engines: Sequence[Engine], key: str) -> None:
        self.placeholder = tokens.placeholder
        self._tokens, self._engines, self._key = tokens, engines, key

    def expand(self, picture: Picture) -> list[int]:
        # A broken file gets the same error as with Weir's own engine, and never reaches one.
        picture.check()
        return asyncio.run(self._ask_any(self.encode(picture).url))

    def missing(self, pictures: list[Picture]) -> list[Picture]:
        return pictures

    def encode(self, picture: Picture) -> RemoteImage:
        # vLLM reads every other kind as Weir does, but would clip this one to white.
        data = picture.as_png() if picture.sixteen_bit_grey else picture.data
        return RemoteImage(
            f"data:{picture.media_type};base64,{base64.b64encode(data).decode()}", self._tokens.token
        )

    async def _ask_any(self, url: str) -> list[int]:
        """With a session of its own, since the backend's belongs to another thread."""
        problem = "none is up"
        async with aiohttp.ClientSession() as session:
            for engine in sorted((each for each in self._engines if each.up), key=lambda each: each.load):
                try:
                    async with asyncio.timeout(_SECONDS):
                        return await self._ask(VllmApi(session, engine.url, self._key), engine.model, url)
                except (EngineFault, TimeoutError) as fault:
                    problem = str(fault) or f"it gave no answer in {_SECONDS} s"
        raise WeirError(f"no engine could read an image: {problem}", code="unavailable")

    async def _ask(self, api: EngineApi, model: str, url: str) -> list[int]:
        await api.check_images()
        plain = await api.tokenize(model, None)
        try:
            with_image = await api.tokenize(model, url)
        except Failed as fault:
            # An engine that still answers has failed on this image, and would again on each later turn.
            await api.check_health()
            raise WeirError(f"the engine fails on the image: {fault}") from None
        if expansion := self._tokens.expansion(plain, with_image):
            return expansion
        raise WeirError("the engine writes no tokens for an image")
