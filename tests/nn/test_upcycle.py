"""An upcycled layer gives the output of the dense MLP, which NumPy computes."""

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import CONFIG, assert_close, make_layer, normal, on_mesh

import jmoe
from jmoe.routing import SparseMixer, TopK

H, WIDTH = CONFIG.hidden_size, CONFIG.intermediate_size
X = normal(16, H)


def dense(pieces, *stack, biases=False):
    d = int(pieces * WIDTH)
    shapes = {"gate": (d, H), "up": (d, H), "down": (H, d)}
    shapes |= {"gate_bias": (d,), "up_bias": (d,), "down_bias": (H,)} if biases else {}
    named = enumerate(shapes.items())
    return {name: normal(*stack, *shape, seed=i, scale=0.2) for i, (name, shape) in named}


def swiglu(x, gate, up, down, gate_bias=0, up_bias=0, down_bias=0):
    g = x @ gate.T + gate_bias
    return (g / (1 + np.exp(-g)) * (x @ up.T + up_bias)) @ down.T + down_bias


def test_copies_give_the_output_and_the_router_no_gradient():
    layer, mlp = make_layer(), dense(1)
    router = np.array(layer.router.weight[...])
    jmoe.upcycle(layer, **mlp)
    np.testing.assert_array_equal(layer.router.weight[...], router)
    loss = nnx.value_and_grad(lambda layer: ((y := layer(X)[0]).mean(), y), has_aux=True)
    (_, y), gradients = jax.jit(loss)(layer)
    assert_close(y, swiglu(X, **mlp))
    assert np.abs(gradients["router"]["weight"][...]).max() < 1e-7


def test_narrow_experts_with_every_option():
    routing = TopK(4, score="sigmoid", scale=2.5, num_groups=3, top_groups=2, group_score="top2")
    flags = dict.fromkeys(["expert_bias", "router_bias", "selection_bias", "shared_gate"], True)
    layer = make_layer(num_experts=12, routing=routing, shared_intermediate_size=8, **flags)
    mlp = dense(2, biases=True)
    jmoe.upcycle(layer, **mlp)
    y, stats = layer(X)
    assert_close(y, swiglu(X, **mlp))
    assert np.count_nonzero(stats.expert_load) > 4

    jmoe.upcycle(layer, **dense(2))  # The biases that are left out are zero.
    assert_close(layer(X)[0], swiglu(X, **dense(2)))


@pytest.mark.newest
def test_a_stack_keeps_its_sharding_and_its_placement():
    parallel, mlp = on_mesh((2, 2, 2), fsdp=True, num_slots=10), dense(2, 3)
    with jax.set_mesh(parallel.mesh):
        make = nnx.vmap(lambda key: jmoe.MoE(CONFIG, parallel=parallel, rngs=nnx.Rngs(key)))
        stack = make(jax.random.split(jax.random.key(0), 3))
        slots = [np.roll([*range(8), 3, 0], i) for i in range(3)]
        stack.set_placement([jmoe.parallel.Placement(s, num_experts=8, num_ranks=2) for s in slots])
        before = stack.experts.up[...].sharding
        jmoe.upcycle(stack, **mlp)
    assert stack.experts.up[...].sharding == before
    for i, row in enumerate(slots):
        expected = np.stack(np.split(2 * mlp["down"][i], 2, axis=1))[row % 2]
        np.testing.assert_array_equal(np.asarray(stack.experts.down[...])[i], expected)


@pytest.mark.parametrize(
    ("settings", "mlp", "message"),
    [
        ({"routing": TopK(2, normalize=False)}, dense(1), "do not add up to it"),
        ({"routing": TopK(2, weigh_inputs=True)}, dense(1), "do not add up to it"),
        ({"routing": SparseMixer(2)}, dense(1), "do not add up to it"),
        ({"num_zero_experts": 1}, dense(1), "would skip the MLP"),
        ({}, dense(4), "k=2 must be a multiple of 4"),
        ({"routing": TopK(3)}, dense(3), "num_experts=8 must be a multiple of 3"),
        ({"routing": TopK(4, num_groups=4)}, dense(4), "num_groups=2 must be a multiple of 4"),
        ({}, dense(1) | {"up": dense(1)["up"].T}, "its kernel transposed"),
        ({}, dense(1) | {"down": dense(2)["down"]}, r"down has shape \[48, 40\]"),
        ({}, dense(1) | {"gate": None}, "needs gate="),
        ({}, dense(1, biases=True), "has gate_bias.*expert_bias"),
        ({"activation": "relu2"}, dense(1), "has gate,.*a gated activation"),
        ({}, dense(1.5), "does not divide the MLP's 30"),
    ],
)
def test_what_cannot_give_the_output_is_refused(settings, mlp, message):
    layer = make_layer(**settings)
    before = layer.experts.up.get_value()
    with pytest.raises(ValueError, match=message):
        jmoe.upcycle(layer, **mlp)
    assert layer.experts.up.get_value() is before


def test_the_layer_must_hold_floats():
    with pytest.raises(TypeError, match="outside jit"):
        jmoe.upcycle(nnx.eval_shape(lambda: jmoe.MoE(CONFIG, rngs=nnx.Rngs(0))), **dense(1))
    layer = make_layer()
    layer.quantize("fp8_channel")
    with pytest.raises(ValueError, match="upcycle it first, and then quantize"):
        jmoe.upcycle(layer, **dense(1))
