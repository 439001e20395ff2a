"""The last stage, which gathers what the others let through into deltas."""

import secrets
import string

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, REASONING, VALUE, Stage, StageContext
from weir_protocol.deltas import CallDelta, Delta


class DeltaBuilder(Stage):
    def __init__(self, context: StageContext, index: int) -> None:
        super().__init__(context)
        self._index = index
        self._deltas: list[Delta] = []
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[CallDelta, list[str]]] = []
        # The ids given out, and the model's own for the call that starts next.
        self._ids: set[str] = set()
        self._own_id = ""
        self.calls_started = 0
        self.calls_whole = 0

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        # A delta reads as reasoning, content, calls, so going back in that order starts another.
        if kind is CONTENT:
            if self._calls:
                self._end_delta()
            self._content.append(text)
        elif kind is REASONING:
            if self._content or self._calls:
                self._end_delta()
            self._reasoning.append(text)
        elif kind is VALUE:
            if not self._calls:
                self._calls.append((CallDelta(index=self.calls_started - 1), []))
            self._calls[-1][1].append(text)
        elif kind is Kind.CALL_START:
            call = CallDelta(index=self.calls_started, id=self._new_id(), name=text)
            self._calls.append((call, []))
            self.calls_started += 1
        elif kind is Kind.CALL_END:
            self.calls_whole += 1
        elif kind is Kind.KEY_START:
            self.calls_whole -= 1
        elif kind is Kind.CALL_ID:
            self._own_id = text

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return True

    def close(self, natural: bool) -> None:
        """Nothing is held here."""

    def take(self) -> list[Delta]:
        """The deltas since the last call."""
        if self._content or self._reasoning or self._calls:
            self._end_delta()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _new_id(self) -> str:
        """In the form that the template needs, where the model's own cannot be kept."""
        if self._own_id and self._own_id not in self._ids:
            self._ids.add(self._own_id)
            return self._own_id
        if length := self.context.parser_config.chat_format.calls.id_length:
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
        return f"call_{secrets.token_hex(12)}"

    def _end_delta(self) -> None:
        delta = Delta(index=self._index, reasoning="".join(self._reasoning), content="".join(self._content))
        for call, fragments in self._calls:
            call.arguments = "".join(fragments)
            delta.calls.append(call)
        self._deltas.append(delta)
        self._reasoning, self._content, self._calls = [], [], []
