"""The names under which an export's config lists the modules that stay floats."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from helpers import normal
from small_checkpoint import CONFIG, TENSORS, UP, E, H, quantize, write

from jmoe.interop import quantize_stream


def listed(folder, key):
    return json.loads((folder / "config.json").read_text())["quantization_config"][key]


def as_glm(name):
    name = name.replace("shared_expert_gate.weight", "gate.e_score_correction_bias")
    return name.replace("shared_expert.", "shared_experts.")


@pytest.mark.parametrize(
    ("target", "expected"),
    [("sglang", {"mlp.gate", "self_attn.q_proj", "self_attn.qkv_proj"}), ("vllm", set())],
)
def test_sglang_finds_the_layer_that_predicts_a_second_token(target, expected, tmp_path):
    tensors = {as_glm(name): w[0, :E] if len(w) == 1 else w for name, w in TENSORS.items()}
    config = CONFIG | {"model_type": "glm4_moe", "num_hidden_layers": 2}
    quantize(write(tmp_path / "source", tensors, config), tmp_path / "out", target=target)
    names = listed(tmp_path / "out", "ignored_layers")
    assert {n for n in names if "decoder" in n} == {f"model.decoder.{n}" for n in expected}


def test_a_router_is_listed_under_its_name_in_memory_too(tmp_path):
    block = "model.layers.0.block_sparse_moe."
    tensors = {f"{block}experts.{e}.w{i}.weight": normal(H, H) for e in range(E) for i in (1, 2, 3)}
    tensors[f"{block}gate.weight"] = normal(E, H)
    config = CONFIG | {"model_type": "phimoe", "num_hidden_layers": 1, "intermediate_size": H}
    quantize(write(tmp_path / "source", tensors, config), tmp_path / "out", target="vllm")
    names = listed(tmp_path / "out", "ignored_layers")
    assert names == ["lm_head", f"{block}gate", "model.layers.0.mlp.router"]


@pytest.mark.parametrize(
    ("module", "is_ignored"),
    [
        ("model.layers.1.mlp.experts", False),
        ("model.layers.1.mlp.experts.3.up_proj", False),
        ("model.layers.1.mlp.shared_expert.gate_up_proj", False),
        ("model.language_model.layers.1.self_attn.q_proj", False),
        ("model.language_model.layers.2.self_attn.q_proj", True),
        ("model.layers.2.mlp.experts.0.gate_proj", True),
        ("model.layers.1.self_attn.renamed.in_memory", True),
        ("model.layers.1.mlp.router", True),
        ("language_model.lm_head", True),
    ],
)
def test_compressed_tensors_ignores_floats_whatever_their_name(module, is_ignored, ignore):
    matches = (re.match(e[3:], module) if e.startswith("re:") else e == module for e in ignore)
    assert any(matches) == is_ignored


@pytest.fixture(scope="module")
def ignore(tmp_path_factory):
    source, out = write(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("out")
    quantize(source, out, target="compressed-tensors", dense=True, exclude="model.layers.2")
    return listed(out, "ignore")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_int4_scales_have_the_models_dtype_and_are_never_zero(dtype):
    w = (TENSORS[UP] * (np.arange(256) > 0)[:, None]).astype(dtype)
    w[0, 0] = 2.0**-24  # The smallest float16, whose scale is smaller still.
    narrow, wide = (
        dict(quantize_stream({UP: each}, format="w4a16", target="vllm"))
        for each in (w, w.astype(np.float32))
    )
    scales = narrow[f"{UP}_scale"]
    assert (scales.dtype, scales[0, 0] > 0) == (dtype, True)
    np.testing.assert_array_equal(scales[1:], wide[f"{UP}_scale"][1:].astype(dtype))
    np.testing.assert_array_equal(narrow[f"{UP}_packed"], wide[f"{UP}_packed"])
