"""Requests that keep to every stated limit, and yet could cost a careless server minutes or gigabytes."""

import base64
import io
from collections.abc import Callable
from functools import cache

from PIL import Image

from loadtest.cases import CALLS, Case, Json, expect, format_of, tool_of
from weir import Delta

# With this side, an image is just within `max_image_pixels`.
_SIDE = 7000
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


def many_refs(number: int) -> Case:
    """In a tagged format a value's type is looked up in its schema, here through a thousand references."""
    schema = {
        "type": "object",
        "properties": {"text": {"$ref": "#/$defs/any"}},
        "$defs": {"any": {"anyOf": [{"$ref": "#/list/0"}] * 1000}},
        "list": [{"const": number}, *[0] * 100_000],
    }
    replay = {"text": CALLS["qwen3_xml"].replace("TEXT", str(number)), "dialect": "qwen3_xml"}
    return _chat({"tools": [tool_of(schema, strict=False)], "replay": replay, "max_tokens": 200})


def allof_chain(number: int) -> Case:
    """Each link names the next one twice, so a walk with no memo doubles forty times."""
    links: Json = {f"link{at}": {"allOf": [{"$ref": f"#/$defs/link{at + 1}"}] * 2} for at in range(40)}
    links["link40"] = {"enum": [f"key{number}"]}
    schema = {"type": "object", "propertyNames": {"$ref": "#/$defs/link0"}, "$defs": links}
    return _chat({"response_format": format_of(schema)})


def nested_maps(number: int) -> Case:
    """With each key spelled out, these three maps have 150³ leaves."""
    schema: Json = {"const": number}
    for _ in range(3):
        schema = {"type": "object", "propertyNames": {"$ref": "#/$defs/key"}, "additionalProperties": schema}
    keys = {"key": {"enum": [f"k{at}" for at in range(150)]}}
    return _chat({"response_format": format_of(schema | {"$defs": keys})})


def hard_to_close(number: int) -> Case:
    """Cut off by `max_tokens`, the JSON has two hundred ways to end, all of them long."""
    numbers = {"type": "array", "items": {"type": "integer"}, "minItems": 300}
    ways = [
        {"properties": {"all": numbers, key: {"const": number}}, "required": ["all", key]}
        | {"type": "object", "additionalProperties": False}
        for key in (f"end{at}" for at in range(200))
    ]
    return _chat({"response_format": format_of({"anyOf": ways}), "n": 4})


def many_choices(number: int) -> Case:
    options = {"prompt": [f"{number} {at}" for at in range(8)], "n": 128, "max_tokens": 2}
    return Case("completions", [], options, [_finished] * 1024, hostile=True)


def endless_choices(number: int) -> Case:
    """The same, running on until its client leaves."""
    options = many_choices(number).options | {"max_tokens": None, "ignore_eos": True}
    return Case("completions", [], options, seconds=3, hostile=True)


def jpeg_scans(number: int) -> Case:
    return _showing(_jpeg(), number)


def png_bomb(number: int) -> Case:
    return _showing(_png(), number)


def kinds(seeing: bool) -> list[Callable[[int], Case]]:
    """Each makes a request that is new to every cache, from its number."""
    plain = [many_refs, allof_chain, nested_maps, hard_to_close, many_choices, endless_choices]
    return [*plain, *([jpeg_scans, png_bomb] if seeing else [])]


@cache
def _jpeg() -> bytes:
    """Its last scan is repeated, and each copy is a pass over all pixels."""
    Image.new("L", (_SIDE, _SIDE), 90).save(file := io.BytesIO(), "JPEG", progressive=True)
    whole = file.getvalue().removesuffix(_END_OF_IMAGE)
    return whole + whole[whole.rindex(_START_OF_SCAN) :] * 2000 + _END_OF_IMAGE


@cache
def _png() -> bytes:
    """Being half transparent, it must be blended with a background as well."""
    Image.new("RGBA", (_SIDE, _SIDE), (9, 90, 160, 128)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _showing(image: bytes, number: int) -> Case:
    # What follows an image's end changes its hash, and nothing else.
    url = "data:image/png;base64," + base64.b64encode(b"%b%d" % (image, number)).decode()
    return _chat({}, [{"type": "image_url", "image_url": {"url": url}}])


def _chat(options: Json, content: object = "Go on.") -> Case:
    # A large schema is also a long prompt, which would be refused before any other work.
    options = {"max_tokens": 8, "truncate_prompt_tokens": 100} | options
    checks = [_finished] * options.get("n", 1)
    return Case("chat", [{"role": "user", "content": content}], options, checks, hostile=True)


def _finished(choice: Delta) -> None:
    expect("finished", bool(choice.finish_reason), True)
