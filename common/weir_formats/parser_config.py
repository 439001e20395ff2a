"""A format, and where in it a turn starts."""

from msgspec import Struct

from weir_formats.chat_format import ChatFormat
from weir_formats.dialects import DIALECTS, DialectName


class ParserConfig(Struct, frozen=True, omit_defaults=True):
    """How to read a choice's markup. The decoder and postprocess both build their tracker from it."""

    # It counts only where there is no `format`.
    dialect: DialectName = "hermes"
    # The request and the template allow thinking, so reasoning is shown.
    thinking: bool = True
    starts_in_thinking: bool = False
    steering: bool = True
    # A grammar shapes the answer, mostly as JSON, in whose strings a marker is text.
    json_answer: bool = False
    # The prompt ends inside the answer, past its header or the opener of its wrapper.
    starts_in_answer: bool = False
    format: ChatFormat | None = None

    @property
    def chat_format(self) -> ChatFormat:
        return self.format or DIALECTS[self.dialect]
