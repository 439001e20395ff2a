"""The ordinary ways for a turn to end: EOS, its budget and the context."""

from collections.abc import Sequence

from weir_decoder.rules.grammar import FollowGrammar
from weir_decoder.rules.rule import Rule, Setup, Stop
from weir_protocol.errors import WeirError
from weir_protocol.frames import Cause


def stop_tokens(setup: Setup) -> frozenset[int]:
    """The tokens that end a turn. `ignore_eos` leaves only the request's own."""
    options, vocabulary = setup.options, setup.vocabulary
    for token in options.stop_token_ids:
        if token >= vocabulary.size:
            raise WeirError(f"{token} is not among the model's {vocabulary.size} tokens", "stop_token_ids")
    return frozenset(options.stop_token_ids) | (frozenset() if options.ignore_eos else vocabulary.eos)


class MinTokens(Rule):
    def holds_eos(self) -> bool:
        return len(self.output.tokens) < self.setup.options.min_tokens


class Script:
    """A replay's tokens, which stand in for the sampler's."""

    def __init__(self, tokens: Sequence[int], eos: int, ends_in_length: bool) -> None:
        self._tokens = tokens
        self._eos = eos
        self._used = 0
        self._ends_in_length = ends_in_length

    @property
    def spent(self) -> bool:
        return self._used >= len(self._tokens)

    @property
    def cut(self) -> bool:
        """It is over, and what follows is a length stop."""
        return self._ends_in_length and self.spent

    def peek(self) -> int:
        return self._eos if self.spent else self._tokens[self._used]

    def advance(self) -> None:
        self._used += 1


class Budget(Rule):
    """`max_tokens` and the context ceiling. An open JSON answer is closed, so that it fits its schema."""

    def __init__(self, setup: Setup, grammar: FollowGrammar | None, script: Script | None) -> None:
        super().__init__(setup)
        self._grammar = grammar
        self._script = script
        self._cause: Cause = "max_tokens" if setup.max_tokens == setup.options.max_tokens else "context"

    def awake(self) -> bool:
        return True

    def see(self) -> Stop | None:
        if len(self.output.tokens) >= self.setup.max_tokens:
            return self.stop(self._cause)
        if self._script and self._script.cut:
            return self.stop("max_tokens")
        return None

    def stop(self, cause: Cause) -> Stop:
        return Stop(cause, closing=self._grammar.closing() if self._grammar else ())
