import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from tests.images.support import StandIn, data_url, encoded, image, png, saved
from weir_decoder.images.picture import Picture
from weir_decoder.images.reading import ImageReader
from weir_decoder.images.sources import SentImage, source_of
from weir_decoder.images.vision import PlacedImage
from weir_decoder.workers.jobs import Jobs
from weir_protocol.errors import Abandoned, WeirError
from weir_protocol.settings import read_settings

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
NOISE = saved(Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8)))


class Sizes(StandIn):
    def expand(self, picture):
        return list(picture.image.size)


class Left(Jobs):
    def check(self):
        raise Abandoned


def read(*parts, results=(), **settings):
    """Each image's size, or why it is left out."""
    sent = [source_of(SentImage(part, f"[{at}]", at in results)) for at, part in enumerate(parts)]
    found = dict(ImageReader(Sizes(None), read_settings(settings)).read(sent))
    return [each if isinstance(each, str) else each.tokens for _, each in sorted(found.items())]


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(plain("RGB", RED), "JPEG", progressive=True), RED),
        (saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (saved(plain("L", 128), "JPEG"), GREY),
        (saved(plain("RGB", RED), "MPO", save_all=True, append_images=[plain("RGB", GREY)]), RED),
        (saved(plain("RGB", RED), "JPEG", exif=b"Exif\0\0damaged"), RED),
        (saved(plain("1", 1)), WHITE),
        (saved(plain("I;16", 128 * 257)), GREY),
        (saved(plain("RGBA", (0, 0, 0, 0))), WHITE),
        (saved(plain("LA", (0, 127))), GREY),
        (saved(plain("RGB", RED), transparency=RED), WHITE),
        (saved(plain("RGBA", (0, 0, 0, 127)), "WEBP", lossless=True), GREY),
        (saved(plain("RGB", RED), "WEBP", save_all=True, append_images=[plain("RGB", GREY)]), RED),
        (saved(plain("P", 0), "GIF", transparency=0), WHITE),
        (saved(plain("RGB", RED), "GIF", save_all=True, append_images=[plain("RGB", GREY)]), RED),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_looks_as_a_viewer_shows_it(data, colour):
    shown = Picture(data).image
    assert (shown.mode, shown.size) == ("RGB", (16, 8))
    assert shown.getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    sideways, exif = Image.new("RGB", (64, 32), "white"), Image.Exif()
    sideways.paste(RED, (0, 0, 32, 32))
    exif[0x0112] = 6
    shown = Picture(saved(sideways, kind, exif=exif)).image
    assert shown.size == (32, 64)
    assert shown.getpixel((16, 8)) == pytest.approx(RED, abs=4)


@pytest.mark.parametrize(
    "part",
    [
        image(f"data:image/jpeg;base64,{base64.encodebytes(NOISE).decode()}"),
        image(f"DATA:;charset=utf-8;BASE64,{base64.urlsafe_b64encode(NOISE).decode().rstrip('=')}"),
        image(f"data:image/png;base64,{quote(encoded(NOISE), safe='')}"),
        image(f"data:image/png,{quote(NOISE)}"),
        {"type": "image_url", "image_url": data_url(NOISE)},
        {"type": "input_image", "image_url": data_url(NOISE), "file_id": None, "detail": "low"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": encoded(NOISE)}},
        {"type": "image", "source": {"type": "base64", "data": data_url(NOISE)}},
        {"type": "image", "source": {"type": "url", "url": data_url(NOISE)}},
        {"type": "image", "data": encoded(NOISE), "mimeType": "image/png"},
    ],
)
def test_an_image_is_read_however_clients_write_it(part):
    assert read(part) == [[11, 9]]


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (image(NOISE[:120]), "is broken"),
        (image(b""), "is not a PNG"),
        (image(saved(plain("RGB", RED), "BMP")), "is not a PNG"),
        (image("data:image/png;base64,A"), "not valid base64"),
        (image("photo.png"), "must start with data:"),
        (image("file:///photo.png"), "must start with data:"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        ({"type": "image_url", "image_url": {"url": 7}}, "neither a URL nor"),
    ],
)
def test_a_bad_image_is_refused_by_name_from_a_user_and_left_out_of_a_result(part, reason):
    with pytest.raises(WeirError, match=rf"^\[1\]: .*{reason}"):
        read(image(3), part)
    assert reason in read(part, results=[0])[0]


@pytest.mark.parametrize("side", [8000, 60_000])
def test_pixels_are_counted_before_decoding(side):
    header = b"IHDR" + struct.pack(">II", side, side) + NOISE[24:29]
    claimed = NOISE[:12] + header + struct.pack(">I", zlib.crc32(header)) + NOISE[33:]
    with pytest.raises(WeirError, match="max_image_pixels"):
        read(image(claimed))


@pytest.mark.parametrize(
    ("setting", "limit", "fit"),
    [("max_images", 3, 3), ("max_image_bytes", 2 * len(png()), 2), ("max_image_pixels", 6, 8)],
)
def test_over_a_limit_a_users_image_is_refused_and_the_oldest_results_are_left_out(setting, limit, fit):
    parts = [image(3)] * (fit + 1)
    with pytest.raises(WeirError, match=rf"^\[{fit}\]: .*{setting}"):
        read(*parts, **{setting: limit})
    users, oldest, *others = read(*parts, results=range(1, fit + 1), **{setting: limit})
    assert setting in oldest
    assert [users, *others] == [[3, 2]] * fit


def test_a_sliver_is_refused_before_a_processor_can_blow_it_up():
    assert read(image(png(200, 1)), image(png(1, 201)), results=[1]) == [
        [200, 1],
        "one side of the image is more than 200 times the other",
    ]


def test_a_jpeg_that_repeats_a_scan_is_refused_whatever_its_metadata_and_trailer_hold():
    marks = b"\xff\xda\0\2" * 99
    photo = saved(plain("RGB", RED), "JPEG", progressive=True, comment=marks)
    repeated = photo[:-2] + photo[photo.rindex(b"\xff\xda") : -2] * 41 + photo[-2:]
    assert read(image(photo + marks), image(repeated), results=[1]) == [
        [16, 8],
        "the image is a JPEG with more than 50 scans; save it again",
    ]


def test_a_very_large_image_is_scaled_down_and_a_phones_photo_is_not():
    sizes = [Picture(saved(Image.new("1", size))).image.size for size in [(4032, 3024), (8000, 4000)]]
    assert sizes == [(4032, 3024), (5792, 2896)]


def test_pictures_with_different_salts_are_different():
    assert Picture(NOISE, "a") == Picture(NOISE, "a") != Picture(NOISE, "b")


def test_cached_images_are_taken_first_and_none_is_encoded_for_a_client_that_left():
    vision = StandIn(None)
    reader = ImageReader(vision, read_settings({}))
    new, old = (PlacedImage(0, 1, Picture(png(width))) for width in (3, 4))
    reader.encoded([old])
    assert [each.encoded for each in reader.encoded([new, old])] == [3, 4]
    assert vision.encoded == [old.picture, old.picture, new.picture]
    with pytest.raises(Abandoned):
        reader.encoded([PlacedImage(0, 1, Picture(png(5)))], Left())
