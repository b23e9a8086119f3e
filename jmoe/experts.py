"""Quantize, dispatch, experts and combine, with their one VJP.

The backward pass keeps the input as it was dispatched, the products of gate and up, and indices.
It needs no expert's output: a routing weight's gradient is the dot of the hidden activation with
the cotangent pulled back through down, and that product is needed anyway.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmoe.backends.layout import Layout, take_or_zero
from jmoe.backends.protocol import Epilogue, Factor
from jmoe.parallel.dispatch import Dispatcher
from jmoe.products import Products, primal_values
from jmoe.quant.operands import Stored, widen
from jmoe.tracing import first_order, standard_promotion
from jmoe.weights import ExpertWeights, matrices

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Mlp:
    """The static part of a call."""

    products: Products
    dispatcher: Dispatcher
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
    routed: jax.Array  # [T], before dispatch: the tokens that have an expert.
    route: Any
    layout: Layout
    x: Stored  # As it arrived on this rank.
    row_weights: jax.Array  # [M]
    products: Arrays  # Of gate and up, each [M, I].


def _input_names(weights: ExpertWeights) -> list[str]:
    return [name for name in matrices(weights) if name != "down"]


def _input_biases(weights: ExpertWeights) -> list[jax.Array | None]:
    return [getattr(weights, f"{name}_bias") for name in _input_names(weights)]


def hidden_rows(
    mlp: Mlp,
    x: jax.Array,
    expert_ids: jax.Array,
    slot_weights: jax.Array,
    weights: ExpertWeights,
    *,
    save: bool = False,
) -> tuple[jax.Array, Saved]:
    """The first half of the forward pass, up to the hidden activation `[M, I]`."""
    products, dtype = mlp.products, mlp.products.dtype
    routed = jnp.any(expert_ids >= 0, axis=1)
    with jax.named_scope("quantize"):
        sent = products.quantize_tokens(x, products.recipe.activations, routed, weights.input_scale)
    with jax.named_scope("dispatch"):
        route, ids, (arrived, slot_weights) = mlp.dispatcher.dispatch(
            expert_ids, (sent, slot_weights)
        )
        layout = products.layout(ids, weights.up.shape[0])
        row_weights = take_or_zero(slot_weights.reshape(-1), layout.slots)

    def activate(tiles: Arrays, weight: jax.Array, biases: list[Any]) -> tuple[jax.Array, Arrays]:
        # Rounded as they are saved, so that both passes see the same side of every clamp.
        rounded = [tile.astype(dtype) for tile in tiles]
        tiles = [tile.astype(jnp.float32) for tile in rounded]
        hidden = mlp.hidden(*mlp.preactivations(tiles, weight, biases))
        return hidden.astype(dtype), rounded if save else []

    with jax.named_scope("gate_up"):
        hidden, kept = products.backend.to_rows(
            arrived,
            [products.forward_weight(getattr(weights, name)) for name in _input_names(weights)],
            layout,
            Epilogue(activate, row_weights, _input_biases(weights)),
        )
    return hidden, Saved(weights, routed, route, layout, arrived, row_weights, kept)


def _output(mlp: Mlp, hidden: jax.Array, saved: Saved) -> jax.Array:
    products, weights = mlp.products, saved.weights

    def finish(tiles: Arrays, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        return mlp.weigh_output(tiles[0] if bias is None else tiles[0] + bias, weight)

    with jax.named_scope("down"):
        y = products.backend.to_tokens(
            _quantize_hidden(mlp, hidden, saved),
            products.forward_weight(weights.down),
            saved.layout,
            Epilogue(finish, saved.row_weights, weights.down_bias),
            products.dtype,
        )
    with jax.named_scope("combine"):
        return mlp.dispatcher.combine(saved.route, y, products.dtype).astype(products.dtype)


def _quantize_hidden(mlp: Mlp, hidden: jax.Array, saved: Saved) -> Stored:
    format = mlp.products.recipe.activations
    return mlp.products.quantize_rows(hidden, format, saved.layout, saved.weights.hidden_scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_experts(
    mlp: Mlp, x: jax.Array, expert_ids: jax.Array, slot_weights: jax.Array, weights: ExpertWeights
) -> jax.Array:
    """One rank's output `[T, H]`.

    Args:
      mlp: The static choices.
      x: `[T, H]` in the dtype of the computation, with T above zero.
      expert_ids: int32 `[T, k]` among all ranks' experts, or -1.
      slot_weights: float32 `[T, k]`.
      weights: This rank's experts.
    """
    return _output(mlp, *hidden_rows(mlp, x, expert_ids, slot_weights, weights))


@standard_promotion()
def _forward(mlp: Mlp, *arguments: Any) -> tuple[jax.Array, Saved]:
    *tokens, weights = primal_values(arguments)
    x, expert_ids, slot_weights = first_order(tokens)
    hidden, saved = hidden_rows(mlp, x, expert_ids, slot_weights, weights, save=True)
    return _output(mlp, hidden, saved), saved


class RowGradients(NamedTuple):
    """What the first product of the backward pass leaves for the others."""

    products: Arrays  # The cotangents of the gate and up products.
    preactivations: Arrays  # Those of their biases, where they differ from the above.
    weighted_hidden: jax.Array
    row_weights: jax.Array


def _row_gradients(mlp: Mlp, saved: Saved, dy: Stored) -> RowGradients:
    products, weights, dtype = mlp.products, saved.weights, mlp.products.dtype

    def differentiate(tiles: Arrays, per_row: Any, biases: list[Any]) -> RowGradients:
        (pulled_back,), (weight, kept, rounded_hidden) = tiles, per_row
        hidden, vjp = jax.vjp(mlp.hidden, *mlp.preactivations(kept, weight, biases))
        hidden = hidden if rounded_hidden is None else rounded_hidden
        d_products = d_biases = list(vjp(mlp.weigh_output(pulled_back, weight)))
        if mlp.weigh_inputs:
            d_weight = sum(d * p for d, p in zip(d_biases, kept, strict=True))
            d_products = [weight * d for d in d_biases]
        else:
            d_weight = hidden * pulled_back
        differ = mlp.weigh_inputs and any(bias is not None for bias in biases)
        return RowGradients(
            [d.astype(dtype) for d in d_products],
            [d.astype(dtype) for d in d_biases] if differ else [],
            mlp.weigh_output(hidden, weight).astype(dtype),
            jnp.sum(d_weight, axis=1),
        )

    per_row = saved.row_weights, saved.products, _straight_through_hidden(mlp, saved)
    return products.backend.backward.rows_gradient(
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


def _weight_gradients(mlp: Mlp, saved: Saved, dy: Stored, rows: RowGradients) -> ExpertWeights:
    products, weights, layout = mlp.products, saved.weights, saved.layout
    ones = jnp.ones_like(saved.row_weights)

    def bias_gradient(name: str, cotangent: Factor, row_weights: jax.Array) -> jax.Array | None:
        if (bias := getattr(weights, f"{name}_bias")) is None:
            return None
        column = Factor(row_weights[:, None], by_token=False, format=None)
        return products.backend.backward.weights_gradient(
            cotangent, column, layout, jnp.dtype(jnp.float32), bias.dtype
        )[..., 0]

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


@standard_promotion()
def _backward(mlp: Mlp, saved: Saved, cotangent: jax.Array) -> tuple[Any, ...]:
    products, weights, layout = mlp.products, saved.weights, saved.layout
    backend, dtype, format = products.backend.backward, products.dtype, products.recipe.gradients
    with jax.named_scope("dispatch"):
        sent = products.quantize_tokens(first_order(cotangent), format, saved.routed)
        dy = mlp.dispatcher.resend(saved.route, sent)

    with jax.named_scope("hidden_gradient"):
        rows = _row_gradients(mlp, saved, dy)
        d_row_weights = rows.row_weights
        if weights.down_bias is not None and not mlp.weigh_inputs:
            bias, first = weights.down_bias[..., None], Epilogue(lambda tiles, *_: tiles[0][:, 0])
            d_row_weights += backend.rows_gradient(dy, bias, layout, first, dtype)
    with jax.named_scope("input_gradient"):
        dx = backend.tokens_gradient(
            [products.quantize_rows(d, format, layout) for d in rows.products],
            [products.backward_weight(getattr(weights, name)) for name in _input_names(weights)],
            layout,
            dtype,
        )
    with jax.named_scope("weight_gradient"):
        d_weights = _weight_gradients(mlp, saved, dy, rows)

    with jax.named_scope("combine"):
        dx = mlp.dispatcher.combine(saved.route, dx, dtype).astype(dtype)
        d_slots = take_or_zero(d_row_weights, layout.rows)
        return dx, None, mlp.dispatcher.combine(saved.route, d_slots, jnp.float32), d_weights


run_experts.defvjp(_forward, _backward, symbolic_zeros=True)
