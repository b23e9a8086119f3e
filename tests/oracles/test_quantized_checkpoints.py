"""Quantized checkpoints: those of other producers read by jmoe, and jmoe's read by others."""

import json

import numpy as np
import pytest
from helpers import normal
from tiny_models import SETTINGS, each_family, make_model, reload
from torch_helpers import to_torch, torch, transformers

from jmoe import interop, quant

ct = pytest.importorskip("compressed_tensors")
files = pytest.importorskip("safetensors.torch")
pytest.importorskip("accelerate")

SHAPES = {"gate": (256, 384), "up": (256, 384), "down": (384, 256)}
CONFIG = {"model_type": "qwen3_moe", "hidden_size": 384, "moe_intermediate_size": 256}
CONFIG |= {"num_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}
BLOCK = "model.layers.0.mlp."


def check_reading(folder, produce, quantization, format, *, rtol=0.0, side_file=False):
    """`produce` gives a matrix's tensors, by name within its module, and what they stand for."""
    tensors, expected = {f"{BLOCK}gate.weight": to_torch(normal(2, 384))}, {}
    for matrix, shape in SHAPES.items():
        for e in range(2):
            sizes = np.logspace(-2, 0, shape[0])[:, None] * np.logspace(-1, 0, shape[1])
            w = (normal(*shape, seed=len(matrix) + 5 * e) * sizes).astype(np.float32)
            parts, expected[matrix, e] = produce(to_torch(w))
            tensors |= {f"{BLOCK}experts.{e}.{matrix}_proj.{n}": t for n, t in parts.items()}
    source = folder / "source"
    source.mkdir()
    files.save_file({n: t.contiguous() for n, t in tensors.items()}, source / "model.safetensors")
    config = CONFIG if side_file else CONFIG | {"quantization_config": quantization}
    (source / "config.json").write_text(json.dumps(config))
    if side_file:
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))

    layer = interop.load_moe(source, 0)
    for (matrix, e), w in expected.items():
        q = getattr(layer.experts, matrix).get_value()
        assert q.format == format
        np.testing.assert_allclose(np.asarray(q.dequantize())[e], w.float(), rtol=rtol, atol=0)
    interop.save_checkpoint(source, folder / "out", {0: layer})
    saved, original = (f / "model.safetensors" for f in (folder / "out", source))
    assert saved.read_bytes() == original.read_bytes()


def ct_decode(parts, scheme, format):
    """compressed-tensors' decoding, in float32. Its own shortcuts round to bfloat16."""
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    scale = parts["weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if format == "pack-quantized":
        return ct_compressor(format).decompress(parts | {"weight_scale": scale}, scheme)["weight"]
    if (codes := parts.get("weight")) is None:
        rows, columns = parts["weight_packed"].shape
        codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * columns)
    global_scale = parts.get("weight_global_scale")
    return ct.quantization.dequantize(
        codes.float(), scale, args=scheme.weights, global_scale=global_scale, dtype=torch.float32
    )


def ct_compressor(format):
    return ct.compressors.BaseCompressor.get_value_from_registry(format)


# jmoe's name: the preset of compressed-tensors, and its name for the format.
PRESETS = {
    "fp8_tensor": ("FP8", "float-quantized", quant.FP8_TENSOR),
    "fp8_channel": ("FP8_DYNAMIC", "float-quantized", quant.FP8_CHANNEL),
    "fp8_block": ("FP8_BLOCK", "float-quantized", quant.FP8_BLOCK),
    "mxfp8": ("MXFP8", "mxfp8-quantized", quant.MXFP8),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", quant.MXFP4),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", quant.NVFP4),
    "w4a16": ("W4A16", "pack-quantized", quant.INT4),
}
# It divides by NVFP4's global scale, where jmoe multiplies by the reciprocal.
RTOL = {"nvfp4": 2.4e-7}


def ct_produce(name, w):
    preset, ct_format, format = PRESETS[name]
    scheme, utils = ct.quantization.preset_name_to_scheme(preset, ["Linear"]), ct.quantization.utils
    rows, columns = (n or size for n, size in zip(format.block, w.shape, strict=True))
    blocks = w.reshape(len(w) // rows, rows, -1, columns)
    parts = {"weight": w}
    if name == "nvfp4":
        parts["weight_global_scale"] = utils.generate_gparam(w.min(), w.max())
    scale, _ = utils.calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, parts.get("weight_global_scale")
    )
    if format.scale == "float32":
        scale = scale.bfloat16()  # It stores scales in the model's dtype.
    parts["weight_scale"] = scale.reshape(1) if name == "fp8_tensor" else scale
    parts = ct_compressor(ct_format).compress(parts, scheme)
    return parts, ct_decode(parts, scheme, ct_format)


@pytest.mark.parametrize("name", PRESETS)
def test_what_compressed_tensors_writes(name, tmp_path):
    scheme = ct.quantization.preset_name_to_scheme(PRESETS[name][0], ["Linear"])
    config = ct.quantization.QuantizationConfig(config_groups={"group_0": scheme})
    check_reading(
        tmp_path,
        lambda w: ct_produce(name, w),
        config.model_dump(mode="json"),
        PRESETS[name][2],
        rtol=RTOL.get(name, 0),
    )


