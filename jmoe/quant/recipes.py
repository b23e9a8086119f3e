"""Recipes, which say what format each operand of the experts' GEMMs is quantized to."""

import dataclasses

from jmoe.quant import formats
from jmoe.quant.array import check_format
from jmoe.quant.elements import FP8_ELEMENTS
from jmoe.quant.formats import Format
from jmoe.utils.checks import check_choice
from jmoe.utils.display import brief_repr


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The formats of the experts' weights, activations and gradients.

    A part whose format is `None` is not quantized. Wherever jmoe takes a recipe, it also takes the
    name of a built-in one, such as `"fp8_block"`.

    With a format for `gradients`, both GEMMs of the backward pass are quantized too, each operand
    with its blocks along that GEMM's contraction axis. Without one, the backward pass is the
    straight-through estimator: unquantized GEMMs of the operands that the forward pass rounded.

    Attributes:
      weights: The format of each expert's matrices.
      activations: The format of the input and of the hidden activation. Its blocks must lie within
        one token, or span the whole tensor, and have no zero points.
      gradients: The format of the cotangents, under the same rule. If it is set, every format of
        the recipe must have FP8 codes and no global scale.

    Example:
      >>> from jmoe import quant
      >>> print(quant.Recipe(quant.FP8_BLOCK, quant.FP8_TILE, quant.FP8_TILE))
      fp8_block
      >>> print(quant.Recipe(weights=quant.Format("int4", (1, 32))))
      weights int4 1x32
    """

    weights: Format | None = None
    activations: Format | None = None
    gradients: Format | None = None

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        for name, format in formats_of(self).items():
            check_format(format, name)
            if name != "weights" and format.block[0] != 1 and not formats.is_per_tensor(format):
                raise ValueError(
                    f"{name}='{format}' has blocks that span several tokens; use blocks of one "
                    "row, such as FP8_TILE, or FP8_TENSOR"
                )
            if name != "weights" and formats.has_zero_point(format):
                raise ValueError(
                    f"{name}='{format}' has zero points, which only weights may have; "
                    "use a signed element, such as 'int8'"
                )
            is_fp8 = format.element in FP8_ELEMENTS and not formats.has_global_scale(format)
            if self.gradients is not None and not is_fp8:
                raise ValueError(
                    f"{name}='{format}' cannot take part in a quantized backward pass, which needs "
                    "FP8 codes and no global scale; leave gradients=None to train through it"
                )

    def __str__(self) -> str:
        for name, recipe in RECIPES.items():
            if recipe == self:
                return name
        parts = [f"{name} {format}" for name, format in formats_of(self).items()]
        return ", ".join(parts) or "unquantized"


def formats_of(recipe: Recipe) -> dict[str, Format]:
    """Returns the formats that a recipe sets, by the name of their field."""
    names = ("weights", "activations", "gradients")
    return {name: format for name in names if (format := getattr(recipe, name)) is not None}


RECIPES = {
    "fp8_block": Recipe(formats.FP8_BLOCK, formats.FP8_TILE, formats.FP8_TILE),
    "fp8_block_ue8m0": Recipe(
        formats.FP8_BLOCK_UE8M0, formats.FP8_TILE_UE8M0, formats.FP8_TILE_UE8M0
    ),
    # One scale for all tokens' gradients needs the range of e5m2.
    "fp8_tensor": Recipe(formats.FP8_TENSOR, formats.FP8_TENSOR, Format("e5m2", (None, None))),
    "fp8_channel": Recipe(formats.FP8_CHANNEL, formats.FP8_CHANNEL, formats.FP8_CHANNEL),
    "mxfp8": Recipe(formats.MXFP8, formats.MXFP8, formats.MXFP8),
    "mxfp4": Recipe(formats.MXFP4),
    "nvfp4": Recipe(formats.NVFP4, formats.NVFP4),
    "w4a8": Recipe(formats.INT4, formats.FP8_CHANNEL),
    "w4a16": Recipe(formats.INT4),
}

RecipeLike = Recipe | str | None


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Returns the `Recipe` for a recipe, a name, or `None`, which quantizes nothing."""
    if recipe is None:
        return Recipe()
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Format):
        raise TypeError(
            f"recipe='{recipe}' is a Format; for weight-only use, pass Recipe(weights=that format)"
        )
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]
