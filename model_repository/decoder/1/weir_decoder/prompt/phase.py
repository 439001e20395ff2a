"""Where in its turn a prompt leaves the model."""

from enum import Enum, auto

from weir_formats.chat_format import ChatFormat
from weir_formats.dialects import DIALECTS


class Phase(Enum):
    START = auto()
    THINKING = auto()
    # Thinking is closed, so the model is not to think.
    THOUGHT = auto()
    # Past the answer's header, or the opener of its wrapper.
    ANSWER = auto()


def phase_of(form: ChatFormat, prompt: str, prefill: str) -> Phase:
    """`prefill` is the end of the prompt: the client's text that the model continues."""
    opener, closer = form.think_open, form.think_close
    if not form.channels:
        if prefill.rpartition(closer)[2].lstrip().startswith(opener):
            return Phase.THINKING
        if closer in prefill:
            return Phase.THOUGHT
    before = prompt.rstrip().removesuffix(prefill.strip()).rstrip()
    if before.endswith(opener):
        return Phase.THINKING
    if form.answer_open and before.endswith(form.answer_open.strip()):
        return Phase.ANSWER
    # With channels, the closer ends the user's message too.
    return Phase.THOUGHT if before.endswith(closer) and not form.channels else Phase.START


def closing(form: ChatFormat, phase: Phase) -> str:
    """What ends a thought that the prompt has opened, or makes an empty one."""
    opener, closer = form.reasoning
    if form.reasoning == DIALECTS["hermes"].reasoning:
        closer = f"\n{closer}\n\n"
    return opener * (phase is Phase.START) + closer + (form.channels.start if form.channels else "")
