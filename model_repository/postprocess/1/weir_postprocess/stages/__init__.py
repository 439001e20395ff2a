"""The stages between the tracker's spans and the client, in order."""

from weir_postprocess.stage import Stage, StageContext
from weir_postprocess.stages.answer_check import CheckAnswer
from weir_postprocess.stages.clean_reasoning import CleanReasoning, HideReasoning
from weir_postprocess.stages.messages import SeparateMessages
from weir_postprocess.stages.recover_calls import LeakInThinking, RecoverCalls
from weir_postprocess.stages.role_words import EchoedHeader, RoleLines
from weir_postprocess.stages.sanitize import Sanitize
from weir_postprocess.stages.stop_strings import StopStrings
from weir_postprocess.stages.text_loops import TextLoops
from weir_postprocess.stages.tool_calls import ToolCalls
from weir_postprocess.stages.white_space import SpaceAfterMarker, SpaceBeforeMarker

CHAT: tuple[type[Stage], ...] = (
    LeakInThinking,
    RecoverCalls,
    HideReasoning,
    SeparateMessages,
    CleanReasoning,
    ToolCalls,
    Sanitize,
    EchoedHeader,
    RoleLines,
    # Before the stop strings, so that the blank line after `</think>` matches none.
    SpaceAfterMarker,
    StopStrings,
    TextLoops,
    # After them, so that a stop string of white space matches at once.
    SpaceBeforeMarker,
    CheckAnswer,
)
RAW: tuple[type[Stage], ...] = (StopStrings, CheckAnswer)


def chain(order: tuple[type[Stage], ...], context: StageContext, last: Stage) -> Stage:
    """Links the stages that this choice wants, and returns the first."""
    first = last
    for build in reversed(order):
        stage = build(context)
        if stage.wanted():
            stage.next, first = first, stage
    return first
