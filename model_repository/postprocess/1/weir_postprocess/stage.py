"""What all stages share: text goes in at `push`, and what remains of it goes on to `next`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

from weir_formats.declared import DeclaredTools
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind
from weir_protocol.deltas import Intervention, InterventionName
from weir_protocol.frames import Cause
from weir_protocol.guards import ActiveGuards
from weir_protocol.options import Options
from weir_protocol.settings.stages import StageSettings

# Every stage tests for these on every token, and a global is quicker to reach than an enum's member.
REASONING: Final = Kind.REASONING
CONTENT: Final = Kind.CONTENT
VALUE: Final = Kind.VALUE
# Where the output turns from one of reasoning, content and calls to another.
PHASE_MARKERS = frozenset({Kind.THINK_OPEN, Kind.THINK_CLOSE, Kind.BLOCK_OPEN, Kind.BLOCK_CLOSE})
# A reply lists no more than this many interventions with the same name and detail.
_MOST_ALIKE = 64


CallOutcome = Literal["valid", "mended", "overruled", "invalid"]


class EndedCall(NamedTuple):
    # How many of the choice's tokens had come by its end.
    tokens: int
    outcome: CallOutcome


@dataclass(slots=True)
class StageContext:
    """What a stage may know of its choice."""

    options: Options
    parser_config: ParserConfig
    settings: StageSettings
    guards: ActiveGuards
    tools: DeclaredTools
    repeated_calls: frozenset[str] = frozenset()
    # The choice's tokens so far, with the one being read.
    tokens: int = 0
    interventions: list[Intervention] = field(default_factory=list)
    calls: list[EndedCall] = field(default_factory=list)
    # Something has been mended since the last call ended.
    _mended: bool = False
    _counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    def report(self, name: InterventionName, detail: str) -> None:
        """Record an intervention at the token being read."""
        self._mended |= name == "call_mended"
        self.add(Intervention(name, max(self.tokens - 1, 0), detail))

    def end_call(self, valid: bool) -> None:
        self.calls.append(
            EndedCall(self.tokens, ("mended" if self._mended else "valid") if valid else "invalid")
        )
        self._mended = False

    def add(self, intervention: Intervention) -> None:
        key = intervention.name, intervention.detail
        if self._counts[key] < _MOST_ALIKE and intervention not in self.interventions[-4:]:
            self._counts[key] += 1
            self.interventions.append(intervention)


class StopGeneration(Exception):
    """A stage ended the turn, by a guard or at a stop string."""

    def __init__(self, cause: Cause | None = None, stop: str | None = None) -> None:
        self.cause = cause
        self.stop = stop


class Stage:
    """A stage's output may depend on the text that it is given, but never on how that is chunked."""

    next: "Stage"

    def __init__(self, context: StageContext) -> None:
        self.context = context

    def wanted(self) -> bool:
        """Whether this choice needs the stage at all."""
        return True

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        raise NotImplementedError

    def passes(self, kind: Kind, text: str, code: bool) -> bool:
        """Whether it and the later stages are sure to neither report nor cut at this reasoning or content.

        The text's tokens can then be pushed as one.
        """
        return False

    def close(self, natural: bool) -> None:
        """No more comes. The end is `natural` if the model chose it, and was not cut off."""
        self.next.close(natural)

    def cut(self, cause: Cause | None = None, stop: str | None = None) -> StopGeneration:
        """What later stages hold came before this cut, so it goes out first."""
        self.next.close(natural=False)
        return StopGeneration(cause, stop)
