"""Both passes of one rank's experts, over the rows that have arrived there.

The backward pass keeps the input as it arrived, the products of gate and up, and indices.
It needs no expert's output: a routing weight's gradient is the dot of the hidden activation with
the cotangent pulled back through down, and that product is needed anyway.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.grouped.base import BiasAndWeight, Epilogue, Factor, Stage
from jmoe.backends.grouped.permute import Layout, take_or_zero
from jmoe.backends.grouped.quantizer import Products
from jmoe.pallas_kernels.api import RowSum
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import is_per_tensor
from jmoe.quant.operands import MaybeQuantized, widen
from jmoe.weights import ExpertWeights, matrices

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Mlp:
    """The static part of a call."""

    products: Products
    activation: Callable[..., jax.Array]
    weigh_inputs: bool

    def preactivations(self, products: Arrays, weight: jax.Array, biases: list[Any]) -> Arrays:
        """The activation's arguments, from float32 tiles of the gate and up products."""
        scaled = [weight * p for p in products] if self.weigh_inputs else products
        return [p if b is None else p + b for p, b in zip(scaled, biases, strict=True)]

    def hidden(self, *preactivations: jax.Array) -> jax.Array:
        """The activation, checked to be elementwise."""
        hidden = self.activation(*preactivations)
        if getattr(hidden, "shape", None) != preactivations[0].shape:
            raise ValueError(
                f"activation {self.activation!r} must be elementwise, and return one array in "
                "the shape of its arguments"
            )
        return hidden.astype(jnp.float32)

    def weigh_output(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """Applies the routing weight, unless the input has had it."""
        return x if self.weigh_inputs else weight * x


class Saved(NamedTuple):
    """What the backward pass reads."""

    weights: ExpertWeights
    owners: jax.Array | None  # The expert in each of this rank's slots, under a placement.
    layout: Layout
    x: MaybeQuantized  # As it arrived on this rank.
    row_weights: jax.Array  # [M]
    products: Arrays  # Of gate and up, each [M, I].


def _input_names(weights: ExpertWeights) -> list[str]:
    return [name for name in matrices(weights) if name != "down"]


def _input_biases(weights: ExpertWeights) -> list[jax.Array | None]:
    return [getattr(weights, f"{name}_bias") for name in _input_names(weights)]


def arrange(
    mlp: Mlp,
    x: MaybeQuantized,
    expert_ids: jax.Array,
    slot_weights: jax.Array,
    weights: ExpertWeights,
    owners: jax.Array | None = None,
    most_filled: int | None = None,
) -> Saved:
    """Sorts the slots `[T, k]` of this rank's experts into rows."""
    with jax.named_scope("sort"):
        layout = mlp.products.layout(expert_ids, weights.up.shape[0], most_filled)
        row_weights = take_or_zero(slot_weights.reshape(-1), layout.slots)
    return Saved(weights, owners, layout, x, row_weights, products=[])


def _gate_up(mlp: Mlp, saved: Saved, save: bool) -> Stage:
    """Its results are the hidden activation and, if they are saved, the products."""
    products, weights, dtype = mlp.products, saved.weights, mlp.products.dtype

    def activate(tiles: Arrays, weight: jax.Array, biases: list[Any]) -> tuple[jax.Array, Arrays]:
        # Rounded as they are saved, so that both passes see the same side of every clamp.
        rounded = [tile.astype(dtype) for tile in tiles]
        tiles = [tile.astype(jnp.float32) for tile in rounded]
        hidden = mlp.hidden(*mlp.preactivations(tiles, weight, biases))
        return hidden.astype(dtype), rounded if save else []

    format = products.recipe.activations
    is_by_row = format and not is_per_tensor(format) and weights.hidden_scale is None
    return Stage(
        [products.forward_weight(getattr(weights, name)) for name in _input_names(weights)],
        Epilogue(
            activate, saved.row_weights, _input_biases(weights), format if is_by_row else None
        ),
    )


def _down(mlp: Mlp, saved: Saved) -> Stage:
    finish = BiasAndWeight(weighs=not mlp.weigh_inputs)
    epilogue = Epilogue(finish, saved.row_weights, saved.weights.down_bias)
    return Stage([mlp.products.forward_weight(saved.weights.down)], epilogue)


@jax.named_scope("gate_up")
def hidden_rows(mlp: Mlp, saved: Saved, *, save: bool) -> tuple[MaybeQuantized, Saved]:
    """The hidden activation `[M, I]`."""
    weights, epilogue = _gate_up(mlp, saved, save)
    hidden, kept = mlp.products.backend.to_rows(saved.x, weights, saved.layout, epilogue)
    return hidden, saved._replace(products=kept)


def forward(mlp: Mlp, saved: Saved, *, save: bool) -> tuple[jax.Array, Saved]:
    """Each token's float32 sum over its experts here, `[T, H]`."""
    backend, dtype, layout = mlp.products.backend, mlp.products.dtype, saved.layout
    down = _down(mlp, saved)
    with jax.named_scope("mlp"):
        fused = backend.through(saved.x, _gate_up(mlp, saved, save), down, layout, dtype)
    if fused is not None:
        y, (_, kept) = fused
        return y, saved._replace(products=kept)
    hidden, saved = hidden_rows(mlp, saved, save=save)
    with jax.named_scope("down"):
        rows = _quantize_hidden(mlp, hidden, saved)
        return backend.to_tokens(rows, down.weights[0], layout, down.epilogue, dtype), saved


def _quantize_hidden(mlp: Mlp, hidden: MaybeQuantized, saved: Saved) -> MaybeQuantized:
    if isinstance(hidden, QuantizedArray):
        return hidden
    format = mlp.products.recipe.activations
    return mlp.products.quantize_rows(
        hidden, format, saved.layout, saved.weights.hidden_scale, saved.owners
    )


class RowGradients(NamedTuple):
    """What the first product of the backward pass leaves for the others."""

    products: Arrays  # The cotangents of the gate and up products.
    preactivations: Arrays  # Those of their biases, where they differ from the above.
    weighted_hidden: jax.Array
    row_weights: Any


def _row_gradients(mlp: Mlp, saved: Saved, dy: MaybeQuantized) -> RowGradients:
    products, weights, dtype = mlp.products, saved.weights, mlp.products.dtype

    def differentiate(tiles: Arrays, per_row: Any, biases: list[Any]) -> RowGradients:
        (pulled_back,), (weight, kept, rounded_hidden) = tiles, per_row
        hidden, vjp = jax.vjp(mlp.hidden, *mlp.preactivations(kept, weight, biases))
        hidden = hidden if rounded_hidden is None else rounded_hidden
        d_products = d_biases = list(vjp(mlp.weigh_output(pulled_back, weight)))
        if mlp.weigh_inputs:
            d_weight: Any = sum(d * p for d, p in zip(d_biases, kept, strict=True))
            d_products = [weight * d for d in d_biases]
        else:
            d_weight = hidden * pulled_back
        differ = mlp.weigh_inputs and any(bias is not None for bias in biases)
        return RowGradients(
            [d.astype(dtype) for d in d_products],
            [d.astype(dtype) for d in d_biases] if differ else [],
            mlp.weigh_output(hidden, weight).astype(dtype),
            RowSum(d_weight),
        )

    per_row = saved.row_weights, saved.products, _straight_through_hidden(mlp, saved)
    return products.backend.rows_gradient(
        dy,
        products.backward_weight(weights.down),
        saved.layout,
        Epilogue(differentiate, per_row, _input_biases(weights)),
        dtype,
    )


def _straight_through_hidden(mlp: Mlp, saved: Saved) -> jax.Array | None:
    """The hidden activation as down saw it, for a recipe that rounds it and no gradients."""
    recipe, dtype = mlp.products.recipe, mlp.products.dtype
    if recipe.activations is None or recipe.gradients is not None:
        return None
    biases = jax.tree.map(
        lambda bias: take_or_zero(bias, saved.layout.experts), _input_biases(saved.weights)
    )
    tiles = [p.astype(jnp.float32) for p in saved.products]
    hidden = mlp.hidden(*mlp.preactivations(tiles, saved.row_weights[:, None], biases))
    return widen(_quantize_hidden(mlp, hidden.astype(dtype), saved), dtype)


def _bias_products(dy: jax.Array, bias: jax.Array, layout: Layout) -> jax.Array:
    """Each row's dot of its token's cotangent with its expert's bias. As cheap as a router."""
    dots = jnp.matmul(
        dy, bias.astype(dy.dtype).T, precision="highest", preferred_element_type="float32"
    )
    return dots.at[layout.tokens, layout.experts].get(mode="fill", fill_value=0)


def _weight_gradients(
    mlp: Mlp, saved: Saved, dy: MaybeQuantized, rows: RowGradients
) -> ExpertWeights:
    products, weights, layout = mlp.products, saved.weights, saved.layout
    ones = jnp.ones_like(saved.row_weights)

    def bias_gradient(name: str, cotangent: Factor, row_weights: jax.Array) -> jax.Array | None:
        if (bias := getattr(weights, f"{name}_bias")) is None:
            return None
        return products.backend.bias_gradient(cotangent, row_weights, layout).astype(bias.dtype)

    gradients: dict[str, Any] = {
        "down": products.weight_gradient(
            weights.down, dy, rows.weighted_hidden, layout, cotangent_by_token=True
        ),
        "down_bias": bias_gradient(
            "down", Factor(dy, True, None), mlp.weigh_output(ones, saved.row_weights)
        ),
    }
    cotangents = rows.products, rows.preactivations or rows.products
    for name, d_product, d_bias in zip(_input_names(weights), *cotangents, strict=True):
        gradients[name] = products.weight_gradient(
            getattr(weights, name), d_product, saved.x, layout, cotangent_by_token=False
        )
        gradients[f"{name}_bias"] = bias_gradient(name, Factor(d_bias, False, None), ones)
    return ExpertWeights(**gradients)


def backward(
    mlp: Mlp, saved: Saved, dy: MaybeQuantized
) -> tuple[tuple[jax.Array, jax.Array], ExpertWeights]:
    """The float32 gradients of the tokens and their slots' weights, and those of the experts."""
    products, weights, layout = mlp.products, saved.weights, saved.layout
    backend, dtype, format = products.backend, products.dtype, products.recipe.gradients
    with jax.named_scope("hidden_gradient"):
        rows = _row_gradients(mlp, saved, dy)
        d_row_weights = rows.row_weights
        if weights.down_bias is not None and not mlp.weigh_inputs:
            d_row_weights += _bias_products(widen(dy, dtype), weights.down_bias, layout)
    with jax.named_scope("weight_gradient"):
        d_weights = _weight_gradients(mlp, saved, dy, rows)
    # In this order, the hidden activation is freed before the input's gradient needs room.
    d_products, d_weights = lax.optimization_barrier((rows.products, d_weights))
    with jax.named_scope("input_gradient"):
        dx = backend.tokens_gradient(
            [products.quantize_rows(d, format, layout, owners=saved.owners) for d in d_products],
            [products.backward_weight(getattr(weights, name)) for name in _input_names(weights)],
            layout,
            dtype,
        )
    return (dx, take_or_zero(d_row_weights, layout.rows)), d_weights
