"""The rules that drive a grammar: which bytes it is fed, and when its mask applies."""

from typing import Any

import numpy as np

from weir_decoder.grammar.interface import Grammar
from weir_decoder.rules.mask import Mask
from weir_decoder.rules.output import end_of
from weir_decoder.rules.rule import UNLIMITED, Retry, Rule, RuleSetup, Stop
from weir_protocol.formats.spans import Kind
from weir_protocol.frames import ParserConfig

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class FollowGrammar(Rule):
    """Feeds a lazy grammar the inside of each block, and any other all that is outside thinking."""

    def __init__(self, setup: RuleSetup, parser_config: ParserConfig | None, grammar: Grammar) -> None:
        super().__init__(setup)
        self._grammar = grammar
        self._replay = setup.options.replay is not None
        self.active = not (grammar.lazy or self.tracker.thinking)
        self._off = False
        self._fed = 0
        self._whole_call = False
        # The last token was sampled with no mask, since the tracker had yet to decide on a marker.
        self._after_marker = False
        # Where the grammar starts, if a retry is to go on under its mask while the marker is undecided.
        self._insist_from: int | None = None
        self._insisting = False
        # A retry is to start with a newline, which ends inline code.
        self._end_line = False
        # Here a mask would push a model that wants prose into calls that it never meant.
        self._between_blocks = False
        # The turn has not begun its answer, and may yet open with `<think>`.
        self._may_think = bool(parser_config and self.active and (parser_config.thinking or self._replay))
        form, encode = (parser_config or ParserConfig()).chat_format, setup.vocabulary.encode
        self._opener, self._closer = form.think_open.encode(), form.think_close.encode()
        opener, closer = encode(form.think_open), encode(form.think_close + form.after_thinking)
        # A header may be written after a space.
        self._think_tokens = {opener[0], encode(form.reasoning[0])[0]}
        self._think_before = setup.max_tokens - len(closer) - (1 if len(opener) == 1 else len(self._opener))
        self.withhold_from = 0 if self._may_think else None

    def suppresses_eos(self) -> bool:
        # The end of the turn would make the marker real, with nothing after it for the grammar.
        if self._after_marker and not self._grammar.lazy:
            return True
        if not self.active or self.tracker.in_doubt or (self._whole_call and not self.tracker.in_call):
            return False
        return not self._grammar.can_stop or (self._grammar.lazy and self.tracker.in_call)

    def mask(self) -> Mask | None:
        if not self.active or self._on_trial() or self._between_blocks or self.tracker.in_doubt:
            return None
        allowed = self._grammar.allowed()
        if self._may_think and len(self.output.tokens) < self._think_before:
            allowed = allowed.copy()
            for token in self._think_tokens:
                allowed.view(np.uint32)[token // 32] |= np.uint32(1 << token % 32)
        return Mask(allowed=allowed)

    def _on_trial(self) -> bool:
        """The start of a `<think>` of several tokens waits, unfed. The model must finish it unaided."""
        return self._may_think and self._fed < len(self.output.text)

    def awake(self) -> bool:
        return True

    def quiet_for(self) -> int:
        busy = self.active or self._after_marker or self._insisting or self._between_blocks
        return 0 if busy else UNLIMITED

    def see(self) -> Retry | Stop | None:
        if self._off:
            if not (self._grammar.lazy and self.output.markers and self.output.marker(Kind.BLOCK_CLOSE)):
                return None
            self._off = False
        self.forced_tokens = ()
        if self._answer_began_unmasked():
            assert self.withhold_from is not None
            self._end_line = True
            return Retry(self.withhold_from, ban=False)
        was_on_trial = self._may_think and self._fed < self.output.offsets[-2]
        self._follow_markers()
        fed = self._fed
        if self._insisting and not self.tracker.undecided:
            self._insisting = False
            # The marker was a mention after all.
            if self.tracker.thinking or (self._grammar.lazy and not self.tracker.in_block):
                self._grammar.restart()
                self.active = False
        if not self._feed():
            if self._between_blocks:
                return Stop("complete", self.output.offsets[-2], drop=True)
            # No mask saw the part of a token that follows a marker, nor a token on trial.
            if self.withhold_from is not None and not self._replay:
                self._insist_from = fed if self._after_marker else None
                return Retry(self.withhold_from, ban=not (was_on_trial or self._after_marker))
            self._off, self.active, self._may_think = True, False, False
        self._between_blocks = self._whole_call and self._may_end_after_calls()
        entering = bool(self.tracker.pending) and not (self.active or self._off)
        waiting, self._after_marker = self._after_marker, entering and self.tracker.undecided
        if not self._on_trial() and not (waiting and self._after_marker):
            self.withhold_from = len(self.output.tokens) if entering or self._may_think else None
        return None

    def _answer_began_unmasked(self) -> bool:
        """After a stray backtick, `</think>` waits for another. Under a grammar it must come at once."""
        tracker = self.tracker
        if (
            self._grammar.lazy
            or self._replay
            or not (self._after_marker and tracker.thinking and tracker.undecided)
        ):
            return False
        after = tracker.pending.removeprefix(self._closer)
        return after != tracker.pending and bool(after.strip(b"`"))

    def _may_end_after_calls(self) -> bool:
        options = self.setup.options
        must_go_on = self._replay or options.ignore_eos or len(self.output.tokens) < options.min_tokens
        return self.active and not must_go_on and not self._grammar.lazy and self._grammar.can_stop

    def _follow_markers(self) -> None:
        grammar = self._grammar
        for span in self.output.markers:
            if span.kind is Kind.CALL_END:
                self._whole_call = True
            elif grammar.lazy:
                if span.kind is Kind.BLOCK_OPEN:
                    grammar.restart()
                    self.active, self._fed = True, end_of(span)
                elif span.kind is Kind.BLOCK_CLOSE:
                    # A block that was undecided until its closer has been under no mask.
                    unseen = bytes(self.output.text[self._fed : end_of(span)])
                    if self._after_marker and self.active and not grammar.advance(unseen):
                        return
                    self.active = False
            elif span.kind is Kind.THINK_OPEN:
                if self._may_think:
                    grammar.restart()
                self.active = self._may_think = False
            elif span.kind is Kind.THINK_CLOSE and not self._insisting:
                self.active, self._fed = True, end_of(span)

    def _feed(self) -> bool:
        if not self.active:
            return True
        data = bytes(self.output.text[self._fed :])
        if self._may_think and (start := data.lstrip()):
            if self._opener.startswith(start) and (
                self._replay or (self.withhold_from or 0) < self._think_before
            ):
                return True
            self._may_think = False
        self._fed += len(data)
        if data and not self._grammar.advance(data):
            return False
        if self._grammar.lazy and self._grammar.finished:
            self.active = False
        return True

    @property
    def in_answer(self) -> bool:
        """The output is under a grammar for the whole answer."""
        return self.active and not self._grammar.lazy

    @property
    def finished(self) -> bool:
        return self.active and self._grammar.finished

    def draft(self) -> list[int]:
        """The text that the grammar forces next, less its last token, which may merge with what follows."""
        if not self.active or self._may_think:
            return []
        forced = self._grammar.forced_bytes()
        if not forced or forced[0] in _CONTINUATION_BYTES:
            return []
        return self.setup.vocabulary.encode(forced.decode(errors="ignore"))[:-1]

    def closing(self) -> tuple[int, ...]:
        """Tokens that complete an open JSON answer."""
        if not self.in_answer or self._on_trial() or self.tracker.in_block:
            return ()
        ending = self._grammar.closing() or b""
        vocabulary = self.setup.vocabulary
        letters = ending.lstrip(_CONTINUATION_BYTES)
        rest_of_letter = [vocabulary.texts.index(bytes([b])) for b in ending.removesuffix(letters)]
        return (*rest_of_letter, *vocabulary.encode(letters.decode()))

    def save(self) -> dict[str, Any]:
        # Outside a block a lazy grammar's place means nothing: the next opener restarts it.
        return super().save() | {
            "_place": self._grammar.save() if self.active or not self._grammar.lazy else None
        }

    def restore(self, state: dict[str, Any]) -> None:
        insist_from, end_line = self._insist_from, self._end_line
        super().restore(state)
        if (place := vars(self).pop("_place")) is not None:
            self._grammar.restore(place)
        # A turn gets one try at opening `<think>`, or greedy decoding would try for ever.
        self._may_think = False
        if end_line:
            self.forced_tokens = tuple(self.setup.vocabulary.encode("\n"))
        elif insist_from is not None:
            self._insist(insist_from)

    def _insist(self, start: int) -> None:
        """What the model wrote made the marker real and broke the grammar, so now the mask applies."""
        if self._grammar.lazy:
            self._grammar.restart()
        self.active = self._insisting = True
        self._after_marker, self._fed = False, min(start, len(self.output.text))
        if not self._feed():
            self._off, self.active, self._insisting = True, False, False


class FinishedGrammar(Rule):
    def __init__(self, setup: RuleSetup, grammar: FollowGrammar) -> None:
        super().__init__(setup)
        self._grammar = grammar

    def awake(self) -> bool:
        return True

    def quiet_for(self) -> int:
        return 0 if self._grammar.active else UNLIMITED

    def see(self) -> Stop | None:
        return Stop("complete") if self._grammar.finished else None
