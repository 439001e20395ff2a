"""A GGUF file's header.

The `gguf` library's reader needs the whole file on disk, and makes arrays for every token.
"""

import struct
from typing import IO, Any, NamedTuple

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
# Far above any real string or array. A damaged length must not be allocated.
_MOST_BYTES = 1 << 28


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in torch's order
    ggml_type: int
    start: int  # in its file
    part: int  # which file of a split model


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(file: IO[bytes], part: int = 0) -> Header:
    """Raises `ValueError` for a damaged file."""
    if _bytes(file, 4) != b"GGUF":
        raise ValueError("it is not a GGUF file")
    version, tensor_count, field_count = _numbers(file, "IQQ")
    if version not in (2, 3):
        raise ValueError(f"it is GGUF version {version}, and Weir reads little-endian versions 2 and 3")
    metadata = {_string(file): _value(file, *_numbers(file, "I")) for _ in range(field_count)}
    entries: dict[str, tuple[Any, ...]] = {
        _string(file): (_array(file, "Q", *_numbers(file, "I")), *_numbers(file, "IQ"))
        for _ in range(tensor_count)
    }
    data = file.tell() + -file.tell() % (metadata.get("general.alignment") or 32)
    tensors = {
        name: TensorInfo(tuple(reversed(sizes)), kind, data + offset, part)
        for name, (sizes, kind, offset) in entries.items()
    }
    return Header(metadata, tensors)


def _value(file: IO[bytes], kind: int) -> Any:
    if kind == _STRING:
        return _string(file)
    if kind in _NUMBERS:
        return _numbers(file, _NUMBERS[kind])[0]
    if kind == _ARRAY:
        kind, count = _numbers(file, "IQ")
        if kind in _NUMBERS:
            return _array(file, _NUMBERS[kind], count)
        if kind == _STRING:
            return [_string(file) for _ in range(count)]
    raise ValueError(f"its header has a value of the unknown type {kind}")


def _string(file: IO[bytes]) -> str:
    return _bytes(file, int.from_bytes(_bytes(file, 8), "little")).decode(errors="replace")


def _array(file: IO[bytes], code: str, count: int) -> list[Any]:
    data = _bytes(file, count * struct.calcsize(code))
    return list(struct.unpack(f"<{count}{code}", data))


def _numbers(file: IO[bytes], codes: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{codes}", _bytes(file, struct.calcsize(f"<{codes}")))


def _bytes(file: IO[bytes], count: int) -> bytes:
    if count > _MOST_BYTES or len(data := file.read(count)) < count:
        raise ValueError("its header is truncated or damaged")
    return data
