"""A checkpoint as transformers saves it, in a folder or on the hub."""

from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from weir_engine.files.checkpoint import read_json
from weir_engine.loading.binding import bind
from weir_engine.loading.conversions import converted
from weir_engine.loading.files import stored_tensors
from weir_engine.loading.layouts import with_quantized
from weir_engine.loading.schemes import Scheme, read_scheme
from weir_engine.loading.stored import CheckpointError, Stored
from weir_engine.loading.text_side import text_key, text_side, without_towers
from weir_engine.loading.unread import check_unread
from weir_engine.patches.internals import empty_model

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class FolderCheckpoint:
    def __init__(self, name: str, revision: str) -> None:
        self._name, self._revision = name, revision
        try:
            whole = self.whole_config()
        except Exception as error:  # transformers and the hub raise a dozen kinds
            raise CheckpointError(_why_no_config(name, revision, error)) from error
        self._whole_type = whole.model_type
        self._scheme = self._read_scheme(whole)
        self.config = text_side(whole)
        self.has_tower = self.config is not whole and getattr(whole, "vision_config", None) is not None
        self.quantized = self._scheme is not None
        self.format = self._scheme.name if self._scheme else ""

    def load(self, dtype: torch.dtype | None) -> PreTrainedModel:
        tensors = stored_tensors(self._name, self._revision)
        stated = (dtype, self.config.dtype, *(stored.dtype for stored in tensors.values()), torch.float32)
        model = empty_model(self.config, next(each for each in stated if each in _FLOATS))
        rules = get_model_conversion_mapping(model)
        if self._scheme:
            tensors = with_quantized(tensors, self._scheme)
        keys, is_part = list(tensors), self.config.model_type != self._whole_type
        if is_part:
            tensors = {text_key(key): stored for key, stored in tensors.items()}
            own = get_checkpoint_conversion_mapping(self._whole_type) or ()
            rules += [rule for rule in own if isinstance(rule, WeightConverter)]
        found, unread = converted(model, tensors, rules)
        bind(model, found)
        check_unread(model, without_towers(model, keys, unread) if is_part else unread)
        return model

    def whole_config(self) -> PreTrainedConfig:
        """Read each time, since loading the text side changes its part."""
        revision = self._revision or None
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            self._name, revision=revision, trust_remote_code=False
        )
        return config

    def whole_tensors(self) -> dict[str, Stored]:
        tensors = stored_tensors(self._name, self._revision)
        return with_quantized(tensors, self._scheme) if self._scheme else tensors

    def _read_scheme(self, config: PreTrainedConfig) -> Scheme | None:
        stated = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
        if fields := next(filter(None, stated), None):
            return read_scheme(fields)
        if fields := read_json(self._name, self._revision, "hf_quant_config.json").get("quantization"):
            return read_scheme(fields | {"quant_method": "modelopt"})
        return None


def _why_no_config(name: str, revision: str, error: Exception) -> str:
    folder = Path(name)
    if folder.is_dir() and not (folder / "config.json").exists():
        files = sorted(folder.glob("*.gguf"))
        return "the folder has no config.json" + (
            f". Name one GGUF file, such as {files[0]}" if files else ""
        )
    if "trust_remote_code" in str(error):
        return "it needs code of its own, and Weir runs only the architectures in transformers"
    if name.lower().endswith("gguf"):
        return f"a GGUF model is named with its type or its file, such as {name}:Q4_K_M"
    if folder.exists() or not isinstance(error, OSError):
        return f"its configuration cannot be read: {error}"
    if revision:
        return f"the hub did not give its revision {revision} ({error})"
    return f"there is no such folder, and the hub did not give a model of that name ({error})"
