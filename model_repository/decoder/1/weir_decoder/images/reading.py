"""Turns a request's image parts into pictures and their tokens, within the limits."""

import base64
import binascii
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from cachetools import FIFOCache

from weir_decoder.images.picture import Picture
from weir_decoder.images.vision import PlacedImage, Vision
from weir_protocol.errors import Abandoned, WeirError
from weir_protocol.settings import Settings
from weir_protocol.settings.limits import LimitSettings

TEXT_ONLY = "the model reads only text"
# A request's images together may have this many times `max_image_pixels`, which bounds the time to decode.
_LARGEST_IMAGES = 8
# A processor that scales up the short side would make gigabytes of a thinner one.
_WIDEST = 200
_REMEMBERED_FAILURES = 4096


class SentImage(NamedTuple):
    part: dict[str, Any]
    field: str
    # A user can send another image. A tool's result stays in the conversation, so it is never refused.
    in_result: bool


class ReadImage(NamedTuple):
    picture: Picture
    # From `Vision.expand`.
    tokens: list[int]


class ImageReader:
    """Safe to share between threads."""

    def __init__(self, vision: Vision | None, settings: Settings) -> None:
        self._vision, self._limits = vision, settings.limits
        # Why pictures that could be expanded could not be encoded, by their digests.
        self._failures, self._lock = FIFOCache[bytes, str](_REMEMBERED_FAILURES), threading.Lock()
        self._fetcher = None
        if hosts := settings.server.hosts:
            # aiohttp cannot be imported before `restore_zone`, and most servers do without it.
            from weir_decoder.images.fetching import Fetcher

            self._fetcher = Fetcher(hosts)

    def read(self, sent: Sequence[SentImage], salt: str = "") -> Iterator[tuple[int, ReadImage | str]]:
        """Each image's number, with the image or the reason why it is left out.

        The user's come first and then the newest results, so it is the oldest results that a limit drops.
        """
        budget = _Budget(self._limits)
        for number in sorted(range(len(sent)), key=lambda at: (1, -at) if sent[at].in_result else (0, at)):
            image = sent[number]
            try:
                yield number, self._read(image, budget, salt)
            except WeirError as error:
                if error.code != "invalid_request":
                    raise
                if not image.in_result:
                    raise WeirError(error.message, image.field) from None
                yield number, error.message

    def encoded(
        self, images: Sequence[PlacedImage], left: Callable[[], bool]
    ) -> list[PlacedImage] | WeirError:
        """Or the last failure. From then on, `read` treats each picture that failed like a broken one."""
        if not (images and self._vision):
            return []
        done, failure = {}, None
        missing = set(self._vision.missing([image.picture for image in images]))
        # Cached ones first. In order, a conversation that outgrows the cache would evict each before its use.
        for image in sorted(images, key=lambda image: image.picture in missing):
            if image.picture in missing and left():
                raise Abandoned("the client has left")
            try:
                done[image.picture] = self._vision.encode(image.picture)
            except WeirError as error:
                if error.code != "invalid_request":
                    raise
                failure = error
                with self._lock:
                    self._failures[image.picture.digest] = error.message
        return failure or [image._replace(encoded=done[image.picture]) for image in images]

    def _read(self, image: SentImage, budget: "_Budget", salt: str) -> ReadImage:
        if not self._vision:
            refusal = f"a part of type {image.part['type']!r} is not supported; {TEXT_ONLY}"
            raise WeirError(TEXT_ONLY if image.in_result else refusal)
        budget.take_image()
        url = _url_of(image.part)
        data = _inline_data(url) if url[:5].lower() == "data:" else self._fetched(url, budget)
        budget.take_bytes(len(data))
        picture = Picture(data, salt)
        if picture.aspect > _WIDEST:
            raise WeirError(f"one side of the image is more than {_WIDEST} times the other")
        budget.take_pixels(picture.pixels)
        with self._lock:
            if failure := self._failures.get(picture.digest):
                raise WeirError(failure)
        return ReadImage(picture, self._vision.expand(picture))

    def _fetched(self, url: str, budget: "_Budget") -> bytes:
        if not url[:8].lower().startswith(("http://", "https://")):
            raise WeirError("the image's URL must start with data:, http:// or https://")
        if not self._fetcher:
            raise WeirError("the server fetches no URLs (image_hosts), so send the image as base64")
        began = time.monotonic()
        try:
            return self._fetcher.fetch(url, budget.bytes, budget.seconds)
        finally:
            budget.seconds -= time.monotonic() - began


class _Budget:
    """What is left of the limits for one request. An image that is over one takes none of it."""

    def __init__(self, limits: LimitSettings) -> None:
        self._limits = limits
        self._images, self._pixels = limits.max_images, _LARGEST_IMAGES * limits.max_image_pixels
        self.bytes, self.seconds = limits.max_image_bytes, limits.max_image_fetch_s

    def take_image(self) -> None:
        if not self._images:
            raise WeirError(f"the request has more than {self._limits.max_images:,} images (max_images)")
        self._images -= 1

    def take_bytes(self, count: int) -> None:
        if count > self.bytes:
            most = self._limits.max_image_bytes
            raise WeirError(f"the request's images have more than {most:,} bytes (max_image_bytes)")
        self.bytes -= count

    def take_pixels(self, count: int) -> None:
        most = self._limits.max_image_pixels
        if count > most:
            raise WeirError(f"the image has {count:,} pixels, over the limit of {most:,} (max_image_pixels)")
        if count > self._pixels:
            most_in_all = f"{_LARGEST_IMAGES * most:,} pixels ({_LARGEST_IMAGES} times max_image_pixels)"
            raise WeirError(f"the request's images have more than {most_in_all}")
        self._pixels -= count


def _url_of(part: dict[str, Any]) -> str:
    """In the forms of OpenAI's two APIs, of Anthropic's, and of MCP, whose results agents pass on."""
    match part.get("image_url") or part.get("source") or part.get("image") or part:
        case str(url) | {"url": str(url)}:
            return url.lstrip()
        case {"data": str(data)}:
            return data if data.startswith("data:") else f"data:;base64,{data}"
        case {"file_id": str()}:
            raise WeirError("the server stores no files, so send the image as base64")
    raise WeirError("the image has neither a URL nor base64 data")


def _inline_data(url: str) -> bytes:
    header, _, text = url.partition(",")
    data = unquote_to_bytes(text) if "%" in text else text.encode()
    try:
        # It takes both alphabets, and skips line breaks and spare padding.
        return base64.urlsafe_b64decode(data + b"==") if "base64" in header.lower() else data
    except binascii.Error:
        raise WeirError("the image's data is not valid base64") from None
