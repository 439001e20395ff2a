"""The parts of a Llama-shaped model, for the fused layers of each device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# Matched by class name, because Granite, Gemma and OLMo have the same modules but different arithmetic.
_FAMILIES = {f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}


@dataclass(frozen=True, slots=True)
class LlamaLayer:
    """x += o(attend(rotary(q, k), v)) of norm(x), then x += down(silu(gate) * up) of norm(x)."""

    attention_norm: Tensor
    q: nn.Linear  # any of the seven may have a bias
    k: nn.Linear
    v: nn.Linear
    o: nn.Linear
    q_norm: Tensor | None  # (head_dim,) an RMS norm of each head, before the rotary
    k_norm: Tensor | None
    rotary: bool
    window: int | None  # a row sees this many keys, its own included
    mlp_norm: Tensor
    gate: nn.Linear
    up: nn.Linear
    down: nn.Linear


@dataclass(frozen=True, slots=True)
class LlamaShape:
    embedding: nn.Embedding
    layers: list[LlamaLayer]
    norm: Tensor
    lm_head: nn.Linear  # its weight may be the embedding's
    rotary: nn.Module
    eps: float
    scale: float
    heads: int
    kv_heads: int
    head_dim: int

    def rotary_table(self, length: int) -> tuple[Tensor, Tensor]:
        """Float32 cos and sin, (length, head_dim / 2). Element i is rotated with i + head_dim / 2."""
        device = next(self.rotary.buffers()).device
        cos, sin = self.rotary(torch.zeros(1, device=device), torch.arange(length, device=device)[None])
        half = self.head_dim // 2
        return cos[0, :, :half].contiguous(), sin[0, :, :half].contiguous()


def llama_shape(model: PreTrainedModel) -> LlamaShape | None:
    """The model's own modules and weights, not copies, or None if it is of another shape."""
    config = model.config
    if type(model).__name__ not in _FAMILIES or config.hidden_act not in ("silu", "swish"):
        return None
    whole: Any = model
    body = whole.model
    first = body.layers[0].self_attn
    if 2 * len(body.rotary_emb.inv_freq) != first.head_dim:
        return None
    return LlamaShape(
        embedding=body.embed_tokens,
        layers=[_layer(layer, config.model_type) for layer in body.layers],
        norm=body.norm.weight,
        lm_head=whole.lm_head,
        rotary=body.rotary_emb,
        eps=config.rms_norm_eps,
        scale=first.scaling,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=first.head_dim,
    )


def _layer(layer: Any, family: str) -> LlamaLayer:
    attention = layer.self_attn
    return LlamaLayer(
        attention_norm=layer.input_layernorm.weight,
        q=attention.q_proj,
        k=attention.k_proj,
        v=attention.v_proj,
        o=attention.o_proj,
        q_norm=attention.q_norm.weight if family == "qwen3" else None,
        k_norm=attention.k_norm.weight if family == "qwen3" else None,
        rotary=bool(attention.use_rope) if family == "smollm3" else True,
        window=_window(attention, family),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate=layer.mlp.gate_proj,
        up=layer.mlp.up_proj,
        down=layer.mlp.down_proj,
    )


def _window(attention: Any, family: str) -> int | None:
    """The window of the mask that the family's own forward gives this layer."""
    config = attention.config
    if family == "llama":
        return None
    slides = family == "mistral" or config.layer_types[attention.layer_idx] == "sliding_attention"
    return config.sliding_window if slides else None
