"""The language model inside a checkpoint that also takes images or sound."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from weir_engine.loading.stored import Stored

# On text, all axes of their rotary embedding have the same position, so they compute what these types do.
_SAME_ON_TEXT = {
    "qwen2_vl_text": ("qwen2", {}),
    "qwen2_5_vl_text": ("qwen2", {}),
    "qwen3_vl_text": ("qwen3", {}),
    "qwen3_vl_moe_text": ("qwen3_moe", {"norm_topk_prob": True}),
}
# Its prompt attends to itself in both directions, which its text configuration does not say.
_NOT_CAUSAL = {"paligemma"}
_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(?=(model\.|lm_head\.)?)")


def text_side(config: PreTrainedConfig) -> PreTrainedConfig:
    """The configuration of the language model alone, if transformers can build it alone."""
    text = getattr(config, "text_config", None)
    if (
        not isinstance(text, PreTrainedConfig)
        or config.is_encoder_decoder
        or config.model_type in _NOT_CAUSAL
    ):
        return config
    if text.model_type in _SAME_ON_TEXT:
        kind, changes = _SAME_ON_TEXT[text.model_type]
        fields: dict[str, Any] = text.to_dict() | changes | {"model_type": kind}
        rope = fields["rope_parameters"]
        fields["rope_parameters"] = {
            name: value for name, value in rope.items() if "mrope" not in f"{name}{value}"
        }
        text = AutoConfig.for_model(**fields)
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    text.name_or_path, text.dtype = config.name_or_path, config.dtype or text.dtype
    # A checkpoint's own output layer is used in any case.
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    return text


def text_key(key: str) -> str:
    """A tensor's name in a checkpoint of the language model alone."""
    return _PREFIX.sub(lambda found: "" if found[3] else "model.", key)


def without_towers(model: nn.Module, keys: Iterable[str], unread: dict[str, Stored]) -> dict[str, Stored]:
    """Those that belong to a part of `model`, or to one that the checkpoint's `keys` put in its prefix."""
    own = {_part(key) for key in (*model.state_dict(), *map(text_key, filter(_PREFIX.match, keys)))}
    return {name: stored for name, stored in unread.items() if _part(name) in own}


def _part(key: str) -> str:
    return key.removeprefix("model.").partition(".")[0]
