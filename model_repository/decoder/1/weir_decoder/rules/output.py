"""A choice's output so far: the one thing that every rule reads."""

import re
from bisect import bisect_right
from collections.abc import Sequence

from weir_formats.declared import DeclaredTools
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind, Span
from weir_formats.tracking.tracker import Tracker
from weir_protocol.deltas import Intervention, InterventionName

_MARKERS = {
    Kind.THINK_OPEN,
    Kind.THINK_CLOSE,
    Kind.STRAY_THINK_CLOSE,
    Kind.TOOL_RESPONSE,
    Kind.BLOCK_OPEN,
    Kind.BLOCK_CLOSE,
    Kind.CALL_START,
    Kind.CALL_END,
    Kind.ORPHAN,
    Kind.LEAK,
}
_STOPS = "\n.!?。！？"
_CLOSERS = "\"')]}”’»）」』"
_BOUNDARY = re.compile(f"[{re.escape(_STOPS)}][{re.escape(_CLOSERS)}]*\\Z")
_ASCII_STOPS = frozenset(_STOPS.encode("ascii", errors="ignore"))
_BOUNDARY_LAST_BYTES = frozenset(letter.encode()[-1] for letter in _STOPS + _CLOSERS)


class Output:
    """Tokens, their bytes, and what the tracker makes of them. A raw prompt's has no markup."""

    def __init__(self, parser_config: ParserConfig | None, tools: DeclaredTools) -> None:
        self.tokens: list[int] = []
        self.text = bytearray()
        # Token i is text[offsets[i] : offsets[i + 1]].
        self.offsets = [0]
        self.tools = tools
        self.tracker = Tracker(parser_config or ParserConfig(), tools)
        # In the order of their tokens.
        self.interventions: list[Intervention] = []
        self.raw = parser_config is None
        # Every span of the blocks of calls, and some around them.
        self.block_spans: list[Span] = []
        # The rest describe the newest token.
        self.data = b""
        self.probability = 0.0
        self.spans: Sequence[Span] = ()
        self.markers: Sequence[Span] = ()
        self.boundary = False

    def push(self, token: int, data: bytes, probability: float = 0.0) -> None:
        self.tokens.append(token)
        self.text += data
        self.offsets.append(len(self.text))
        self.data = data
        self.probability = probability
        if not self.raw:
            was_in_block = self.tracker.in_block
            self.spans = spans = self.tracker.feed(data)
            plain = len(spans) == 1 and spans[0].kind not in _MARKERS
            self.markers = () if plain else [span for span in spans if span.kind in _MARKERS]
            if was_in_block or self.markers:
                self.block_spans += spans
        self.boundary = bool(data) and data[-1] in _BOUNDARY_LAST_BYTES and self._at_boundary()

    def skip(self, token: int, data: bytes) -> bool:
        """Add a token that no rule will see, if it is plain text or in a value. It sets only `boundary`."""
        if self.tracker.in_call:
            if not (spans := self.tracker.feed_value(data)):
                return False
            self.block_spans += spans
        elif not (self.raw or self.tracker.skip(data)):
            return False
        self.tokens.append(token)
        self.text += data
        self.offsets.append(len(self.text))
        self.boundary = data[-1] in _BOUNDARY_LAST_BYTES and self._at_boundary()
        return True

    def report(self, name: InterventionName, detail: str = "", at: int | None = None) -> None:
        """Record an intervention that takes effect at the next token, or `at` another."""
        self.interventions.append(Intervention(name, len(self.tokens) if at is None else at, detail))

    def marker(self, kind: Kind) -> Span | None:
        """The marker of this kind that the newest token completed."""
        for span in self.markers:
            if span.kind is kind:
                return span
        return None

    def token_at(self, offset: int) -> int:
        """The index of the token that holds this byte, or that will."""
        return bisect_right(self.offsets, offset) - 1

    def since(self, index: int) -> bytes:
        """The bytes of tokens[index:]."""
        return bytes(self.text[self.offsets[index] :])

    def has_text_before(self, offset: int) -> bool:
        """An echoed header is dropped from the answer, so it does not count."""
        return bytes(self.text[:offset]).strip() not in (b"", b"assistant")

    def in_letter(self) -> bool:
        return self._last_letters().endswith("\ufffd")

    def _at_boundary(self) -> bool:
        return self.text[-1] in _ASCII_STOPS or bool(_BOUNDARY.search(self._last_letters()))

    def _last_letters(self) -> str:
        return self.text[-12:].decode(errors="replace")

    def save(self) -> tuple[object, int]:
        return self.tracker.save(), len(self.block_spans)

    def rewind(self, length: int, state: tuple[object, int]) -> None:
        tracker, block_spans = state
        del self.block_spans[block_spans:]
        del self.tokens[length:], self.offsets[length + 1 :]
        del self.text[self.offsets[-1] :]
        self.tracker.restore(tracker)
        # What was done to the tokens taken back no longer shows, but an earlier rollback still happened.
        self.interventions[:] = [
            Intervention(each.name, min(each.token, length), each.detail)
            for each in self.interventions
            if each.token <= length or each.name in ("rollback", "overruled")
        ]


def end_of(span: Span) -> int:
    return span.start + len(span.data)
