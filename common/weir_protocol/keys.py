"""Who sent a request, and what share of the server is theirs."""

import threading
from typing import Annotated

from msgspec import Meta, Struct

from weir_protocol.options import Positive

# A request parameter of a query to the decoder, with a `Key` as JSON. A carrier has a field for that.
KEY_PARAMETER = "weir_key"


class Key(Struct, frozen=True, omit_defaults=True):
    """An API key without its secret. Requests that came with none share the empty name."""

    name: Annotated[str, Meta(max_length=64)] = ""
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    # Open at once, whether they run or wait. None is no limit.
    max_requests: Positive | None = None
    tokens_per_minute: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None

    def __post_init__(self) -> None:
        if not self.name.isprintable():
            raise ValueError("the name must be printable")

    @property
    def for_log(self) -> str:
        """The end of a request's line."""
        return f", key {self.name!r}" if self.name else ""


class Shares:
    """How much of one resource each key holds. It is for any thread."""

    def __init__(self) -> None:
        self.total = 0
        self._held: dict[str, tuple[int, float]] = {}
        self._lock = threading.Lock()

    def add(self, key: Key, amount: int) -> None:
        """A negative amount gives it back."""
        with self._lock:
            self.total += amount
            if held := self._held.pop(key.name, (0, 0))[0] + amount:
                self._held[key.name] = held, key.weight

    def is_owed(self, key: Key, capacity: int, own: int = 0) -> bool:
        """Whether other keys have left this one less than its share, not counting the `own` of one request.

        Such a key is let in even when the resource is full, so that nobody's request has to be thrown out.
        """
        with self._lock:
            others = sum(weight for name, (_, weight) in self._held.items() if name != key.name)
            held = self._held.get(key.name, (0, 0))[0] - own
        return others > 0 and held < capacity * key.weight / (key.weight + others)


def check_secret(secret: str, field: str) -> None:
    # An empty one would match a header that is absent.
    if not (secret and secret.isascii() and secret.isprintable()):
        raise ValueError(f"{field}: each key must be one or more printable ASCII characters")
