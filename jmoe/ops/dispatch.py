"""Quantize, dispatch, experts and combine on one device, with their one VJP.

The first round keeps its residuals. Further rounds run in a loop whose length depends on the
routing, so the backward pass runs that loop again and recomputes theirs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.grouped import mlp as experts
from jmoe.backends.grouped.mlp import Mlp, Saved
from jmoe.backends.grouped.quantizer import primal_values
from jmoe.parallel.dispatch.rounds import (
    Round,
    count_waiting,
    dispatch_and_combine,
    further_rounds,
    local_ids,
    next_round,
)
from jmoe.parallel.protocol import Dispatcher
from jmoe.parallel.schedule import DispatchSchedule
from jmoe.quant.array import QuantizedArray
from jmoe.quant.formats import Format
from jmoe.quant.operands import MaybeQuantized, widen
from jmoe.quant.rounding import encode_rows
from jmoe.utils.tracing import first_order, standard_promotion
from jmoe.weights import ExpertWeights


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The static part of a call. `combine_format` is that of the outputs on their way back."""

    mlp: Mlp
    schedule: DispatchSchedule
    combine_format: Format | None = None


class Tokens(NamedTuple):
    """One device's tokens."""

    x: MaybeQuantized  # [T, H]
    ids: jax.Array  # int32 [T, k], among the slots of all ranks that tokens travel to, or -1.
    weights: jax.Array  # float32 [T, k]


class Held(NamedTuple):
    """One device's experts."""

    weights: ExpertWeights
    owners: jax.Array | None = None  # The expert in each of its slots, under a placement.


class _Residuals(NamedTuple):
    held: Held
    routed: jax.Array  # [T], the tokens that have an expert.
    routes: list[Any]  # For each micro-batch.
    saved: list[Saved]  # For each micro-batch, without what `held` has.
    waiting: Tokens | None  # What the first round left.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_experts(
    exchange: Exchange, tokens: Tokens, held: Held, beside: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """The output `[T, H]` in the dtype of `x`, and `beside`, which overlaps with the dispatch."""
    return _run(exchange, tokens, held, beside, save=False)[0]


def _run(
    exchange: Exchange, tokens: Tokens, held: Held, beside: Any, *, save: bool
) -> tuple[tuple[jax.Array, Any], _Residuals]:
    mlp, dispatcher, products = exchange.mlp, exchange.schedule.dispatcher, exchange.mlp.products
    routed = jnp.any(tokens.ids >= 0, axis=1)
    with jax.named_scope("quantize"):
        format, static = products.recipe.activations, held.weights.input_scale
        tokens = tokens._replace(x=products.quantize_tokens(tokens.x, format, routed, static))  # type: ignore[arg-type]

    waiting = None
    if dispatcher is None:
        y, only = experts.forward(mlp, experts.arrange(mlp, *tokens, *held), save=save)
        routes, saved = [None], [only]
    else:
        parts = _micro_batches(dispatcher, tokens)
        rounds = [next_round(dispatcher, part.ids) for part in parts]
        batches = list(map(_departing, rounds, parts))
        y, saved, beside = _forward_trip(exchange, dispatcher, batches, held, beside, save=save)
        routes = [round.route for round in rounds]
        if (overflow := exchange.schedule.overflow) is not None:
            waiting = tokens._replace(ids=jnp.concatenate([round.waiting for round in rounds]))
            y = _add_overflow(exchange, overflow, waiting, held, y)
    saved = [part._replace(weights=None, owners=None) for part in saved]  # type: ignore[arg-type]
    return (y.astype(products.dtype), beside), _Residuals(held, routed, routes, saved, waiting)


def _micro_batches(dispatcher: Dispatcher, rows: Any) -> list[Any]:
    size, total = dispatcher.traffic.num_tokens, len(jax.tree.leaves(rows)[0])
    return [jax.tree.map(lambda x, i=i: x[i : i + size], rows) for i in range(0, total, size)]


def _departing(round: Round, tokens: Tokens) -> tuple[Any, Tokens]:
    # Unused room arrives as zeros, so ids travel plus one.
    return round.route, tokens._replace(ids=round.going + 1)


def _arrange(mlp: Mlp, dispatcher: Dispatcher, arrived: Tokens, held: Held) -> Saved:
    arrived = arrived._replace(ids=local_ids(dispatcher, arrived.ids - 1))
    return experts.arrange(mlp, *arrived, *held, dispatcher.pair_limit)


def _widen(rows: Any) -> Any:
    return jax.tree.map(
        lambda x: widen(x, jnp.float32), rows, is_leaf=lambda x: isinstance(x, QuantizedArray)
    )


def _forward_trip(
    exchange: Exchange,
    dispatcher: Dispatcher,
    batches: list[tuple[Any, Tokens]],
    held: Held,
    beside: Any = None,
    *,
    save: bool = False,
) -> tuple[jax.Array, list[Saved], Any]:
    mlp, format = exchange.mlp, exchange.combine_format

    def compute(_: int, arrived: Tokens) -> tuple[MaybeQuantized, Saved]:
        y, saved = experts.forward(mlp, _arrange(mlp, dispatcher, arrived, held), save=save)
        if (limit := dispatcher.pair_limit) is not None:  # A user's dispatcher may break its word.
            y = jnp.where(saved.layout.sizes.sum() > limit, jnp.nan, y)
        return encode_rows(y, format) if format else y.astype(mlp.products.dtype), saved

    return dispatch_and_combine(dispatcher, batches, compute, _widen, beside)


