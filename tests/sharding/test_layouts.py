"""Layouts with no expert axis or several, several tensor axes, partial FSDP, or none at all."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, layer_gradients, normal, random_routing, random_weights, rare
from jax import P
from jax.sharding import AxisType
from numpy_layers import numpy_layer

import jmoe
from jmoe.parallel import ExpertParallel, plan_placement

pytestmark = pytest.mark.newest

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
OPTIONS = {"hidden_size": 16, "shared_intermediate_size": 12, "expert_bias": True}
X = normal(4, 8, 16)


@functools.cache
def on_one_device():
    return layer_gradients(numpy_layer(**OPTIONS), X)


def cube(types=(AUTO, EXPLICIT, AUTO), **keywords):
    return ExpertParallel(jax.make_mesh((2, 2, 2), ("a", "b", "c"), types), **keywords)


@pytest.mark.parametrize(
    ("keywords", "shard"),
    [
        ({"expert_axis": None, "data_axes": ("a", "b", "c"), "fsdp": ("c", "a")}, (8, 20, 4)),
        ({"expert_axis": "a", "tensor_axis": ("c", "b")}, (4, 5, 16)),
        rare({"expert_axis": "c", "data_axes": ("a", "b"), "fsdp": "b"}, (4, 20, 8)),
        rare({"expert_axis": None, "tensor_axis": "b", "dispatch": "replicated"}, (8, 10, 16)),
        *(
            rare({"expert_axis": ("c", "a"), "data_axes": "b", "dispatch": name}, (2, 20, 16))
            for name in ("all_to_all", "ragged", "all_gather", "replicated")
        ),
        rare({"expert_axis": ("c", "a"), "dispatch": "split_active"}, (8, 20, 16)),
    ],
    ids=str,
)
def test_a_layout_gives_what_one_device_gives(keywords, shard):
    layer = numpy_layer(cube(**keywords), **OPTIONS)
    assert layer.experts.up[...].addressable_shards[0].data.shape == shard
    assert_close(layer_gradients(layer, X), on_one_device())


def test_experts_move_between_the_ranks_of_two_axes():
    layer = numpy_layer(cube(expert_axis=("b", "a"), data_axes="c", num_slots=12), **OPTIONS)
    layer.set_placement(plan_placement(np.arange(8) ** 2, num_ranks=4, num_slots=12))
    y, stats, (gradients, dx) = layer_gradients(layer, X)
    assert_close((y, stats, (jmoe.by_expert(layer, gradients), dx)), on_one_device())


def test_each_layout_has_one_spelling():
    assert cube(expert_axis=["a"], tensor_axis=(), fsdp=[]) == cube(expert_axis="a")
    assert hash(cube(expert_axis=["a", "b"])) == hash(cube(expert_axis=("a", "b")))


def moved_rows(compiled):
    """Returns the collectives of a program that carry rows of the hidden size."""
    return re.findall(r"f32\[[\d,]+,16\]\S* (all-\w+|collective-permute)", compiled.as_text())


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_plain_data_parallelism_leaves_the_tokens_on_their_devices(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    layer = jax.device_put(numpy_layer(**OPTIONS), jax.NamedSharding(mesh, P()))
    x = jax.device_put(X, jax.NamedSharding(mesh, P("data")))
    call = jax.jit(lambda layer, x: layer(x)[0]).lower(layer, x).compile()
    assert not moved_rows(call)
    assert_close(call(layer, x), on_one_device()[0])
    if axis_type == EXPLICIT:
        assert_close(layer_gradients(layer, x), on_one_device())


def test_fused_moe_is_data_parallel_too():
    x, routing, weights = X[0], random_routing(8, 8, 2), random_weights(8, 4, 16)
    by_token = jax.NamedSharding(jax.make_mesh((2, 2), ("a", "b"), (EXPLICIT, AUTO)), P(("a", "b")))
    arguments = *jax.device_put((x, routing), by_token), weights
    call = jax.jit(jmoe.fused_moe).lower(*arguments).compile()
    assert not moved_rows(call)
    assert_close(call(*arguments), jax.jit(jmoe.reference.fused_moe)(x, routing, weights))


def test_an_axis_that_a_vmap_has_taken_is_no_data_axis():
    layer = numpy_layer(**OPTIONS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("stage", "data"), (AUTO, AUTO))):
        y = jax.jit(jax.vmap(lambda x: layer(x)[0], spmd_axis_name="stage"))(X)
    assert_close(y, on_one_device()[0])


def test_weights_that_were_sharded_by_hand_are_left_to_the_compiler():
    mesh, layer = jax.make_mesh((2, 2), ("data", "model")), numpy_layer(**OPTIONS)
    x = jax.device_put(X, jax.NamedSharding(mesh, P("data")))

    def enters_shard_map(spec):
        up = jax.device_put(layer.experts.up[...], jax.NamedSharding(mesh, spec))
        layer.experts.up.set_value(up)
        return "shard_map" in str(jax.make_jaxpr(lambda s, x: s(x)[0])(nnx.clone(layer), x))

    assert enters_shard_map(P(None, None, "data"))
    assert not enters_shard_map(P(None, "model"))
