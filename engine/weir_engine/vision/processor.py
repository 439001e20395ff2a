"""A checkpoint's own processor, for images alone. It needs no torchvision."""

import inspect
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import (  # type: ignore[attr-defined]
    PROCESSOR_MAPPING_NAMES,
    processor_class_from_name,
)


class _MistralProcessor(ProcessorMixin):
    """transformers has Mistral's image processor on PIL, but the processor around it only on torchvision."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        super().__init__(image_processor, tokenizer)  # type: ignore[no-untyped-call]
        # The side of the square that becomes one token. An image is resized to a whole number of those.
        self._side = image_processor.patch_size = patch_size * spatial_merge_size
        self.image_token, self._row_end, self._last_row_end = image_token, image_break_token, image_end_token

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int, **_: Any) -> str:
        rows, columns = (int(pixels) // self._side for pixels in image_inputs["image_sizes"][image_idx])
        return self._row_end.join([self.image_token * columns] * rows) + self._last_row_end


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
    if name == "PixtralProcessor":
        return _MistralProcessor
    # SmolVLM's needs another package for its videos, and does the same as Idefics3's with images.
    return processor_class_from_name("Idefics3Processor" if name == "SmolVLMProcessor" else name)
