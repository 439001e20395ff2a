"""Ends the turn at the first stop string in the content, reading each character once."""

from collections import deque
from functools import lru_cache

from weir_postprocess.stage import CONTENT, PHASE_MARKERS, Context, Stage
from weir_protocol.markup.spans import Kind


class _Node:
    """A state of an Aho-Corasick automaton: the text ends with `stop[:depth]`."""

    __slots__ = ("children", "depth", "fallback", "match", "stop")

    def __init__(self, stop: str, depth: int) -> None:
        self.stop = stop
        self.depth = depth
        self.children: dict[str, _Node] = {}
        self.fallback = self
        # The longest stop string that ends here.
        self.match = ""

    def step(self, char: str) -> "_Node":
        node = self
        while node.depth and char not in node.children:
            node = node.fallback
        return node.children.get(char, node)


# A request's choices share one.
@lru_cache(maxsize=1)
def _automaton(stops: tuple[str, ...]) -> _Node:
    root = _Node("", 0)
    for stop in stops:
        node = root
        for char in stop:
            node = node.children.setdefault(char, _Node(stop, node.depth + 1))
        node.match = stop
    queue = deque([root])
    while queue:
        node = queue.popleft()
        for char, child in node.children.items():
            child.fallback = node.fallback.step(char) if node.depth else root
            child.match = child.match or child.fallback.match
            queue.append(child)
    return root


class StopStrings(Stage):
    """The match that ends first wins, so the decoder halts as early as it can."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._root = self._node = _automaton(context.options.stop)
        self._starts = frozenset(self._root.children)
        # The held text, as the lengths of its runs of code and of prose.
        self._runs: deque[tuple[int, bool]] = deque()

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

    def close(self, natural: bool) -> None:
        self._release()
        self.next.close(natural)

    def _scan(self, text: str, code: bool) -> None:
        options = self.context.options
        armed = self.context.tokens > options.min_tokens
        held = node = self._node
        self._runs.append((len(text), code))
        for read, char in enumerate(text, 1):
            node = node.step(char)
            if node.match and armed:
                hidden = 0 if options.include_stop_str_in_output else len(node.match)
                self._send(held, text, held.depth + read - hidden)
                raise self.cut(stop=node.match)
        while node.depth and not node.children:
            node = node.fallback
        self._node = node
        self._send(held, text, held.depth + len(text) - node.depth)

    def _release(self) -> None:
        held, self._node = self._node, self._root
        self._send(held, "", held.depth)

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
