"""Families that a user registers, and multi-token prediction layers."""

import dataclasses

import numpy as np
import pytest
from helpers import assert_close, normal
from small_checkpoint import CONFIG, PREFIX, SHAPES, TENSORS, E, H, read, stacked, write

import jmoe
from jmoe import interop
from jmoe.interop import Family, Naming, register_family
from jmoe.interop.family import FAMILIES, family_of, model_type_of
from jmoe.interop.files.hf_config import HFConfig


@pytest.fixture(autouse=True)
def _forget_families():
    before = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(before)


def acme_config(hf_config, layer):
    return jmoe.MoEConfig(
        hidden_size=hf_config["hidden_size"],
        intermediate_size=hf_config["width"],
        num_experts=hf_config["num_experts"],
        routing=jmoe.routing.TopK(1, normalize=False),
        activation="relu",
    )


NAMES = {"router.weight": "switch.weight"}
NAMES |= {f"experts.{matrix}": f"bank.{{expert}}.{matrix}.weight" for matrix in ("up", "down")}
ACME = Family(
    config=acme_config,
    namings=[Naming("moe", NAMES, transposed=("experts.down",))],
    layer_prefix="h.{layer}.",
)
ACME_CONFIG = {"model_type": "acme", "d_model": H, "width": 256, "n_routed_experts": E}
ROUTER, UP, DOWN = normal(E, H), stacked("up"), stacked("down").swapaxes(1, 2)
ACME_TENSORS = {"transformer.h.0.moe.switch.weight": ROUTER} | {
    f"transformer.h.0.moe.bank.{e}.{name}.weight": w[e]
    for name, w in (("up", UP), ("down", DOWN))
    for e in range(E)
}


def test_a_family_of_ones_own_loads_and_saves(tmp_path):
    source = write(tmp_path / "source", ACME_TENSORS, ACME_CONFIG, n_layers=1)
    with pytest.raises(ValueError, match=r"unknown model_type 'acme'.*register_family"):
        interop.load_moe(source, 0)
    register_family("acme", ACME)
    layer, x = interop.load_moe(source, 0), normal(5, H, scale=0.1)
    scores = np.exp(x @ ROUTER.T)
    expected = [
        s.max() / s.sum() * np.maximum(UP[s.argmax()] @ token, 0) @ DOWN[s.argmax()]
        for token, s in zip(x, scores, strict=True)
    ]
    assert_close(layer(x)[0], np.array(expected))

    layer.experts.down[...] *= 2
    interop.save_checkpoint(source, tmp_path / "out", {0: layer})
    saved = read(tmp_path / "out")["transformer.h.0.moe.bank.3.down.weight"]
    np.testing.assert_array_equal(saved, 2 * DOWN[3])


def test_transposed_matrices_are_exported_only_under_a_plain_naming(tmp_path):
    """Quantized as they are stored, their scale blocks would run along the wrong axis."""
    register_family("acme", ACME)
    source = write(tmp_path / "source", ACME_TENSORS, ACME_CONFIG, n_layers=1)
    with pytest.raises(ValueError, match="no spelling of acme in mxfp8"):
        interop.quantize_checkpoint(source, tmp_path / "out", format="mxfp8", progress=False)

    published = Naming("mlp", NAMES)
    both = dataclasses.replace(ACME, namings=[published, *ACME.namings])
    register_family("acme", both, overwrite=True)
    interop.quantize_checkpoint(source, tmp_path / "out", format="mxfp8", progress=False)
    codes = interop.load_moe(tmp_path / "out", 0).experts.down.get_value()
    expected = jmoe.reference.fake_quantize(stacked("down"), jmoe.quant.MXFP8)
    np.testing.assert_array_equal(codes.dequantize(), expected)


def test_a_new_name_for_a_known_family(tmp_path):
    source = write(tmp_path / "source", model_type="qwen2_moe_tuned")
    register_family("qwen2_moe_tuned", "qwen2_moe")
    interop.quantize_checkpoint(source, tmp_path / "out", format="fp8_block", progress=False)
    assert interop.load_moe(tmp_path / "out", 1).shared.up.format == jmoe.quant.FP8_BLOCK


