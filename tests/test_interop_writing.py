"""Writing checkpoints: what changes, what stays, and that a failure leaves nothing behind."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from test_interop import (
    BLOCK,
    BLOCK_FP8,
    CODES,
    FP8,
    INDEX,
    TENSORS,
    UP,
    E,
    read,
    stacked,
    without,
    write,
)

import jmoe
from jmoe import quant, reference
from jmoe.interop import load_moe, quantize_checkpoint, save_checkpoint

EXPERTS = {name for name in TENSORS if ".experts." in name or ".shared_expert." in name}
DENSE = {name for name in TENSORS if name.endswith("_proj.weight")} - EXPERTS


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source")


def contents(folder):
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def quantize(source, out, format="fp8_block", **keywords):
    quantize_checkpoint(source, out, format=format, progress=False, **keywords)
    return read(out)


def changed(tensors, before=TENSORS):
    return {n for n, t in before.items() if tensors[n].tobytes() != t.tobytes()}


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
    saved, name = read(tmp_path / "out"), f"{BLOCK}experts.2.down_proj.input_scale"
    assert (changed(saved, tensors), saved[name]) == ({name}, 5 / 64)
    with pytest.raises(ValueError, match=r"calibrated, but .* has no static scale"):
        save_checkpoint(tmp_path / "dynamic", tmp_path / "refused", {1: layer})


def test_layers_that_the_source_cannot_hold(source, tmp_path):
    layer, out = load_moe(source, 1), tmp_path / "out"
    codes = write(tmp_path / "codes", CODES, **BLOCK_FP8)
    narrow = write(tmp_path / "narrow", {n: w.astype(np.float16) for n, w in TENSORS.items()})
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
        (narrow, {1: huge}, ValueError, "stored as float16, and the layer has values past"),
        (codes, {1: broken}, ValueError, r"'experts\.up' holds NaN or inf"),
    ]:
        with pytest.raises(error, match=message):
            save_checkpoint(folder, out, layers)
    assert contents(tmp_path) == before


WRITERS = {
    "save": lambda source, out, **keywords: save_checkpoint(source, out, {}, **keywords),
    "quantize": quantize,
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_nothing_is_overwritten_unasked_and_the_source_never(writer, source, tmp_path):
    old = write(tmp_path / "old", {UP: TENSORS[UP], "stale": TENSORS[UP]})
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/file").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    for out in (source, source / "inside", tmp_path, tmp_path / "link"):
        with pytest.raises(ValueError, match="overlaps the source"):
            writer(source, out, overwrite=True)
    for out, overwrite, message in [
        (old, False, "is not empty"),
        (tmp_path / "notes", True, "something other than a checkpoint"),
        (tmp_path / "notes/file", True, "is a file"),
    ]:
        with pytest.raises(FileExistsError, match=message):
            writer(source, out, overwrite=overwrite)
    assert contents(tmp_path) == before
    writer(source, old, overwrite=True)
    assert TENSORS.keys() <= read(old).keys()
    assert "stale" not in read(old)


def test_a_late_failure_leaves_the_old_checkpoint(source, tmp_path, monkeypatch):
    last, old = "model.layers.2.mlp.experts.3.up_proj.weight", write(tmp_path / "old")
    broken = write(tmp_path / "broken", TENSORS | {last: np.inf * TENSORS[last]})
    before, rename = contents(tmp_path), Path.rename
    with pytest.raises(ValueError, match=f"'{last}' holds NaN or inf"):
        quantize(broken, old, overwrite=True)
    assert contents(tmp_path) == before

    def interrupted(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, old, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("dense", [False, True])
def test_only_experts_and_on_request_dense_projections_are_quantized(dense, source, tmp_path):
    tensors, wanted = quantize(source, tmp_path / "out", dense=dense), EXPERTS
    wanted = wanted | DENSE if dense else wanted
    assert changed(tensors) == wanted
    assert tensors.keys() == TENSORS.keys() | {f"{name}_scale_inv" for name in wanted}
    index = json.loads((tmp_path / "out" / INDEX).read_text())
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    kept = TENSORS.keys() - wanted - {"model.norm.weight"}
    for key in ("modules_to_not_convert", "ignored_layers"):
        assert {f"{module}.weight" for module in config[key]} == kept


def test_excluded_modules_stay_floats_and_load_as_such(source, tmp_path):
    out = tmp_path / "out"
    tensors = quantize(source, out, exclude=["model.layers.2", "re:.*shared_expert"])
    assert changed(tensors) == {name for name in TENSORS if name.startswith(f"{BLOCK}experts.")}
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert "model.layers.2.mlp.experts" in config["ignored_layers"]
    mixed, floats = load_moe(out, 1), load_moe(out, 2)
    assert mixed.experts.up.format == quant.FP8_BLOCK
    assert mixed.shared.up.dtype == floats.experts.up.dtype == np.float32


@pytest.mark.parametrize(
    ("target", "format", "suffix", "dtype", "shape", "method"),
    [
        ("transformers", "mxfp8", "_scale_inv", np.uint8, (256, 4), "mxfp8"),
        ("sglang", "mxfp8", "_scale_inv", np.uint8, (256, 4), "mxfp8"),
        ("sglang", "fp8_block", "_scale_inv", np.float32, (2, 1), "fp8"),
        ("vllm", "mxfp8", "_scale", np.uint8, (256, 4), "mxfp8"),
        ("vllm", "fp8_block", "_scale_inv", np.float32, (2, 1), "fp8"),
        ("vllm", "fp8_tensor", "_scale", np.float32, (1,), "fp8"),
        ("vllm-ascend", "mxfp8", "_scale", np.uint8, (256, 4), None),
        ("compressed-tensors", "fp8_block", "_scale", np.float32, (2, 1), "compressed-tensors"),
    ],
)
def test_the_target_decides_the_spelling(source, target, format, suffix, dtype, shape, method):
    out = source.with_name("out")
    tensors = quantize(source, out, format, target=target)
    found = {n: (t.dtype, t.shape) for n, t in tensors.items() if n.startswith(UP)}
    assert found == {UP: (FP8, (256, 128)), UP + suffix: (dtype, shape)}
    config = json.loads((out / "config.json").read_text())
    assert config.get("quantization_config", {}).get("quant_method") == method
    if target == "vllm-ascend":
        labels = json.loads((out / "quant_model_description.json").read_text())
        assert (labels[UP], labels[f"{BLOCK}gate.weight"]) == ("W8A8_MXFP8", "FLOAT")
    codes = load_moe(out, 1).experts.down.get_value()
    assert codes.format == jmoe.quant.recipes.RECIPES[format].weights
    expected = reference.fake_quantize(stacked("down"), codes.format)
    np.testing.assert_allclose(reference.rounding.decode(codes), expected, rtol=1e-6)


NARROW = {name: w[:192, :192] if ".experts." in name else w for name, w in TENSORS.items()}
REFUSED = {
    "format": (TENSORS, {}, {"format": "fp9"}, "unknown format 'fp9'"),
    "target": (TENSORS, {}, {"target": "tgi"}, "unknown target 'tgi'"),
    "no spelling": (TENSORS, {}, {"format": "nvfp4"}, "no spelling .* compressed-tensors with"),
    "stacked family": (TENSORS, {"model_type": "granitemoe"}, {}, "no spelling of granitemoe"),
    "partial block": (NARROW, {"moe_intermediate_size": 192}, {}, "ends in a partial block"),
    "quantized": (CODES, BLOCK_FP8, {}, "is already quantized"),
    "undeclared codes": (CODES, {}, {}, "none of their float matrices"),
    "missing tensor": (without(TENSORS, UP), {}, {}, f"no tensor '{UP}'"),
    "idle exclusion": (TENSORS, {}, {"exclude": "layers.1"}, "'layers.1' matches nothing"),
    "bad regex": (TENSORS, {}, {"exclude": "re:("}, "not a valid regex"),
    "all excluded": (TENSORS, {}, {"exclude": "model"}, "no tensor was quantized"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_export_writes_nothing(case, tmp_path):
    tensors, settings, keywords, message = REFUSED[case]
    source = write(tmp_path / "source", tensors, **settings)
    with pytest.raises(ValueError, match=message):
        quantize(source, tmp_path / "out", **keywords)
    assert list(tmp_path.iterdir()) == [source]


def test_a_tensor_that_the_index_omits_is_not_dropped(source, tmp_path):
    index = json.loads((source / INDEX).read_text())
    del index["weight_map"]["lm_head.weight"]
    (source / INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"disagree on whether that file holds 'lm_head\.weight'"):
        quantize(source, tmp_path / "out")
