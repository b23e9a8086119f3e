"""Expert parallelism on simulated devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import CONFIG, assert_close, layer_gradients, make_layer, normal
from jax.sharding import AxisType

import jmoe
from jmoe.parallel import ExpertParallel

OPTIONS = {"shared_intermediate_size": 12, "expert_bias": True, "capacity_factor": 1.5}
X = normal(4, 7, 48)  # 28 tokens do not divide over 8 devices.
MASK = np.arange(7) < np.array([[0], [7], [7], [3]])


def make_parallel(data, expert, axis_type=AxisType.Explicit):
    mesh = jax.make_mesh((data, expert), ("data", "expert"), axis_types=(axis_type,) * 2)
    return ExpertParallel(mesh, data_axes=("data",), dispatch="all_to_all")


@functools.cache
def on_one_device():
    return layer_gradients(make_layer(**OPTIONS), X, mask=MASK)


@pytest.mark.parametrize(
    ("data", "expert", "axis_type"),
    [(1, 8, AxisType.Auto), (2, 2, AxisType.Explicit), (2, 1, AxisType.Auto)],
)
def test_output_statistics_and_raw_gradients_match_one_device(data, expert, axis_type):
    parallel = make_parallel(data, expert, axis_type)
    with jax.set_mesh(parallel.mesh):
        layer = make_layer(parallel=parallel, **OPTIONS)
        x = jax.device_put(X, jax.P(("data", "expert") if data * expert <= 4 else None))
        actual = layer_gradients(layer, x, mask=MASK)
    assert_close(actual, on_one_device())
    assert layer.experts.up[...].addressable_shards[0].data.shape == (8 // expert, 20, 48)


@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_tensor"])
def test_fp8_matches_one_device(recipe):
    x = X * np.logspace(0, 1, 4, dtype=np.float32)[:, None, None]
    actual = layer_gradients(make_layer(parallel=make_parallel(1, 4), recipe=recipe), x)
    expected = layer_gradients(make_layer(recipe=recipe), x)
    assert_close(actual[0], expected[0])
    assert_close(actual, expected, 5e-3)


def test_reference_check_of_a_parallel_layer():
    parallel = make_parallel(1, 4)
    x = jax.device_put(X, jax.NamedSharding(parallel.mesh, jax.P("expert")))
    jmoe.testing.assert_matches_reference(make_layer(parallel=parallel, dtype=jnp.bfloat16), x)


def test_sharded_tokens_without_expert_parallelism():
    mesh = jax.make_mesh((4,), ("data",))
    with jax.set_mesh(mesh):
        y, _ = make_layer()(jax.device_put(X, jax.P("data")))
    assert y.sharding.spec[0] == "data"
    assert_close(y, make_layer()(X)[0])


@pytest.mark.parametrize("num_tokens", [0, 1])
def test_fewer_tokens_than_devices(num_tokens):
    x = normal(num_tokens, 48)
    assert_close(make_layer(parallel=make_parallel(1, 4))(x), make_layer()(x))


def test_quantized_layer_stays_sharded():
    layer, alone = (
        make_layer(parallel=make_parallel(1, 4), recipe="nvfp4"),
        make_layer(recipe="nvfp4"),
    )
    for each in (layer, alone):
        each.calibrate(X)
        each.quantize()
    assert {
        part.addressable_shards[0].data.shape[0] for part in jax.tree.leaves(layer.experts.up)
    } == {2}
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
    layer = make_layer(parallel=make_parallel(1, 4))
    with jax.set_mesh(make_parallel(2, 2).mesh), pytest.raises(ValueError, match="its own mesh"):
        layer(X)


def test_fp8_travels_as_bytes_in_both_passes():
    parallel = make_parallel(1, 4)
    layer = make_layer(hidden_size=256, parallel=parallel, recipe="fp8_block", dtype=jnp.bfloat16)
    step = jax.jit(jax.grad(lambda m, x: jnp.sum(m(x)[0].astype(jnp.float32) ** 2), (0, 1)))
    text = step.lower(layer, normal(32, 256)).compile().as_text()
    payloads = re.findall(r"= \(?(\w+)\[8,(\d+)\].* all-to-all\(", text)
    row = 256 + 2 * 4  # Codes, and a float32 scale for each 128.
    assert sorted((dtype, int(width)) for dtype, width in payloads) == [
        ("u16", 256),  # The output.
        ("u16", 256),  # The input's gradient.
        ("u32", 2),  # The routing weights' gradient.
        ("u8", row),  # The output's cotangent.
        ("u8", row + 2 * 8),  # The input, with its ids and weights.
    ]
    sent = f"{3 * 8 * (row + 16):,} to dispatch and {3 * 8 * 512:,} to combine"
    assert sent in layer.explain(num_tokens=32)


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
        ({"dispatch": "deepep"}, "unknown dispatch 'deepep'.*'all_to_all'"),
    ],
)
def test_bad_settings(keywords, message):
    with pytest.raises(ValueError, match=message):
        ExpertParallel(make_parallel(2, 2).mesh, **keywords)


def test_experts_that_do_not_divide():
    with pytest.raises(ValueError, match="num_experts=6 does not divide over the 4 ranks"):
        make_layer(num_experts=6, parallel=make_parallel(1, 4))
