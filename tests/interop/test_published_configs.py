"""What published checkpoints do that transformers does not do when it saves a tiny model."""

import pickle

import jax
import numpy as np
import pytest
from helpers import assert_close, normal
from hypothesis import given
from hypothesis import strategies as st
from small_checkpoint import write

from jmoe import interop
from jmoe.interop.families.functions import BiasedLogits, SoftCappedSwiGLU
from jmoe.interop.families.passed_over import warn_of_passed_over_keys
from jmoe.interop.family import family_of
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import TopK

SIZES = {"hidden_size": 8, "moe_intermediate_size": 4, "intermediate_size": 4}
SIZES |= {"shared_expert_intermediate_size": 4, "shared_intermediate_size": 4}
SIZES |= {"num_hidden_layers": 4, "num_experts": 4, "num_experts_per_tok": 2}
route = jax.jit(lambda method, *arguments: method(*arguments), static_argnums=0)


def read(model_type, sizes=SIZES, **keys):
    """Returns the indices of a config's MoE layers, and the `MoEConfig` of the last."""
    hf = HFConfig(sizes | {"model_type": model_type} | keys)
    layers = np.flatnonzero(family_of(hf).sparse_layers(hf)).tolist()
    return layers, family_of(hf).config(hf, layers[-1])


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("width", [3, 4, 8], ids=["oblong", "square_gate_up", "square_down"])
def test_qwen3_vl_loads_and_saves_in_either_orientation(width, is_transposed, tmp_path):
    gate_up, down = normal(4, 2 * width, 8), normal(4, 8, width, seed=1)
    stored = {"experts.gate_up_proj": gate_up, "experts.down_proj": down}
    stored = {name: w.swapaxes(1, 2) if is_transposed else w for name, w in stored.items()}
    stored["gate.weight"] = normal(4, 8)
    tensors = {f"model.language_model.layers.0.mlp.{name}": w for name, w in stored.items()}
    text = SIZES | {"model_type": "qwen3_vl_moe_text", "moe_intermediate_size": width}
    source = write(
        tmp_path / "source", tensors, {"model_type": "qwen3_vl_moe", "text_config": text}
    )
    layer = interop.load_moe(source, 0)
    np.testing.assert_array_equal(layer.experts.gate[...], gate_up[:, :width])
    np.testing.assert_array_equal(layer.experts.down[...], down)

    layer.experts.down.set_value(-down)
    interop.save_checkpoint(source, tmp_path / "out", {0: layer})
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    np.testing.assert_array_equal(interop.load_tensors(tmp_path / "out")[name], -tensors[name])


def test_mimo_has_nulls_for_its_scale_and_its_shared_experts():
    _, config = read("mimo_v2_flash", routed_scaling_factor=None, n_shared_experts=None)
    assert (config.routing, config.shared_intermediate_size) == (TopK(2, score="sigmoid"), 0)


@pytest.mark.filterwarnings("error")
def test_kimi_linear_warns_only_of_keys_that_it_does_not_honour():
    keys = {"num_expert_group": 2, "topk_group": 2, "moe_renormalize": False}
    _, config = read("kimi_linear", **keys)
    warn_of_passed_over_keys("kimi", HFConfig(keys), config)
    other = HFConfig(keys | {"moe_router_activation_func": "softmax"})
    with pytest.warns(UserWarning, match="has moe_router_activation_func='softmax', which"):
        warn_of_passed_over_keys("kimi", other, config)


def test_unlimited_ocr_keeps_its_text_model_in_language_config():
    layers, config = read("unlimited_ocr", {}, language_config=SIZES | {"first_k_dense_replace": 2})
    assert (layers, config.shared_intermediate_size) == ([2, 3], 8)


@pytest.mark.parametrize(
    ("model_type", "keys", "layers"),
    [
        ("axk2", {"moe_layer_freq": 2}, [2]),
        ("dots3_note", {"moe_layer_freq": [1, 1, 0, 1]}, [1, 3]),
        ("minimax_m3_vl", {"moe_layer_freq": [1, 0, 0, 1]}, [0, 3]),
        ("axk2", {"moe_layer_freq": 2, "mlp_layer_types": ["sparse"] + ["dense"] * 3}, [0]),
        ("flint", {"mlp_only_layers": []}, [0, 1, 2, 3]),
        ("longcat_flash", {"num_layers": 3}, [0, 1, 2]),
        ("longcat_flash", {}, [0, 1]),
    ],
)
def test_older_keys_for_the_sparse_layers(model_type, keys, layers):
    assert read(model_type, **keys)[0] == layers


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("kimi_linear", {"num_experts_per_token": 3}, "which must agree"),
        ("sarvam_moe", {"num_shared_experts": -1}, "num_shared_experts=-1 must be"),
        ("dots3_note", {"moe_layer_freq": [1]}, "must have an entry for each layer"),
        ("aria", {"hidden_act": "gelu"}, "unknown hidden_act 'gelu'"),
        ("glm5_next", {"hidden_act": "gelu"}, "unknown hidden_act 'gelu'"),
        ("longcat_flash", {"router_bias": True}, "has router_bias=True"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "on_input=True"),
    ],
)
def test_configs_that_would_be_misread_are_refused(model_type, keys, message):
    with pytest.raises(ValueError, match=message):
        read(model_type, **keys)


@given(seed=st.integers(0, 2**16), normalize=st.booleans())
def test_biased_logits_choose_by_logit_plus_bias_and_replay(seed, normalize):
    logits, bias = normal(5, 6, seed=seed, scale=3), normal(6, seed=seed + 1)
    recorded = np.int32([[5, 0]] + [[-1, -1]] * 4)
    routing = route(BiasedLogits(2, normalize), logits, bias, recorded)
    ids = np.argsort(-(logits + bias))[:, :2]
    ids[0] = recorded[0]
    weights = 1 / (1 + np.exp(-np.take_along_axis(logits, ids, axis=1)))
    np.testing.assert_array_equal(routing.expert_ids, ids)
    assert_close(routing.weights, weights / weights.sum(1, keepdims=True) if normalize else weights)


@pytest.mark.parametrize("model_type", ["kolibri1", "inkling2"])
def test_a_familys_own_functions_survive_a_pickle(model_type):
    _, config = read(model_type)
    assert isinstance(config.routing, BiasedLogits) or config.activation == SoftCappedSwiGLU(4, 25)
    assert pickle.loads(pickle.dumps(config)) == config
