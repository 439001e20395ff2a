"""A checkpoint in one GGUF file, or in several parts."""

import torch
from transformers import PreTrainedModel

from weir_engine.files.gguf_source import open_gguf
from weir_engine.loading.binding import bind
from weir_engine.loading.gguf.blocks import BLOCK_TYPES
from weir_engine.loading.gguf.configs import gguf_config
from weir_engine.loading.gguf.parameters import parameters, plan, scale_rotary
from weir_engine.loading.gguf.tensors import stored_tensors, type_names
from weir_engine.patches.internals import empty_model


class GgufCheckpoint:
    def __init__(self, name: str, revision: str) -> None:
        self._source = source = open_gguf(name, revision)
        self.config = gguf_config(source)
        self.config.name_or_path = name
        types = type_names(source)
        self.quantized = not BLOCK_TYPES.keys().isdisjoint(types)
        self.format = f"GGUF {'/'.join(types)}"

    def load(self, dtype: torch.dtype | None) -> PreTrainedModel:
        # The file's small tensors are float32, whatever its matrices are.
        model, architecture = empty_model(self.config, dtype or torch.float32), self._source.architecture
        names = plan(model, self._source.tensors, self._source.field("block_count"))
        tensors = stored_tensors(self._source)
        bind(model, parameters(model, architecture, names, tensors), recast=dtype is not None)
        scale_rotary(model, tensors)
        return model
