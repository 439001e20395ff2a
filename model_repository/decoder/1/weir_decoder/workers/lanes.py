"""Shares a number of places between keys."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from weir_protocol.keys import Key

# A thousand tickets may be waiting, and each look takes the GIL.
_CHECK_SECONDS = 1.0


@dataclass(eq=False)
class Ticket:
    key: Key
    granted: threading.Event = field(default_factory=threading.Event)
    # Its key has more than its share, and another's ticket waits. It is up to the holder to leave.
    evicted: bool = False

    def wait(self, check: Callable[[], None]) -> None:
        """For its place, unless `check` raises."""
        if not self.granted.is_set():
            while not self.granted.wait(_CHECK_SECONDS):
                check()
            check()


@dataclass
class _Queue:
    tickets: deque[Ticket] = field(default_factory=deque)
    newest_next: bool = False

    def pop(self) -> Ticket:
        """Its oldest and its newest by turns: none starves, and a backlog does not delay a newcomer."""
        ticket = self.tickets.pop() if self.newest_next else self.tickets.popleft()
        self.newest_next = not self.newest_next
        return ticket


class Lanes:
    """Thread-safe. A free place goes to the key that holds the fewest for its weight."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._lock = threading.Lock()
        # Oldest first.
        self._holders: list[Ticket] = []
        # The key that was served longest ago is first.
        self._queues: dict[str, _Queue] = {}

    def enter(self, key: Key) -> Ticket:
        ticket = Ticket(key)
        with self._lock:
            self._queues.setdefault(key.name, _Queue()).tickets.append(ticket)
            self._grant()
            if not ticket.granted.is_set():
                self._evict_for(key)
        return ticket

    def leave(self, ticket: Ticket) -> None:
        """With or without a place."""
        with self._lock:
            if ticket.granted.is_set():
                self._holders.remove(ticket)
                self._grant()
            else:
                tickets = self._queues[ticket.key.name].tickets
                tickets.remove(ticket)
                if not tickets:
                    del self._queues[ticket.key.name]

    def _grant(self) -> None:
        while self._queues and len(self._holders) < self._places:
            name = min(self._queues, key=lambda each: self._share(self._queues[each].tickets[0].key))
            queue = self._queues.pop(name)
            self._holders.append(ticket := queue.pop())
            ticket.granted.set()
            if queue.tickets:
                self._queues[name] = queue

    def _evict_for(self, key: Key) -> None:
        """The newest ticket of the key with the most, if that would still have no less than this one."""
        staying = [ticket for ticket in reversed(self._holders) if not ticket.evicted]
        victim = max(staying, key=lambda ticket: self._share(ticket.key, -1), default=None)
        promised = len(self._holders) - len(staying)
        if victim and self._share(victim.key, -1) >= self._share(key, 1 + promised):
            victim.evicted = True

    def _share(self, key: Key, more: int = 0) -> float:
        held = sum(ticket.key.name == key.name and not ticket.evicted for ticket in self._holders)
        return (held + more) / key.weight
