"""Measuring how much accuracy each recipe would cost a layer, on a batch of tokens."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.nn.layer import MoE
from jmoe.ops import moe
from jmoe.ops.calibration import Activations, expert_sets, observe, recipes_of
from jmoe.ops.parameters import Parameters
from jmoe.ops.plan import Options
from jmoe.quant.array import spread_zero_points
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.formats import Format, has_global_scale, is_per_tensor
from jmoe.quant.fused import fused_scale
from jmoe.quant.operands import materialize, quantize_lazily
from jmoe.quant.recipes import RECIPES, Recipe, RecipeLike, as_recipe
from jmoe.quant.rounding import divide_by_scales
from jmoe.utils.debugging import as_one_operation
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import ExpertWeights, change_recipe, dequantize_weights, fused_matrices, matrices

# Rounding a scale to float32 can put a block's largest value this far past the largest code.
_SLACK = 1 + 2**-20


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeReport:
    """What one recipe does to a layer's output, with the routing unchanged.

    `quantization_report` returns one of these for each recipe.

    Attributes:
      relative_l2: The relative L2 error of the whole output. A few large tokens can dominate it.
      median_token_error: The median, over the real tokens, of each token's relative L2 error.
      clipped: The share of the quantized values, weights and activations together, that lie past
        the largest code of their block.
      flushed: The share of the quantized values that are not zero and round to zero.
      weight_bytes: The size of the experts' matrices and scales after `MoE.quantize`.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer, x = jmoe.MoE(config, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
      >>> row = jmoe.quantization_report(layer, x, recipes=["w4a16"])["w4a16"]
      >>> row.weight_bytes, row.relative_l2 < 0.5
      (1280, True)
    """

    relative_l2: float
    median_token_error: float
    clipped: float
    flushed: float
    weight_bytes: int


class _Report(dict[str, RecipeReport]):
    """A dict that prints as a table."""

    def __repr__(self) -> str:
        width = max(map(len, ["recipe", *self]))
        header = "relative L2  median token  clipped  flushed  weight bytes"
        return "\n".join(
            [f"{'recipe':<{width}}  {header}"]
            + [
                f"{name:<{width}}  {e.relative_l2:>11.2%}  {e.median_token_error:>12.2%}  "
                f"{e.clipped:>7.2%}  {e.flushed:>7.2%}  {e.weight_bytes:>12,}"
                for name, e in self.items()
            ]
        )


@jax.transfer_guard("allow")
def quantization_report(
    layer: MoE,
    x: jax.Array,
    *,
    recipes: Iterable[RecipeLike] = tuple(RECIPES),
    mask: jax.Array | None = None,
    token_ids: jax.Array | None = None,
) -> Mapping[str, RecipeReport]:
    """Compares a layer's output under each of some recipes with its unquantized output.

    The layer is not changed. It runs in evaluation mode, in float32 and on the `xla` backend, so
    that the error is the recipe's alone. If the layer is already quantized, its dequantized weights
    count as the exact ones. A shared expert that has a recipe of its own keeps it in every row.

    Args:
      layer: The layer.
      x: Tokens `[..., H]`. The error depends on them, so use the layer's input from real data.
      recipes: Recipes or their names. The default is all named recipes.
      mask, token_ids: As in a call of the layer.

    Returns:
      A mapping from `str(recipe)` to a `RecipeReport`, which prints as a table.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer, x = jmoe.MoE(config, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
      >>> print(jmoe.quantization_report(layer, x, recipes=["w4a16"]))
      recipe  relative L2  median token  clipped  flushed  weight bytes
      w4a16   ...
    """
    config, parameters = layer.config, layer._parameters()
    batch = moe.Batch(x, mask, token_ids=token_ids)
    options = dataclasses.replace(
        layer._options(batch), backend="xla", dtype=np.dtype(np.float32), higher_order=False
    )
    floats = [dequantize_weights(weights, jnp.float32) for weights in expert_sets(parameters)]

    def parameters_for(chosen: Options) -> Parameters:
        old, new = recipes_of(options, parameters), recipes_of(chosen, parameters)
        experts, *shared = map(change_recipe, floats, old, new)
        return parameters._replace(experts=experts, shared=shared[0] if shared else None)

    def output(chosen: Options) -> np.ndarray:
        y, _ = moe.run_layer(config, chosen, False, parameters_for(chosen), batch)
        return np.asarray(y, np.float64).reshape(-1, config.hidden_size)

    unquantized = dataclasses.replace(options, recipe=Recipe(), shared_recipe=None)
    activations = jax.device_get(observe(config, options, parameters_for(unquantized), batch))
    exact = output(unquantized)
    counted = np.linalg.norm(exact, axis=1) > 0
    if not counted.any():
        raise ValueError("no token gives a finite output other than zero; pass real tokens")
    sizes = np.linalg.norm(exact[counted], axis=1)

    report = _Report()
    for recipe in map(as_recipe, [recipes] if isinstance(recipes, str | Recipe) else recipes):
        chosen = dataclasses.replace(options, recipe=recipe)
        errors = np.linalg.norm((output(chosen) - exact)[counted], axis=1)
        sets = jax.device_get(expert_sets(parameters_for(chosen)))
        by_set = recipes_of(chosen, parameters)
        with jax.set_mesh(None):
            counts = list(map(_count_losses, by_set, sets, activations))
            clipped, flushed, total = np.sum(counts, axis=0)
            weight_bytes = sum(map(_quantized_bytes, by_set, sets))
        report[str(recipe)] = RecipeReport(
            relative_l2=float(np.linalg.norm(errors) / np.linalg.norm(sizes)),
            median_token_error=float(np.median(errors / sizes)),
            clipped=float(clipped / max(total, 1)),
            flushed=float(flushed / max(total, 1)),
            weight_bytes=weight_bytes,
        )
    return report


def _quantized_bytes(recipe: Recipe, weights: ExpertWeights) -> int:
    """Returns the size that the matrices would have in the recipe's format, scales included."""
    shapes = [
        jax.eval_shape(materialize, quantize_lazily(w, recipe.weights))
        for w in matrices(weights).values()
    ]
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _count_losses(recipe: Recipe, weights: ExpertWeights, activations: Activations) -> np.ndarray:
    """Counts the clipped, the flushed and all quantized values of one set of experts, as `[3]`."""
    counts = np.zeros(3, np.int64)
    if recipe.weights is not None:
        for fused in fused_matrices(weights):
            for expert in zip(*map(np.asarray, fused.values()), strict=True):
                scale = _fused_scale(expert, recipe.weights)
                for matrix in expert:
                    clipped, flushed = _clipped_and_flushed(matrix, recipe.weights, *scale)
                    counts += (int(clipped), int(flushed), matrix.size)
    if recipe.activations is not None:
        # The tokens form one group, 0. Those without an expert are zeros, and are left out as 1.
        groups = np.where(np.any(activations.x != 0, axis=1), 0, 1)
        static = None if weights.input_scale is None else weights.input_scale.max(keepdims=True)
        counts += _count_row_losses(activations.x, groups, 1, recipe.activations, static)
        num_experts = weights.up.shape[0]
        counts += _count_row_losses(
            activations.hidden,
            activations.experts,
            num_experts,
            recipe.activations,
            weights.hidden_scale,
        )
    return counts


def _count_row_losses(
    x: jax.Array,
    groups: jax.Array | np.ndarray,
    num_groups: int,
    format: Format,
    static: jax.Array | None,
) -> tuple[int, int, int]:
    """Counts the clipped, the flushed and all quantized values of activations.

    Args:
      x: The activations, `[M, K]`.
      groups: `[M]`, the group of each row. The rows of a group share a per-tensor scale, and rows
        with the group `num_groups` are left out.
      num_groups: The number of groups.
      format: The format of the activations.
      static: `[num_groups]`, each group's static scale, if the layer is calibrated.
    """
    rows, groups = np.asarray(x)[groups < num_groups], np.asarray(groups[groups < num_groups])
    amax = None
    if is_per_tensor(format) and not has_global_scale(format):
        maxima = np.zeros(num_groups, np.float32)
        np.maximum.at(maxima, groups, np.abs(rows).max(axis=1))
        amax = maxima[groups, None, None]
    scales = None if static is None else np.asarray(static)[groups]
    clipped, flushed = _clipped_and_flushed(rows[:, None], format, scales, amax)
    return int(clipped), int(flushed), rows.size


_fused_scale = jax.jit(standard_promotion()(fused_scale), static_argnums=1)


@as_one_operation(1)
@functools.partial(jax.jit, static_argnums=1)
@standard_promotion()
def _clipped_and_flushed(
    x: jax.Array, format: Format, static: jax.Array | None, amax: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Counts the values that clip and that round to zero. It takes what `divide_by_scales` does."""
    element, scaled = ELEMENTS[format.element], divide_by_scales(x, format, static, amax)
    ratios, zero_points = scaled.ratios, spread_zero_points(scaled.zero_points)
    zero = 0 if zero_points is None else zero_points
    lowest, highest = element.lowest - zero, element.highest - zero
    clipped = (ratios > highest * _SLACK) | (ratios < lowest * _SLACK)
    return clipped.sum(), ((ratios != 0) & (scaled.centered_codes(format) == 0)).sum()
