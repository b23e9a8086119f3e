"""Applies a recipe to the operands of the GEMMs: what is rounded, and along which axis.

A block of scales must lie along the axis that a GEMM contracts. The two GEMMs of the backward pass
contract other axes than the forward GEMM, so a recipe that quantizes gradients rounds their
operands again, in transposed formats.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.base import AmaxAxes, ExpertsSpec
from jmoe.backends.grouped.base import BackwardGemm
from jmoe.backends.grouped.permute import Permutation, take, take_or
from jmoe.quant import formats
from jmoe.quant.array import QuantizedArray
from jmoe.quant.blocks import largest_magnitude
from jmoe.quant.formats import Format
from jmoe.quant.operands import MaybeQuantized
from jmoe.quant.recipes import Recipe
from jmoe.quant.rounding import encode_rows


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """Quantizes activations and their gradients. Quantized input is returned as it is.

    Attributes:
      axes: The mesh axes that a per-tensor scale spans.
    """

    axes: AmaxAxes

    def tokens(
        self,
        x: MaybeQuantized,
        format: Format | None,
        is_routed: jax.Array,
        static_scales: jax.Array | None = None,
    ) -> MaybeQuantized:
        """Quantizes tokens `[T, K]`. A per-tensor scale covers the routed tokens of all devices.

        Args:
          x: The tokens.
          format: The format, or `None` to leave them as floats.
          is_routed: `[T]`, whether each token has an expert.
          static_scales: `[E]`, calibrated scales. A token is quantized once for all its experts, so
            the largest on any device is used.
        """
        if format is None or isinstance(x, QuantizedArray):
            return x
        if static_scales is not None:
            static_scales = lax.pmax(static_scales.max(keepdims=True), self.axes.all)
        return _quantize(x, format, jnp.where(is_routed, 0, 1), 1, static_scales, self.axes.all)

    def rows(
        self,
        x: MaybeQuantized,
        format: Format | None,
        perm: Permutation,
        static_scales: jax.Array | None = None,
        slot_experts: jax.Array | None = None,
    ) -> MaybeQuantized:
        """Quantizes rows `[M, K]`. A per-tensor scale covers one expert's rows on all its replicas.

        Args:
          x: The rows.
          format: The format, or `None` to leave them as floats.
          perm: Gives each row's expert.
          static_scales: `[E]`, each expert's calibrated scale.
          slot_experts: `[E]`, the expert in each of this rank's slots, under a placement.
        """
        if format is None or isinstance(x, QuantizedArray):
            return x
        if slot_experts is not None and static_scales is None:
            experts = take_or(slot_experts, perm.experts, self.axes.num_slots)
            return _quantize(x, format, experts, self.axes.num_slots, None, self.axes.all)
        return _quantize(
            x, format, perm.experts, perm.num_experts, static_scales, self.axes.replicas
        )


def _quantize(
    x: jax.Array,
    format: Format,
    groups: jax.Array,
    num_groups: int,
    static_scales: jax.Array | None,
    axes: tuple[str, ...],
) -> QuantizedArray:
    """Quantizes each row of `x`. Rows with the same entry in `groups` share a per-tensor scale.

    A row whose group is `num_groups` counts towards no scale.
    """
    if static_scales is not None:
        return encode_rows(x, format, static=take(static_scales.astype(jnp.float32), groups))
    if not formats.is_per_tensor(format):
        return encode_rows(x, format)
    # A row that is not finite stays out of the shared scale, and gets a NaN scale of its own.
    amax = largest_magnitude(x, 1)
    finite = jnp.isfinite(amax)
    shared = jnp.zeros(num_groups, jnp.float32)
    shared = lax.pmax(shared.at[groups].max(jnp.where(finite, amax, 0), mode="drop"), axes)
    return encode_rows(x, format, amax=jnp.where(finite, take(shared, groups), jnp.nan))


def dgrad_weight_format(recipe: Recipe) -> Format | None:
    """Returns the format that a dgrad GEMM rounds float weights `[E, N, K]` to.

    If the recipe does not quantize gradients, dgrad reads the weights as the forward pass did.
    """
    return _for_backward(recipe, recipe.weights) or recipe.weights


def dgrad_formats(
    spec: ExpertsSpec, gemm: BackwardGemm
) -> tuple[Format | None, list[Format | None]]:
    """Returns the formats of a dgrad GEMM's cotangent and of its weights `[E, N, K]`."""
    *inputs, down = (stored or dgrad_weight_format(spec.recipe) for stored in spec.stored_formats)
    # `grouped_matmul` has one matrix, and passes it to `dgrad_combine`.
    return spec.recipe.gradients, inputs if gemm == "dgrad_combine" and inputs else [down]


def wgrad_formats(recipe: Recipe) -> tuple[Format | None, Format | None]:
    """Returns the formats that `wgrad` rounds the cotangent and the activation to."""
    return _for_backward(recipe, recipe.gradients), _for_backward(recipe, recipe.activations)


def _for_backward(recipe: Recipe, format: Format | None) -> Format | None:
    """Transposes a format's blocks, or returns `None` if the backward pass is not quantized."""
    return formats.transposed(format) if format and recipe.gradients else None
