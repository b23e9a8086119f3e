"""Describes in words how a call of the layer would run. This is the text of `MoE.explain`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jmoe.backends import registry
from jmoe.backends.base import AmaxAxes
from jmoe.backends.grouped.quantizer import Quantizer
from jmoe.config import MoEConfig, norm_at
from jmoe.ops import block, moe
from jmoe.ops.parameters import Parameters
from jmoe.ops.plan import Options, Plan, plan_routed, plan_shared
from jmoe.parallel.protocol import Dispatcher
from jmoe.quant.operands import MaybeQuantized, format_of
from jmoe.quant.rounding import encode_rows
from jmoe.routing.protocol import Routing
from jmoe.utils.tracing import standard_promotion

Line = tuple[str, str]  # A topic, and what there is to say about it.


@standard_promotion()
def explain(config: MoEConfig, options: Options, parameters: Parameters, num_tokens: int) -> str:
    """Returns one line for each choice that a call with `num_tokens` tokens would make."""
    routing, shared_routing = _abstract_routings(config, options, parameters, num_tokens)
    weights, shared_weights = parameters.experts, parameters.shared
    stored_format, k = format_of(weights.up), routing.expert_ids.shape[1]
    if norm_at(config, "expert_output"):
        routing = jax.eval_shape(block.by_assignment, routing)
    is_apart = block.runs_shared_apart(config)
    plan = plan_routed(options, routing, weights, has_shared=bool(shared_weights) and not is_apart)
    lines = [
        ("tokens", f"{num_tokens}, each to {k} of {config.num_experts} experts"),
        ("dtype", options.dtype.name),
        ("recipe", str(options.recipe)),
        ("weights", f"codes in {stored_format}" if stored_format else "floats"),
        *_surrounding_lines(config, options),
    ]
    if options.higher_order:
        return _table([*lines, ("backend", "none: higher_order=True runs on JAX's own operations")])
    lines += _backend_lines(plan)
    if shared_routing is not None and shared_weights is not None:
        shared = (
            plan_routed(block.options_apart(options), shared_routing, shared_weights)
            if is_apart
            else plan_shared(options, shared_routing, shared_weights, plan.schedule.chunk_tokens)
        )
        lines += [
            (topic, f"for the shared expert: {text}")
            for topic, text in _backend_lines(shared)
            if (topic, text) not in lines
        ]
    return _table([*lines, *_schedule_lines(options, plan)])


def _surrounding_lines(config: MoEConfig, options: Options) -> Iterator[Line]:
    if options.shared_recipe is not None and config.shared_intermediate_size:
        yield "recipe", f"for the shared expert: {options.shared_recipe}"
    if config.latent_size:
        yield "latent", f"{config.latent_size} wide, through projections that are not quantized"
    if norm_at(config, "expert_output"):
        yield "expert norm", "each assignment runs as a token, and again in the backward pass"
    if config.shared_intermediate_size and block.runs_shared_apart(config):
        yield "shared", "in a call of its own, because its input or its sum is not the others'"


def _table(lines: list[Line]) -> str:
    return "\n".join(f"{topic:<11} {text}" for topic, text in lines)


def _abstract_routings(
    config: MoEConfig, options: Options, parameters: Parameters, num_tokens: int
) -> tuple[Routing, Routing | None]:
    """Returns the shapes of the routings to the routed experts and to the shared expert."""

    def route(parameters: Parameters, x: jax.Array, ids: jax.Array) -> Any:
        routed = moe.route(config, False, parameters, moe.Batch(x, token_ids=ids))
        return routed.routing, routed.shared_routing

    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), parameters)
    x = jax.ShapeDtypeStruct((num_tokens, config.hidden_size), options.dtype)
    token_ids = jax.ShapeDtypeStruct((num_tokens,), jnp.int32)
    routing, shared_routing = jax.eval_shape(route, shapes, x, token_ids)
    return routing, shared_routing


def _backend_lines(plan: Plan) -> Iterator[Line]:
    """Names the backend for serving and the one for training, and why others were passed over."""
    earlier: dict[str, str | None] = {}
    for topic, training in ("backend", False), ("training", True):
        specs = plan.specs(training=training)
        answers = registry.ask(plan.candidates, *specs)
        chosen = next((name for name, reason in answers.items() if reason is None), None)
        yield topic, chosen or "refused"
        for name, reason in answers.items():
            if reason is not None and reason != earlier.get(name):
                yield f"not {name}", reason
        if chosen is not None:
            fallbacks = dict(plan.candidates.backends)[chosen].fallbacks(specs[0])
            yield from (("left to xla", f"{part}: {why}") for part, why in fallbacks.items())
        earlier = answers


def _schedule_lines(options: Options, plan: Plan) -> Iterator[Line]:
    schedule = plan.schedule
    if schedule.dispatcher is None:
        yield "dispatch", schedule.name
    else:
        yield from _dispatch_lines(plan, schedule.dispatcher)
    if schedule.num_chunks > 1:
        yield "chunks", f"{schedule.num_chunks} of {schedule.chunk_tokens} tokens on each device"
    if options.parallel:
        for topic, (on, reason) in zip(("shared", "micro-batch"), schedule.overlap, strict=True):
            yield topic, f"overlap {'on' if on else 'off'}: {reason}"


def _dispatch_lines(plan: Plan, dispatcher: Dispatcher) -> Iterator[Line]:
    schedule, traffic = plan.schedule, dispatcher.traffic
    because = f", because {schedule.reason}" if schedule.reason else ""
    yield "dispatch", f"{schedule.name} over {traffic.num_ranks} ranks{because}"

    num_batches = schedule.num_chunks * schedule.chunk_tokens // traffic.num_tokens
    rows = jax.eval_shape(functools.partial(_one_row_each_way, plan))
    out, back = (num_batches * dispatcher.rows_sent * _num_bytes(row) for row in rows)
    yield "bytes sent", f"{out:,} to dispatch and {back:,} to combine, by each rank"

    if (limit := dispatcher.pair_limit) is None:
        yield "rounds", "one, whatever the routing"
    else:
        yield "rounds", f"one under an even load; a round brings a rank at most {limit:,} rows"


def _one_row_each_way(plan: Plan) -> tuple[tuple[MaybeQuantized, jax.Array], MaybeQuantized]:
    """Returns what is dispatched for one token, and what is sent back for it."""
    spec, format = plan.spec, plan.combine_format
    x = jnp.zeros((1, spec.hidden_size), spec.dtype)
    token = Quantizer(AmaxAxes()).tokens(x, spec.recipe.activations, jnp.ones(1, bool))
    ids_and_weights = jnp.zeros((2, spec.k), jnp.float32)
    return (token, ids_and_weights), encode_rows(x, format) if format else x


def _num_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
