"""Tiny random models, saved by transformers and loaded by jmoe."""

import jax.numpy as jnp
import pytest
from helpers import assert_close, normal
from torch_helpers import jax_results, torch, torch_results, transformers

from jmoe import interop

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 16, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
SETTINGS = {
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 24},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 24, "router_jitter_noise": 0.1},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
}


def make_model(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **SETTINGS[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize(
    "saving",
    [{}, {"save_original_format": False, "max_shard_size": "20KB"}],
    ids=["stock", "fused"],
)
def test_loaded_layer_matches_the_block(family, saving, tmp_path):
    model = make_model(family)
    model.save_pretrained(tmp_path, **saving)
    decoder, x = model.model.layers[1], normal(2, 9, 32)
    block = decoder.block_sparse_moe if family == "granitemoe" else decoder.mlp
    assert interop.moe_layers(tmp_path) == ([1] if family == "qwen3_moe" else [0, 1])
    assert_close(jax_results(interop.load_moe(tmp_path, layer=1), x), torch_results(block, x))


def test_stored_dtype_is_kept(tmp_path):
    make_model("mixtral").bfloat16().save_pretrained(tmp_path)
    assert interop.load_moe(tmp_path, 0).experts.up.dtype == jnp.bfloat16
    assert interop.load_moe(tmp_path, 0, param_dtype=jnp.float32).experts.up.dtype == jnp.float32
