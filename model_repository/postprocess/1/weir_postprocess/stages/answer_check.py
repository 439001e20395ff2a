"""Reports a JSON answer that matches several alternatives of a `oneOf`, which a grammar reads as `anyOf`."""

from weir_formats.spans import Kind
from weir_formats.values.json_text import INVALID, parsed
from weir_postprocess.stage import CONTENT, Stage, StageContext


class CheckAnswer(Stage):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._parts: list[str] = []

    def wanted(self) -> bool:
        return self.context.tools.answer is not None

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is CONTENT:
            self._parts.append(text)
        self.next.push(kind, text, code)

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        return self.next.passes(kind, text, code)

    def close(self, natural: bool) -> None:
        text, schema = "".join(self._parts), self.context.tools.answer
        # An answer that is no JSON was cut off, and its finish reason says so.
        if schema and (value := parsed(text)) is not INVALID:
            found = schema.check_value(value, len(text))
            if found.unchecked or (found.fault and found.ambiguous):
                self.context.report("schema_relaxed", "oneOf")
        self.next.close(natural)
