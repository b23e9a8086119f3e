"""`keep_codes` quantizes once for several microbatches, and changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, make_layer, normal, on_mesh, rare

import jmoe

X = normal(2, 8, 48)


def gradients(layer, x):
    return nnx.grad(lambda layer, x: jnp.sin(layer(x)[0]).sum(), argnums=(0, 1))(layer, x)


step = nnx.jit(gradients)


@pytest.mark.parametrize(
    "keywords",
    [
        {"recipe": "fp8_channel"},
        rare({"recipe": "fp8_block", "backend": "xla"}),
        rare({"recipe": "nvfp4"}),
        {"recipe": "fp8_tensor", "parallel": (2,)},
    ],
    ids=str,
)
def test_gradients_are_those_without_it(keywords):
    layer = make_layer(**keywords | ({"parallel": on_mesh((2,))} if "parallel" in keywords else {}))
    expected, paths = step(layer, X[0]), jax.tree.structure(nnx.state(layer))
    with jmoe.keep_codes(layer):
        assert_close(step(layer, X[0]), expected)
    assert jax.tree.structure(nnx.state(layer)) == paths


def test_calls_read_the_codes_and_not_the_floats():
    layer = make_layer(recipe="fp8_channel")
    expected = step(layer, X[0])
    with jmoe.keep_codes(layer):
        for name in ("gate", "up", "down"):
            getattr(layer.experts, name)[...] *= np.nan
        assert_close(step(layer, X[0]), expected)


def test_a_stack_of_layers_in_a_loop_over_microbatches():
    stack = jax.tree.map(
        lambda *w: jnp.stack(w), *(make_layer(recipe="mxfp8", seed=i) for i in (0, 1))
    )

    def loss(stack, x):
        return jax.lax.scan(lambda x, layer: (layer(x)[0], None), x, stack)[0].sum()

    def accumulate(stack):
        graph, parameters, rest = nnx.split(stack, nnx.Param, ...)
        gradient = jax.grad(lambda parameters, x: loss(nnx.merge(graph, parameters, rest), x))
        return jax.lax.map(lambda x: gradient(parameters, x), X)

    @nnx.jit
    def both(stack):
        with jmoe.keep_codes(stack):
            kept = accumulate(stack)
        return kept, accumulate(stack)

    assert_close(*both(stack))


def test_new_weights_drop_the_codes():
    layer = make_layer(recipe="fp8_channel")
    with jmoe.keep_codes(layer):
        assert nnx.state(layer, jmoe.FrozenWeight)
        jmoe.apply_recipe(layer, "mxfp4")
        assert not nnx.state(layer, jmoe.FrozenWeight)


def test_a_layer_without_a_recipe_is_left_alone_and_other_models_are_refused():
    with jmoe.keep_codes(layer := make_layer()):
        assert not nnx.state(layer, jmoe.FrozenWeight)
    with pytest.raises(ValueError, match=r"holds no jmoe\.MoE"), jmoe.keep_codes(nnx.Dict()):
        pass
