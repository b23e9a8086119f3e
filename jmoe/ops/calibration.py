"""The activations that a batch gives rise to, and static scales that cover them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jmoe.activations import as_function
from jmoe.backends.grouped.mlp import Mlp, arrange, hidden_rows
from jmoe.config import MoEConfig
from jmoe.ops import moe
from jmoe.ops.plan import Options, make_plan
from jmoe.parallel.slots import place
from jmoe.quant.blocks import largest_magnitude
from jmoe.quant.formats import takes_static_scale
from jmoe.quant.recipes import Recipe
from jmoe.quant.rounding import static_scale
from jmoe.routing.steps import in_range
from jmoe.utils import meshes
from jmoe.utils.checks import known_values
from jmoe.utils.tracing import standard_promotion
from jmoe.weights import ExpertWeights, matrices


class Activations(NamedTuple):
    """The unquantized left operands of one set of experts' two products."""

    x: jax.Array  # [T, H], zero for a token that has no expert.
    hidden: jax.Array  # [M, I], zero for a row that has none.
    experts: jax.Array  # [M], the expert of each row, or E.


def expert_sets(parameters: moe.Parameters) -> list[ExpertWeights]:
    """The routed experts and, if there is one, the shared expert."""
    return [w for w in (parameters.experts, parameters.shared) if w is not None]


@functools.partial(jax.jit, static_argnums=(0, 1))
@standard_promotion()
def observe(
    config: MoEConfig, options: Options, parameters: moe.Parameters, batch: moe.Batch
) -> list[Activations]:
    """The activations of each of `expert_sets`, in evaluation mode and without a recipe."""
    if batch.x.size == 0:
        raise ValueError("x holds no tokens; pass a batch like those that the layer will see")
    options = dataclasses.replace(options, recipe=Recipe(), backend="xla", parallel=None)

    def run(parameters: moe.Parameters, batch: moe.Batch) -> list[Activations]:
        routed = moe.route(config, False, parameters, batch)
        x, found = routed.x.astype(options.dtype), []
        ids = in_range(routed.routing.expert_ids, config.num_experts)
        if parameters.slot_experts is not None:
            ids = place(ids, parameters.slot_experts, shard=0)
        placed = dataclasses.replace(routed.routing, expert_ids=ids)
        routings = placed, moe.shared_routing(parameters, routed)
        for weights, routing in zip(expert_sets(parameters), routings, strict=False):
            ids = routing.expert_ids
            plan = make_plan(options, matrices(weights).values(), *ids.shape)
            activation = as_function(config.activation)
            mlp = Mlp(plan.products, activation, routing.weigh_inputs)
            saved = arrange(mlp, x, ids, routing.weights.astype(jnp.float32), weights)
            hidden: Any = hidden_rows(mlp, saved, save=False)[0]
            experts = saved.layout.experts
            hidden = jnp.where((experts < saved.layout.num_experts)[:, None], hidden, 0)
            is_routed = jnp.any(ids >= 0, axis=1, keepdims=True)
            found.append(Activations(jnp.where(is_routed, x, 0), hidden, experts))
        return found

    return meshes.with_auto_axes(run, options.mesh, PartitionSpec())(parameters, batch)


def calibrate(
    config: MoEConfig, options: Options, parameters: moe.Parameters, batch: moe.Batch
) -> list[ExpertWeights]:
    """Each of `expert_sets`, with static scales that cover the batch and all earlier ones."""
    format = options.recipe.activations
    if format is None or not takes_static_scale(format):
        raise ValueError(
            f"recipe '{options.recipe}' has no static activation scales to calibrate; "
            "use one whose activations are per tensor or NVFP4, such as 'fp8_tensor'"
        )

    def covering(rows: jax.Array, old: jax.Array | None, count: int) -> jax.Array:
        amax = largest_magnitude(rows, 1)
        amax = jnp.max(amax, where=jnp.isfinite(amax), initial=0)
        if old is None and known_values(amax) == 0:
            raise ValueError(
                "the batch gives no activation above zero, so its scales would clip everything; "
                "calibrate on real tokens"
            )
        scale = static_scale(amax, format)
        return jnp.full(count, scale) if old is None else jnp.maximum(old, scale)

    # All experts get the same scale: one that the batch hardly reached would clip with its own.
    return [
        dataclasses.replace(
            weights,
            input_scale=covering(seen.x, weights.input_scale, weights.up.shape[0]),
            hidden_scale=covering(seen.hidden, weights.hidden_scale, weights.up.shape[0]),
        )
        for weights, seen in zip(
            expert_sets(parameters), observe(config, options, parameters, batch), strict=True
        )
    ]
