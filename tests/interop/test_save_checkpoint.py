"""What `save_checkpoint` changes, what it keeps, and which layers it refuses."""

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from small_checkpoint import (
    BLOCK_FP8,
    CODES,
    EXPERTS,
    FP8,
    PREFIX,
    TENSORS,
    UP,
    E,
    changed,
    contents,
    quantize,
    read,
    stacked,
    without,
    write,
)

from jmoe import quant, reference
from jmoe.interop import load_moe, save_checkpoint


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source")


def test_saving_changes_only_the_tensors_that_differ(source, tmp_path):
    (source / "extras").mkdir()
    (source / "extras/tokenizer.json").write_text("{}")
    layer, before, out = load_moe(source, 1), contents(source), tmp_path / "deep/out"
    layer.experts.up[...] = jnp.asarray(stacked("up") * np.float32([1, 1, 2, 1])[:, None, None])
    save_checkpoint(source, out, {1: layer})
    assert contents(source) == before
    assert without(contents(out), "b.safetensors") == without(before, "b.safetensors")
    assert changed(read(out)) == {UP}
    np.testing.assert_array_equal(read(out)[UP], 2 * TENSORS[UP])
    assert safetensors.safe_open(out / "b.safetensors", "np").metadata() == {"format": "pt"}
    assert len({path.stat().st_mode for path in out.glob("*.*")}) == 1


def test_floats_are_saved_in_the_format_of_the_source(source, tmp_path):
    write(tmp_path / "codes", CODES, **BLOCK_FP8)
    save_checkpoint(tmp_path / "codes", tmp_path / "out", {1: load_moe(source, 1)})
    saved = read(tmp_path / "out")
    assert (saved.keys(), saved[UP].dtype) == (CODES.keys(), FP8)
    decoded = saved[UP].astype(np.float32) * np.repeat(saved[f"{UP}_scale_inv"], 128, axis=0)
    np.testing.assert_allclose(decoded, reference.fake_quantize(TENSORS[UP], quant.FP8_BLOCK), 1e-6)


def test_static_scales_of_activations_load_and_save(source, tmp_path):
    tensors = quantize(source, tmp_path / "dynamic", "fp8_tensor", target="vllm")
    for name in EXPERTS:
        factor = {"gate_proj": 1, "up_proj": 2, "down_proj": 3}[name.split(".")[-2]]
        tensors[name.replace(".weight", ".input_scale")] = np.float32(factor / 64)
    static = write(tmp_path / "static", tensors, quantization_config={"quant_method": "fp8"})
    assert load_moe(static, 1).experts.input_scale is None
    layer = load_moe(static, 1, recipe="fp8_tensor")
    np.testing.assert_array_equal(layer.experts.input_scale[...], [2 / 64] * E)
    np.testing.assert_array_equal(layer.experts.hidden_scale[...], [3 / 64] * E)

    layer.experts.hidden_scale[...] = jnp.float32([3, 3, 5, 3]) / 64
    save_checkpoint(static, tmp_path / "out", {1: layer})
    saved, name = read(tmp_path / "out"), f"{PREFIX}experts.2.down_proj.input_scale"
    assert (changed(saved, tensors), saved[name]) == ({name}, 5 / 64)

    # Engines give every expert the largest. A layer that is saved untouched keeps the stored ones.
    served = load_moe(tmp_path / "out", 1, recipe="fp8_tensor")
    np.testing.assert_array_equal(served.experts.hidden_scale[...], [5 / 64] * E)
    save_checkpoint(tmp_path / "out", tmp_path / "again", {1: served})
    assert not changed(read(tmp_path / "again"), saved)
    with pytest.raises(ValueError, match=r"calibrated, but .* has no static scale"):
        save_checkpoint(tmp_path / "dynamic", tmp_path / "refused", {1: layer})


def test_layers_that_the_source_cannot_hold(source, tmp_path):
    layer, out = load_moe(source, 1), tmp_path / "out"
    codes = write(tmp_path / "codes", CODES, **BLOCK_FP8)
    float16 = write(tmp_path / "float16", {n: w.astype(np.float16) for n, w in TENSORS.items()})
    other = load_moe(write(tmp_path / "other", num_experts_per_tok=1), 1)
    huge, broken, before = nnx.clone(layer), nnx.clone(layer), contents(tmp_path)
    huge.experts.up[...] = jnp.asarray(1e7 * stacked("up"))
    broken.experts.up[...] = jnp.asarray(np.nan * stacked("up"))
    for folder, layers, error, message in [
        (source, [layer], TypeError, "must be a dict"),
        (source, {1: "layer"}, TypeError, r"must be a jmoe\.MoE"),
        (source, {0: layer}, ValueError, "not an MoE layer"),
        (source, {1: other}, ValueError, "the layer has routing="),
        (source, {1: load_moe(codes, 1)}, ValueError, r"holds floats; call layer\.dequantize"),
        (float16, {1: huge}, ValueError, "stored as float16, and the layer has values past"),
        (codes, {1: broken}, ValueError, r"'experts\.up' holds NaN or inf"),
    ]:
        with pytest.raises(error, match=message):
            save_checkpoint(folder, out, layers)
    assert contents(tmp_path) == before
