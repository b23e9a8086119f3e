"""Low-precision formats, the array type that holds them, and recipes that combine them."""

from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import (
    FP8_BLOCK,
    FP8_BLOCK_UE8M0,
    FP8_CHANNEL,
    FP8_TENSOR,
    FP8_TILE,
    FP8_TILE_UE8M0,
    INT4,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
)
from jmoe.quant.recipes import Recipe
from jmoe.quant.rounding import quantize

__all__ = [
    "FP8_BLOCK",
    "FP8_BLOCK_UE8M0",
    "FP8_CHANNEL",
    "FP8_TENSOR",
    "FP8_TILE",
    "FP8_TILE_UE8M0",
    "INT4",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "Format",
    "QuantizedArray",
    "Recipe",
    "quantize",
]
