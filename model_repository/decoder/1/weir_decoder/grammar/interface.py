"""What the token rules ask of a grammar."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Grammar(Protocol):
    """One choice's state in its grammar."""

    @property
    def lazy(self) -> bool:
        """True if it covers only one tool-call block after its opener, and must be restarted at each opener.

        Otherwise it covers the whole answer outside thinking, with any leading white space.
        """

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

    def advance(self, data: bytes) -> bool:
        """Consume bytes (a marker may end inside a token). Returns False and changes nothing if invalid."""

    def forced_bytes(self) -> bytes:
        """What must come next."""

    def closing(self) -> bytes | None:
        """A short legal ending of a `response_format` answer; None inside a call or if none is found.

        It starts with the rest of a character where the output stopped inside one.
        """

    def save(self) -> object: ...

    def restore(self, state: object) -> None: ...
