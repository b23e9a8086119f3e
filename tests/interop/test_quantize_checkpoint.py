"""What `quantize_checkpoint` writes for each target, and which exports it refuses."""

import json
import re

import numpy as np
import pytest
from helpers import ROOT
from small_checkpoint import (
    EXPERTS,
    FP8,
    INDEX,
    PREFIX,
    TENSORS,
    UP,
    changed,
    quantize,
    stacked,
    without,
    write,
)

import jmoe
from jmoe import quant, reference
from jmoe.interop import load_moe
from jmoe.interop.export.support import LOADED_BY

DENSE = {name for name in TENSORS if name.endswith("_proj.weight")} - EXPERTS


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source")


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
    # An engine's name for q, k and v or for gate and up is listed beside the first of them.
    kept |= {n.replace("q_proj", "qkv_proj").replace("gate_proj", "gate_up_proj") for n in kept}
    for key in ("modules_to_not_convert", "ignored_layers"):
        assert {f"{module}.weight" for module in config[key]} == kept


def test_excluded_modules_stay_floats_and_load_as_such(source, tmp_path):
    out = tmp_path / "out"
    tensors = quantize(source, out, exclude=["model.layers.2", "re:.*shared_expert"])
    assert changed(tensors) == {name for name in TENSORS if name.startswith(f"{PREFIX}experts.")}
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
def test_the_target_decides_the_names_and_the_config(
    source, target, format, suffix, dtype, shape, method
):
    out = source.with_name("out")
    tensors = quantize(source, out, format, target=target)
    found = {n: (t.dtype, t.shape) for n, t in tensors.items() if n.startswith(UP)}
    assert found == {UP: (FP8, (256, 128)), UP + suffix: (dtype, shape)}
    config = json.loads((out / "config.json").read_text())
    assert config.get("quantization_config", {}).get("quant_method") == method
    if target == "vllm-ascend":
        labels = json.loads((out / "quant_model_description.json").read_text())
        assert (labels[UP], labels[f"{PREFIX}gate.weight"]) == ("W8A8_MXFP8", "FLOAT")
    codes = load_moe(out, 1).experts.down.get_value()
    assert codes.format == jmoe.quant.recipes.RECIPES[format].weights
    expected = reference.fake_quantize(stacked("down"), codes.format)
    np.testing.assert_allclose(reference.rounding.decode(codes), expected, rtol=1e-6)


NARROW = {name: w[:192, :192] if ".experts." in name else w for name, w in TENSORS.items()}
SHARED_ALONE = {"target": "sglang", "exclude": "model.layers.2.mlp.shared_expert"}
REFUSED = {
    "format": (TENSORS, {}, {"format": "fp9"}, "unknown format 'fp9'"),
    "target": (TENSORS, {}, {"target": "tgi"}, "unknown target 'tgi'"),
    "no spelling": (TENSORS, {}, {"format": "nvfp4"}, "no spelling .* compressed-tensors with"),
    "stacked family": (TENSORS, {"model_type": "dbrx"}, {}, "no spelling of dbrx.*No target"),
    "dropped family": (TENSORS, {"model_type": "jamba"}, {"target": "vllm"}, "of jamba.*in vllm"),
    "shared expert alone": (TENSORS, {}, SHARED_ALONE, "covers only one of.*exclude both"),
    "partial block": (NARROW, {"moe_intermediate_size": 192}, {}, "ends in a partial block"),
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


def test_the_docs_have_the_table_of_families():
    rows = re.findall(
        r"^\| (`[^|]*`) \| (`[^|]*`) \|$", (ROOT / "docs/exporting.md").read_text(), re.M
    )
    cells = [[re.findall(r"`(.*?)`", cell) for cell in row] for row in rows]
    assert {family: targets for targets, families in cells for family in families} == LOADED_BY
