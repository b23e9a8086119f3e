"""Finds the block shapes that a checkpoint's scales may have. A block shares one scale.

The shapes of the tensors cannot settle this when a matrix ends in a partial block: 192 rows with
two scales could be blocks of 128 or of 96. So the blocks come from the quantization config.
"""

from typing import Any

from jmoe.interop.files.checkpoint import TensorSource
from jmoe.quant.blocks import Block
from jmoe.quant.formats import Format

_PER_TENSOR, _PER_CHANNEL, _SQUARE = (None, None), (1, None), (128, 128)
_MX, _NVFP4, _INT4_GROUP = (1, 32), (1, 16), (1, 128)
_MODELOPT_ALGORITHMS: dict[str, Block] = {
    "FP8": _PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _PER_CHANNEL,
    "FP8_PB_WO": _SQUARE,
    "MXFP8": _MX,
}


def allowed_blocks(tensors: TensorSource, element: str, scale_kind: str) -> list[Block]:
    """Returns the blocks that the model's config declares or, if it declares none, the usual ones.

    Args:
      tensors: The model.
      element: The type of the matrix's codes, as in `Format.element`.
      scale_kind: The type of its scales, as in `Format.scale`.
    """
    if element == "e2m1":
        return [_NVFP4 if scale_kind == "e4m3" else _MX]
    try:
        declared = _declared_blocks(tensors.quantization, 4 if element == "int4" else 8)
        declared = [Format("e4m3", block).block for block in declared]  # `Format` checks a block.
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"the quantization config of {tensors.source} does not state its blocks "
            f"({type(error).__name__}: {error}); restore the one that came with the weights"
        ) from None
    if element == "int4":
        return declared or [_INT4_GROUP, _PER_CHANNEL]
    if scale_kind == "ue8m0":
        return declared or [_MX, _SQUARE]
    return declared or [_PER_TENSOR, _PER_CHANNEL, _SQUARE]


def _declared_blocks(config: dict[str, Any], bits: int) -> list[Block]:
    """Returns the blocks, unchecked, that a quantization config gives to weights of `bits` bits."""
    config = config.get("quantization", config)  # ModelOpt's own file nests its config.
    # transformers and DeepSeek.
    found = [config["weight_block_size"]] if config.get("weight_block_size") else []
    # ModelOpt, for the whole model or layer by layer.
    for entry in (config, *(config.get("quantized_layers") or {}).values()):
        if bits == 8 and entry.get("quant_algo") in _MODELOPT_ALGORITHMS:
            found.append(_MODELOPT_ALGORITHMS[entry["quant_algo"]])
    # compressed-tensors.
    for group in (config.get("config_groups") or {}).values():
        if (weights := group.get("weights")) and weights["num_bits"] == bits:
            if weights.get("block_structure"):
                found.append(weights["block_structure"])
            elif (weights.get("group_size") or 0) > 0:
                found.append((1, weights["group_size"]))
            else:
                found.append(_PER_CHANNEL if weights.get("strategy") == "channel" else _PER_TENSOR)
    return found
