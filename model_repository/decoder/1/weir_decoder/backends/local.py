"""Weir's own engine, on a CUDA device or a CPU."""

import torch
from transformers import PreTrainedModel

from weir_decoder.backends.protocol import BackendInfo, InProcessBackend, StepResult
from weir_decoder.engine.engine import Engine, step_tokens
from weir_decoder.engine.sequence import Sequence
from weir_decoder.generation import Generation
from weir_decoder.model.loading import context_length, load_model
from weir_decoder.model.runner import BLOCK_SIZE, Runner
from weir_decoder.stats import Stats
from weir_protocol.errors import WeirError
from weir_protocol.settings.engine import EngineSettings


class LocalBackend(InProcessBackend):
    """Build it on the thread that will step it, since torch and numba keep state by thread."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__()
        model = load_model(settings.model)
        defaults = model.generation_config.to_diff_dict()
        asked = _asked_context(model, settings)
        runner = _runner(model, settings, asked)
        context = min(asked, runner.num_blocks * BLOCK_SIZE)
        if context < max(settings.max_model_len, 1):
            raise WeirError(f"the cache holds {context} tokens, the context {asked}", "kv_cache_gb")
        self.info = BackendInfo(runner.vocab_size, context, defaults)
        self._engine = Engine(runner, settings, context)
        self._sequences: dict[Generation, Sequence] = {}

    def has_work(self) -> bool:
        return self._engine.busy

    def add(self, choices: list[Generation]) -> None:
        sequences = {choice: Sequence(choice) for choice in choices}
        self._sequences |= sequences
        self._engine.add(list(sequences.values()))

    def abort(self, choice: Generation) -> None:
        if sequence := self._sequences.get(choice):
            sequence.halted = True

    def pause(self, choice: Generation, paused: bool) -> None:
        if sequence := self._sequences.get(choice):
            sequence.paused = paused

    def step(self) -> list[StepResult]:
        results = self._engine.step()
        for sequence, _ in results:
            if sequence.finished:
                self._sequences.pop(sequence.generation, None)
        return [(sequence.generation, result) for sequence, result in results]

    def stats(self) -> Stats:
        return self._engine.stats()


def _asked_context(model: PreTrainedModel, settings: EngineSettings) -> int:
    own = context_length(model.config)
    if settings.max_model_len > own:
        raise WeirError(f"is above the model's own context of {own}", "max_model_len")
    return settings.max_model_len or own


def _runner(model: PreTrainedModel, settings: EngineSettings, context: int) -> Runner:
    """Each device's code is imported only there: one needs numba, the other the Triton language."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise WeirError("is cuda, but torch finds no CUDA device", "device")
    if settings.device != "cpu" and torch.cuda.is_available():
        from weir_decoder.model.cuda.runner import CudaRunner

        return CudaRunner(model, settings, context, step_tokens(settings, torch.device("cuda")))
    from weir_decoder.model.cpu.runner import CpuRunner

    return CpuRunner(model, settings, context)
