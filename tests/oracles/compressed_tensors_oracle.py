"""Quantizes and decodes matrices with the compressed-tensors library, for comparison with jmoe."""

import pytest
from torch_helpers import torch

from jmoe import quant

ct = pytest.importorskip("compressed_tensors")


def ct_decode(parts, scheme, format):
    """Decodes a matrix's tensors in float32. The library's own shortcuts round to bfloat16."""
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


# From a recipe's name to the library's preset, its name for the format, and jmoe's format.
PRESETS = {
    "fp8_tensor": ("FP8", "float-quantized", quant.FP8_TENSOR),
    "fp8_channel": ("FP8_DYNAMIC", "float-quantized", quant.FP8_CHANNEL),
    "fp8_block": ("FP8_BLOCK", "float-quantized", quant.FP8_BLOCK),
    "mxfp8": ("MXFP8", "mxfp8-quantized", quant.MXFP8),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", quant.MXFP4),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", quant.NVFP4),
    "w4a16": ("W4A16", "pack-quantized", quant.INT4),
}
# The library divides by NVFP4's global scale, where jmoe multiplies by the reciprocal.
RTOL = {"nvfp4": 2.4e-7}


def ct_produce(name, w):
    """Quantizes `w` in one of the `PRESETS`, and returns its tensors and their decoded value."""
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
        scale = scale.bfloat16()  # The library stores scales in the model's dtype.
    parts["weight_scale"] = scale.reshape(1) if name == "fp8_tensor" else scale
    parts = ct_compressor(ct_format).compress(parts, scheme)
    return parts, ct_decode(parts, scheme, ct_format)