def fp8_produce(block, scale_dtype, scale_name="weight_scale_inv", shape=None, fp4=False):
    """Random codes and scales, decoded by transformers."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def produce(w):
        grid = [size // (n or size) for n, size in zip(block, w.shape, strict=True)]
        generator = torch.Generator().manual_seed(int(w.abs().sum()))
        scale = 2.0 ** (-10 * torch.rand(grid, generator=generator))
        if scale_dtype in ("float8_e8m0fnu", "uint8", "powers"):
            scale = scale.to(torch.float8_e8m0fnu)
            scale = scale.view(torch.uint8) if scale_dtype == "uint8" else scale
        scale = scale.to(getattr(torch, scale_dtype, torch.float32))
        codes = (100 * w).clamp(-448, 448).to(torch.float8_e4m3fn)
        if fp4:
            codes = torch.randint(-128, 128, (len(w), w.shape[1] // 2), dtype=torch.int8)
        expected = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
        stored = scale if shape is None else scale.reshape(shape(grid))
        return {"weight": codes, scale_name: stored}, expected

    return produce


FP8, SQUARE, MX = {"quant_method": "fp8"}, (128, 128), (1, 32)
FP8_BLOCK = FP8 | {"weight_block_size": SQUARE}
UE8M0 = FP8_BLOCK | {"scale_fmt": "ue8m0"}
SPELLINGS = {
    "block": ((SQUARE, "float32"), FP8_BLOCK, quant.FP8_BLOCK),
    "block, bfloat16 scales": ((SQUARE, "bfloat16"), FP8_BLOCK, quant.FP8_BLOCK),
    "ue8m0 as float32": ((SQUARE, "powers"), UE8M0, quant.FP8_BLOCK_UE8M0),
    "ue8m0 in name only": ((SQUARE, "float32"), UE8M0, quant.FP8_BLOCK),
    "ue8m0": ((SQUARE, "float8_e8m0fnu"), UE8M0, quant.FP8_BLOCK_UE8M0),
    "deepseek-v4 fp4": ((MX, "float8_e8m0fnu", "scale", None, True), UE8M0, quant.MXFP4),
    "mxfp8": ((MX, "uint8"), {"quant_method": "mxfp8", "weight_block_size": MX}, quant.MXFP8),
    "tensor": (((None, None), "float32", "weight_scale", lambda _: ()), FP8, quant.FP8_TENSOR),
}
MODELOPT = {
    "FP8": (((None, None), "float32", "weight_scale", lambda _: ()), quant.FP8_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": (
        ((1, None), "float32", "weight_scale", lambda grid: grid[:1]),
        quant.FP8_CHANNEL,
    ),
    "FP8_PB_WO": (
        (SQUARE, "float32", "weight_scale", lambda grid: (grid[0], 1, grid[1], 1)),
        quant.FP8_BLOCK,
    ),
    "MXFP8": ((MX, "uint8", "weight_scale"), quant.MXFP8),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_fp8_spellings_decode_as_in_transformers(name, tmp_path):
    arguments, config, format = SPELLINGS[name]
    check_reading(tmp_path, fp8_produce(*arguments), config, format)


@pytest.mark.parametrize("algorithm", MODELOPT)
def test_modelopt_fp8(algorithm, tmp_path):
    arguments, format = MODELOPT[algorithm]
    config = {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}
    check_reading(tmp_path, fp8_produce(*arguments), config, format, side_file=True)


def test_modelopt_nvfp4_decodes_as_in_torchao(tmp_path):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

    def produce(w):
        global_scale = nvfp4.per_tensor_amax_to_scale(w.abs().max())
        q = nvfp4.NVFP4Tensor.to_nvfp4(w, per_tensor_scale=global_scale)
        parts = {"weight": q.qdata.view(torch.uint8), "weight_scale": q.scale}
        parts |= {"weight_scale_2": global_scale, "input_scale": torch.tensor(0.01)}
        return parts, q.dequantize(torch.float32)

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    # torchao multiplies the two scales first, and jmoe the code and its block's scale.
    check_reading(tmp_path, produce, config, quant.NVFP4, rtol=RTOL["nvfp4"])


def assert_same_experts(folder, model, format):
    """The weights in a model that transformers has loaded are those that jmoe decodes."""
    layer = interop.load_moe(folder, 1)
    assert layer.experts.up.format == format
    layer.dequantize()
    theirs = interop.from_torch(model, 1, param_dtype=np.float32)
    for part in ("experts", "shared") if layer.shared else ("experts",):
        for matrix in ("up", "down") if layer.experts.gate is None else SHAPES:
            ours, expected = (getattr(getattr(m, part), matrix)[...] for m in (layer, theirs))
            np.testing.assert_array_equal(ours, expected)
    return layer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's model, with sizes that every format divides, and its folder."""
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


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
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


STACKED = ("gpt_oss", "llama4_text", "dbrx", "granitemoe", "granitemoeshared", "granitemoehybrid")


@each_family("mixtral", "nemotron_h", among=[f for f in SETTINGS if f not in STACKED])
@pytest.mark.parametrize("format", ["fp8_block", "mxfp8"])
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
    for matrix in SHAPES:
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
