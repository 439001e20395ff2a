"""A checkpoint's own processor, for images alone. It needs no torchvision."""

import importlib
import inspect
import sys
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import (  # type: ignore[attr-defined]
    PROCESSOR_MAPPING_NAMES,
    processor_class_from_name,
)

# SmolVLM's needs another package, for its videos.
_SAME_ON_IMAGES = {"SmolVLMProcessor": "Idefics3Processor"}


def load_processor(name: str, revision: str, config: PreTrainedConfig) -> Any:
    source: dict[str, Any] = {"revision": revision or None}
    stated, _ = ProcessorMixin.get_processor_dict(name, **source)
    kind = _processor_class(stated.get("processor_class") or PROCESSOR_MAPPING_NAMES[config.model_type])
    source["trust_remote_code"] = False
    arguments = {key: value for key, value in stated.items() if key in inspect.signature(kind).parameters}
    # Its parts for video and sound stay empty, which only its check of their types would mind.
    arguments |= dict.fromkeys(kind.get_attributes())
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(name, backend="pil", **source)
    arguments["tokenizer"] = AutoTokenizer.from_pretrained(name, mistral_format=False, **source)
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})(**arguments)


def _processor_class(name: str) -> Any:
    if name != "PixtralProcessor":
        return processor_class_from_name(_SAME_ON_IMAGES.get(name, name))
    # It imports one function from its torchvision module, and its PIL module has the same one.
    package = "transformers.models.pixtral"
    alias, pil = f"{package}.image_processing_pixtral", f"{package}.image_processing_pil_pixtral"
    sys.modules.setdefault(alias, importlib.import_module(pil))
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if sys.modules[alias] is sys.modules[pil]:
            del sys.modules[alias]
