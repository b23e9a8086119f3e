"""How much each recipe would cost a layer in accuracy, on a batch."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.nn.layer import MoE
from jmoe.ops import moe
from jmoe.ops.calibration import Activations, expert_sets, observe
from jmoe.quant.elements import ELEMENTS
from jmoe.quant.formats import Format, has_global_scale, is_per_tensor
from jmoe.quant.operands import deferred, stored
from jmoe.quant.recipes import RECIPES, Recipe, RecipeLike, as_recipe
from jmoe.quant.rounding import divide_by_scales
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import ExpertWeights, change_recipe, dequantize_weights, matrices

# Rounding a scale to float32 can put a block's largest value this far past the largest code.
_SLACK = 1 + 2**-20


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeReport:
    """What one recipe does to a layer's output, with the routing unchanged.

    Attributes:
      relative_l2: The error of the whole output. A few large tokens can dominate it.
      median_token_error: The median over real tokens of each one's relative L2 error.
      clipped: The share of the rounded values, weights and activations together, that lie past
        their block's largest code.
      flushed: The share of them that are not zero and round to zero.
      weight_bytes: The size of the experts' matrices and scales after `MoE.quantize`.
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


def quantization_report(
    layer: MoE,
    x: jax.Array,
    *,
    recipes: Iterable[RecipeLike] = tuple(RECIPES),
    mask: jax.Array | None = None,
    token_ids: jax.Array | None = None,
) -> Mapping[str, RecipeReport]:
    """Compares each recipe's output with the unquantized one. The result prints as a table.

    The layer is not changed. It runs in evaluation mode, in float32 and on the `xla` backend, so
    that the error is the recipe's alone. A layer that holds codes is compared with their values.

    Args:
      layer: The layer.
      x, mask, token_ids: As in a call of the layer.
      recipes: Recipes or their names, by default all named ones. The result's keys are their `str`.
    """
    batch, config, own = (
        moe.Batch(x, mask, token_ids=token_ids),
        layer.config,
        layer._parameters(),
    )
    options = dataclasses.replace(layer._options(batch), backend="xla", dtype=np.dtype(np.float32))
    floats = [dequantize_weights(weights, jnp.float32) for weights in expert_sets(own)]

    def under(recipe: Recipe) -> moe.Parameters:
        experts, *shared = (change_recipe(w, options.recipe, recipe) for w in floats)
        return own._replace(experts=experts, shared=shared[0] if shared else None)

    def output(recipe: Recipe) -> np.ndarray:
        chosen = dataclasses.replace(options, recipe=recipe)
        y, _ = moe.run_layer(config, chosen, False, under(recipe), batch)
        return np.asarray(y, np.float64).reshape(-1, config.hidden_size)

    seen = jax.device_get(observe(config, options, under(Recipe()), batch))
    exact = output(Recipe())
    counted = np.linalg.norm(exact, axis=1) > 0
    if not counted.any():
        raise ValueError("no token gives a finite output other than zero; pass real tokens")
    sizes = np.linalg.norm(exact[counted], axis=1)

    report = _Report()
    for recipe in map(as_recipe, [recipes] if isinstance(recipes, str | Recipe) else recipes):
        errors = np.linalg.norm((output(recipe) - exact)[counted], axis=1)
        sets = jax.device_get(expert_sets(under(recipe)))
        with jax.set_mesh(None):
            clipped, flushed, total = sum(map(functools.partial(_count, recipe), sets, seen))  # type: ignore[misc]
            weight_bytes = sum(_bytes(recipe, weights) for weights in sets)
        report[str(recipe)] = RecipeReport(
            relative_l2=float(np.linalg.norm(errors) / np.linalg.norm(sizes)),
            median_token_error=float(np.median(errors / sizes)),
            clipped=float(clipped / max(total, 1)),
            flushed=float(flushed / max(total, 1)),
            weight_bytes=weight_bytes,
        )
    return report


def _bytes(recipe: Recipe, weights: ExpertWeights) -> int:
    shapes = [
        jax.eval_shape(stored, deferred(w, recipe.weights)) for w in matrices(weights).values()
    ]
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _count(recipe: Recipe, weights: ExpertWeights, seen: Activations) -> np.ndarray:
    """How many values clip, how many are flushed, and how many are rounded at all."""
    counts = np.zeros(3, np.int64)
    if recipe.weights is not None:
        for expert in (matrix for w in matrices(weights).values() for matrix in np.asarray(w)):
            counts += (*map(int, _losses(expert, recipe.weights, None, None)), expert.size)
    if recipe.activations is not None:
        first = np.where(np.any(seen.x != 0, axis=1), 0, 1)
        static = None if weights.input_scale is None else weights.input_scale.max(keepdims=True)
        counts += _count_rows(seen.x, first, 1, recipe.activations, static)
        num_experts = weights.up.shape[0]
        counts += _count_rows(
            seen.hidden, seen.experts, num_experts, recipe.activations, weights.hidden_scale
        )
    return counts


def _count_rows(
    x: jax.Array,
    groups: jax.Array | np.ndarray,
    count: int,
    format: Format,
    static: jax.Array | None,
) -> tuple[int, ...]:
    """The same for rows in groups that share a per-tensor scale. Group `count` is left out."""
    rows, groups = np.asarray(x)[groups < count], np.asarray(groups[groups < count])
    amax = None
    if is_per_tensor(format) and not has_global_scale(format):
        maxima = np.zeros(count, np.float32)
        np.maximum.at(maxima, groups, np.abs(rows).max(axis=1))
        amax = maxima[groups, None, None]
    scales = None if static is None else np.asarray(static)[groups]
    return (*map(int, _losses(rows[:, None], format, scales, amax)), rows.size)


@functools.partial(jax.jit, static_argnums=1)
@standard_promotion()
def _losses(
    x: jax.Array, format: Format, static: jax.Array | None, amax: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    element, ratios = ELEMENTS[format.element], divide_by_scales(x, format, static, amax).ratios
    clipped = (ratios > element.highest * _SLACK) | (ratios < element.lowest * _SLACK)
    return clipped.sum(), ((ratios != 0) & (element.round(ratios) == 0)).sum()
