"""A checkpoint whose config or scales make its weights mean something else is not just loaded."""

import numpy as np
import pytest
from small_checkpoint import BLOCK_FP8, CODES, EXPERTS, PREFIX, TENSORS, UP, write

from jmoe.interop import load_moe

FP8, SCALE = BLOCK_FP8["quantization_config"], f"{UP}_scale_inv"


def transforms(location):
    return {"transform_config": {"config_groups": {"R": {"apply": [{"location": location}]}}}}


def group(targets="Linear", **weights):
    weights |= {"num_bits": 8, "block_structure": [128, 128]}
    return {"config_groups": {"group_0": {"targets": [targets], "weights": weights}}}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (CODES, {"quant_method": "hqq"}, "quant_method='hqq'"),
        (CODES, {"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        (
            CODES,
            {"quant_method": "gptq", "checkpoint_format": "marlin"},
            "checkpoint_format='marlin'",
        ),
        (CODES, {"quant_method": "quark", "algo_config": [{"name": "rotation"}]}, "algo_config="),
        (CODES, {"zero_point": True}, "zero_point=True"),
        (TENSORS, {"quant_method": "fp_quant"}, "quant_method='fp_quant'"),
        (CODES, {"rotation_config": {"block_size": 32}}, "rotation_config="),
        (TENSORS, transforms("input"), "transform_config="),
        (CODES, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config="),
        (CODES, {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo='W4A8_AWQ'"),
        (CODES, {"swizzled_scales": True}, "swizzled_scales=True"),
        (CODES, {"fmt": "e4m3fnuz"}, "fmt='e4m3fnuz'"),
        (CODES, group(symmetric=False), "symmetric=False"),
        (CODES, group(actorder="group"), "actorder='group'"),
    ],
)
def test_a_config_that_changes_the_weights_is_refused_by_name(tensors, settings, message, tmp_path):
    with pytest.raises(ValueError, match=f"has {message}.* changes what the weights mean"):
        load_moe(write(tmp_path, tensors, quantization_config=FP8 | settings), 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("tensors", "settings"),
    [
        (CODES, transforms("weight_input") | {"rotation_config": None, "version": "1"}),
        (CODES, group("re:.*self_attn.*", symmetric=False)),
        (CODES, {"fmt": "float8_e4m3fn"}),
        (CODES, {"quant_method": "quark", "algo_config": [{"name": "autosmoothquant"}]}),
        (TENSORS, {"quant_method": "gptq", "desc_act": True}),
    ],
)
def test_a_config_that_leaves_the_experts_alone_loads(tensors, settings, tmp_path):
    layer = load_moe(write(tmp_path, tensors, quantization_config=FP8 | settings), 1)
    up = layer.experts.up.values if tensors is CODES else layer.experts.up
    assert np.asarray(up[...])[2].tobytes() == tensors[UP].tobytes()


def test_an_unknown_key_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"has \['flavour'\], which jmoe does not know"):
        load_moe(write(tmp_path, CODES, quantization_config=FP8 | {"flavour": 3}), 1)


@pytest.mark.parametrize("value", [0, -1, np.inf, np.nan])
def test_an_unusable_scale_is_named(value, tmp_path):
    write(tmp_path, CODES | {SCALE: np.full((2, 1), value, np.float32)}, **BLOCK_FP8)
    with pytest.raises(ValueError, match=f"'{SCALE}' .* must be finite and above zero"):
        load_moe(tmp_path, 1)

    routed = [name for name in EXPERTS if name.startswith(f"{PREFIX}experts.")]
    tensors = {name: CODES[name] for name in TENSORS}
    for name in routed:
        tensors[f"{name}_scale"] = tensors[name.replace("weight", "input_scale")] = np.float32([1])
    static = UP.replace("weight", "input_scale")
    write(tmp_path, tensors | {static: np.float32([value])})
    with pytest.raises(ValueError, match=f"'{static}' .* a scale of {float(value)}"):
        load_moe(tmp_path, 1, recipe="fp8_tensor")
    assert load_moe(tmp_path, 1).experts.input_scale is None


def test_a_matrix_of_zeros_may_have_scales_of_zero(tmp_path):
    zeros = {name: np.zeros_like(CODES[name]) for name in (UP, SCALE)}
    layer = load_moe(write(tmp_path, CODES | zeros, **BLOCK_FP8), 1)
    assert not np.asarray(layer.experts.up.scales[...])[2].any()


def test_routing_keys_that_are_passed_over_get_a_warning(tmp_path, recwarn):
    agreeing = {
        "scoring_func": "softmax",
        "routed_scaling_factor": 1,
        "n_group": 1,
        "topk_group": 1,
    }
    expected = load_moe(write(tmp_path, **agreeing), 1).config
    assert not recwarn
    others = {
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "n_group": 2,
        "topk_group": 1,
    }
    named = "scoring_func='sigmoid', routed_scaling_factor=2.5, topk_group=1, which this family"
    with pytest.warns(UserWarning, match=named):
        assert load_moe(write(tmp_path, **others), 1).config == expected
