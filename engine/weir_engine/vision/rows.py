"""What a tower makes of a picture, and the part of that which one step needs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """A picture, from its first soft token to its last. A soft token takes its embedding from the tower.

    Places and positions count from the first one.
    """

    # A soft token's id in the prompt, and the id that the model is given there.
    token: int
    stand_in: int
    places: NDArray[np.int64]  # (soft tokens,)
    # (1 + layers, soft tokens, hidden): the embeddings, then what to add to the first layers' outputs
    features: Tensor
    # With multi-axis rotary positions: (length, axes), and for each frequency the axis that it takes
    grid: tuple[NDArray[np.int64], NDArray[np.int64]] | None
    # If its tokens look ahead: (2, length), the last place that each sees in full and in sliding layers
    horizons: NDArray[np.int64] | None

    @property
    def length(self) -> int:
        return int(self.places[-1]) + 1

    @property
    def shift(self) -> int:
        """What it adds to the rotary position of all later tokens."""
        return int(self.grid[0].max()) + 1 - self.length if self.grid else 0


class ImageRows(NamedTuple):
    """The soft tokens of a step."""

    rows: Tensor  # int64, ascending
    features: Tensor  # (1 + layers, len(rows), hidden), as in `Encoded`
    # These two are for all rows of the step.
    rotary: Tensor | None  # (rows, frequencies) int64: a position for each frequency
    horizons: Tensor | None  # (rows, 2) int32: the last position that it sees in full and in sliding layers

    def between(self, start: int, stop: int) -> "ImageRows | None":
        """For a pass over only these rows of the step."""
        inside = (start <= self.rows) & (self.rows < stop)
        rotary, horizons = (None if each is None else each[start:stop] for each in self[2:])
        part = ImageRows(self.rows[inside] - start, self.features[:, inside], rotary, horizons)
        return part if len(part.rows) else None

    def to(self, device: torch.device) -> "ImageRows":
        """Queues the copies behind the running step."""

        def moved(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

        rotary, horizons = (None if each is None else moved(each) for each in self[2:])
        return ImageRows(moved(self.rows), moved(self.features), rotary, horizons)

    def horizons_in(self, window: int | None) -> Tensor | None:
        return None if self.horizons is None else self.horizons[:, int(bool(window))].contiguous()
