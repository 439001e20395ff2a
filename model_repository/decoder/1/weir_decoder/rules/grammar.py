"""What the rules that use a grammar have in common: which bytes it is fed, and which tokens it refuses."""

from typing import Any

from weir_decoder.grammar.interface import Grammar
from weir_decoder.rules.rule import Rule
from weir_engine.mask import Mask

# A refusal costs a step. After this many, it is cheaper to mask every token.
_MOST_REFUSALS = 4


class FollowGrammar(Rule):
    """While it has a `grammar`, it refuses each token that breaks it. That takes no mask."""

    grammar: Grammar | None = None
    # The offset in the output of the grammar's next byte. It may lie ahead.
    _fed = 0
    # What the output must be from the offset `_script_at` on: a marker to finish, or a slip put right.
    _script = b""
    _script_at = 0
    _refusals = 0

    @property
    def active(self) -> bool:
        return self.grammar is not None

    def follow(self, grammar: Grammar, start: int, script: bytes = b"") -> None:
        """The grammar takes the output from the offset `start` on."""
        self.grammar, self._fed, self._refusals = grammar, start, 0
        self._script, self._script_at = script, len(self.output.text)
        self.feed()

    def feed(self) -> None:
        """Only a replay can break the grammar, which is then switched off."""
        if self.grammar and (data := bytes(self.output.text[self._fed :])):
            self._fed += len(data)
            if not self.grammar.advance(data):
                self.grammar = None

    def may_mask(self) -> bool:
        return self.active

    @property
    def masks_first(self) -> bool:
        return self._refusals >= (1 if self._script_left() else _MOST_REFUSALS)

    def refuses(self, token: int, data: bytes) -> bool:
        if not self.grammar or token in self.setup.stops:
            return False
        script, data_fed = self._script_left(), data[max(self._fed - len(self.output.text), 0) :]
        if (
            data
            and script[: len(data)] == data[: len(script)]
            and self.grammar.accepts(data_fed) == len(data_fed)
        ):
            return False
        self._refusals += 1
        return True

    def mask(self) -> Mask | None:
        if not self.grammar:
            return None
        if script := self._script_left():
            return Mask(forced=self.tokens_of(script)[0])
        return Mask(allowed=self.grammar.allowed())

    def suppresses_eos(self) -> bool:
        return bool(self.grammar and (self._script_left() or not self.grammar.can_stop))

    def draft(self) -> list[int]:
        """The text that the mask forces next, less its last token, which may merge with what follows."""
        if not (self.grammar and self.masks_first) or self._script_left():
            return []
        return self.tokens_of(self.grammar.forced_bytes())[:-1]

    def tokens_of(self, data: bytes) -> list[int]:
        """The bytes may start or end inside a character, which is then spelled byte by byte."""
        vocabulary, text = self.setup.vocabulary, data.decode(errors="ignore")
        before, _, after = data.partition(text.encode()) if text else (data, b"", b"")
        start, end = ([vocabulary.texts.index(bytes([byte])) for byte in part] for part in (before, after))
        return [*start, *(vocabulary.encode(text) if after or before != data else ()), *end]

    def _script_left(self) -> bytes:
        return self._script[len(self.output.text) - self._script_at :]

    def save(self) -> dict[str, Any]:
        return vars(self) | {"_place": self.grammar and self.grammar.save()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        place = vars(self).pop("_place")
        if self.grammar:
            self.grammar.restore(place)
