"""The tensors of the three Triton models."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

# The names that the three models are shipped with. An operator may give them others.
CHAT, DECODER, POSTPROCESS = "chat", "decoder", "postprocess"

# A request parameter. An ensemble does not tell its steps which outputs the client asked for.
DELTA_ONLY = "delta_only"

Tensors = Mapping[str, NDArray[Any]]


def strings(*values: bytes) -> NDArray[np.object_]:
    """A string tensor. `np.bytes_` would lose trailing zeros."""
    return np.array(values, dtype=np.object_)


def json_tensor(name: str, value: object) -> Tensors:
    return {name: strings(msgspec.json.encode(value))}
