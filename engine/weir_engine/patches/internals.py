"""The private attributes of transformers' models that Weir uses. They are why its release is pinned."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, initialization


def empty_model(
    config: PreTrainedConfig, dtype: torch.dtype, auto: Any = AutoModelForCausalLM
) -> PreTrainedModel:
    """Its parameters are on the meta device. The buffers that no checkpoint holds have their values."""
    with (
        torch.device("meta"),
        initialization.no_tie_weights(),
        initialization.meta_device_safe_creation_ops(),
    ):
        model: PreTrainedModel = auto.from_config(config, dtype=dtype, trust_remote_code=False)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def may_be_missing(model: PreTrainedModel, key: str) -> bool:
    return _matches(model._keys_to_ignore_on_load_missing, key)


def may_be_unread(model: PreTrainedModel, key: str) -> bool:
    """Such as the keys and values of Gemma 4's shared caches."""
    return _matches(model._keys_to_ignore_on_load_unexpected, key)


def loads_in_float32(model: PreTrainedModel, key: str) -> bool:
    return _matches(model._get_dtype_plan(model.dtype), key)


def computes_in_float32(model: PreTrainedModel, key: str) -> bool:
    return any(part in key for part in model._keep_in_fp32_modules_strict or ())


def has_attention_interface(kind: Any) -> bool:
    return bool(kind._can_set_attn_implementation())


def expert_functions(
    experts: Any,
) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor] | None]:
    """Their activation, and any norm of their outputs, which also takes each row's expert."""
    norm = experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None
    return experts._apply_gate if experts.has_gate else experts.act_fn, norm


def _matches(patterns: Iterable[str] | None, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
