"""Checks a call of a layer, and hands it to the pure functions of `jmoe/ops/moe.py`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.nn.layer_axes import stack_shape
from jmoe.nn.parts import draw_key
from jmoe.ops import higher_order, moe
from jmoe.ops.plan import Options, check_sharding
from jmoe.quant.recipes import as_recipe
from jmoe.routing import LoadBalanced, SparseMixer, Static
from jmoe.routing.gradient_check import watch_router
from jmoe.routing.protocol import RoutingMethod
from jmoe.routing.stats import MoEStats
from jmoe.sharding import data_parallel
from jmoe.utils import meshes
from jmoe.utils.checks import check_integers, known_values
from jmoe.weights import check_weights, compute_dtype, matrices

if TYPE_CHECKING:  # The layer's module imports this one.
    from jmoe.nn.layer import MoE


def run(
    layer: MoE, batch: moe.Batch, layer_index: int | jax.Array | None, router_stats: bool
) -> tuple[jax.Array, MoEStats]:
    """Implements `MoE.__call__`, which describes the arguments."""
    if layer_index is not None:
        batch = batch._replace(layer_index=_checked_index(layer, layer_index))
    options = checked_options(layer, batch)
    training = not layer.deterministic
    if training and layer.rngs is not None:
        batch = batch._replace(key=draw_key(layer.rngs, layer.parallel))
    config, parameters = layer.config, layer._parameters()
    y, stats = moe.run_layer(config, options, training, parameters, batch, bool(router_stats))
    if _may_have_constant_weights(config.routing, stats.expert_ids.shape[-1]):
        y = watch_router(config.routing, parameters.router, y)
    return y, stats


def checked_options(layer: MoE, batch: moe.Batch) -> Options:
    """Checks a call's arguments and the weights, and returns the call's static choices."""
    config, parameters, recipe = layer.config, layer._parameters(), as_recipe(layer.recipe)
    mesh_arguments = batch, parameters
    if batch.layer_index is not None:
        parameters = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape[1:], w.dtype), parameters)
    if parameters.router.ndim > 2:
        raise ValueError(
            f"this is a stack of {parameters.router.shape[:-2]} layers; use it under nnx.scan "
            "or nnx.vmap, or pass layer_index="
        )
    moe.check_batch(config, batch)
    for weights, slot_experts in (
        (parameters.experts, parameters.slot_experts),
        (parameters.shared, None),
    ):
        if weights is not None:
            check_weights(weights, config.hidden_size, config.activation, recipe, slot_experts)
    dtype = compute_dtype(layer.dtype, batch.x, *matrices(parameters.experts).values())
    mesh = meshes.target_mesh(layer.parallel, mesh_arguments)
    parallel = layer.parallel or data_parallel.infer(mesh, batch.x, mesh_arguments[1])
    options = Options(config.activation, recipe, layer.backend, parallel, dtype, mesh)
    check_sharding(options, parameters.experts)
    expected = config.num_experts if layer.slot_experts is None else layer.slot_experts.shape[-1]
    if (found := options.num_slots(parameters.experts.up)) != expected:
        raise ValueError(
            f"the weights hold {found} experts, and the layer has {expected} slots; restore a "
            "state with jmoe.by_slot, and in your own shard_map split them over the ranks"
        )
    if not layer._higher_order:
        return options
    for weights in filter(None, (parameters.experts, parameters.shared)):
        higher_order.check(options, weights, parameters.slot_experts)
    return dataclasses.replace(options, higher_order=True)


def _checked_index(layer: MoE, layer_index: int | jax.Array) -> jax.Array:
    """Requires a stack that can be called at `layer_index`, and returns the index as an array."""
    if len(stack := stack_shape(layer)) != 1:
        raise ValueError(
            f"layer_index= needs one leading axis of layers, but the router has shape "
            f"{list(layer.router.weight.shape)}; leave it out for a single layer"
        )
    if layer.rngs is not None and not layer.deterministic:
        raise ValueError(
            "layer_index= cannot draw this layer's noise; call eval() on the stack to serve it, "
            "and train it under nnx.scan"
        )
    index: Any = np.asarray(layer_index) if isinstance(layer_index, int) else layer_index
    check_integers("layer_index", index, ())
    if (known := known_values(index)) is not None and not 0 <= known < stack[0]:
        raise ValueError(f"layer_index={known}, but the stack has layers 0 to {stack[0] - 1}")
    with jax.transfer_guard("allow"):
        return jnp.asarray(index)


def _may_have_constant_weights(method: RoutingMethod, k: int) -> bool:
    """Returns whether a weight may be normalized on its own, so that the router cannot learn."""
    if isinstance(method, Static | LoadBalanced):  # These ignore the router on purpose.
        return False
    return k == 1 or (isinstance(method, SparseMixer) and method.epsilon == 0)
