"""Quantized checkpoints as other tools write them: jmoe decodes them alike, and saves them back."""

import json

import jax
import numpy as np
import pytest
from compressed_tensors_oracle import PRESETS, RTOL, ct, ct_compressor, ct_produce
from helpers import normal
from torch_helpers import to_torch, torch

from jmoe import interop, quant

files = pytest.importorskip("safetensors.torch")

SHAPES = {"gate": (256, 384), "up": (256, 384), "down": (384, 256)}
CONFIG = {"model_type": "qwen3_moe", "hidden_size": 384, "moe_intermediate_size": 256}
CONFIG |= {"num_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}
PREFIX = "model.layers.0.mlp."


@jax.jit
def dequantize_all(matrices):
    return {name: q.dequantize() for name, q in matrices.items()}


def check_reading(folder, produce, quantization, format, *, rtol=0.0, side_file=False):
    """Checks that a checkpoint loads in `format`, decodes as expected, and saves back unchanged.

    `produce` takes a float matrix. It returns the matrix's tensors, by name within their module,
    and the values that they stand for. With `side_file`, `quantization` goes into ModelOpt's file.
    """
    tensors, expected = {f"{PREFIX}gate.weight": to_torch(normal(2, 384))}, {}
    for matrix, shape in SHAPES.items():
        for e in range(2):
            sizes = np.logspace(-2, 0, shape[0])[:, None] * np.logspace(-1, 0, shape[1])
            w = (normal(*shape, seed=len(matrix) + 5 * e) * sizes).astype(np.float32)
            parts, expected[matrix, e] = produce(to_torch(w))
            tensors |= {f"{PREFIX}experts.{e}.{matrix}_proj.{n}": t for n, t in parts.items()}
    source = folder / "source"
    source.mkdir()
    files.save_file({n: t.contiguous() for n, t in tensors.items()}, source / "model.safetensors")
    config = CONFIG if side_file else CONFIG | {"quantization_config": quantization}
    (source / "config.json").write_text(json.dumps(config))
    if side_file:
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))

    layer = interop.load_moe(source, 0)
    matrices = {matrix: getattr(layer.experts, matrix).get_value() for matrix in SHAPES}
    assert {q.format for q in matrices.values()} == {format}
    decoded = jax.device_get(dequantize_all(matrices))
    for (matrix, e), w in expected.items():
        np.testing.assert_allclose(decoded[matrix][e], w.float(), rtol=rtol, atol=0)
    interop.save_checkpoint(source, folder / "out", {0: layer})
    saved, original = (f / "model.safetensors" for f in (folder / "out", source))
    assert saved.read_bytes() == original.read_bytes()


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


@pytest.mark.parametrize(
    ("packing", "bits", "group_size", "format"),
    [
        ("pack-quantized", 4, 128, quant.Format("uint4", (1, 128))),
        ("pack-quantized", 8, 128, quant.Format("int8", (1, 128))),
        ("pack-quantized", 8, None, quant.Format("uint8", (1, None))),
        ("int-quantized", 8, None, quant.Format("int8", (1, None))),
        ("int-quantized", 8, None, quant.Format("uint8", (1, None))),
    ],
    ids=str,
)
def test_the_integers_of_compressed_tensors(packing, bits, group_size, format, tmp_path):
    weights = ct.quantization.QuantizationArgs(
        num_bits=bits,
        symmetric=format.element == "int8",
        group_size=group_size,
        strategy="group" if group_size else "channel",
    )
    scheme = ct.quantization.QuantizationScheme(targets=["Linear"], weights=weights)

    def produce(w):
        groups = w.reshape(len(w), -1, group_size or w.shape[1])
        scale, zero_point = ct.quantization.utils.calculate_qparams(
            *groups.aminmax(dim=-1), weights
        )
        parts = {"weight": w, "weight_scale": scale, "weight_zero_point": zero_point}
        parts = ct_compressor(packing).compress(parts, scheme)
        return parts, ct_compressor(packing).decompress(parts, scheme)["weight"]

    config = ct.quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=packing)
    check_reading(tmp_path, produce, config.model_dump(mode="json"), format)


def fp8_produce(block, scale_dtype, scale_name="weight_scale_inv", shape=None, fp4=False):
    """Returns a `produce` function that draws codes and scales, which transformers decodes."""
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
CONVENTIONS = {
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


@pytest.mark.parametrize("name", CONVENTIONS)
def test_fp8_conventions_decode_as_in_transformers(name, tmp_path):
    arguments, config, format = CONVENTIONS[name]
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
