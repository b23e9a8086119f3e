"""Checks a call of a layer, and hands it to the pure functions of `jmoe/ops/moe.py`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.config import extra_shapes, routed_size, shared_activation_of
from jmoe.nn.layer_axes import stack_shape
from jmoe.nn.parts import draw_key
from jmoe.nn.precision import recipes_of
from jmoe.ops import higher_order, moe, router
from jmoe.ops.fused_moe import check_tokens
from jmoe.ops.plan import Options, check_sharding
from jmoe.routing import LoadBalanced, SparseMixer, Static
from jmoe.routing.gradient_check import watch_router
from jmoe.routing.protocol import RoutingMethod
from jmoe.routing.stats import MoEStats
from jmoe.sharding import data_parallel
from jmoe.utils import meshes
from jmoe.utils.checks import check_floats, check_integers, known_values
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
    config, parameters = layer.config, layer._parameters()
    recipe, shared_recipe = recipes_of(layer)
    mesh_arguments = batch, parameters
    if batch.layer_index is not None:
        parameters = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape[1:], w.dtype), parameters)
    if parameters.router.ndim > 2:
        raise ValueError(
            f"this is a stack of {parameters.router.shape[:-2]} layers; use it under nnx.scan "
            "or nnx.vmap, or pass layer_index="
        )
    moe.check_batch(config, batch)
    size, slot_experts = routed_size(config), parameters.slot_experts
    check_weights(parameters.experts, size, config.activation, recipe, slot_experts)
    if (shared := parameters.shared) is not None:
        check_weights(shared, config.hidden_size, shared_activation_of(config), shared_recipe)
    for path, shape in extra_shapes(config).items():
        check_floats(path, parameters.extras[path], shape)
    dtype = compute_dtype(layer.dtype, batch.x, *matrices(parameters.experts).values())
    mesh = meshes.target_mesh(layer.parallel, mesh_arguments)
    parallel = layer.parallel or data_parallel.infer(mesh, batch.x, mesh_arguments[1])
    options = Options(
        config.activation,
        recipe,
        layer.backend,
        parallel,
        dtype,
        mesh,
        shared_activation=config.shared_activation,
        shared_recipe=None if layer.shared_recipe is None else shared_recipe,
    )
    check_sharding(options, parameters.experts)
    expected = config.num_experts if layer.slot_experts is None else layer.slot_experts.shape[-1]
    if (found := options.num_slots(parameters.experts.up)) != expected:
        raise ValueError(
            f"the weights hold {found} experts, and the layer has {expected} slots; restore a "
            "state with jmoe.by_slot, and in your own shard_map split them over the ranks"
        )
    if not layer._higher_order:
        return options
    higher_order.check(options, parameters.experts, slot_experts)
    if shared is not None:
        higher_order.check(options.for_shared(), shared)
    return dataclasses.replace(options, higher_order=True)


def router_state(layer: MoE, x: jax.Array, previous: jax.Array | None) -> jax.Array:
    """Implements `MoE.router_state`, which describes the arguments."""
    config = layer.config
    if not config.router_mlp_size:
        raise ValueError("this layer's router has no state; give its config a router_mlp_size")
    if stack := stack_shape(layer):
        raise ValueError(f"this is a stack of {stack} layers; use it under nnx.scan or nnx.vmap")
    check_tokens(x, config.hidden_size)
    if previous is not None:
        if not config.carries_router_state:
            raise ValueError(
                "this layer's config has carries_router_state=False, so it takes no previous "
                "state; leave it out"
            )
        check_floats("previous", previous, (*x.shape[:-1], config.router_mlp_size))
    return router.state_of(layer._parameters(), x, previous)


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
