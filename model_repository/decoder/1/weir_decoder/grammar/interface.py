"""What the token rules ask of grammars."""

from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Grammar(Protocol):
    """One choice's state in a grammar."""

    @property
    def can_stop(self) -> bool: ...

    @property
    def finished(self) -> bool:
        """It can stop, and nothing more may follow."""

    def restart(self) -> None: ...

    def allowed(self) -> NDArray[np.int32]:
        """A `Mask.allowed`, with the stop tokens set exactly when `can_stop`. Copy it to change it.

        Raises WeirError if the grammar cannot be followed any further.
        """

    def accepts(self, data: bytes) -> int:
        """How many of these bytes may come next. It computes no mask."""

    def advance(self, data: bytes) -> bool:
        """Consume bytes (a marker may end inside a token). Returns False and changes nothing if invalid."""

    def forced_bytes(self) -> bytes:
        """What must come next."""

    def closing(self) -> Future[bytes | None]:
        """A short legal ending of a JSON answer, or None if none is found in time.

        It starts with the rest of a character where the output stopped inside one.
        """

    def save(self) -> object: ...

    def restore(self, state: object) -> None: ...


class CallGrammar(NamedTuple):
    grammar: Grammar
    # What of the tool's schema it does not enforce.
    relaxed: list[str]


class Grammars(Protocol):
    """A request's grammars. Those for calls are compiled only once the model has written a faulty one."""

    def for_answer(self) -> Grammar | None:
        """Of a constrained answer, with its header and leading white space, or else the start of a call."""

    def for_turn(self) -> Future[CallGrammar]:
        """Of an answer that is a call to any callable tool, with any arguments."""

    def for_block(self, tool: str | None) -> Future[CallGrammar]:
        """Of what follows a block's opener: a call to this tool, or one to any tool with any arguments."""
