"""Changing a layer's recipes, and storing the weights that go with them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jmoe.nn import layer_axes, metadata
from jmoe.nn.parts import read_weights, write_weights
from jmoe.parallel.expert_parallel import size_of
from jmoe.quant.recipes import Recipe, RecipeLike, as_recipe
from jmoe.sharding.specs import check_blocks
from jmoe.weights import ExpertWeights, change_recipe, quantize_weights

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE


def by_part(recipe: RecipeLike, shared_recipe: RecipeLike) -> tuple[Recipe, Recipe]:
    """Returns the recipes that the routed experts and the shared expert compute under."""
    return as_recipe(recipe), as_recipe(recipe if shared_recipe is None else shared_recipe)


def recipes_of(layer: MoE) -> tuple[Recipe, Recipe]:
    return by_part(layer.recipe, layer.shared_recipe)


def set_recipes(layer: MoE, recipe: RecipeLike, shared_recipe: RecipeLike) -> None:
    """Sets the two attributes. Flax compares attributes, so an unused one is left out."""
    routed, shared = by_part(recipe, shared_recipe)
    layer.recipe = None if recipe is None else routed
    if shared_recipe is not None:
        layer.shared_recipe = shared
    elif layer.shared_recipe is not None:
        del layer.shared_recipe


def check_blocks_fit(layer: MoE, routed: ExpertWeights, recipe: Recipe) -> None:
    """Requires that sharding the routed experts cuts through no block of the recipe."""
    if parallel := layer.parallel:
        shard_size = layer.config.intermediate_size // size_of(parallel, parallel.tensor_axis)
        check_blocks(parallel, routed, recipe, shard_size)


def under_recipes(
    layer: MoE, recipe: RecipeLike, shared_recipe: RecipeLike, *, quantize: bool
) -> list[ExpertWeights]:
    """Returns the weights to `store` with new recipes, and changes nothing.

    Every check happens in this first step, so that `apply_recipe` can change all layers or none.
    """
    new = by_part(recipe, shared_recipe)
    weights = list(map(change_recipe, map(read_weights, layer._parts()), recipes_of(layer), new))
    check_blocks_fit(layer, weights[0], new[0])
    if not quantize:
        return weights
    layer_axes.check_matrices_last(layer)
    routed, *shared = weights
    return [quantize_weights(routed, new[0])] + [
        quantize_weights(each, new[1]) if new[1].weights else each for each in shared
    ]


def store(
    layer: MoE, weights: list[ExpertWeights], recipes: tuple[RecipeLike, RecipeLike] | None = None
) -> None:
    """Stores new weights for each module of `_parts` and, if given, the two new recipes."""
    layer._drop_codes()
    if recipes is not None:
        set_recipes(layer, *recipes)
    for part, arrays in zip(layer._parts(), weights, strict=True):
        write_weights(part, arrays)
    metadata.annotate(layer)
