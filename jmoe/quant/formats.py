"""What a low-precision format is: an element type, a block shape and a kind of scale."""

import dataclasses
from typing import Literal

from jmoe.quant.elements import ELEMENTS
from jmoe.quant.scales import SCALE_KINDS
from jmoe.utils.checks import check_choice


@dataclasses.dataclass(frozen=True)
class Format:
    """A way to store a matrix as `code * scale`, with one scale for each block.

    Attributes:
      element: The type of the codes: `"e4m3"`, `"e5m2"`, `"e2m1"` or `"int4"`.
      block: The extent of a block along the last two axes. `None` spans the whole axis. Blocks at
        the edges may be partial, and none spans a leading axis, such as that of the experts.
      scale: `"float32"`; `"ue8m0"`, a power of two rounded up so that nothing clips;
        `"ue8m0_floor"`, the power of two of the OCP MX specification, which clips; or `"e4m3"`,
        an FP8 number under one float32 global scale for each matrix.
    """

    element: Literal["e4m3", "e5m2", "e2m1", "int4"]
    block: tuple[int | None, int | None]
    scale: Literal["float32", "ue8m0", "ue8m0_floor", "e4m3"] = "float32"

    def __post_init__(self) -> None:
        check_choice("element", self.element, ELEMENTS)
        check_choice("scale", self.scale, SCALE_KINDS)
        is_pair = isinstance(self.block, tuple | list) and len(self.block) == 2
        if not is_pair or not all(n is None or (type(n) is int and n > 0) for n in self.block):
            raise ValueError(
                f"block={self.block!r} must be a pair (rows, columns) of positive integers, "
                "with None for a whole axis, such as (1, 128)"
            )
        object.__setattr__(self, "block", tuple(self.block))

    def __str__(self) -> str:
        block = "x".join("all" if n is None else str(n) for n in self.block)
        return f"{self.element} {block}" + ("" if self.scale == "float32" else f" {self.scale}")


FP8_TENSOR = Format("e4m3", (None, None))
FP8_CHANNEL = Format("e4m3", (1, None))
FP8_TILE = Format("e4m3", (1, 128))
FP8_BLOCK = Format("e4m3", (128, 128))
FP8_TILE_UE8M0 = Format("e4m3", (1, 128), "ue8m0")
FP8_BLOCK_UE8M0 = Format("e4m3", (128, 128), "ue8m0")
MXFP8 = Format("e4m3", (1, 32), "ue8m0")
MXFP4 = Format("e2m1", (1, 32), "ue8m0")
NVFP4 = Format("e2m1", (1, 16), "e4m3")
INT4 = Format("int4", (1, 128))


def transposed(format: Format) -> Format:
    """The format whose blocks run along the other axis."""
    rows, columns = format.block
    return Format(format.element, (columns, rows), format.scale)


def is_per_tensor(format: Format) -> bool:
    """Whether one block spans a whole matrix."""
    return format.block == (None, None)


def has_global_scale(format: Format) -> bool:
    """Whether the blocks' scales are relative to one more scale for the whole matrix."""
    return SCALE_KINDS[format.scale].relative


def takes_static_scale(format: Format) -> bool:
    """Whether the format has one float32 scale per matrix, which can be fixed in advance."""
    return has_global_scale(format) or (is_per_tensor(format) and format.scale == "float32")
