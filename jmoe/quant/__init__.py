"""Low-precision formats, the array type that holds them, and recipes that combine them.

A format stores a matrix as small codes, with one scale for each block: `value = code * scale`. A
recipe gives a format to the experts' weights, activations and gradients.

- `formats.py`: `Format`, which is an element type, a block shape and a kind of scale.
- `elements.py`: the element types, and how their codes are rounded and packed.
- `blocks.py`: splitting an array into blocks.
- `scales.py`: the kinds of scale.
- `rounding.py`: `quantize`, from floats to codes and scales.
- `array.py`: `QuantizedArray`, which holds codes and scales and turns them back into floats.
- `fused.py`: the matrices that engines fuse, and the scale that they share.
- `grid.py`: rounding under the scales that a checkpoint already has.
- `recipes.py`: `Recipe` and the named recipes.
- `operands.py`: the forms in which a GEMM receives its operands.
"""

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
