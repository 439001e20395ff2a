"""What the rules allow the sampler to choose."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class Mask:
    # The next token, with no sampling. It beats the rest.
    forced: int | None = None
    banned: frozenset[int] = frozenset()
    # A grammar's bitmask: token t is allowed if bit t % 32 of word t // 32 is set.
    allowed: NDArray[np.int32] | None = None