@jax.named_scope("overflow")
def _add_overflow(
    exchange: Exchange, dispatcher: Dispatcher, waiting: Tokens, held: Held, y: jax.Array
) -> jax.Array:
    def add(round: Round, y: jax.Array) -> jax.Array:
        return y + _forward_trip(exchange, dispatcher, [_departing(round, waiting)], held)[0]

    y, stuck = further_rounds(dispatcher, exchange.mlp.products.axes, waiting.ids, add, y)
    return jnp.where(jnp.any(stuck >= 0, axis=1, keepdims=True), jnp.nan, y)


@standard_promotion()
def _forward(exchange: Exchange, *arguments: Any) -> tuple[Any, _Residuals]:
    tokens, held, beside = primal_values(arguments)
    guarded = first_order(tokens)
    results, residuals = _run(exchange, guarded, held, beside, save=True)
    # As the argument itself, x is kept once for the experts and the router together.
    return results, jax.tree.map(lambda a: tokens.x if a is guarded.x else a, residuals)


def _backward_trip(
    mlp: Mlp,
    dispatcher: Dispatcher,
    batches: list[tuple[Any, Any]],
    unpack: Callable[[int, Any], tuple[Saved, MaybeQuantized]],
) -> tuple[Any, ExpertWeights]:
    def compute(index: int, arrived: Any) -> tuple[Any, ExpertWeights]:
        (dx, d_slots), d_weights = experts.backward(mlp, *unpack(index, arrived))
        return (dx.astype(mlp.products.dtype), d_slots), d_weights

    d_tokens, d_weights, _ = dispatch_and_combine(dispatcher, batches, compute, _widen)
    return d_tokens, functools.reduce(_add, d_weights)


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(lambda total, part: total + part.astype(total.dtype), a, b)


@jax.named_scope("overflow")
def _add_overflow_gradients(
    mlp: Mlp,
    dispatcher: Dispatcher,
    waiting: Tokens,
    held: Held,
    dy: MaybeQuantized,
    gradients: Any,
) -> Any:
    def recompute(_: int, arrived: tuple[Tokens, MaybeQuantized]) -> tuple[Saved, MaybeQuantized]:
        saved = _arrange(mlp, dispatcher, arrived[0], held)
        return experts.hidden_rows(mlp, saved, save=True)[1], arrived[1]

    def add(round: Round, total: Any) -> Any:
        route, tokens = _departing(round, waiting)
        return _add(total, _backward_trip(mlp, dispatcher, [(route, (tokens, dy))], recompute))

    def add_all(first: Any) -> Any:
        total = further_rounds(dispatcher, axes, waiting.ids, add, _widen(first))[0]
        return jax.tree.map(lambda wide, x: wide.astype(x.dtype), total, first)

    axes = mlp.products.axes
    if all(x.dtype == jnp.float32 for x in jax.tree.leaves(gradients)):
        return add_all(gradients)
    # Rounds add up in float32. A step without any need not pay for the conversions.
    return lax.cond(count_waiting(waiting.ids, axes) > 0, add_all, lambda x: x, gradients)


@standard_promotion()
def _backward(exchange: Exchange, residuals: _Residuals, cotangents: Any) -> tuple[Any, ...]:
    mlp, dispatcher, products = exchange.mlp, exchange.schedule.dispatcher, exchange.mlp.products
    cotangent, d_beside = cotangents
    if not isinstance(cotangent, jax.Array):  # A symbolic zero.
        return None, None, d_beside
    # Without this, XLA keeps the forward pass's gathered rows and quantized weights, to reuse them.
    xs, held, cotangent = lax.optimization_barrier(
        ([part.x for part in residuals.saved], residuals.held, cotangent)
    )
    saved = [
        part._replace(x=x, **held._asdict()) for part, x in zip(residuals.saved, xs, strict=True)
    ]
    with jax.named_scope("quantize"):
        format = products.recipe.gradients
        dy = products.quantize_tokens(first_order(cotangent), format, residuals.routed)

    if dispatcher is None:
        gradients = experts.backward(mlp, saved[0], dy)
    else:
        batches = list(zip(residuals.routes, _micro_batches(dispatcher, dy), strict=True))
        gradients = _backward_trip(mlp, dispatcher, batches, lambda i, dy: (saved[i], dy))
    if (overflow := exchange.schedule.overflow) and residuals.waiting:
        gradients = _add_overflow_gradients(mlp, overflow, residuals.waiting, held, dy, gradients)
    (dx, d_slots), d_weights = gradients
    return Tokens(dx.astype(products.dtype), None, d_slots), Held(d_weights), d_beside  # type: ignore[arg-type]


run_experts.defvjp(_forward, _backward, symbolic_zeros=True)
