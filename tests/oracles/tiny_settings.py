"""The config of a tiny model of each family. Equal sizes let them share compilations."""

H, WIDTH, E, VOCABULARY = 32, 24, 8, 50
COMMON = {"hidden_size": H, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
K, LOCAL = {"num_experts_per_tok": 2}, {"num_local_experts": E, "intermediate_size": WIDTH}
MIXTRAL = K | LOCAL
PLAIN = K | {"num_experts": E, "intermediate_size": WIDTH}
FINE = K | {"num_experts": E, "moe_intermediate_size": WIDTH, "intermediate_size": 16}
QWEN = FINE | {"shared_expert_intermediate_size": 2 * WIDTH}
FULL = {"layer_types": ["full_attention"] * 2}
DEEPSEEK = K | {"n_routed_experts": E, "moe_intermediate_size": WIDTH}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
V3 = DEEPSEEK | GROUPS | {"n_shared_experts": 2, "intermediate_size": 16}
FIRST = {"first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
INDEXED = LATENT | {"index_n_heads": 2, "index_head_dim": 16}
SECOND = {"mlp_layer_types": ["dense", "sparse"]}
QWEN4 = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "hc_lowrank": 8}
INKLING = DEEPSEEK | {"mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5}
INKLING |= {"unpadded_vocab_size": VOCABULARY, "head_dim": 16, "swa_head_dim": 16}
LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_gate_rank": 8}
LOOP |= {"n_layers_per_attn_res_block": 1}

# The sizes of the other parts of a multimodal model, such as its vision tower, which are never run.
TOWER = dict.fromkeys(("depth", "num_hidden_layers", "encoder_layers", "num_quantizers"), 1)
TOWER |= dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2)
TOWER |= dict.fromkeys(("encoder_attention_heads", "num_code_groups", "patch_size"), 2)
TOWER |= dict.fromkeys(
    """hidden_size intermediate_size out_hidden_size output_dim d_model encoder_ffn_dim mlp_dim
    head_dim vocab_size image_size output_channels downsample_hidden_size num_position_embeddings
    projection_intermediate_size projector_hidden_size projection_hidden_size projection_hidden_dim
    thinker_hidden_size text_hidden_size codebook_size decoder_dim moe_intermediate_size
    adapter_in_dim adapter_out_dim adapter_input_size projector_input_dim projector_output_dim
    vision_output_dim""".split(),  # noqa: SIM905
    H,
)
TOWER |= {"downsample_channels": [H, H], "deepstack_visual_indexes": []}
TOWER |= {"patch_sizes": [2], "hidden_sizes": [H], "depths": [1]}
TOWER |= {"mlp_layer_types": ["dense"]}

# By `model_type`, the settings of its config beyond `COMMON`.
SETTINGS = {
    "mixtral": MIXTRAL | {"router_jitter_noise": 0.1},
    "minimax": MIXTRAL | FULL,
    "minimax_m2": MIXTRAL | {"head_dim": 16},
    "olmoe": PLAIN,
    "flex_olmo": PLAIN | {"norm_topk_prob": True},
    "qwen2_moe": QWEN | {"decoder_sparse_step": 2},
    "qwen3_moe": FINE | {"mlp_only_layers": [0]},
    "qwen3_next": QWEN | FULL | {"head_dim": 16},
    "qwen3_5_moe_text": QWEN | FULL | {"head_dim": 32},
    "deepseek_v2": V3 | FIRST | LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": V3 | FIRST | LATENT,
    "deepseek_v32": V3 | FIRST | INDEXED,
    "deepseek_v4": DEEPSEEK
    | {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 1.5, "head_dim": 16}
    | {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "num_key_value_heads": 1}
    | {"index_n_heads": 2, "index_head_dim": 16},
    "glm4_moe": V3,
    "glm4_moe_lite": V3 | LATENT,
    "glm_moe_dsa": V3 | FIRST | INDEXED,
    "dots1": V3 | {"norm_topk_prob": True},
    "gpt_oss": MIXTRAL | {"swiglu_limit": 1.5, "head_dim": 16},
    "llama4_text": MIXTRAL | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 16},
    "phimoe": MIXTRAL | {"router_jitter_noise": 0.3},
    "granitemoe": MIXTRAL,
    "granitemoeshared": MIXTRAL | {"shared_intermediate_size": 16},
    "granitemoehybrid": MIXTRAL | FULL | {"shared_intermediate_size": 16, "mamba_n_heads": 4},
    "ernie4_5_moe": {"moe_num_experts": E, "moe_k": 2}
    | {"moe_intermediate_size": WIDTH, "intermediate_size": 16},
    "hunyuan_v1_moe": {"num_experts": E, "moe_topk": [3, 2]}
    | {"intermediate_size": WIDTH, "head_dim": 16},
    "afmoe": FINE | {"route_scale": 2.5, "head_dim": 16},
    "dbrx": {
        "d_model": H,
        "ffn_config": {"ffn_hidden_size": WIDTH, "moe_num_experts": E, "moe_top_k": 2}
        | {"moe_normalize_expert_weights": 2.0},
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
    },
    "jamba": PLAIN | {"attn_layer_period": 1, "attn_layer_offset": 0},
    "nemotron_h": DEEPSEEK
    | GROUPS
    | {"layers_block_type": ["full_attention", "moe"], "moe_shared_expert_intermediate_size": 40},
    "lfm2_moe": FINE | FULL | {"num_dense_layers": 1, "routed_scaling_factor": 2.5},
    "axk2": V3 | INDEXED,
    "beam": FINE | GROUPS | SECOND | {"head_dim": 16},
    "dots3_note_text": V3 | INDEXED | {"shared_experts_intermediate_size": 20},
    "exaone_moe": FINE | GROUPS | {"num_shared_experts": 2},
    "glm4v_moe": V3 | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "glm5_next": V3 | INDEXED | SECOND | {"swiglu_limit": 1.5, "qk_rope_head_dim": 0},
    "hy_v3": FINE | {"num_shared_experts": 2, "head_dim": 16},
    "kimi_linear": {"num_experts": E, "num_experts_per_token": 2, "num_shared_experts": 2}
    | {"moe_intermediate_size": WIDTH, "intermediate_size": 16, "moe_renormalize": False}
    | {"num_expert_group": 4, "topk_group": 2}
    | LATENT
    | FULL,
    "mimo_v2_flash": DEEPSEEK | GROUPS | {"intermediate_size": 16, "num_key_value_heads": 1},
    "minicpm5_moe": V3,
    "param2moe": V3,
    "sarvam_mla": V3 | LATENT,
    "sarvam_moe": V3,
    "solar_open": V3,
    "deepseek_ocr2": V3 | SECOND | {"topk_method": "group_limited_greedy"},
    "unlimited_ocr": DEEPSEEK | {"intermediate_size": 16},
    "mellum": FINE,
    "qwen3_omni_moe": QWEN,
    "qwen3_vl_moe": FINE | {"mlp_only_layers": [0]},
    "qwen4_exp_text": QWEN | QWEN4,
    "qwen4_moe_text": QWEN | QWEN4,
    "granitemoe_swa": MIXTRAL,
    "aria_text": {"moe_num_experts": E, "moe_topk": 2, "intermediate_size": WIDTH},
    "flint": QWEN | {"mlp_only_layers": [0]},
    "laguna": QWEN | {"moe_routed_scaling_factor": 2.5, "moe_router_logit_softcapping": 1.5},
    "lara_mini": QWEN,
    "longcat_flash": {"n_routed_experts": E, "moe_topk": 2, "zero_expert_num": 4}
    | {
        "expert_ffn_hidden_size": WIDTH,
        "ffn_hidden_size": 16,
        "num_layers": 2,
        "num_hidden_layers": 4,
        "head_dim": 8,
    }
    | LATENT,
    "minimax_m3_vl": MIXTRAL
    | {"shared_intermediate_size": 2 * WIDTH, "dense_intermediate_size": 16, "swiglu_limit": 1.5},
    "mistral4": V3 | LATENT,
    "mistral_large4": V3 | INDEXED,
    "openai_privacy_filter": MIXTRAL
    | {"swiglu_limit": 1.5, "head_dim": 16, "num_labels": VOCABULARY},
    "kolibri1": QWEN,
    "kolibri1_1": QWEN
    | {
        "mlp_only_layers": [0],
        "mlp_only_intermediate_size": 16,
        "index_num_heads": 1,
        "norm_topk_prob": True,
    },
    "inkling2_text": INKLING,
    "inkling2_loop_text": INKLING | LOOP | {"scoring_func": "sqrtsoftplus"},
}

# One family for each distinct kind of block. The others run with --exhaustive.
QUICK = {"mixtral", "minimax_m2", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3"}
QUICK |= {"deepseek_v4", "gpt_oss", "llama4_text", "phimoe", "granitemoe", "ernie4_5_moe"}
QUICK |= {"hunyuan_v1_moe", "afmoe", "dbrx", "jamba", "nemotron_h", "lfm2_moe"}
QUICK |= {"kimi_linear", "qwen3_vl_moe", "aria_text", "laguna"}
QUICK |= {"longcat_flash", "minimax_m3_vl", "mistral4", "inkling2_text", "kolibri1"}
