"""Trial passes that show whether a model can share a batch with other requests."""

import copy
import itertools

import torch
from torch import Tensor
from transformers import PreTrainedModel

from weir_engine.patches.flat_pass import RecurrentInputs, UnservableError, trace
from weir_engine.patches.recurrent import STATE_KINDS, StateCache


def probe_rows(model: PreTrainedModel) -> None:
    """Check that only attention mixes rows, since rows of different requests share a pass."""
    # Three rows, then the same three backwards, so that each has other neighbours.
    tokens, positions, twins = [11, 23, 37, 37, 23, 11], [5, 0, 2, 2, 0, 5], [5, 4, 3]
    calls, logits = trace(model, tokens, positions)
    if not calls:
        raise UnservableError("its attention does not go through transformers' attention interface")
    # One pair that agrees is enough: rounding may send a row to another expert.
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.05
    for states in (*(each.float().flatten(1) for call in calls for each in call), logits):
        _check_finite(states)
        gaps = (states[:3] - states[twins]).norm(dim=1)
        if not (gaps <= tolerance * states[:3].norm(dim=1)).any():
            raise UnservableError("it mixes tokens outside attention, or ignores the positions it is given")


@torch.inference_mode()
def probe_states(model: PreTrainedModel) -> None:
    """Check that the cache holds all of a sequence's recurrent state, and that a pass reads all of it.

    Both checks are exact, since in 16 bits the effect of a lost state can be smaller than rounding error.
    """
    saved = StateCache(config=model.config)
    _check_finite(trace(model, [11, 23], [0, 1], RecurrentInputs(saved, 1))[1])

    def resume(cache: StateCache, count: int) -> Tensor:
        return trace(model, [37, 41][:count], [2, 3][:count], RecurrentInputs(cache, 1))[1]

    if not resume(copy.deepcopy(saved), 1).equal(resume(copy.deepcopy(saved), 1)):
        raise UnservableError("it keeps a recurrent state outside transformers' cache")
    for kind, count in itertools.product(STATE_KINDS, (1, 2)):
        poisoned = copy.deepcopy(saved)
        states = [state for layer in poisoned.layers for state in getattr(layer, kind, {}).values()]
        filled = [state.fill_(torch.nan) for state in states if state is not None]
        if filled and resume(poisoned, count).isfinite().all():
            raise UnservableError("its recurrent layers cannot go on from a saved state")


def _check_finite(states: Tensor) -> None:
    if not states.isfinite().all():
        raise UnservableError("its weights give numbers that are not finite")
