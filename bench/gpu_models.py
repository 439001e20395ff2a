"""Models of real shapes with random weights, which need no download."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from weir_engine.loading.weight_forms import READERS

CONTEXT = 33_792
_QWEN_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
# The bits of a stored weight, with its share of a scale.
BITS = {"none": 16, "fp8": 8, "int8": 8.5, "int4": 4.5}
# The output layer is rounded less.
_HEAD_FORMS = {"int4": "int8", "fp8": "none"}


class Shape(NamedTuple):
    name: str
    kind: str
    sizes: dict[str, Any]
    sampling: dict[str, Any]  # what its makers advise


def _sizes(vocab: int, hidden: int, inner: int, layers: int, heads: int, kv: int, dim: int) -> dict[str, Any]:
    return {
        **{"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner},
        **{"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv},
        **{"head_dim": dim, "max_position_embeddings": CONTEXT, "eos_token_id": None},
    }


def _experts(count: int, chosen: int, inner: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}


SHAPES = {
    "dense": Shape(
        "Llama 3 8B",
        "llama",
        _sizes(128_256, 4096, 14_336, 32, 32, 8, 128),
        {"temperature": 0.6, "top_p": 0.9},
    ),
    "experts": Shape(
        "Qwen3-30B-A3B",
        "qwen3_moe",
        _sizes(151_936, 2048, 6144, 48, 32, 4, 128) | _experts(128, 8, 768),
        _QWEN_SAMPLING,
    ),
    "hybrid": Shape(
        "Qwen3.5-9B", "qwen3_5_text", _sizes(248_320, 4096, 12_288, 32, 16, 4, 256), _QWEN_SAMPLING
    ),
}
_TINY = {
    "llama": {},
    "qwen3_moe": _experts(4, 2, 32),
    "qwen3_5_text": {
        **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    },
}


def tiny(shape: Shape) -> Shape:
    sizes = _sizes(300, 64, 64, 1, 2, 1, 32) | _TINY[shape.kind] | {"max_position_embeddings": 256}
    return shape._replace(name=f"tiny {shape.kind}", sizes=sizes)


def random_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(shape.kind, **shape.sizes), dtype=dtype
        ).eval()


def make_lazy(model: Any) -> None:
    """Free the matrices, and give them readers of new random ones, as a loader would of a file's."""

    def read(size: torch.Size, like: Tensor, expert: int | None) -> Tensor:
        return like.new_empty(size).normal_(std=0.02)

    for module, name, weight in _matrices(model):
        vars(module).setdefault(READERS, {})[name] = partial(read, weight.shape[-2:], weight.new_empty(0))
        setattr(module, name, nn.Parameter(weight.to("meta"), requires_grad=False))


def active_bytes(model: Any, quantize: str) -> float:
    """The weights that one token reads: the experts chosen for it, and not the embedding."""
    total = 0.0
    for module, _, weight in _matrices(model):
        if module is not model.get_input_embeddings():
            share = model.config.num_experts_per_tok / len(weight) if weight.ndim == 3 else 1
            form = _HEAD_FORMS.get(quantize, quantize) if module is model.lm_head else quantize
            total += weight.numel() * share * BITS[form] / 8
    return total


def _matrices(model: Any) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (module, name, weight)
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.Embedding) or hasattr(module, "is_transposed")
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1
    ]
