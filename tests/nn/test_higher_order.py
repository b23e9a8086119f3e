"""Forward mode and second derivatives, against those of the reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    CONFIG,
    all_finite,
    assert_close,
    make_layer,
    normal,
    on_mesh,
    random_routing,
    random_weights,
    rare,
)
from jax.sharding import AxisType

import jmoe

pytestmark = pytest.mark.newest

X = normal(8, 48)
USES = {
    "jvp": lambda f, a: jax.jvp(f, (a,), (a,)),
    "Hessian-vector product": lambda f, a: jax.jvp(jax.grad(f), (a,), (a,)),
    "gradient penalty": lambda f, a: jax.grad(lambda a: jnp.sum(jax.grad(f)(a)[1] ** 2))(a),
}


def derivatives(use, function, layer):
    return jax.jit(lambda a: USES[use](lambda a: jnp.sum(function(*a) ** 2), a))((layer, X))


def higher_order(layer, x):
    return nnx.view(layer, higher_order=True)(x)[0]


@pytest.mark.parametrize("use", USES)
def test_derivatives_in_the_input_and_all_weights(use):
    layer = make_layer()
    expected = derivatives(use, jmoe.reference.moe, layer)
    assert_close(derivatives(use, higher_order, layer), expected)


@pytest.mark.parametrize("axis_type", [rare(AxisType.Auto), rare(AxisType.Explicit)])
def test_derivatives_on_a_mesh(axis_type):
    found = derivatives("jvp", higher_order, make_layer(parallel=on_mesh((2,), axis_type)))
    assert_close(found, derivatives("jvp", jmoe.reference.moe, make_layer()))


@pytest.mark.parametrize("frozen", [False, rare(True)])
def test_every_part_of_a_layer_and_an_adapter(frozen):
    routing = jmoe.routing.TopK(2, weigh_inputs=True)
    options = {"expert_bias": True, "shared_intermediate_size": 12, "num_zero_experts": 2}
    layer = make_layer(routing=routing, **options)
    if frozen:
        layer.quantize("w4a16")
        layer.recipe = None  # The reference has no forward mode under a recipe.
    layer.add_lora(2, alpha=6, rngs=nnx.Rngs(0))
    for _, factor in nnx.to_flat_state(nnx.state(layer, nnx.LoRAParam)):
        factor.set_value(normal(*factor.shape, scale=0.1))

    def jvp(function):
        return jax.jit(lambda layer: jax.jvp(lambda x: function(layer, x), (X,), (X,)))(layer)

    assert_close(jvp(higher_order), jvp(jmoe.reference.moe))


def test_padding_and_unused_experts_may_hold_nan():
    weights, routing = random_weights(4, 10, 48), random_routing(8, 3, 2)
    routing.expert_ids[0] = -1

    @jax.jit
    def second(x, routing_weights, weights):
        def loss(a):
            changed = dataclasses.replace(routing, weights=a[1])
            return jnp.sum(jmoe.fused_moe(a[0], changed, a[2], higher_order=True) ** 2)

        a = x, routing_weights, weights
        return jax.jvp(jax.grad(loss), (a,), (jax.tree.map(jnp.ones_like, a),))

    x = X.copy()
    expected = jax.device_get(second(x, routing.weights, weights))
    x[0] = routing.weights[0] = weights.up[3] = weights.down[3] = np.nan
    found = second(x, routing.weights, weights)
    assert all_finite(found)
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"recipe": "fp8_block"}, "rounding of recipe 'fp8_block'"),
        ({"parallel": on_mesh((2,), fp8_combine=True)}, "rounding of fp8_combine"),
        ({"parallel": on_mesh((2,), num_slots=10)}, "does not support a placement"),
    ],
)
def test_what_the_slower_path_cannot_compute_is_refused(keywords, reason):
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(lambda: higher_order(jmoe.MoE(CONFIG, rngs=nnx.Rngs(0), **keywords), X))


def test_explain_names_the_slower_path():
    assert "none: higher_order=True" in nnx.view(make_layer(), higher_order=True).explain(4)
