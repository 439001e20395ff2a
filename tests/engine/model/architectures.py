"""Tiny random models of real architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hybrids import HYBRIDS

VOCAB = 128
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {**MIXED, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 24, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    "smollm3": {"no_rope_layers": [1, 0]},
}
SERVED = FUSED | {
    "deepseek_v3": {
        **EXPERTS,
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12},
    },
    "gemma2": {**MIXED, "head_dim": 16, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**MIXED, "head_dim": 16},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": {**MIXED, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"attention_multiplier": 0.7, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "mixtral": {"sliding_window": 5, "num_local_experts": 4},
    "olmo2": {},
    "opt": {"ffn_dim": 80, "word_embed_proj_dim": 48},
    "phi": {},
    "phi3": {},
    # Its window is in its mask alone.
    "qwen2_moe": {
        **MIXED,
        **EXPERTS,
        **{"use_sliding_window": True, "num_experts": 4, "shared_expert_intermediate_size": 16},
    },
    # Its layers drop keyword arguments.
    "stablelm": {"partial_rotary_factor": 0.5},
}


def tiny(kind, **changes):
    """In float32, with transformers' eager attention."""
    config = AutoConfig.for_model(kind, **(SIZES | (SERVED | HYBRIDS).get(kind, {}) | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    # Norms start at one and biases at zero, which would hide a mix-up.
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
    return model


def prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCAB, (length,), generator=generator).tolist() for length in lengths]


def own_logits(model, prompts):
    """Each prompt alone, through the model's own forward."""
    with torch.no_grad():
        inputs = (torch.tensor([prompt], device=model.device) for prompt in prompts)
        return [model(ids, use_cache=False).logits[0].float() for ids in inputs]
