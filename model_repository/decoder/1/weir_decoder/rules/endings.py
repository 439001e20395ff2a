"""The ordinary ways for a turn to end: EOS, its budget and the context."""

import re
from array import array

from weir_decoder.rules.answer_form import AnswerForm
from weir_decoder.rules.rule import Rule, RuleSetup, Stop, Verdict
from weir_decoder.vocabulary import Vocabulary
from weir_formats.markers import any_of
from weir_formats.parser_config import ParserConfig
from weir_formats.tracking.tracker import Tracker
from weir_protocol.errors import WeirError
from weir_protocol.frames import Cause
from weir_protocol.options import Options, Replay


def stop_tokens(options: Options, vocabulary: Vocabulary, raw: bool) -> frozenset[int]:
    """The tokens that end a turn. `ignore_eos` leaves only the request's own."""
    for token in options.stop_token_ids:
        if token >= vocabulary.size:
            raise WeirError(f"{token} is not among the model's {vocabulary.size} tokens", "stop_token_ids")
    return frozenset(options.stop_token_ids) | (frozenset() if options.ignore_eos else vocabulary.stops(raw))


class MinTokens(Rule):
    def suppresses_eos(self) -> bool:
        return len(self.output.tokens) < self.setup.options.min_tokens


def _first_stop(setup: RuleSetup, parser_config: ParserConfig | None, text: str) -> int | None:
    """Where a replay spells out a token such as `<|im_start|>` that ends the turn, unless it is quoted."""
    vocabulary = setup.vocabulary
    spellings = (vocabulary.spelling(token) for token in setup.stops & vocabulary.eos)
    tracker, fed = Tracker(parser_config or ParserConfig(), setup.output.tools), 0
    for match in re.finditer(any_of(data.decode(errors="replace") for data in spellings if data), text):
        tracker.feed(text[fed : match.start()].encode())
        fed = match.start()
        if not (tracker.in_code or tracker.in_call):
            return fed
    return None


class ReplayTokens:
    """A replay's tokens, which stand in for the sampler's."""

    def __init__(self, setup: RuleSetup, parser_config: ParserConfig | None, replay: Replay) -> None:
        vocabulary, stop = setup.vocabulary, _first_stop(setup, parser_config, replay.text)
        # Last first, after the EOS that follows them.
        self._tokens = array("i", [vocabulary.main_eos, *reversed(vocabulary.encode(replay.text[:stop]))])
        self.left = len(self._tokens) - 1
        self._ends_in_length = replay.end == "length" and stop is None

    @property
    def spent(self) -> bool:
        return not self.left

    @property
    def cut(self) -> bool:
        """It is over, and what follows is a length stop."""
        return self._ends_in_length and self.spent

    def peek(self) -> int:
        return self._tokens[self.left]


class MaxTokens(Rule):
    """`max_tokens` and the context ceiling. An open JSON answer is closed, so that it fits its schema."""

    def __init__(self, setup: RuleSetup, form: AnswerForm | None, replay: ReplayTokens | None) -> None:
        super().__init__(setup)
        self._form = form
        self._replay = replay
        self._cause: Cause = "max_tokens" if setup.max_tokens == setup.options.max_tokens else "context"

    def awake(self) -> bool:
        return True

    def quiet_for(self) -> int:
        left = self.setup.max_tokens - len(self.output.tokens)
        return (min(left, self._replay.left) if self._replay else left) - 1

    def see(self) -> Verdict | None:
        if len(self.output.tokens) >= self.setup.max_tokens:
            return self.stop(self._cause)
        if self._replay and self._replay.cut:
            return self.stop("max_tokens")
        return None

    def stop(self, cause: Cause, even_in_thinking: bool = False) -> Verdict:
        return self._form.cut(cause, even_in_thinking) if self._form else Stop(cause)
