"""A layer on a mesh of simulated devices: its parameters, its settings and Flax's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import CONFIG, assert_close, make_layer, normal, on_mesh, rare
from jax.sharding import AxisType
from numpy_layers import abstract_layer, numpy_layer

import jmoe
from jmoe.parallel import ExpertParallel

X = normal(4, 7, 48)  # 28 tokens do not divide over 8 devices.


def make_parallel(data, expert, axis_type=AxisType.Explicit):
    mesh = jax.make_mesh((data, expert), ("data", "expert"), axis_types=(axis_type,) * 2)
    return ExpertParallel(mesh, data_axes=("data",), dispatch="all_to_all")


def test_reference_check_of_a_parallel_layer():
    parallel = make_parallel(1, 4)
    x = jax.device_put(X, jax.NamedSharding(parallel.mesh, jax.P("expert")))
    jmoe.testing.assert_matches_reference(numpy_layer(parallel=parallel, dtype=jnp.bfloat16), x)


def test_sharded_tokens_without_expert_parallelism():
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        y, _ = make_layer()(jax.device_put(X, jax.P("data")))
    assert y.sharding.spec[0] == "data"
    assert_close(y, make_layer()(X)[0])


@pytest.mark.parametrize("num_tokens", [0, 1])
def test_fewer_tokens_than_devices(num_tokens):
    x = normal(num_tokens, 48)
    assert_close(numpy_layer(make_parallel(1, 4))(x), numpy_layer()(x))


def test_quantized_layer_stays_sharded():
    layer, alone = (numpy_layer(each, recipe="nvfp4") for each in (make_parallel(1, 4), None))
    for each in (layer, alone):
        each.calibrate(X)
        each.quantize()
    shards = [part.addressable_shards[0].data for part in jax.tree.leaves(layer.experts.up)]
    assert {len(shard) for shard in shards} == {2}
    assert_close(layer(X)[0], alone(X)[0])


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_layers_made_under_jit_and_vmap_are_sharded(axis_type):
    parallel, keys = make_parallel(1, 4, axis_type), jax.random.split(jax.random.key(0), 3)
    with jax.set_mesh(parallel.mesh):
        stack = nnx.jit(
            nnx.vmap(lambda key: jmoe.MoE(CONFIG, parallel=parallel, rngs=nnx.Rngs(key)))
        )(keys)
    assert stack.experts.up[...].addressable_shards[0].data.shape == (3, 2, 20, 48)


def test_a_quantized_layer_restores_onto_another_mesh(tmp_path):
    def make(parallel):
        layer = jmoe.MoE(CONFIG, recipe="fp8_tensor", parallel=parallel, rngs=nnx.Rngs(0))
        layer.calibrate(X)
        layer.quantize()
        return layer

    saved, parallel = make(None), make_parallel(1, 4)
    with ocp.StandardCheckpointer() as checkpointer, jax.set_mesh(parallel.mesh):
        checkpointer.save(tmp_path / "layer", nnx.state(saved))
        checkpointer.wait_until_finished()
        graph, target = nnx.split(nnx.eval_shape(lambda: make(parallel)))
        target = jax.tree.map(
            lambda a: a.update(sharding=a.sharding.update(mesh=parallel.mesh)), target
        )
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "layer", target))
    assert restored.experts.up.values[...].addressable_shards[0].data.shape == (2, 20, 48)
    assert_close(restored(X)[0], saved(X)[0])


def test_a_call_under_another_mesh_is_refused():
    layer = numpy_layer(make_parallel(1, 4))
    with jax.set_mesh(make_parallel(2, 2).mesh), pytest.raises(ValueError, match="its own mesh"):
        layer(X)


def test_scan_over_sharded_layers():
    parallel, keys = make_parallel(1, 2), jax.random.split(jax.random.key(0), 2)

    @nnx.jit(static_argnums=0)
    def run(parallel):
        stack = nnx.vmap(lambda key: jmoe.MoE(CONFIG, parallel=parallel, rngs=nnx.Rngs(key)))(keys)
        return nnx.scan(lambda x, layer: x + layer(x)[0], out_axes=nnx.Carry)(jnp.asarray(X), stack)

    with jax.set_mesh(parallel.mesh):
        actual = run(parallel)
    assert_close(actual, run(None))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"expert_axis": "ep"}, r"no axis 'ep'; choose from \('data', 'expert'\)"),
        ({"data_axes": ("batch",)}, "no axis 'batch'"),
        ({"data_axes": "expert"}, "named twice"),
        ({"tensor_axis": "model"}, "no axis 'model'"),
        ({"dispatch": "deepep"}, "unknown dispatch 'deepep'.*'all_to_all'.*Dispatcher"),
        ({"dispatch": dict}, "unknown dispatch"),
        ({"fsdp": True}, "name at least one"),
        ({"data_axes": "data", "fsdp": ("expert",)}, r"some of data_axes=\('data',\)"),
        ({"fsdp": 1}, "True or False, or an axis name"),
        ({"expert_axis": ("expert", "ep")}, "no axis 'ep'"),
        ({"expert_axis": None, "num_slots": 8}, "expert_axis=None.*leave num_slots out"),
        ({"logical_axes": ("exp", "mlp")}, "must name the experts, the hidden size and"),
        ({"num_slots": 9}, "pass num_slots=10"),
        ({"num_slots": 8, "dispatch": "split_active"}, "leave num_slots out"),
        ({"max_tokens": 0}, "at least 1"),
        ({"headroom": float("nan")}, "at least 1"),
        ({"overlap": "no"}, "True or False"),
    ],
)
def test_bad_settings(keywords, message):
    with pytest.raises(ValueError, match=message):
        ExpertParallel(make_parallel(2, 2).mesh, **keywords)


@pytest.mark.parametrize(
    ("keywords", "options", "message"),
    [
        ({}, {"num_experts": 7}, "num_experts=7 does not divide over the 2 ranks.*num_slots=8"),
        ({"num_slots": 6}, {}, "cannot hold num_experts=8; pass num_slots=8"),
        ({"data_axes": "data", "fsdp": True}, {"hidden_size": 7}, "hidden_size=7 does not divide"),
        ({"tensor_axis": "data"}, {"intermediate_size": 7}, "intermediate_size=7 does not divide"),
    ],
)
def test_layers_that_cannot_be_sharded(keywords, options, message):
    parallel = ExpertParallel(make_parallel(2, 2).mesh, **keywords)
    with pytest.raises(ValueError, match=message):
        abstract_layer(parallel=parallel, **options)


def test_a_shard_map_over_too_few_axes_is_refused():
    parallel = make_parallel(2, 2)
    layer = abstract_layer()
    layer.parallel = parallel
    run = jax.shard_map(
        lambda x: layer(x)[0], mesh=parallel.mesh, out_specs=jax.P(), axis_names={"expert"}
    )
    with pytest.raises(ValueError, match="manual over all of those"):
        jax.eval_shape(run, X)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, rare(AxisType.Auto)])
def test_weights_are_created_and_quantized_in_their_shards(axis_type):
    mesh = jax.make_mesh((2, 2, 2), ("data", "expert", "tensor"), axis_types=(axis_type,) * 3)
    parallel = ExpertParallel(mesh, data_axes="data", tensor_axis="tensor", fsdp=True)
    options = {"intermediate_size": 256, "hidden_size": 128, "recipe": "fp8_block"}
    layer, alone = make_layer(parallel=parallel, **options), make_layer(**options)

    def shard_shapes():
        state = jax.tree.leaves(nnx.state(layer.experts))
        return [x.sharding.shard_shape(x.shape) for x in state]

    assert shard_shapes() == [(4, 64, 128), (4, 128, 64), (4, 128, 64)]
    layer.quantize()
    alone.quantize()
    assert shard_shapes()[:2] == [(4, 1, 1), (4, 64, 128)]
    x = normal(9, 128)
    assert_close(layer(x)[0], alone(x)[0])


def test_each_rank_rounds_a_weight_s_gradient_under_its_own_scale():
    """With the same tokens on both ranks the scales agree. Otherwise neither is more accurate."""
    keywords = {"shared_intermediate_size": 16, "recipe": "fp8_tensor"}

    def gradient(call, layer):
        def loss(layer, x):
            return jnp.sin(call(layer, x)).sum()

        gradients = jax.jit(nnx.grad(loss))
        return lambda x: gradients(layer, x)["shared"]["gate"][...]

    on_ranks = gradient(lambda layer, x: layer(x)[0], numpy_layer(on_mesh((2,)), **keywords))
    rounded = gradient(jmoe.reference.moe, numpy_layer(**keywords))
    exact = gradient(jmoe.reference.moe, numpy_layer(**keywords | {"recipe": None}))
    x = normal(64, 48)
    twice = np.concatenate([x[:32], x[:32]])
    assert_close(on_ranks(twice), rounded(twice), 1e-3)
    error = jmoe.testing.relative_error
    assert error(on_ranks(x), rounded(x)) > 1e-2
    assert error(on_ranks(x), exact(x)) < 1.1 * error(rounded(x), exact(x))
