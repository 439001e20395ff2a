"""The states of a model's recurrent layers: a pool of slots, seen through transformers' own cache."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from weir_engine.patches.flat_pass import RecurrentInputs, trace
from weir_engine.runner import BLANK_STATE, Batch
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings

RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
# The attributes in which a layer of transformers' cache has its states.
STATE_KINDS = ("conv_states", "recurrent_states")
# Enough for a sequence's live state, snapshots and checkpoints. More would only shrink the KV cache.
_MAX_SLOTS_PER_SEQUENCE = 16
# The blank state, and the two that one sequence moves between.
_FEWEST_SLOTS = 3


def is_recurrent(config: PreTrainedConfig) -> bool:
    layers = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    return not RECURRENT_LAYERS.isdisjoint(layers)


class StateCache(DynamicCache):
    """Holds recurrent states alone. Keys and values pass through it, on their way to the paged cache."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states


class _Gathered(dict[int, Tensor | None]):
    """Stands in for a cache layer's dict of states, and fetches each one when the model first asks."""

    def __init__(self, layer: object, fetch: Callable[["_Gathered", int], Tensor]) -> None:
        self.layer, self._fetch = layer, fetch
        # Each state's place among the pools.
        self.pools: dict[int, int] = {}

    def __missing__(self, index: int) -> Tensor:
        self[index] = state = self._fetch(self, index)
        return state


class StatePool:
    """The pool of recurrent states. A pass reads a sequence's state from one slot and may write to another.

    So a snapshot, a checkpoint or a fork is only another reference to a slot, and copies nothing.
    """

    def __init__(self, pools: list[Tensor]) -> None:
        """Each has one kind of state of one layer, by slot. They are replaced in this list as they grow."""
        self.pools, self._slot_bytes = pools, sum(pool[0].nbytes for pool in pools)
        self._allocate(_FEWEST_SLOTS)

    def take_share(self, budget: float, settings: EngineSettings, alone: bool, spare: int = 0) -> float:
        """Size the pool and return the bytes left of `budget`.

        `alone` means that there is no KV cache, and `spare` slots are for the runner's own use.
        """
        fitting = int(budget * (1 if alone else settings.state_share) // self._slot_bytes)
        if fitting < _FEWEST_SLOTS + spare:
            needed = f"{_FEWEST_SLOTS + spare} recurrent states of {self._slot_bytes:,} bytes"
            raise WeirError(f"with this state_share, leaves no room for {needed}", "kv_cache_gb")
        self._allocate(min(fitting, _MAX_SLOTS_PER_SEQUENCE * settings.max_sequences))
        return budget - self.slots * self._slot_bytes

    def _allocate(self, slots: int) -> None:
        self.slots = slots
        for index, pool in enumerate(self.pools):
            self.pools[index] = self._new_pool(index, (slots, *pool.shape[1:]))
            self.pools[index][BLANK_STATE] = 0

    def _new_pool(self, index: int, shape: tuple[int, ...]) -> Tensor:
        # Left untouched, a CPU's memory is not taken until a slot is first used.
        return self.pools[index].new_empty(shape)


class States(StatePool):
    """The states of transformers' own recurrent layers."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._cache = StateCache(config=model.config)
        # The layers learn their states' shapes from a first pass.
        trace(model, [0, 0], [0, 1], RecurrentInputs(self._cache, 1))
        pools: list[Tensor] = []
        for layer, name in itertools.product(self._cache.layers, STATE_KINDS):
            if hasattr(layer, name):
                kind = _Gathered(layer, self._fetch)
                for index, state in getattr(layer, name).items():
                    if state is None:
                        kind[index] = None
                    else:
                        kind.pools[index] = len(pools)
                        pools.append(state)
                setattr(layer, name, kind)
        self._fetched: list[tuple[_Gathered, int]] = []
        super().__init__(pools)

    @contextmanager
    def using(self, slots: Tensor) -> Iterator[RecurrentInputs]:
        """Surrounds one pass. `slots` is its `Batch.states`, on the device."""
        self._sources, self._targets = slots.long().T
        try:
            yield RecurrentInputs(self._cache, len(slots))
        finally:
            self._write_back()

    def _fetch(self, kind: _Gathered, index: int) -> Tensor:
        # Gather one layer's states at a time, since gathering all of them would double the pool's memory.
        if self._fetched and self._fetched[0][0].layer is not kind.layer:
            self._write_back()
        self._fetched.append((kind, index))
        return self.pools[kind.pools[index]].index_select(0, self._sources)

    def _write_back(self) -> None:
        while self._fetched:
            kind, index = self._fetched.pop()
            if (state := kind.pop(index, None)) is not None:
                self.pools[kind.pools[index]].index_copy_(0, self._targets, state)


def in_rectangles(batch: Batch, forward: Callable[[Batch], Tensor]) -> Tensor:
    """The batch's logits, from as many passes as it has rectangles."""
    parts = list(_rectangles(batch))
    # Copies, since a pass may write its logits where the one before did.
    return forward(parts[0]) if len(parts) == 1 else torch.cat([forward(part).clone() for part in parts])


def _rectangles(batch: Batch) -> Iterator[Batch]:
    """Split a batch into rectangular passes: adjacent one-row sequences together, any other alone.

    The batch's order is kept, since a slot that one sequence frees may be a later one's target.
    """
    assert batch.states is not None
    several = np.diff(batch.starts) > 1
    cuts = np.flatnonzero(several[1:] | several[:-1]) + 1
    for first, stop in itertools.pairwise([0, *cuts, len(several)]):
        start, end = batch.starts[first], batch.starts[stop]
        carried = None
        if batch.carried:
            rows, tokens = batch.carried
            low, high = rows.searchsorted([start, end])
            carried = (rows[low:high] - start, tokens[low:high]) if low < high else None
        yield Batch(
            tokens=batch.tokens[start:end],
            positions=batch.positions[start:end],
            slots=batch.slots[start:end],
            starts=batch.starts[first : stop + 1] - start,
            lengths=batch.lengths[first:stop],
            tables=batch.tables[first:stop],
            wanted=batch.wanted[(start <= batch.wanted) & (batch.wanted < end)] - start,
            carried=carried,
            rotary=None if batch.rotary is None else batch.rotary[start:end],
            images=batch.images and batch.images.between(start, end),
            states=batch.states[first:stop],
        )
