"""The states of a model's recurrent layers: a pool of slots, seen through transformers' own cache."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from weir_decoder.model.flat_pass import RecurrentInputs, trace
from weir_decoder.model.runner import BLANK_STATE, Batch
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

    def __init__(self, found: dict[int, Tensor | None], fetch: Callable[["_Gathered", int], Tensor]) -> None:
        super().__init__({index: None for index, state in found.items() if state is None})
        self.pools = {index: state for index, state in found.items() if state is not None}
        self._fetch = fetch

    def __missing__(self, index: int) -> Tensor:
        self[index] = state = self._fetch(self, index)
        return state


class StatePool(ABC):
    """The pool of recurrent states. A pass reads a sequence's state from one slot and may write to another.

    So a snapshot, a checkpoint or a fork is only another reference to a slot, and copies nothing.
    """

    slots: int

    def __init__(self, slot_bytes: int) -> None:
        self._slot_bytes = slot_bytes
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

    def run(self, batch: Batch, forward: Callable[[Batch], Tensor]) -> Tensor:
        return forward(batch)

    @abstractmethod
    def _allocate(self, slots: int) -> None: ...


class States(StatePool):
    """The states of transformers' own recurrent layers."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._device = model.device
        cache = StateCache(config=model.config)
        # The layers learn their states' shapes from a first pass.
        trace(model, [0, 0], [0, 1], RecurrentInputs(cache, 1))
        self._layer_of: dict[int, object] = {}
        self._kinds: list[_Gathered] = []
        for layer, name in itertools.product(cache.layers, STATE_KINDS):
            if hasattr(layer, name):
                self._kinds.append(kind := _Gathered(getattr(layer, name), self._fetch))
                self._layer_of[id(kind)] = layer
                setattr(layer, name, kind)
        # What the model is given in the pass that is running.
        self.past = RecurrentInputs(cache, 1)
        self._fetched: list[tuple[_Gathered, int]] = []
        super().__init__(sum(state.nbytes for kind in self._kinds for state in kind.pools.values()))

    def run(self, batch: Batch, forward: Callable[[Batch], Tensor]) -> Tensor:
        """The batch's logits, from as many calls of `forward` as it needs."""
        logits = []
        for part in rectangles(batch):
            with self.using(torch.tensor(part.states, device=self._device)):
                logits.append(forward(part))
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    @contextmanager
    def using(self, slots: Tensor) -> Iterator[None]:
        """Surrounds one pass. `slots` is its `Batch.states`, on the device."""
        self._sources, self._targets = slots.long().T
        self.past = RecurrentInputs(self.past.cache, len(slots))
        try:
            yield
        finally:
            self._write_back()

    def _allocate(self, slots: int) -> None:
        self.slots = slots
        for kind in self._kinds:
            for index, pool in kind.pools.items():
                # Left untouched, a CPU's memory is not taken until a slot is first used.
                kind.pools[index] = pool.new_empty(slots, *pool.shape[1:])
                kind.pools[index][BLANK_STATE] = 0

    def _fetch(self, kind: _Gathered, index: int) -> Tensor:
        # Gather one layer's states at a time, since gathering all of them would double the pool's memory.
        if self._fetched and self._layer_of[id(self._fetched[0][0])] is not self._layer_of[id(kind)]:
            self._write_back()
        self._fetched.append((kind, index))
        return kind.pools[index].index_select(0, self._sources)

    def _write_back(self) -> None:
        while self._fetched:
            kind, index = self._fetched.pop()
            if (state := kind.pop(index, None)) is not None:
                kind.pools[index].index_copy_(0, self._targets, state)


def rectangles(batch: Batch) -> Iterator[Batch]:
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
