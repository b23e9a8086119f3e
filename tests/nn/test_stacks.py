"""Stacks of layers: calling one layer in place, and stacks along other axes than the first."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import CONFIG, PALLAS_BACKENDS, assert_close, make_layer, normal, on_mesh, rare
from jax.sharding import NamedSharding, PartitionSpec
from layer_inputs import EVERYTHING

import jmoe
from jmoe.backends import registry
from jmoe.nn.stack import stack_layers
from jmoe.pallas_kernels.interpret import Interpreter

X = normal(8, 48)
BIASED = dataclasses.replace(CONFIG, num_experts=4, selection_bias=True)
call = jax.jit(lambda stack, x, index: stack(x, layer_index=index))
reference = jax.jit(jmoe.reference.moe)


def stacked(layers):
    return stack_layers(layers.__getitem__, range(len(layers)))


def on_axis(axis, count, config=BIASED, **keywords):
    layer = jmoe.MoE(config, rngs=nnx.Rngs(0), **keywords)
    return jax.tree.map(lambda w: np.stack([np.asarray(w)] * count, min(axis, w.ndim)), layer)


@pytest.mark.newest
@pytest.mark.parametrize("backend", ["auto", rare("xla")])
def test_a_layer_of_a_stack_is_that_layer(backend):
    layers = [make_layer(seed=seed, backend=backend, **EVERYTHING) for seed in range(3)]
    stack = stacked(layers)
    for index, layer in enumerate(layers):
        assert_close(call(stack, X, index)[0], reference(layer, X))
    assert_close(reference(stack, X, layer_index=2), reference(layers[2], X))
    assert np.isnan([call(stack, X, index)[0] for index in (-1, 3)]).all()


@pytest.mark.newest
@pytest.mark.parametrize("backend", PALLAS_BACKENDS)
@pytest.mark.parametrize("num_tokens", [8, rare(72)])
def test_the_kernels_read_a_layer_of_a_stack(backend, num_tokens):
    keywords = {"backend": backend, "param_dtype": jnp.bfloat16, "num_experts": 4}
    layers = [make_layer(seed=seed, **keywords) for seed in range(3)]
    x = normal(num_tokens, 48, dtype=jnp.bfloat16)
    with registry.interpreter(Interpreter(False, "eager")):
        assert_close(call(stacked(layers), x, 1)[0], reference(layers[1], x), 1e-2)


@pytest.mark.parametrize(
    "keywords",
    [
        {"dispatch": "low_latency"},
        rare({"dispatch": "replicated", "num_slots": 12}),
        rare({"dispatch": "all_to_all", "num_slots": 12}),
        rare({"dispatch": "split_active"}),
        rare({"axis_type": jax.sharding.AxisType.Explicit}),
        rare({"shape": (2, 2, 2)}),
        rare({"shape": (2, 2, 2), "fsdp": True}),
    ],
    ids=str,
)
def test_a_layer_of_a_stack_on_a_mesh(keywords):
    parallel = on_mesh(**{"shape": (4,)} | keywords)
    stack = stacked([make_layer(seed=seed, parallel=parallel) for seed in range(2)])
    for index in range(2):
        assert_close(call(stack, X, index)[0], reference(make_layer(seed=index), X))


@pytest.mark.parametrize("frozen", [True, rare(False)])
def test_a_quantized_layer_of_a_stack_keeps_its_own_static_scales(frozen):
    layers = [make_layer(seed=seed, recipe="fp8_tensor") for seed in range(2)]
    for layer, scale in zip(layers, (0.01, 1000), strict=True):
        layer.experts.input_scale = jmoe.FrozenWeight(jnp.full(8, scale, jnp.float32))
        if frozen:
            layer.quantize()
    assert_close(call(stacked(layers), X, 0)[0], reference(layers[0], X), 2e-2)


@pytest.mark.exhaustive
def test_the_gradient_of_a_layer_of_a_stack_reaches_no_other():
    stack = stacked([make_layer(seed=seed) for seed in range(3)])
    found = jax.jit(jax.grad(lambda stack: stack(X, layer_index=1)[0].sum()))(stack)
    expected = jax.jit(jax.grad(lambda stack: reference(stack, X, layer_index=1).sum()))(stack)
    assert_close(found, expected)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("dtype", "ranks"), [(jnp.float32, 1), (jnp.bfloat16, 1), (jnp.bfloat16, 2)]
)
def test_decoding_under_scan_copies_no_layer(dtype, ranks):
    config = dataclasses.replace(CONFIG, hidden_size=1024, intermediate_size=512, num_experts=32)
    layer = nnx.eval_shape(lambda: jmoe.MoE(config, param_dtype=dtype, rngs=nnx.Rngs(0)))
    parallel = on_mesh((ranks,), dispatch="replicated")
    layer.parallel = parallel if ranks > 1 else None

    def four_of(w):
        spec = PartitionSpec(None, "expert") if w.ndim == 3 else PartitionSpec()
        return jax.ShapeDtypeStruct(
            (4, *w.shape), dtype, sharding=NamedSharding(parallel.mesh, spec)
        )

    def decode(stack, x):
        return jax.lax.scan(lambda x, i: (stack(x, layer_index=i)[0], None), x, jnp.arange(4))[0]

    x = jax.ShapeDtypeStruct((1, 1024), dtype)
    memory = jax.jit(decode).lower(jax.tree.map(four_of, layer), x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 24 * 2**20  # One layer has 192 MiB in float32.


def test_a_bad_layer_index_is_refused():
    stack = on_axis(0, 3)
    with pytest.raises(ValueError, match="layer_index=3, but the stack has layers 0 to 2"):
        stack(X, layer_index=3)
    with pytest.raises(TypeError, match="layer_index has dtype float32"):
        stack(X, layer_index=np.float32(1))
    with pytest.raises(ValueError, match="leave it out for a single layer"):
        make_layer()(X, layer_index=0)
    with pytest.raises(ValueError, match="not stacked on leading axes"):
        on_axis(1, 3)(X, layer_index=0)
    stack.rngs = nnx.data(nnx.Rngs(0).routing)
    with pytest.raises(ValueError, match=r"call eval\(\) on the stack"):
        stack(X, layer_index=0)


@pytest.mark.parametrize(
    ("axis", "count", "shared_size"), [(0, 3, 0), (1, 3, 0), (2, 4, 0), (0, 4, 8), (1, 4, 8)]
)
def test_the_selection_bias_balances_experts_on_any_axis(axis, count, shared_size):
    stack = on_axis(axis, count, dataclasses.replace(BIASED, shared_intermediate_size=shared_size))
    stack.update_selection_bias(np.stack([[9, 1, 1, 1]] * count, min(axis, 1)), rate=1.0)
    expected = np.stack([[-1, 1, 1, 1]] * count, min(axis, 1))
    np.testing.assert_array_equal(stack.router.selection_bias[...], expected)


def test_a_stack_whose_shapes_are_ambiguous_warns_and_is_right_under_vmap():
    load = np.array([[9, 1, 1, 1]] * 4)
    with pytest.warns(UserWarning, match="as many layers as experts"):
        on_axis(0, 4).update_selection_bias(load)
    stack = on_axis(1, 4)
    update = nnx.vmap(
        lambda layer, load: layer.update_selection_bias(load, rate=1.0), in_axes=(1, 0)
    )
    update(stack, load)
    assert stack.router.selection_bias[...].T.tolist() == [[-1, 1, 1, 1]] * 4


def test_what_needs_leading_axes_refuses_other_stacks():
    stack = on_axis(1, 3, parallel=on_mesh((2,), num_slots=4))
    dense = {"gate": normal(20, 48), "up": normal(20, 48), "down": normal(48, 20)}
    for use in (
        lambda: jmoe.by_expert(stack, nnx.state(stack)),
        lambda: stack.placement,
        lambda: stack.mark_dead(0),
        lambda: jmoe.upcycle(stack, **dense),
    ):
        with pytest.raises(ValueError, match="not stacked on leading axes"):
            use()
    with pytest.raises(ValueError, match="stacked inside their matrices"):
        on_axis(2, 3).quantize("fp8_channel")


def test_a_stack_on_axis_1_is_quantized_as_its_layers_are():
    stack, layer = on_axis(1, 3), jmoe.MoE(BIASED, rngs=nnx.Rngs(0))
    for each in stack, layer:
        each.quantize("fp8_tensor")
    assert_close(jax.tree.map(lambda w: w[:, 2], stack), layer, 0)


@pytest.mark.exhaustive
def test_a_layer_of_a_stack_inside_the_callers_shard_map():
    parallel = on_mesh((4,))
    stack = stacked([make_layer(seed=seed, parallel=parallel) for seed in range(2)])
    by_token, specs = PartitionSpec("expert"), jax.tree.map(lambda w: w.sharding.spec, stack)
    run = jax.shard_map(
        lambda stack, x: stack(x, layer_index=1)[0],
        mesh=parallel.mesh,
        in_specs=(specs, by_token),
        out_specs=by_token,
    )
    assert_close(jax.jit(run)(stack, X), reference(make_layer(seed=1), X))