def test_bad_families(tmp_path):
    with pytest.raises(ValueError, match="'mixtral' is known; pass overwrite=True"):
        register_family("mixtral", ACME)
    with pytest.raises(ValueError, match="unknown family 'mixtrall'"):
        register_family("acme", "mixtrall")
    with pytest.raises(ValueError, match=r"unknown path 'experts\.w1'"):
        Naming("moe", NAMES | {"experts.w1": "w1"})
    with pytest.raises(ValueError, match=r"no name for 'experts\.up'"):
        Naming("moe", {"router.weight": "gate.weight"})
    with pytest.raises(TypeError, match="must be a list of one Naming"):
        Family(config=acme_config, namings=ACME.namings[0])
    gated = Family(config=FAMILIES["qwen2_moe"].config, namings=ACME.namings)
    register_family("qwen2_moe", gated, overwrite=True)
    with pytest.raises(ValueError, match="its Naming has no tensor for it"):
        interop.load_moe(write(tmp_path), 1)


def as_deepseek(name):
    name = name.replace("shared_expert_gate.weight", "gate.e_score_correction_bias")
    return name.replace("shared_expert.", "shared_experts.")


@pytest.mark.parametrize(
    ("model_type", "prefix"), [("deepseek_v3", "model.layers.2."), ("qwen3_next", "mtp.layers.0.")]
)
def test_multi_token_prediction_layers(model_type, prefix, tmp_path):
    """With two decoder layers in the config, layer 2 of the checkpoint is the extra one."""
    config = CONFIG | {"model_type": model_type, "num_hidden_layers": 2}
    tensors = {n.replace("model.layers.2.", prefix): w for n, w in TENSORS.items()}
    tensors[f"{prefix}eh_proj.weight"] = normal(H, 2 * H)
    if model_type == "deepseek_v3":
        config |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
        tensors = {as_deepseek(n): w[0, :E] if len(w) == 1 else w for n, w in tensors.items()}
    source = write(tmp_path / "source", tensors, config, num_nextn_predict_layers=1)
    assert interop.moe_layers(source) == [1, 2]
    layer = interop.load_moe(source, 2)
    for matrix in SHAPES:
        expected = stacked(matrix, tensors, f"{prefix}mlp.")
        np.testing.assert_array_equal(getattr(layer.experts, matrix)[...], expected)

    interop.save_checkpoint(source, tmp_path / "saved", {2: interop.load_moe(source, 1)})
    saved = stacked("up", read(tmp_path / "saved"), f"{prefix}mlp.")
    np.testing.assert_array_equal(saved, stacked("up", tensors, PREFIX))

    interop.quantize_checkpoint(source, tmp_path / "fp8", format="fp8_block", progress=False)
    assert interop.load_moe(tmp_path / "fp8", 2).experts.up.format == jmoe.quant.FP8_BLOCK
    assert read(tmp_path / "fp8")[f"{prefix}eh_proj.weight"].dtype == np.float32

    # transformers drops these tensors when it saves, and keeps the key that declares them.
    decoder = {name: w for name, w in tensors.items() if not name.startswith(prefix)}
    bare = write(tmp_path / "bare", decoder, config, num_nextn_predict_layers=1)
    assert interop.moe_layers(bare) == [1]


def test_a_refused_family_gives_its_reason_until_it_is_registered(tmp_path):
    source = write(tmp_path, model_type="doge")
    with pytest.raises(ValueError, match="'doge', because its experts are single neurons"):
        interop.moe_layers(source)
    assert interop.load_tensors(source).keys() == TENSORS.keys()
    register_family("doge", "qwen2_moe")
    assert interop.moe_layers(source) == [1, 2]


def test_a_published_name_stands_for_its_family_until_it_is_registered():
    config = HFConfig({"model_type": "kimi_k25", "text_config": {"model_type": "kimi_k2"}})
    assert model_type_of(config) == "deepseek_v3"
    register_family("kimi_k2", ACME)
    assert family_of(config) is ACME


def test_a_family_that_was_built_in_later_gives_way_once():
    """A program for the first release may register such a name, and passes no `overwrite`."""
    register_family("longcat_flash", ACME)
    assert FAMILIES["longcat_flash"] is ACME
    with pytest.raises(ValueError, match="'longcat_flash' is known; pass overwrite=True"):
        register_family("longcat_flash", "mixtral")
