"""Checkpoints that jmoe quantizes, as transformers and compressed-tensors read them."""

import json

import numpy as np
import pytest
from compressed_tensors_oracle import PRESETS, RTOL, ct, ct_compressor, ct_decode
from helpers import rare
from tiny_models import SETTINGS, make_model, reload
from torch_helpers import torch, transformers

from jmoe import interop, quant
from jmoe.interop.export.support import LOADED_BY
from jmoe.interop.families.model_types import FIRST_RELEASE

files = pytest.importorskip("safetensors.torch")
pytest.importorskip("accelerate")

MATRICES = ("gate", "up", "down")


def assert_same_experts(folder, model, format):
    """Checks that `model`, which transformers loaded from `folder`, has what jmoe decodes there."""
    layer = interop.load_moe(folder, 1)
    assert layer.experts.up.format == format
    layer.dequantize()
    theirs = interop.from_torch(model, 1, param_dtype=np.float32)
    for part in ("experts", "shared") if layer.shared else ("experts",):
        for matrix in ("up", "down") if layer.experts.gate is None else MATRICES:
            ours, expected = (getattr(getattr(m, part), matrix)[...] for m in (layer, theirs))
            np.testing.assert_array_equal(ours, expected)
    return layer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function from a family to a model whose sizes suit every format, and its saved folder."""
    cache = {}

    def get(family, **saving):
        if (key := (family, *saving)) not in cache:
            sizes = {name: 256 for name in SETTINGS[family] if "intermediate_size" in name}
            sizes |= {"hidden_size": 384}
            cache[key] = make_model(family, **sizes), tmp_path_factory.mktemp(family)
            cache[key][0].save_pretrained(cache[key][1], max_shard_size="5MB", **saving)
        return cache[key]

    return get


FORMATS = {"fp8_block": quant.FP8_BLOCK, "mxfp8": quant.MXFP8}
FORMATS |= {"fp8_block_ue8m0": quant.FP8_BLOCK_UE8M0}


# DeepSeek-V3 names its routed experts as Qwen3 does, and has a shared expert besides.
@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("deepseek_v3", format) for format in FORMATS),
        *(rare("qwen3_moe", format, unless=format == "fp8_block") for format in FORMATS),
    ],
)
def test_exports_load_in_transformers(family, format, saved, tmp_path):
    model, source = saved(family)
    interop.quantize_checkpoint(source, tmp_path, format=format, progress=False)
    loaded = reload(tmp_path)
    layer = assert_same_experts(tmp_path, loaded, FORMATS[format])
    original = interop.from_torch(model, 1).experts.down[...]
    assert (
        0.01 < np.linalg.norm(layer.experts.down[...] - original) / np.linalg.norm(original) < 0.04
    )
    for name, tensor in model.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], tensor) == ("experts" not in name), name


# transformers holds the experts of these stacked, and publishes a tensor for each.
SPLIT = {family for family in FIRST_RELEASE if "transformers" in LOADED_BY.get(family, ())}
SPLIT -= {"gpt_oss", "granitemoe"}
# Renaming and splitting a tensor do not depend on the format, so each family runs in one.
QUICK = {("mixtral", "fp8_block"), ("nemotron_h", "mxfp8")}


@pytest.mark.parametrize(
    ("family", "format"),
    [
        rare(family, format, unless=(family, format) in QUICK)
        for family in SETTINGS
        for format in ("fp8_block", "mxfp8")
        if family.removesuffix("_text") in SPLIT
    ],
)
def test_fused_tensors_are_exported_under_their_published_names(family, format, saved, tmp_path):
    _, source = saved(family, save_original_format=False)
    interop.quantize_checkpoint(source, tmp_path, format=format, progress=False)
    assert_same_experts(tmp_path, reload(tmp_path), FORMATS[format])


@pytest.mark.parametrize("format", ["fp8_block", "mxfp8"])
def test_the_config_lists_exactly_the_modules_that_stay_floats(format, saved, tmp_path):
    """Without a GPU transformers dequantizes, so this asks what it would convert with one."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    model, source = saved("deepseek_v3")
    interop.quantize_checkpoint(source, tmp_path, format=format, dense=True, progress=False)
    reload(tmp_path)
    kept = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    names = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    converted = {n for n in linear if should_convert_module(n, kept["modules_to_not_convert"])}
    assert converted == {name for name in linear if f"{name}.weight_scale_inv" in names}
    assert "model.layers.0.mlp.gate_proj" in converted
    assert should_convert_module("model.layers.1.mlp.experts", kept["modules_to_not_convert"])


def test_gpt_oss_mxfp4_both_ways(saved, tmp_path):
    _, source = saved("gpt_oss")
    interop.quantize_checkpoint(source, tmp_path / "a", format="mxfp4", progress=False)
    dequantized = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    layer = assert_same_experts(tmp_path / "a", reload(tmp_path / "a", **dequantized), quant.MXFP4)

    gate = layer.experts.gate[...]
    layer.experts.gate[...] = -2 * gate  # Exact in MXFP4.
    interop.save_checkpoint(tmp_path / "a", tmp_path / "b", {1: layer})
    again = assert_same_experts(tmp_path / "b", reload(tmp_path / "b", **dequantized), quant.MXFP4)
    np.testing.assert_array_equal(again.experts.gate[...], -2 * gate)
    np.testing.assert_array_equal(again.experts.up[...], layer.experts.up[...])


@pytest.mark.parametrize("name", PRESETS)
def test_exports_decode_in_compressed_tensors(name, saved, tmp_path):
    model, source = saved("qwen3_moe")
    interop.quantize_checkpoint(
        source, tmp_path, format=name, target="compressed-tensors", progress=False
    )
    content = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config = ct.quantization.QuantizationConfig.model_validate(content)
    scheme = config.config_groups["group_0"]
    preset = ct.quantization.preset_name_to_scheme(PRESETS[name][0], ["Linear"])
    assert (scheme.weights, config.format) == (preset.weights, PRESETS[name][1])
    linear = {n for n, module in model.named_modules() if type(module) is torch.nn.Linear}
    assert linear <= set(config.ignore)

    tensors = {n: t for f in tmp_path.glob("*.safetensors") for n, t in files.load_file(f).items()}
    layer = interop.load_moe(tmp_path, 1, dequantize=True)
    for matrix in MATRICES:
        module = f"model.layers.1.mlp.experts.1.{matrix}_proj."
        parts = {n.removeprefix(module): t for n, t in tensors.items() if n.startswith(module)}
        assert set(parts) == set(ct_compressor(config.format).compression_param_names(scheme))
        expected = ct_decode(parts, scheme, config.format)
        ours = np.asarray(getattr(layer.experts, matrix)[...])[1]
        np.testing.assert_allclose(ours, expected, rtol=RTOL.get(name, 0), atol=0)
    if name in ("fp8_channel", "mxfp4", "w4a16"):  # transformers misreads experts in the others.
        assert_same_experts(tmp_path, reload(tmp_path), PRESETS[name][2])


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_a_stream_of_torch_parameters_gives_the_checkpoint(family, saved, tmp_path):
    model, source = saved(family)
    interop.quantize_checkpoint(source, tmp_path, format="mxfp8", target="vllm", progress=False)
    expected = {n: t for f in tmp_path.glob("*.safetensors") for n, t in files.load_file(f).items()}
    stream = interop.quantize_stream(
        model.state_dict(keep_vars=True), format="mxfp8", target="vllm", model_type=family
    )
    for name, tensor in stream:
        wanted = expected.pop(name)
        assert tensor.dtype == wanted.dtype
        assert torch.equal(tensor.float(), wanted.float())
    assert not expected
