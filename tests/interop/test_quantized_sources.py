"""Exports from a checkpoint that is already quantized, against values decoded here in NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
import stored_layouts
from helpers import normal
from small_checkpoint import (
    BLOCK_FP8,
    EXPERTS,
    FP8,
    PREFIX,
    TENSORS,
    UP,
    changed,
    quantize,
    read,
    without,
    write,
)

from jmoe import quant, reference
from jmoe.interop import load_moe, load_tensors, quantize_checkpoint

BF16 = ml_dtypes.bfloat16
MATRICES = [name for name in TENSORS if name.endswith("_proj.weight")]
Q = "model.layers.1.self_attn.q_proj.weight"


def block_fp8():
    """Returns a model with all projections in block FP8, and the float32 values of those."""
    tensors, values = dict(TENSORS), {}
    for i, name in enumerate(MATRICES):
        grid = [size // 128 for size in TENSORS[name].shape]
        scales = 0.01 + np.abs(normal(*grid, seed=i, scale=0.01))
        tensors |= {name: (100 * TENSORS[name]).astype(FP8), f"{name}_scale_inv": scales}
        values[name] = tensors[name].astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)
    return tensors, values


def int4(group):
    """The same for INT4, with codes from -7 to 7, which jmoe would not choose again."""
    tensors, values = without(TENSORS, *MATRICES), {}
    for i, name in enumerate(MATRICES):
        rows, columns = TENSORS[name].shape
        codes = np.rint(30 * TENSORS[name]).clip(-7, 7)
        scales = (0.01 + np.abs(normal(rows, columns // group, seed=i, scale=0.01))).astype(BF16)
        nibbles = (codes + 8).astype(np.uint8)
        tensors[f"{name}_packed"] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
        tensors |= {f"{name}_scale": scales, f"{name}_shape": np.array([rows, columns])}
        values[name] = codes * scales.astype(np.float32).repeat(group, 1)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return tensors, values, {"quantization_config": config}


CODES, VALUES = block_fp8()
SOURCES = {"fp8_block": (CODES, VALUES, BLOCK_FP8), "int4": int4(32)}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("stored", SOURCES)
def test_the_decoded_values_are_rounded_once_more(stored, dense, tmp_path):
    tensors, values, settings = SOURCES[stored]
    source = write(tmp_path / "source", tensors, **settings)
    found = quantize(source, tmp_path / "out", "mxfp8", target="vllm", dense=dense)
    rounded = set(MATRICES) if dense else EXPERTS
    assert found.keys() == TENSORS.keys() | {f"{name}_scale" for name in rounded}
    assert changed(found) == set(MATRICES)
    for name, value in values.items():
        if name in rounded:
            scales = 2.0 ** (found[f"{name}_scale"] - 127.0)
            decoded = found[name].astype(np.float64) * scales.repeat(32, 1)
            np.testing.assert_array_equal(decoded, reference.fake_quantize(value, quant.MXFP8))
        else:
            np.testing.assert_array_equal(found[name], value.astype(BF16), strict=True)
    config = config_of(tmp_path / "out")["quantization_config"]
    assert (Q.removesuffix(".weight") in config["ignored_layers"]) != dense
    assert load_moe(tmp_path / "out", 1).shared.up.format == quant.MXFP8


@pytest.mark.parametrize("layout", stored_layouts.CASES)
def test_every_layout_is_decoded_in_the_experts_and_outside_them(layout, tmp_path):
    config, produce, _ = stored_layouts.CASES[layout]
    source, out, q = tmp_path / "source", tmp_path / "out", "model.layers.0.self_attn.q_proj."
    experts = stored_layouts.write_layer(source, produce, config)
    parts, values = produce(np.random.default_rng(1), *stored_layouts.SHAPES["up"])
    tensors = {name: np.array(t) for name, t in load_tensors(source).items()}
    tensors |= {q + name: tensor for name, tensor in parts.items()}
    write(source, tensors, config_of(source), dtype="float32")
    quantize_checkpoint(source, out, format="bfloat16", progress=False)
    found = read(out)
    assert all(name.endswith(".weight") for name in found)
    np.testing.assert_allclose(found[f"{q}weight"], values, rtol=2e-7)
    down = found["model.layers.0.mlp.experts.1.down_proj.weight"].astype(np.float32)
    np.testing.assert_allclose(down, experts["down"][1], rtol=2**-8)


def test_codes_that_have_the_format_are_kept(tmp_path):
    source = write(tmp_path / "fp8", CODES, **BLOCK_FP8)
    found = quantize(source, tmp_path / "a", target="compressed-tensors", dense=True)
    assert not changed(found, {name.removesuffix("_inv"): t for name, t in CODES.items()})

    tensors, _, settings = int4(128)
    source = write(tmp_path / "int4", tensors, **settings)
    assert not changed(
        quantize(source, tmp_path / "b", "w4a16", target="vllm", dense=True), tensors
    )


def test_gate_and_up_with_two_scales_get_one(tmp_path):
    tensors = {n: t[:1, 0] if n.endswith("_inv") else t for n, t in CODES.items()}
    tensors = {name.removesuffix("_inv"): tensor for name, tensor in tensors.items()}
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    source = write(tmp_path / "source", tensors, quantization_config=config)
    found = quantize(source, tmp_path / "out", "fp8_tensor", target="vllm")
    gate, down = (UP.replace("up_proj", f"{other}_proj") for other in ("gate", "down"))
    assert found[f"{gate}_scale"] == found[f"{UP}_scale"]
    assert not changed(found, {down: tensors[down]})
    before, after = (each[UP].astype(np.float32) * each[f"{UP}_scale"] for each in (tensors, found))
    assert np.linalg.norm(after - before) < 0.04 * np.linalg.norm(before)


def test_bfloat16_leaves_nothing_of_the_quantization(tmp_path):
    scalar = np.ones(1, np.float32)
    extras = {"model.layers.1.self_attn.k_proj.k_scale": scalar}
    extras |= {name.replace("weight", "input_scale"): scalar for name in MATRICES}
    source = write(tmp_path / "source", CODES | extras, text_config=BLOCK_FP8, dtype="float32")
    (source / "hf_quant_config.json").write_text("{}")
    (source / "tokenizer.json").write_text("{}")
    found = quantize(source, tmp_path / "out", "bfloat16")
    assert found.keys() == TENSORS.keys()
    for name, value in VALUES.items():
        expected = value.astype(BF16) if name in EXPERTS else value
        np.testing.assert_array_equal(found[name], expected, strict=True)
    assert "quantization_config" not in json.dumps(config_of(tmp_path / "out"))
    files = {path.name for path in (tmp_path / "out").glob("*.json")}
    assert files == {"config.json", "tokenizer.json", "model.safetensors.index.json"}


def test_experts_that_are_published_stacked_are_joined_again(tmp_path):
    block = "model.layers.0.block_sparse_moe."
    stacks = {"input_linear": normal(2, 256, 128), "output_linear": normal(2, 128, 128, seed=1)}
    tensors = {f"{block}{name}.weight": w for name, w in stacks.items()}
    config = {"model_type": "granitemoe", "hidden_size": 128, "intermediate_size": 128}
    config |= {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
    router = {f"{block}router.layer.weight": normal(2, 128)}
    source = write(tmp_path / "source", tensors | router, config)
    assert f"{block}experts.1.up_proj.weight_scale" in quantize(
        source, tmp_path / "mx", "mxfp8", target="vllm"
    )
    found = quantize(tmp_path / "mx", tmp_path / "out", "bfloat16")
    assert found.keys() == tensors.keys() | router.keys()
    for name, w in tensors.items():
        np.testing.assert_array_equal(found[name], reference.fake_quantize(w, quant.MXFP8))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (without(CODES, f"{Q}_scale_inv"), "q_proj.weight"),
        (without(CODES, Q), "q_proj.weight"),
        (CODES | {f"{Q}_scale_inv": np.full((2, 1), np.nan, np.float32)}, "holds NaN"),
        (CODES | {f"{Q}_scale_inv": np.ones((3, 1), np.float32)}, r"has shape \[3, 1\]"),
        (CODES | {"model.conv.kernel": np.ones((2, 2, 2), FP8)}, "belongs to no quantized matrix"),
        (without(CODES, f"{PREFIX}experts.3.up_proj.weight_scale_inv"), "has no tensor"),
    ],
)
def test_what_cannot_be_decoded_is_refused(tensors, message, tmp_path):
    source = write(tmp_path / "source", tensors, **BLOCK_FP8)
    with pytest.raises(ValueError, match=message):
        quantize(source, tmp_path / "out", "mxfp8")
    assert not read(tmp_path / "out")
