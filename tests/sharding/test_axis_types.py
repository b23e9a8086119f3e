"""A layer's methods, and the functions around it, on meshes that mix Explicit and Auto axes."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from helpers import CONFIG, assert_close, normal, random_routing, random_weights, rare
from jax.sharding import AxisType
from numpy_layers import numpy_layer

import jmoe
from jmoe.parallel import ExpertParallel, Placement

pytestmark = pytest.mark.newest

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
X = normal(8, 48)


def parallel_over(types, **keywords):
    mesh = jax.make_mesh((2, 2), ("data", "expert"), types)
    return ExpertParallel(mesh, data_axes=("data",), **keywords)


@pytest.mark.parametrize(
    "types", [(EXPLICIT, AUTO), rare((AUTO, EXPLICIT)), rare((EXPLICIT,) * 2), rare((AUTO,) * 2)]
)
def test_a_layer_s_life_keeps_its_values_and_its_shards(types):
    parallel, alone = parallel_over(types, fsdp=True, num_slots=10), numpy_layer()
    layer = jmoe.MoE(CONFIG, parallel=parallel, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    def shard_shape(array):
        return array.sharding.shard_shape(array.shape)

    assert shard_shape(layer.experts.up[...]) == (5, 20, 24)
    nnx.update(layer, jmoe.by_slot(layer, nnx.state(alone)))
    layer.set_placement(Placement([7, 0, 3, 1, 6, 2, 5, 0, 4, 7], num_experts=8, num_ranks=2))
    for each in (layer, alone):
        each.quantize("fp8_channel")
    saved = jmoe.by_expert(layer, nnx.state(layer))
    assert shard_shape(layer.experts.up.values[...]) == (5, 20, 24)
    assert shard_shape(saved["experts"]["up"]["values"][...]) == (4, 20, 24)
    chex.assert_trees_all_equal(*jax.device_get((saved, nnx.state(alone))))
    assert_close(layer(X)[0], jax.jit(jmoe.reference.moe)(alone, X))


def test_an_explicit_axis_of_size_one_changes_no_type_between_steps():
    mesh = jax.make_mesh((2, 1), ("data", "expert"), (AUTO, EXPLICIT))
    weights = numpy_layer(ExpertParallel(mesh, data_axes=("data",), fsdp=True)).experts.up[...]
    assert jax.typeof(jax.jit(lambda w: 2 * w)(weights)) == jax.typeof(weights)


@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_program_with_a_callback_runs_on_the_mesh(is_sharded):
    """Like cuDNN's attention, a callback makes JAX require one mesh in the whole program."""
    parallel = parallel_over((EXPLICIT, EXPLICIT))
    arguments = X, random_routing(8, 8, 2), random_weights(8, 4, 48)

    @jax.jit
    def run(x, routing, weights):
        x = jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), -x)
        return jmoe.fused_moe(x, routing, weights, parallel=parallel)

    x, routing, weights = arguments
    if is_sharded:  # Otherwise no argument names the devices.
        weights = jax.device_put(weights, jax.NamedSharding(parallel.mesh, jax.P("expert")))
    y = run(x, routing, weights)
    assert y.sharding.device_set == set(parallel.mesh.devices.flat)
    assert_close(y, jmoe.reference.fused_moe(*arguments))


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        (jmoe.routing.ExpertChoice(2), {}),
        (jmoe.routing.Hash(np.array([[0, 5], [3, 1]])), {"token_ids": np.arange(8) % 2}),
    ],
    ids=["ExpertChoice", "Hash"],
)
def test_a_routing_method_takes_tokens_that_are_sharded(method, keywords):
    by_token = jax.NamedSharding(parallel_over((EXPLICIT, AUTO)).mesh, jax.P(("data", "expert")))
    logits, sharded_keywords = jax.device_put((X, keywords), by_token)
    assert_close(jax.jit(method)(logits, **sharded_keywords), jax.jit(method)(X, **keywords))
