"""A tiny random transformers model of each family. Equal sizes let them share compilations."""

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import rare
from torch_helpers import torch, transformers

transformers.logging.disable_progress_bar()

H, WIDTH, E, VOCABULARY = 32, 24, 8, 50
_COMMON = {"hidden_size": H, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_K, _LOCAL = {"num_experts_per_tok": 2}, {"num_local_experts": E, "intermediate_size": WIDTH}
_MIXTRAL = _K | _LOCAL
_PLAIN = _K | {"num_experts": E, "intermediate_size": WIDTH}
_FINE = _K | {"num_experts": E, "moe_intermediate_size": WIDTH, "intermediate_size": 16}
_QWEN = _FINE | {"shared_expert_intermediate_size": 2 * WIDTH}
_FULL = {"layer_types": ["full_attention"] * 2}
_DEEPSEEK = _K | {"n_routed_experts": E, "moe_intermediate_size": WIDTH}
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_V3 = _DEEPSEEK | _GROUPS | {"n_shared_experts": 2, "intermediate_size": 16}
_FIRST = {"first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_INDEXED = _LATENT | {"index_n_heads": 2, "index_head_dim": 16}

# By `model_type`, the settings of its config beyond `_COMMON`.
SETTINGS = {
    "mixtral": _MIXTRAL | {"router_jitter_noise": 0.1},
    "minimax": _MIXTRAL | _FULL,
    "minimax_m2": _MIXTRAL | {"head_dim": 16},
    "olmoe": _PLAIN,
    "flex_olmo": _PLAIN | {"norm_topk_prob": True},
    "qwen2_moe": _QWEN | {"decoder_sparse_step": 2},
    "qwen3_moe": _FINE | {"mlp_only_layers": [0]},
    "qwen3_next": _QWEN | _FULL | {"head_dim": 16},
    "qwen3_5_moe_text": _QWEN | _FULL | {"head_dim": 32},
    "deepseek_v2": _V3 | _FIRST | _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _V3 | _FIRST | _LATENT,
    "deepseek_v32": _V3 | _FIRST | _INDEXED,
    "deepseek_v4": _DEEPSEEK
    | {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 1.5, "head_dim": 16}
    | {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "num_key_value_heads": 1}
    | {"index_n_heads": 2, "index_head_dim": 16},
    "glm4_moe": _V3,
    "glm4_moe_lite": _V3 | _LATENT,
    "glm_moe_dsa": _V3 | _FIRST | _INDEXED,
    "dots1": _V3 | {"norm_topk_prob": True},
    "gpt_oss": _MIXTRAL | {"swiglu_limit": 1.5, "head_dim": 16},
    "llama4_text": _MIXTRAL | {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 16},
    "phimoe": _MIXTRAL | {"router_jitter_noise": 0.3},
    "granitemoe": _MIXTRAL,
    "granitemoeshared": _MIXTRAL | {"shared_intermediate_size": 16},
    "granitemoehybrid": _MIXTRAL | _FULL | {"shared_intermediate_size": 16, "mamba_n_heads": 4},
    "ernie4_5_moe": {"moe_num_experts": E, "moe_k": 2}
    | {"moe_intermediate_size": WIDTH, "intermediate_size": 16},
    "hunyuan_v1_moe": {"num_experts": E, "moe_topk": [3, 2]}
    | {"intermediate_size": WIDTH, "head_dim": 16},
    "afmoe": _FINE | {"route_scale": 2.5, "head_dim": 16},
    "dbrx": {
        "d_model": H,
        "ffn_config": {"ffn_hidden_size": WIDTH, "moe_num_experts": E, "moe_top_k": 2}
        | {"moe_normalize_expert_weights": 2.0},
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
    },
    "jamba": _PLAIN | {"attn_layer_period": 1, "attn_layer_offset": 0},
    "nemotron_h": _DEEPSEEK
    | _GROUPS
    | {"layers_block_type": ["full_attention", "moe"], "moe_shared_expert_intermediate_size": 40},
    "lfm2_moe": _FINE | _FULL | {"num_dense_layers": 1, "routed_scaling_factor": 2.5},
}


def each_family(*quick):
    """Parametrizes a test over the `quick` families, and over all of them with --exhaustive."""
    return pytest.mark.parametrize("family", [rare(f, unless=f in quick) for f in SETTINGS])


def make_model(family, **settings):
    """Returns a family's tiny model in evaluation mode, with `settings` added to its config.

    Every weight is redrawn, since transformers leaves some biases and routers at zero, where a
    wrong formula would pass.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | SETTINGS[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), E).argsort()[:, :2])
        elif "norm" not in name:
            tensor.normal_(std=0.2)
    return model.eval()


def reload(folder, **keywords):
    """Loads a folder in transformers, and checks that no tensor was missing or unexpected."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
        **keywords,
    )
    assert not any(report.values()), report
    return model


def moe_modules(model):
    """Returns the MoE module of each decoder layer that has one, by index."""
    found = [(name, module) for name, module in model.named_modules() if hasattr(module, "experts")]
    return {int(name.split(".")[-2]): module for name, module in found}


def state_of(layer):
    """Returns a layer's arrays as bytes, by path."""
    state = nnx.to_flat_state(nnx.state(layer, nnx.Not(nnx.RngState)))
    return {path: np.asarray(jax.device_get(v.get_value())).tobytes() for path, v in state}
