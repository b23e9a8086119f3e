"""The Flax layer against the reference, under transformations, and with bad arguments."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import CONFIG, all_finite, assert_close, make_layer, normal, rare
from layer_inputs import EVERYTHING, MASK, X

import jmoe
from jmoe.routing import ExpertChoice, SparseMixer, TopK
from jmoe.testing import assert_matches_reference


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16},
        {"dtype": jnp.float16, "activation": "geglu"},
        {"activation": jmoe.GLU(limit=0.5, clamp="after"), **EVERYTHING},
        rare({"activation": jmoe.GLU("gelu_tanh", limit=0.5), "dtype": jnp.bfloat16}),
        {"activation": "gelu", "routing": ExpertChoice(3, capacity_factor=2)},
        {
            "activation": lambda gate, up: jnp.tanh(gate) * jnp.sin(up),
            "routing": SparseMixer(epsilon=0.4),
        },
    ],
    ids=["plain", "bfloat16", "geglu", "everything", "clamp", "ungated", "custom"],
)
def test_matches_reference(keywords):
    assert_matches_reference(make_layer(**keywords), X, mask=MASK)


def test_reference_check_notices_a_wrong_gradient():
    class Skewed(jmoe.MoE):
        def __call__(self, x, **keywords):
            return super().__call__(x + 0.01 * (x - jax.lax.stop_gradient(x)), **keywords)

    with pytest.raises(AssertionError, match=r"gradient of x: relative error 0\.01"):
        assert_matches_reference(Skewed(CONFIG, rngs=nnx.Rngs(0)), X)


def test_scan_over_layers_with_remat():
    stack = nnx.vmap(lambda key: jmoe.MoE(CONFIG, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 2)
    )

    def scanned(stack):
        def step(x, layer):
            y, stats = layer(x)
            return x + y, stats.balance_loss

        y, losses = nnx.scan(nnx.remat(step), in_axes=(nnx.Carry, 0))(jnp.asarray(X), stack)
        return jnp.sum(y**2) + losses.sum()

    def unrolled(stack):
        y, total = X, 0
        for i in range(2):
            update, stats = jax.tree.map(lambda w, i=i: w[i], stack)(y)
            y, total = y + update, total + stats.balance_loss
        return jnp.sum(y**2) + total

    actual, expected = (nnx.jit(nnx.value_and_grad(f))(stack) for f in (scanned, unrolled))
    assert_close(actual, expected)
    with pytest.raises(ValueError, match=r"stack of \(2,\) layers"):
        stack(X)


def test_eval_shape_and_parameter_paths():
    layer = nnx.eval_shape(
        lambda: jmoe.MoE(dataclasses.replace(CONFIG, **EVERYTHING), rngs=nnx.Rngs(0))
    )
    shapes = {".".join(path): v.shape for path, v in nnx.to_flat_state(nnx.state(layer))}
    assert shapes == {
        "router.weight": (10, 48),
        "router.bias": (10,),
        "router.selection_bias": (10,),
        "shared_gate": (1, 48),
        **{
            f"{part}.{name}": shape
            for part, e, i in (("experts", 8, 20), ("shared", 1, 12))
            for matrix, full in (("gate", (e, i, 48)), ("up", (e, i, 48)), ("down", (e, 48, i)))
            for name, shape in ((matrix, full), (f"{matrix}_bias", full[:2]))
        },
    }
    y, stats = nnx.eval_shape(lambda layer: layer(X), layer)
    assert (y.shape, stats.expert_ids.shape, stats.expert_load.shape) == (X.shape, (3, 7, 2), (10,))


def test_initializer_sees_the_fan_in():
    layer = make_layer(hidden_size=256, intermediate_size=16)
    assert np.asarray(layer.experts.up[...]).std() == pytest.approx(256**-0.5, rel=0.03)
    assert np.asarray(layer.experts.down[...]).std() == pytest.approx(16**-0.5, rel=0.03)


@pytest.mark.parametrize("shape", [(0, 48), (2, 0, 48), (48,)])
def test_no_tokens_and_a_lone_one(shape):
    layer, x = make_layer(**EVERYTHING), normal(*shape)
    y, stats = jax.device_get(layer(x))
    assert_close(y, jax.jit(jmoe.reference.moe)(layer, x))
    assert all_finite(stats)
    assert stats.expert_load.sum() == 2 * x.size // 48


@pytest.mark.parametrize(
    "keywords", [EVERYTHING | {"recipe": "fp8_tensor"}, {"routing": SparseMixer()}]
)
def test_strict_promotion_modes(keywords):
    layer = make_layer(**keywords)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = nnx.grad(lambda m: m(X.astype(jnp.bfloat16), mask=MASK)[0].sum())
        assert nnx.eval_shape(gradient, layer).router.weight.shape == layer.router.weight.shape


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"routing": TopK(9)}, ValueError, "k=9 is more than the 8 experts"),
        ({"routing": "topk"}, TypeError, "not a routing method"),
        ({"routing": TopK}, TypeError, "pass an instance"),
        ({"hidden_size": 0}, ValueError, "hidden_size=0"),
        ({"num_experts": 8.0}, ValueError, "num_experts=8.0"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor=0"),
        ({"input_jitter": float("nan")}, ValueError, "input_jitter=nan"),
        ({"shared_gate": True}, ValueError, "set shared_intermediate_size"),
        ({"recipe": "int8"}, ValueError, "unknown recipe 'int8'"),
        (
            {"kernel_init": nnx.with_partitioning(nnx.initializers.zeros, (None, None))},
            TypeError,
            "parallel=",
        ),
        ({"backend": "gpu"}, ValueError, "unknown backend 'gpu'"),
        ({"param_dtype": jnp.float8_e4m3fn}, TypeError, "param_dtype has dtype float8_e4m3fn"),
    ],
)
def test_bad_construction(keywords, error, message):
    with pytest.raises(error, match=message):
        make_layer(**keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"x": X[..., :40]}, ValueError, r"x has shape \[3, 7, 40\]; expected \[3, 7, 48\]"),
        ({"mask": MASK.T}, ValueError, r"mask has shape \[7, 3\]; expected \[3, 7\]"),
        ({"mask": MASK.astype(np.float32)}, TypeError, "pass bools"),
        ({"expert_ids": np.zeros((21, 2), int)}, ValueError, r"expected \[3, 7, k\]"),
        ({"expert_ids": np.zeros((3, 7, 3), int)}, ValueError, r"expert_ids has shape.*2\]"),
        ({"expert_ids": np.full((3, 7, 2), 8)}, ValueError, "holds 8, but there are 8 experts"),
    ],
)
def test_bad_call(keywords, error, message):
    with pytest.raises(error, match=message):
        make_layer()(**{"x": X} | keywords)
