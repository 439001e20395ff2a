"""Ends the turn at the first stop string in the content, reading each character once."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, PHASE_MARKERS, Stage, StageContext, StopGeneration


class _Node:
    """A state of an Aho-Corasick automaton: the text ends with `stop[:depth]`.

    A state is made when the text first reaches it, since long stop strings have a million between them.
    """

    __slots__ = ("ahead", "children", "depth", "fallback", "match", "stop")

    def __init__(self, stops: Sequence[str], depth: int, fallback: "_Node | None") -> None:
        self.stop = stops[0] if stops else ""
        self.depth = depth
        self.fallback: _Node = fallback or self
        # The longest stop string that ends here.
        self.match: str = fallback.match if fallback else ""
        # The stop strings that go on from here, by their next character.
        self.ahead: dict[str, list[str]] = {}
        self.children: dict[str, _Node] = {}
        for stop in stops:
            if len(stop) == depth:
                self.match = stop
            else:
                self.ahead.setdefault(stop[depth], []).append(stop)

    def step(self, char: str) -> "_Node":
        node, parents = self, []
        while char not in node.children:
            if char in node.ahead:
                parents.append(node)
            if not node.depth:
                break
            node = node.fallback
        node = node.children.get(char, node)
        # Each new state falls back on the next shorter one.
        for parent in reversed(parents):
            node = parent.children[char] = _Node(parent.ahead[char], parent.depth + 1, node)
        return node

    def unfinished(self) -> "_Node":
        """The longest end of the text that more could make a stop string."""
        node = self
        while node.depth and not node.ahead:
            node = node.fallback
        return node


# A request's choices share one.
@lru_cache(maxsize=1)
def _automaton(stops: tuple[str, ...]) -> _Node:
    return _Node(stops, 0, None)


class StopStrings(Stage):
    """The match that starts first wins, so a match waits while one that began before it may complete."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._root = self._node = _automaton(context.options.stop)
        self._starts = frozenset(self._root.ahead)
        # The held text, as the lengths of its runs of code and of prose.
        self._runs: deque[tuple[int, bool]] = deque()
        # The earliest match so far, with its start in the held text.
        self._found: tuple[int, str] | None = None

    def wanted(self) -> bool:
        return bool(self.context.options.stop)

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is not CONTENT:
            if kind in PHASE_MARKERS:
                self._release()
            self.next.push(kind, text, code)
        elif self._node is self._root and self._starts.isdisjoint(text):
            self.next.push(kind, text, code)
        else:
            self._scan(text, code)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        clear = kind is not CONTENT or (self._node is self._root and self._starts.isdisjoint(text))
        return clear and self.next.passes(kind, text, code)

    def close(self, natural: bool) -> None:
        self._release()
        self.next.close(natural)

    def _scan(self, text: str, code: bool) -> None:
        armed = self.context.tokens > self.context.options.min_tokens
        held = node = self._node
        found = self._found
        self._runs.append((len(text), code))
        for end, char in enumerate(text, held.depth + 1):
            node = node.step(char)
            if node.match and armed and (not found or end - len(node.match) < found[0]):
                found = end - len(node.match), node.match
            if found and found[0] <= end - node.unfinished().depth:
                raise self._stop(held, text, *found)
        self._node = node.unfinished()
        size = held.depth + len(text) - self._node.depth
        self._found = (found[0] - size, found[1]) if found else None
        self._send(held, text, size)

    def _release(self) -> None:
        held, self._node = self._node, self._root
        if self._found:
            raise self._stop(held, "", *self._found)
        self._send(held, "", held.depth)

    def _stop(self, held: _Node, more: str, start: int, stop: str) -> StopGeneration:
        self._send(held, more, start + len(stop) * self.context.options.include_stop_str_in_output)
        return self.cut(stop=stop)

    def _send(self, held: _Node, more: str, size: int) -> None:
        """Sends the first `size` characters of the held text and `more`."""
        text = held.stop[: min(size, held.depth)] + more[: max(size - held.depth, 0)]
        start = 0
        while start < size:
            length, code = self._runs.popleft()
            if start + length > size:
                self._runs.appendleft((start + length - size, code))
            self.next.push(CONTENT, text[start : start + length], code)
            start += length
