"""The tensors and the config that each target expects for each quantized format.

A target is the program that will load an export. A pair of a target and a format is listed only if
it is known to load.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.quant.array import QuantizedArray

# The tensors of one quantized matrix, by what each adds to the float matrix's name.
TensorsBySuffix = dict[str, jax.Array | np.ndarray]


@dataclasses.dataclass(frozen=True)
class ExportScheme:
    """How one target expects one format to be stored.

    Attributes:
      tensors: Turns a quantized matrix into the tensors to store.
      config: The `quantization_config` for config.json, without its list of exclusions.
      exclusion_keys: The keys of that config under which to list the modules that stay floats.
      label: If set, the target reads no such config. It reads `quant_model_description.json`,
        which gives this label to each quantized tensor.
      column_multiple: A number that must divide a matrix's columns, if the block is not enough.
      partial_rows: Whether a matrix outside the experts may end in a partial block of rows.
      is_stacked: Whether all experts of a layer stay in one tensor, as in gpt-oss.
      scales_like_weights: Whether the scales are stored in the dtype of the model's floats.
    """

    tensors: Callable[[QuantizedArray], TensorsBySuffix]
    config: dict[str, Any]
    exclusion_keys: tuple[str, ...] = ("modules_to_not_convert", "ignored_layers")
    label: str | None = None
    column_multiple: int = 1
    partial_rows: bool = False
    is_stacked: bool = False
    scales_like_weights: bool = False


def _scale_inv(q: QuantizedArray) -> TensorsBySuffix:
    return {"": q.values, "_scale_inv": q.scales}


def _float_scale_inv(q: QuantizedArray) -> TensorsBySuffix:
    # The float32 scales are built from bits, since XLA would flush the subnormal 2**-127.
    byte = q.scales.astype(jnp.int32)
    bits = jnp.where((byte == 0) | (byte == 255), 1 << 22, 0) | byte << 23
    return {"": q.values, "_scale_inv": jax.lax.bitcast_convert_type(bits, jnp.float32)}


def _scale(q: QuantizedArray) -> TensorsBySuffix:
    return {"": q.values, "_scale": q.scales}


def _scalar_scale(q: QuantizedArray) -> TensorsBySuffix:
    return {"": q.values, "_scale": q.scales.reshape(1)}


def _packed(q: QuantizedArray) -> TensorsBySuffix:
    tensors: TensorsBySuffix = {"_packed": q.values, "_scale": q.scales}
    if q.global_scale is not None:
        tensors["_global_scale"] = 1 / q.global_scale.reshape(1)
    return tensors


def _packed_int32(q: QuantizedArray) -> TensorsBySuffix:
    shape = np.array(q.shape, np.int64)
    return {"_packed": q.values.view(jnp.int32), "_scale": q.scales, "_shape": shape}


def _gpt_oss_blocks(q: QuantizedArray) -> TensorsBySuffix:
    return {"_blocks": q.values.reshape(*q.scales.shape, -1), "_scales": q.scales}


def _compressed_tensors(
    tensors: Callable[[QuantizedArray], TensorsBySuffix],
    format: str,
    weights: dict[str, Any],
    activations: dict[str, Any] | None = None,
) -> ExportScheme:
    """Returns a scheme of the compressed-tensors library.

    Args:
      tensors: As in `ExportScheme`.
      format: The library's name for the way the codes are stored.
      weights, activations: The library's quantization arguments, where they differ from symmetric
        FP8. Without `activations`, only the weights are quantized.
    """
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "format": format,
        "weights": common | {"dynamic": False} | weights,
        "input_activations": activations and common | {"dynamic": True} | activations,
    }
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return ExportScheme(
        tensors, config | {"format": format, "config_groups": {"group_0": group}}, ("ignore",)
    )


_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
_BLOCK = _FP8 | {"weight_block_size": [128, 128]}
_MXFP8 = _FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}
_TRANSFORMERS = {
    "fp8_block": ExportScheme(_scale_inv, _BLOCK),
    "fp8_block_ue8m0": ExportScheme(_float_scale_inv, _BLOCK | {"scale_fmt": "ue8m0"}),
    "mxfp8": ExportScheme(_scale_inv, _MXFP8),
}
_SGLANG = _TRANSFORMERS | {
    name: dataclasses.replace(_TRANSFORMERS[name], partial_rows=True)
    for name in ("fp8_block", "fp8_block_ue8m0")
}
_GROUP, _FLOAT = {"strategy": "group", "group_size": 128}, "float-quantized"
_MX = _GROUP | {"group_size": 32, "scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"}
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_INT4, _TOKEN = _GROUP | {"num_bits": 4, "type": "int"}, {"strategy": "token"}
_COMPRESSED_TENSORS = {
    "fp8_block": _compressed_tensors(
        _scale, _FLOAT, {"strategy": "block", "block_structure": [128, 128]}, _GROUP
    ),
    "fp8_channel": _compressed_tensors(_scale, _FLOAT, {"strategy": "channel"}, _TOKEN),
    "fp8_tensor": _compressed_tensors(
        _scalar_scale, _FLOAT, {"strategy": "tensor"}, {"strategy": "tensor"}
    ),
    "mxfp8": _compressed_tensors(_scale, "mxfp8-quantized", _MX, _MX),
    "mxfp4": _compressed_tensors(_packed, "mxfp4-pack-quantized", _MX | {"num_bits": 4}),
    "nvfp4": _compressed_tensors(_packed, "nvfp4-pack-quantized", _NV | {"num_bits": 4}),
    # The library decodes INT4 to the dtype of the scales, which must then be the model's.
    "w4a16": dataclasses.replace(
        _compressed_tensors(_packed_int32, "pack-quantized", _INT4), scales_like_weights=True
    ),
}
_VLLM = {"mxfp8": ExportScheme(_scale, _MXFP8), "fp8_tensor": ExportScheme(_scalar_scale, _FP8)}
_GPT_OSS = ExportScheme(
    _gpt_oss_blocks, {"quant_method": "mxfp4"}, ("modules_to_not_convert",), is_stacked=True
)

# By target, and then by the name of the recipe.
TARGETS: dict[str, dict[str, ExportScheme]] = {
    "transformers": _TRANSFORMERS,
    "vllm": _COMPRESSED_TENSORS | _SGLANG | _VLLM,
    "sglang": _SGLANG,
    "vllm-ascend": {"mxfp8": ExportScheme(_scale, {}, label="W8A8_MXFP8", column_multiple=64)},
    "compressed-tensors": _COMPRESSED_TENSORS,
}
GPT_OSS_TARGETS = {target: {"mxfp4": _GPT_OSS} for target in ("transformers", "vllm", "sglang")}
