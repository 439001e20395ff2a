"""Many streams in one Triton request. The shim sends `Update`s, and gets `Bundle`s back."""

import os
from typing import Annotated

from msgspec import Meta, Raw, Struct

from weir_protocol.keys import Key
from weir_protocol.traces import TraceContext

# A request parameter of the ensemble. With it, `sampling_parameters` holds an `Update` as MessagePack.
CARRIER = "carrier"
# A variable with a secret that `weir serve` gives to both Triton and its shim, which share a log. Anyone may
# open a carrier, so only this shows that its requests are logged already.
LOG_TOKEN = "_WEIR_LOG_TOKEN"
# The `data` of an entry that has none.
NOTHING = Raw(b"null")


class Submission(Struct, array_like=True):
    """A request for a streamed reply. `inputs` has the ensemble's tensors, as bytes."""

    # Its number among the carrier's streams.
    stream: int
    request_id: str
    inputs: dict[str, bytes]
    # As in `Request`.
    key: Key = Key()
    group: str = ""
    trace: TraceContext | None = None


class Update(Struct):
    """Each is a new request to the ensemble, which takes over from the carrier's last one.

    Triton keeps every response of a gRPC request until that request ends, so none may last long.
    """

    # Random, since whoever knows it can read the carrier's streams.
    carrier: Annotated[str, Meta(min_length=32, max_length=64)]
    bundles_read: int = 0
    submissions: list[Submission] = []
    cancels: list[int] = []
    # True for a stream whose client has fallen behind, and False once it has caught up.
    pauses: dict[int, bool] = {}
    # From `log_token`.
    log_token: str = ""


class Entry(Struct, array_like=True, gc=False):
    """What would be one response, if this stream had a request of its own."""

    stream: int
    # A frame on the way to postprocess, and a list of deltas after it.
    data: Raw = NOTHING
    # In the form of `WeirError.written`.
    error: str = ""
    last: bool = False


class Bundle(Struct, omit_defaults=True):
    # From 0. Triton keeps responses in order only within one request.
    number: int
    entries: list[Entry]
    # Its requests have their lines in this server's log from the shim.
    logged_by_shim: bool = False


def is_carrier(parameters: str) -> bool:
    """Whether a request's parameters say so. Triton writes them as compact JSON, and they may be long."""
    return f'"{CARRIER}":true' in parameters


def log_token() -> str:
    """Empty, unless `weir serve` started this process."""
    return os.environ.get(LOG_TOKEN, "")
