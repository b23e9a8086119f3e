"""What a low-precision format is: an element type, a block shape and a kind of scale."""

import dataclasses
import reprlib
from typing import Literal

from jmoe.quant.elements import ELEMENTS
from jmoe.quant.scales import SCALE_KINDS
from jmoe.utils.checks import check_choice


@dataclasses.dataclass(frozen=True)
class Format:
    """A way to store a matrix as `code * scale`, with one scale for each block of codes.

    Attributes:
      element: The type of the codes: `"e4m3"` or `"e5m2"` for FP8, `"e2m1"` for FP4, `"int4"` or
        `"int8"`. With `"uint4"` or `"uint8"`, each block also has a zero point, and a value is
        `(code - zero point) * scale`. Those two need blocks of one row, and float32 scales.
      block: The extent of a block along the last two axes. `None` spans the whole axis. Blocks at
        the edges may be partial. No block spans a leading axis, such as that of the experts.
      scale: The kind of the scales. `"float32"` maps a block's largest magnitude to the largest
        code. `"ue8m0"` is a power of two, rounded up so that nothing clips. `"ue8m0_floor"` is the
        power of two of the OCP MX specification, which may clip. `"e4m3"` is an FP8 number that is
        multiplied by one float32 global scale for the whole matrix.

    Example:
      >>> jmoe.quant.Format("e4m3", (1, 32), "ue8m0") == jmoe.quant.MXFP8
      True
      >>> print(jmoe.quant.Format("int4", (1, 32)))
      int4 1x32
    """

    element: Literal["e4m3", "e5m2", "e2m1", "int4", "int8", "uint4", "uint8"]
    block: tuple[int | None, int | None]
    scale: Literal["float32", "ue8m0", "ue8m0_floor", "e4m3"] = "float32"

    def __post_init__(self) -> None:
        check_choice("element", self.element, ELEMENTS)
        check_choice("scale", self.scale, SCALE_KINDS)
        is_pair = isinstance(self.block, tuple | list) and len(self.block) == 2
        if not is_pair or not all(n is None or (type(n) is int and n > 0) for n in self.block):
            raise ValueError(
                f"block={reprlib.repr(self.block)} must be a pair (rows, columns) of positive "
                "integers, with None for a whole axis, such as (1, 128)"
            )
        object.__setattr__(self, "block", tuple(self.block))
        if has_zero_point(self) and (self.block[0] != 1 or self.scale != "float32"):
            raise ValueError(
                f"element={self.element!r} has zero points, so it cannot have block={self.block} "
                f"with scale={self.scale!r}; use float32 scales and blocks of one row, as (1, 128)"
            )

    def __str__(self) -> str:
        block = "x".join("all" if n is None else str(n) for n in self.block)
        return f"{self.element} {block}" + ("" if self.scale == "float32" else f" {self.scale}")


def has_zero_point(format: Format) -> bool:
    """Returns whether each block has a zero point, which is subtracted from its codes."""
    return ELEMENTS[format.element].has_zero_point


FP8_TENSOR = Format("e4m3", (None, None))
"""FP8 with one float32 scale for a whole matrix."""
FP8_CHANNEL = Format("e4m3", (1, None))
"""FP8 with a float32 scale for each row, which is an output channel or a token."""
FP8_TILE = Format("e4m3", (1, 128))
"""FP8 with a float32 scale for each 128 values of a row, as in DeepSeek-V3's activations."""
FP8_BLOCK = Format("e4m3", (128, 128))
"""FP8 with a float32 scale for each block of 128 x 128, as in DeepSeek-V3's weights."""
FP8_TILE_UE8M0 = Format("e4m3", (1, 128), "ue8m0")
"""`FP8_TILE` with scales that are powers of two."""
FP8_BLOCK_UE8M0 = Format("e4m3", (128, 128), "ue8m0")
"""`FP8_BLOCK` with scales that are powers of two."""
MXFP8 = Format("e4m3", (1, 32), "ue8m0")
"""FP8 with a power-of-two scale for each 32 values of a row."""
MXFP4 = Format("e2m1", (1, 32), "ue8m0")
"""FP4 with a power-of-two scale for each 32 values of a row."""
NVFP4 = Format("e2m1", (1, 16), "e4m3")
"""FP4 with an FP8 scale for each 16 values of a row, and a float32 global scale."""
INT4 = Format("int4", (1, 128))
"""Integers from -8 to 7 with a float32 scale for each 128 values of a row."""


def transposed(format: Format) -> Format:
    """Returns the format of the transposed matrix, whose block has its two extents swapped."""
    rows, columns = format.block
    return Format(format.element, (columns, rows), format.scale)


def is_per_tensor(format: Format) -> bool:
    """Returns whether one block spans a whole matrix."""
    return format.block == (None, None)


def has_global_scale(format: Format) -> bool:
    """Returns whether the blocks' scales are multiplied by one more scale, as in NVFP4."""
    return SCALE_KINDS[format.scale].relative


def takes_static_scale(format: Format) -> bool:
    """Returns whether the format has a float32 scale per matrix, which can be fixed in advance."""
    return has_global_scale(format) or (is_per_tensor(format) and format.scale == "float32")
