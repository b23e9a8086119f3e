"""Checks a call of a layer, and hands it to the pure functions of `jmoe/ops/moe.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax

from jmoe.nn.parts import draw_key
from jmoe.ops import moe
from jmoe.ops.plan import Options, check_sharding
from jmoe.quant.recipes import as_recipe
from jmoe.routing import LoadBalanced, SparseMixer, Static
from jmoe.routing.gradient_check import watch_router
from jmoe.routing.protocol import RoutingMethod
from jmoe.routing.stats import MoEStats
from jmoe.utils import meshes
from jmoe.weights import check_weights, compute_dtype, matrices

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE


def run(layer: MoE, batch: moe.Batch) -> tuple[jax.Array, MoEStats]:
    """Implements `MoE.__call__`, which describes the arguments."""
    options = checked_options(layer, batch)
    training = not layer.deterministic
    if training and layer.rngs is not None:
        batch = batch._replace(key=draw_key(layer.rngs, layer.parallel))
    config, parameters = layer.config, layer._parameters()
    y, stats = moe.run_layer(config, options, training, parameters, batch)
    if _may_have_constant_weights(config.routing, stats.expert_ids.shape[-1]):
        y = watch_router(config.routing, parameters.router, y)
    return y, stats


def checked_options(layer: MoE, batch: moe.Batch) -> Options:
    """Checks a call's arguments and the weights, and returns the call's static choices."""
    config, parameters, recipe = layer.config, layer._parameters(), as_recipe(layer.recipe)
    if parameters.router.ndim > 2:
        raise ValueError(
            f"this is a stack of {parameters.router.shape[:-2]} layers; use it under nnx.scan "
            "or nnx.vmap, or take one out with jax.tree.map(lambda w: w[0], stack)"
        )
    moe.check_batch(config, batch)
    for weights, slot_experts in (
        (parameters.experts, parameters.slot_experts),
        (parameters.shared, None),
    ):
        if weights is not None:
            check_weights(weights, config.hidden_size, config.activation, recipe, slot_experts)
    dtype = compute_dtype(layer.dtype, batch.x, *matrices(parameters.experts).values())
    mesh = meshes.target_mesh(layer.parallel, (batch, parameters))
    options = Options(config.activation, recipe, layer.backend, layer.parallel, dtype, mesh)
    check_sharding(options, parameters.experts)
    expected = config.num_experts if layer.slot_experts is None else layer.slot_experts.shape[0]
    if (found := options.num_slots(parameters.experts.up)) != expected:
        raise ValueError(
            f"the weights hold {found} experts, and the layer has {expected} slots; restore a "
            "state with jmoe.by_slot, and in your own shard_map split them over the ranks"
        )
    return options


def _may_have_constant_weights(method: RoutingMethod, k: int) -> bool:
    """Returns whether a weight may be normalized on its own, so that the router cannot learn."""
    if isinstance(method, Static | LoadBalanced):  # These ignore the router on purpose.
        return False
    return k == 1 or (isinstance(method, SparseMixer) and method.epsilon == 0)
