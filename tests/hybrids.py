"""What each family with recurrent layers needs in its configuration, at a hidden size of 48."""

_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"num_hidden_layers": 3, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12},
}
_MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}

# These four go through every test of the engine.
MAIN = {
    "qwen3_5_text": _DELTA,
    "granitemoehybrid": {
        **_MAMBA,
        **{"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3},
        **{"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32},
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "mamba2": {"num_heads": 6, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16},
}
HYBRIDS = MAIN | {
    "qwen3_next": {**_DELTA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "nemotron_h": {
        **_EXPERTS,
        **{"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4},
        **{"mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
        **{"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, "head_dim": 12},
    },
    "qwen3_5_moe_text": {**_DELTA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2_moe": {**MAIN["lfm2"], **_EXPERTS, "num_experts": 4, "num_dense_layers": 1},
    "olmo_hybrid": _DELTA,
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    # Attention and a state in the same layer.
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 96, "head_dim": 12},
}
