"""One image file, and its pixels as a person would see them."""

import hashlib
import io
import math
import re
from typing import NamedTuple

from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from weir_decoder.workers.jobs import IN_PROCESS, Jobs, Limit
from weir_protocol.errors import WeirError
from weir_protocol.settings.limits import LimitSettings

# Pillow knows dozens more, some of which run other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DEFAULT_LIMITS = LimitSettings()
# A larger image is scaled down to this in its worker. It is the most that Qwen3-VL's processor keeps.
_MOST_KEPT = 1 << 24
# Encoders write 10 to 20.
_MOST_SCANS = 50
# The end of the picture, or a marker that a length follows.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


class _Header(NamedTuple):
    size: tuple[int, int]
    mode: str
    animated: bool
    media_type: str


class Picture:
    """Making one costs a hash, and reading its header. Two with the same bytes are equal.

    Only jobs open the file.
    """

    def __init__(
        self, data: bytes, salt: str = "", jobs: Jobs = IN_PROCESS, limits: LimitSettings = _DEFAULT_LIMITS
    ) -> None:
        """Pictures with different salts share no cache, so no client can time what another has sent."""
        self.data, self._jobs = data, jobs
        digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
        digest.update(data)
        self.digest = digest.digest()
        seconds = limits.max_image_decode_s
        least = Limit("the image", "decode", seconds / 4, "max_image_decode_s", limits.max_prepare_mb)
        self.size, mode, self.animated, self.media_type = jobs.run(_header, data, limit=least)
        self.pixels = math.prod(self.size)
        self.aspect = max(self.size) / max(min(self.size), 1)
        self.sixteen_bit_grey = mode == "I;16"
        self._limit = least._replace(
            seconds=max(least.seconds, seconds * self.pixels / limits.max_image_pixels)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def image(self) -> Image.Image:
        """Upright and in RGB. It is decoded each time, since a small file can hold 200 MB of pixels."""
        return self._jobs.run(_decoded, self.data, limit=self._limit)

    def check(self) -> None:
        """Raises `WeirError` if the file is broken, as `image` does."""
        self._jobs.run(_check, self.data, limit=self._limit)

    def as_png(self) -> bytes:
        """Its `image` as a file."""
        return self._jobs.run(_as_png, self.data, limit=self._limit._replace(seconds=2 * self._limit.seconds))


def load_formats() -> None:
    """Otherwise each new worker would, for its first image."""
    Image.init()


def _header(data: bytes) -> _Header:
    with _opened(data) as file:
        if isinstance(file, JpegImageFile) and _scans(data) > _MOST_SCANS:
            raise WeirError(f"the image is a JPEG with more than {_MOST_SCANS} scans; save it again")
        # A camera's JPEG may hold a preview too, which is no loss.
        animated = file.format in _FORMATS and _is_animated(file)
        # The type is the file's own, whatever the client called it.
        return _Header(file.size, file.mode, animated, Image.MIME[file.format or ""])


def _scans(jpeg: bytes) -> int:
    """Of its first picture. Each is a pass over all pixels, however few bytes it has."""
    count, at = 0, 2
    while count <= _MOST_SCANS and (marker := _JPEG_MARKER.search(jpeg, at)) and marker[0] != b"\xff\xd9":
        count += marker[0] == b"\xff\xda"
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    return count


def _opened(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        raise WeirError("the image has too many pixels (max_image_pixels)") from None
    except Exception:  # A broken file can make a decoder raise anything.
        raise WeirError("the image is not a PNG, JPEG, WebP or GIF file") from None


def _is_animated(file: Image.Image) -> bool:
    try:
        return bool(getattr(file, "is_animated", False))
    except Exception:  # A GIF may be broken after its first frame.
        return False


def _loaded(data: bytes) -> Image.Image:
    image = _opened(data)
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:
        raise WeirError(f"the image is broken: {error}") from None
    return image


def _check(data: bytes) -> None:
    _loaded(data)


def _decoded(data: bytes) -> Image.Image:
    image = _loaded(data)
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # Viewers show a photo whose metadata is damaged.
        pass
    if image.mode == "I;16":
        # Converting would clip it to white.
        image = image.point(lambda value: value / 257).convert("L")
    # Each step lets go of the copy before it.
    if image.has_transparency_data:
        image = _in_mode(image, "RGBA")
        image = _on_white(image)
    image = _in_mode(image, "RGB")
    if (scale := math.sqrt(_MOST_KEPT / math.prod(image.size))) < 1:
        image = image.resize((int(image.width * scale), int(image.height * scale)), Image.Resampling.BICUBIC)
    # A plain image, without the file and its metadata.
    image = image.copy()
    image.info.clear()
    return image


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _on_white(top: Image.Image) -> Image.Image:
    image = Image.new("RGB", top.size, "white")
    image.paste(top, mask=top)
    return image


def _as_png(data: bytes) -> bytes:
    _decoded(data).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
