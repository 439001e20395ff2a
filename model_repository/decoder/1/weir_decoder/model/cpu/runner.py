"""The runner for a CPU."""

from dataclasses import replace

import numba
import numpy as np
import psutil
import torch
from transformers import PreTrainedModel

from weir_decoder.model.cpu.draw import draw
from weir_decoder.model.cpu.fused import FusedModel
from weir_decoder.model.cpu.paged_layers import PagedLayers
from weir_decoder.model.cpu.transformers_model import TransformersModel
from weir_decoder.model.families import describe
from weir_decoder.model.runner import BLOCK_SIZE, CPU_STEP_TOKENS, Batch, Floats, WindowPool, room_for_cache
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings
from weir_runtime.resources import usable_cores, usable_memory

_GIB = 1 << 30
_DEFAULT_CACHE_BYTES = 4 * _GIB
_SHARE_OF_FREE_MEMORY = 0.4


class CpuRunner:
    """Packs `model`'s weights, so the caller must not use `model` afterwards."""

    device = torch.device("cpu")

    def __init__(self, model: PreTrainedModel, settings: EngineSettings, context: int) -> None:
        # A second thread on a core only competes for its vector units.
        most: int = numba.config.NUMBA_NUM_THREADS
        self._threads = min(settings.threads or min(psutil.cpu_count(False) or most, usable_cores()), most)
        # In this order: numba's first call starts its pool, which resets the OpenMP count that torch shares.
        numba.set_num_threads(self._threads)
        torch.set_num_threads(self._threads)
        description = describe(model) if settings.fused else None
        dtype = torch.float16 if settings.kv_cache_dtype == "float16" else torch.float32
        self._cache = PagedLayers(dtype, self._threads)
        self._model = (
            FusedModel(description, settings.quantize, self._cache, self._threads)
            if description
            else TransformersModel(model, settings.quantize, self._cache, self._threads)
        )
        self.vocab_size = self._model.vocab_size
        states, context_blocks = self._model.states, -(-context // BLOCK_SIZE)
        self.ragged = bool(description) or not states
        block_bytes, most_blocks = self._cache.block_bytes(), settings.max_sequences * context_blocks
        budget = _budget(settings, context_blocks * block_bytes / (1 - settings.state_share if states else 1))
        if states:
            budget = states.take_share(budget, settings, alone=not block_bytes)
        self.num_states = states.slots if states else 0
        self.num_blocks = _blocks(budget, block_bytes, most_blocks)
        short = self.num_blocks < most_blocks and not states
        self.window_pool = pool = (
            _window_pool(self._cache, budget, settings, context_blocks) if short else None
        )
        if pool:
            budget -= pool.blocks * self._cache.block_bytes(windowed=True)
            block_bytes = self._cache.block_bytes(windowed=False)
            self.num_blocks = _blocks(budget, block_bytes, most_blocks)
        self.block_bytes = block_bytes
        self._cache.allocate(self.num_blocks, pool.blocks if pool else self.num_blocks)
        self._warm_up()

    @torch.inference_mode()
    def forward(self, batch: Batch) -> torch.Tensor:
        if batch.carried is not None:
            tokens = batch.tokens.copy()
            tokens[batch.carried[0]] = batch.carried[1].numpy()
            batch = replace(batch, tokens=tokens)
        # numba keeps this count for each calling thread.
        numba.set_num_threads(self._threads)
        states = self._model.states
        return states.run(batch, self._model.logits) if states else self._model.logits(batch)

    @staticmethod
    def draw(logits: torch.Tensor, controls: Floats) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, peaks = draw(logits.numpy(), controls)
        return torch.from_numpy(tokens), torch.from_numpy(peaks)

    def _warm_up(self) -> None:
        """Compile the kernels, or load them from numba's cache, before any request waits."""
        zero, one = np.zeros(1, np.int32), np.ones(1, np.int32)
        pair = np.arange(2, dtype=np.int32)
        self.draw(torch.zeros(1, 2), np.array([[1, 0, 1, 0, 0, -1]], np.float32))
        try:
            self.forward(Batch(zero, zero, zero, pair, one, zero[None], zero, states=pair[None]))
        except Exception as error:
            raise WeirError(f"it does not run on packed weights: {error!r}", "model") from error


def _budget(settings: EngineSettings, context_bytes: float) -> float:
    total, available = usable_memory()
    usual = min(max(_DEFAULT_CACHE_BYTES, context_bytes), available * _SHARE_OF_FREE_MEMORY)
    if settings.kv_cache_gb * _GIB > total:
        raise WeirError(f"is more than this machine's {total / _GIB:.1f} GiB of memory", "kv_cache_gb")
    if settings.kv_cache_gb:
        return settings.kv_cache_gb * _GIB
    return min(usual, room_for_cache(settings, total, psutil.Process().memory_info().rss))


def _window_pool(
    cache: PagedLayers, budget: float, settings: EngineSettings, context_blocks: int
) -> WindowPool | None:
    """A pool for the layers with a sliding window, if that lets the budget hold longer sequences."""
    if not (window := cache.window):
        return None
    # A window starts and ends inside a block, and moves on only when one is full.
    per_sequence = -(-(window + settings.draft_tokens) // BLOCK_SIZE) + 4
    per_step = (settings.step_tokens or CPU_STEP_TOKENS) // BLOCK_SIZE
    alone = not cache.block_bytes(windowed=False)
    fitting = int(budget * (1 if alone else settings.state_share) // cache.block_bytes(windowed=True))
    blocks = min(fitting, settings.max_sequences * per_sequence + per_step)
    smaller = alone or blocks < budget // cache.block_bytes()
    useful = smaller and per_sequence + per_step <= min(blocks, context_blocks // 2)
    return WindowPool(window, blocks, per_sequence, per_step) if useful else None


def _blocks(budget: float, block_bytes: int, most: int) -> int:
    """The number of blocks. Without full attention they take no memory, and only identify prefixes."""
    if budget < block_bytes:
        raise WeirError(f"leaves no room for one block of {block_bytes} bytes", "kv_cache_gb")
    return min(int(budget // block_bytes), most) if block_bytes else most
