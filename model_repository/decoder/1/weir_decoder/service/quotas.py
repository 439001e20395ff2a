"""Counts what each key uses, and holds it to its limits on requests and on tokens a minute."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from weir_decoder.generation import Generation
from weir_decoder.service.inputs import RawRequest
from weir_decoder.service.metrics import KEY_DECODED_TOKENS, KEY_PROMPT_TOKENS, KEY_REQUESTS, MetricsReporter
from weir_decoder.service.sinks import Sink
from weir_protocol.errors import WeirError
from weir_protocol.keys import Key, Shares


@dataclass(slots=True)
class _Bucket:
    """A key's recent tokens, which drain at its rate. No reply is cut short, so they may pass the limit."""

    per_minute: int
    at: float
    tokens: float = 0.0

    def level(self, now: float) -> float:
        self.tokens, self.at = max(self.tokens - (now - self.at) * self.per_minute / 60, 0), now
        return self.tokens


@dataclass(slots=True)
class _Group:
    """The prompts of one request, which pass a key's limits or fail them together."""

    sinks: set[Sink] = field(default_factory=set)
    started: bool = False


class Quotas:
    """The methods are for any thread. A group is known by any value that is unique to it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._groups: dict[str, dict[object, _Group]] = {}
        self._buckets: dict[str, _Bucket] = {}

    def enter(self, key: Key, group: object, sink: Sink) -> None:
        with self._lock:
            if group not in self._groups.get(key.name, ()):
                self._set_rate(key)
                self._check_tokens(key)
                self._check_requests(key)
            self._groups.setdefault(key.name, {}).setdefault(group, _Group()).sinks.add(sink)

    def start(self, key: Key, group: object, prompt_tokens: int) -> None:
        """Checks again, since a burst of requests all enter before the first one's prompt is counted."""
        with self._lock:
            if not (entered := self._groups[key.name][group]).started:
                self._check_tokens(key)
                entered.started = True
            self._spend(key, prompt_tokens)

    def spend(self, key: Key, tokens: int) -> None:
        with self._lock:
            self._spend(key, tokens)

    def leave(self, key: Key, group: object, sink: Sink) -> None:
        """Also for a request that was refused."""
        with self._lock:
            if entered := (groups := self._groups.get(key.name, {})).get(group):
                entered.sinks.discard(sink)
                if not entered.sinks:
                    del groups[group]
                if not groups:
                    del self._groups[key.name]

    def _set_rate(self, key: Key) -> None:
        """The newest request has the newest limit."""
        now = self._clock()
        if key.tokens_per_minute is None:
            self._buckets.pop(key.name, None)
        elif bucket := self._buckets.get(key.name):
            bucket.level(now)
            bucket.per_minute = key.tokens_per_minute
        else:
            self._buckets = {n: b for n, b in self._buckets.items() if n in self._groups or b.level(now)}
            self._buckets[key.name] = _Bucket(key.tokens_per_minute, now)

    def _spend(self, key: Key, tokens: int) -> None:
        if bucket := self._buckets.get(key.name):
            bucket.tokens = bucket.level(self._clock()) + tokens

    def _check_tokens(self, key: Key) -> None:
        bucket = self._buckets.get(key.name)
        # In whole tokens, or a key that has just used exactly its limit would be let in.
        if bucket and (over := bucket.level(self._clock()) - (bucket.per_minute - 1)) > 0:
            limit = f"{bucket.per_minute:,} tokens a minute (tokens_per_minute)"
            raise _refusal(key, limit, math.ceil(over * 60 / bucket.per_minute))

    def _check_requests(self, key: Key) -> None:
        groups, most = self._groups.get(key.name, {}).values(), key.max_requests or math.inf
        # One whose client has left is about to end, and must not cost that client its next request.
        if len(groups) >= most and sum(any(not s.left for s in each.sinks) for each in groups) >= most:
            raise _refusal(key, f"{most:,} requests at once (max_requests)", 1)


class Ticket:
    """One prompt's use of the server, charged to its key. Its last call is one `end`."""

    def __init__(
        self, request: RawRequest, sink: Sink, quotas: Quotas, sequences: Shares, metrics: MetricsReporter
    ) -> None:
        self._key, self._group, self._sink = request.key, request.group or sink, sink
        self._quotas, self._sequences, self._metrics = quotas, sequences, metrics
        self._choices: list[Generation] = []
        self._charged = 0

    def enter(self) -> None:
        self._quotas.enter(self._key, self._group, self._sink)

    def start(self, choices: list[Generation], prompt_tokens: int) -> None:
        self._quotas.start(self._key, self._group, prompt_tokens)
        self._choices = choices
        self._sequences.add(self._key, len(choices))
        self._metrics.count(KEY_PROMPT_TOKENS, self._key.name, prompt_tokens)

    def charge(self) -> None:
        """For the tokens that were generated, sent or not, so that a cancel saves none."""
        if (
            self._key.name
            and (new := sum(len(each.turn.tokens) for each in self._choices) - self._charged) > 0
        ):
            self._charged += new
            self._quotas.spend(self._key, new)
            self._metrics.count(KEY_DECODED_TOKENS, self._key.name, new)

    def end(self, outcome: str) -> None:
        self.charge()
        self._quotas.leave(self._key, self._group, self._sink)
        self._sequences.add(self._key, -len(self._choices))
        self._metrics.count(KEY_REQUESTS, self._key.name, 1, outcome)


def _refusal(key: Key, limit: str, seconds: int) -> WeirError:
    message = f"the key {key.name!r} is at its limit of {limit}; try again in {seconds} s"
    return WeirError(message, code="rate_limit_exceeded", retry_after=seconds)
