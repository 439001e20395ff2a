"""One image file, and its pixels as a person would see them."""

import hashlib
import io
import threading
from contextlib import suppress
from functools import lru_cache

from PIL import Image, ImageOps

from weir_protocol.errors import WeirError

# Pillow knows dozens more, some of which run other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# A large image takes several copies of its pixels on its way to RGB.
_DECODING = threading.Semaphore(2)


class Picture:
    """Making one costs a hash, and reading its header. Two with the same bytes are equal."""

    def __init__(self, data: bytes, salt: str = "") -> None:
        """Pictures with different salts share no cache, so no client can time what another has sent."""
        self.data = data
        digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
        digest.update(data)
        self.digest = digest.digest()
        with _opened(data) as file:
            self.pixels = file.width * file.height
            self.aspect = max(file.size) / max(min(file.size), 1)
            self.sixteen_bit_grey = file.mode == "I;16"
            # A camera's JPEG may hold a preview too, which is no loss.
            self.animated = file.format in _FORMATS and _is_animated(file)
            # Whatever the client called it.
            self.media_type = Image.MIME[file.format or ""]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def image(self) -> Image.Image:
        """Upright and in RGB, and not to be changed. Raises `WeirError` if the file is broken."""
        return _decoded(self)


def _opened(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise WeirError("the image has too many pixels (max_image_pixels)") from None
    except Exception:  # A broken file can make a decoder raise anything.
        raise WeirError("the image is not a PNG, JPEG, WebP or GIF file") from None


def _is_animated(file: Image.Image) -> bool:
    try:
        return bool(getattr(file, "is_animated", False))
    except Exception:  # A GIF may be broken after its first frame.
        return False


# A small file can hold a hundred megabytes of pixels, so no request keeps its own.
@lru_cache(maxsize=2)
def _decoded(picture: Picture) -> Image.Image:
    image = _opened(picture.data)
    try:
        with _DECODING:
            image.load()
            # Viewers show a photo whose metadata is damaged.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return _in_rgb(image)
    except Exception as error:
        raise WeirError(f"the image is broken: {error}") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        # Converting would clip it to white.
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        top, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(top, mask=top)
    return image.convert("RGB")
