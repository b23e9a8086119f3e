"""Tiny models of the families that use the layer's variants: projections, norms and the like."""

from tiny_settings import (
    DEEPSEEK,
    FINE,
    FULL,
    GROUPS,
    INDEXED,
    LATENT,
    MIXTRAL,
    SECOND,
    V3,
    WIDTH,
    E,
    H,
    K,
)

_HEAD = {"head_dim": 16}
_GEMMA = {
    "num_experts": E,
    "top_k_experts": 2,
    "moe_intermediate_size": WIDTH,
    "intermediate_size": 16,
}
_GEMMA |= _HEAD | {"global_head_dim": 16}
_HY_V4 = V3 | INDEXED | {"swiglu_limit": 1.5}
_STACKS = {"d_model": H, "num_experts": E, "router_bias": True, "decoder_start_token_id": 0}

SETTINGS = {
    "axk1": V3 | LATENT,
    "bailing_hybrid": {"num_experts": E, "moe_intermediate_size": WIDTH, "intermediate_size": 16}
    | K
    | GROUPS
    | LATENT
    | SECOND
    | _HEAD
    | {"expert_swiglu_limit_list": [0, 1.5], "share_expert_swiglu_limit_list": [0, 0.5]},
    "cohere2_moe": K
    | _HEAD
    | {"num_experts": E, "intermediate_size": WIDTH, "num_shared_experts": 2}
    | {"expert_selection_fn": "sigmoid"},
    "diffusion_gemma": _GEMMA,
    "ergo": K
    | {"num_experts": E, "moe_intermediate_size": WIDTH, "shared_intermediate_size": 40}
    | {"first_dense_intermediate_size": 16},
    "ernie4_5_vl_moe": {"moe_num_experts": E, "moe_k": 2, "intermediate_size": 16}
    | {"moe_intermediate_size": [WIDTH, 16]}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}},
    "gemma4_text": _GEMMA
    | {
        "enable_moe_block": True,
        "vocab_size_per_layer_input": 50,
        "hidden_size_per_layer_input": 8,
    },
    "hy_v4": _HY_V4,
    "hy_v4_vl": _HY_V4
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "inkling_text": DEEPSEEK
    | _HEAD
    | {
        "swa_head_dim": 16,
        "intermediate_size": 16,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
    },
    "jetmoe": MIXTRAL | {"kv_channels": 8},
    "muse_spark": MIXTRAL
    | _HEAD
    | {"moe_intermediate_size": WIDTH, "moe_hidden_size": 16, "routed_scaling_factor": 2.5},
    "nllb_moe": _STACKS
    | {"encoder_ffn_dim": WIDTH, "decoder_ffn_dim": 16, "decoder_layers": 2}
    | {"encoder_sparse_step": 2, "decoder_sparse_step": 2, "decoder_attention_heads": 2},
    "step3p7": DEEPSEEK
    | SECOND
    | FULL
    | _HEAD
    | {"intermediate_size": 16, "share_expert_dim": 40, "moe_router_scaling_factor": 2.5}
    | {"swiglu_limits": [0, 1.5], "swiglu_limits_shared": [0, 0], "sliding_window": 8},
    "switch_transformers": _STACKS
    | {"d_ff": WIDTH, "d_kv": 16, "expert_capacity": 2, "num_layers": 2, "num_decoder_layers": 2}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "zaya": FINE | _HEAD | {"num_experts_per_tok": 1, "router_hidden_size": 12},
}

QUICK = {"ergo", "gemma4_text", "inkling_text", "muse_spark", "switch_transformers"}

# Further cases for `test_load_train_and_save`: a family, a layer, and keywords of `make_model`.
VARIANTS = [
    ("nemotron_h", 1, {"moe_latent_size": 16}),
    ("gemma4_text", 1, {"within": "gemma4"}),
    ("inkling_text", 1, {"within": "inkling_mm_model"}),
    ("inkling_text", 1, {"within": "inkling_mm_model", "n_shared_experts": 1}),
    ("cohere2_moe", 1, {"expert_selection_fn": "softmax"}),
    ("cohere2_moe", 1, {"shared_expert_combination_strategy": "sum", "norm_topk_prob": False}),
    ("ernie4_5_vl_moe", 3, {}),
    ("nllb_moe", 3, {}),
    ("switch_transformers", 3, {}),
    ("zaya", 0, {}),
]

# The settings of the families that transformers lacks. `test_variants.py` assembles their blocks.
WITHOUT_MODEL = {
    "kimi_k3": {"num_experts": E, "num_experts_per_token": 2, "num_shared_experts": 2}
    | {"moe_intermediate_size": WIDTH, "routed_expert_hidden_size": 16, "latent_moe_use_norm": True}
    | {"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5}
    | {"routed_scaling_factor": 2.0, "rms_norm_eps": 1e-2}
}
