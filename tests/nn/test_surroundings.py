"""Latent projections, norms, rarer routers and shared experts, under every other choice."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import CONFIG, all_finite, assert_close, make_layer, normal, on_mesh, rare
from jax.sharding import AxisType

import jmoe
from jmoe import Norm
from jmoe.config import EXTRA_PATHS, extra_shapes
from jmoe.nn.extras import variable_at
from jmoe.nn.stack import stack_layers
from jmoe.norms import PLACES
from jmoe.quant import Recipe
from jmoe.routing import Sinkhorn, TopK
from jmoe.routing.capacity import over_sequence_capacity
from jmoe.testing import assert_matches_reference, relative_error

X = normal(2, 8, 48)
MASK = np.arange(16).reshape(2, 8) % 5 != 3
SHARED = dataclasses.replace(CONFIG, shared_intermediate_size=16)
LATENT = dataclasses.replace(SHARED, latent_size=32)
# Here the shared experts run in the same call as the routed ones.
BESIDE = dataclasses.replace(
    SHARED,
    routing=TopK(2, score="sigmoid", scale=2.5, soft_cap=3.0),
    num_shared_logits=2,
    num_zero_experts=1,
    router_bias=True,
    selection_bias=True,
    routing_scale="global",
    shared_activation="relu2",
    shared_scale=0.5,
    output_bias=True,
    sequence_capacity=2,
    capacity_factor=1.0,
)
EVERYTHING = dataclasses.replace(
    BESIDE,
    num_zero_experts=0,
    latent_size=32,
    logit_scale=1.5,
    routing_scale="per_expert",
    router_mlp_size=12,
    carries_router_state=True,
    norms=[
        Norm(place, offset=i % 2, weigh_first=i % 3 == 1, per_expert=place == "expert_output")
        for i, place in enumerate(PLACES)
    ],
)
WEIGHED_INPUTS = dataclasses.replace(
    CONFIG, routing=TopK(2, weigh_inputs=True), norms=(Norm("expert_output", epsilon=1e-30),)
)


def layer_of(config, seed=0, **keywords):
    """Makes a layer whose scales and norms' weights are not all ones."""
    layer = make_layer(config, seed=seed, **keywords)
    for path, shape in extra_shapes(layer.config).items():
        variable = variable_at(layer, path)
        variable[...] += normal(*shape, seed=seed + len(path), scale=0.1).astype(variable.dtype)
    return layer


def test_the_paths_that_a_naming_may_use_are_those_of_a_layer():
    assert set(extra_shapes(EVERYTHING)) == set(EXTRA_PATHS)
    layer = jax.eval_shape(lambda: jmoe.MoE(EVERYTHING, rngs=nnx.Rngs(0)))
    assert all(f"{path}=" in str(layer) for path in EXTRA_PATHS)


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        (EVERYTHING, {}),
        rare(BESIDE, {}),
        rare(WEIGHED_INPUTS, {}),
        rare(LATENT, {"num_zero_experts": 2}),
        rare(EVERYTHING, {"backend": "xla", "expert_bias": True}),
        rare(LATENT, {"dtype": jnp.bfloat16, "norms": (Norm("routed_output"),)}),
        rare(LATENT, {"recipe": "fp8_block", "norms": (Norm("expert_output"),)}),
        rare(BESIDE, {"recipe": "fp8_tensor", "shared_recipe": "w4a16"}),
    ],
)
def test_output_and_gradients(config, keywords):
    x = np.where(MASK[..., None], X, np.nan)
    assert_matches_reference(layer_of(config, **keywords), x, mask=MASK)


@pytest.mark.parametrize(
    ("config", "shape", "keywords"),
    [
        rare(EVERYTHING, (2, 2, 2), {"fsdp": True, "num_slots": 10}),
        rare(EVERYTHING, (4,), {"axis_type": AxisType.Explicit, "max_tokens": 2}),
        rare(EVERYTHING, (2,), {"dispatch": "replicated"}),
        rare(BESIDE, (2, 2, 2), {"dispatch": "split_active"}),
        rare(LATENT, (2,), {}),
    ],
)
def test_on_a_mesh(config, shape, keywords):
    assert_matches_reference(layer_of(config, parallel=on_mesh(shape, **keywords)), X, mask=MASK)


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", [EVERYTHING, BESIDE])
def test_higher_order_lora_and_stacks(config):
    layers = [layer_of(config, seed) for seed in range(2)]
    stack = stack_layers(lambda i: nnx.clone(layers[i]), [0, 1])
    assert_close(stack(X, layer_index=1)[0], jmoe.reference.moe(layers[1], X))
    assert_matches_reference(nnx.view(layers[0], higher_order=True), X, mask=MASK)
    layer = layers[1]
    layer.add_lora(2, rngs=nnx.Rngs(1))
    for part in (layer.experts, layer.shared):
        part.down_lora_b[...] = normal(*part.down_lora_b.shape)
    adapted = layer(X)[0]
    assert_close(adapted, jmoe.reference.moe(layer, X))
    layer.merge_lora()
    assert_close(layer(X)[0], adapted)


@pytest.mark.exhaustive
def test_linen_pickles_and_a_carried_state():
    layer, previous = layer_of(EVERYTHING), normal(2, 8, 12)
    state, router = layer.router_state(X, previous), jax.device_get(layer.router)
    expected = X @ router.state_weight[...].T + router.state_bias[...]
    assert_close(state, expected + previous * router.state_scale[...])
    y = layer(X, router_input=state)[0]
    assert_close(y, jmoe.reference.moe(layer, X, router_input=state))
    assert relative_error(layer(X)[0], y) > 0.01
    assert_close(pickle.loads(pickle.dumps(layer))(X, router_input=state)[0], y)

    module = jmoe.LinenMoE(EVERYTHING)
    kinds = {"params": nnx.Param, "SelectionBias": jmoe.SelectionBias}
    variables = {name: nnx.to_pure_dict(nnx.state(layer, kind)) for name, kind in kinds.items()}
    initial = jax.eval_shape(module.init, jax.random.key(0), X)
    assert jax.tree.structure(initial) == jax.tree.structure(variables)
    assert_close(module.apply(variables, X, previous, method="router_state"), state)
    assert_close(module.apply(variables, X, router_input=state)[0], y)


@pytest.mark.exhaustive
def test_bad_tokens_and_padding_spoil_nothing():
    layer, x = layer_of(EVERYTHING), X.copy()
    x[0, 0] = np.inf
    y, pull_back = jax.vjp(lambda layer: layer(x, mask=MASK)[0], nnx.view(layer))
    assert np.isnan(y[0, 0]).all()
    assert all_finite(y[:, 1:])
    assert not y[~MASK].any()
    assert all_finite(pull_back(np.where(MASK[..., None], X, np.nan)))
    assert layer(X[:, :0])[0].shape == (2, 0, 48)


@pytest.mark.exhaustive
def test_under_strict_flags():
    layer, x, mask = layer_of(EVERYTHING), jax.device_put(X), jax.device_put(MASK)
    expected = jmoe.reference.moe(layer, x, mask=mask)
    with (
        jax.debug_nans(True),
        jax.transfer_guard("disallow"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        y = layer(x, mask=mask, router_input=layer.router_state(x))[0]
    assert_close(y, expected)


def test_a_norm_on_each_expert_keeps_no_row_for_the_backward_pass():
    layer = jax.eval_shape(lambda: jmoe.MoE(WEIGHED_INPUTS, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((500, 48), jnp.float32)
    kept = jax.eval_shape(lambda *inputs: jax.vjp(lambda f, x: f(x)[0], *inputs)[1], layer, x)
    assert max(each.size for each in jax.tree.leaves(kept)) == x.size
    assert "each assignment runs as a token" in layer.explain(500)


@pytest.mark.parametrize("capacity", [1, 3, 30])
def test_a_capacity_for_each_sequence(capacity):
    rng = np.random.default_rng(capacity)
    ids, segments = rng.integers(-1, 3, (3, 12, 2)), rng.integers(0, 2, (3, 12))
    ids[0] = segments[0] = 0  # One sequence that sends everything to one expert.
    expected, seen = [], []
    for row, position, choice in np.ndindex(ids.shape):
        key = row, segments[row, position], ids[row, position, choice]
        expected.append(key[2] >= 0 and seen.count(key) >= capacity)
        seen.append(key)
    found = jax.jit(over_sequence_capacity, static_argnums=2)(ids, segments, capacity)
    assert found.ravel().tolist() == expected


@pytest.mark.exhaustive
def test_a_shared_expert_keeps_its_own_recipe():
    layer = layer_of(LATENT, recipe="fp8_tensor", shared_recipe=Recipe())
    assert "for the shared expert: unquantized" in layer.explain(16)
    layer.calibrate(normal(64, 48))
    layer.quantize()
    assert layer.experts.input_scale is not None
    assert layer.shared.input_scale is None
    assert isinstance(layer.shared.up, nnx.Param)
    assert not isinstance(layer.experts.up, nnx.Param)
    assert_close(layer(X)[0], jmoe.reference.moe(layer, X), 2e-2)
    rounded = jmoe.round_to_grid(layer_of(LATENT, shared_recipe="fp8_channel"), layer)
    assert (rounded.shared_recipe.weights, bool(rounded.shared_recipe.activations)) == (None, True)

    own = jmoe.quantization_report(layer, X, recipes=["w4a16"])["w4a16"]
    jmoe.apply_recipe(layer, None)
    assert layer.shared_recipe is None
    assert "shared_recipe" not in vars(layer)
    both = jmoe.quantization_report(layer, X, recipes=["w4a16"])["w4a16"]
    assert 0 < own.relative_l2 < both.relative_l2
    assert own.weight_bytes > both.weight_bytes
    jmoe.apply_recipe(layer, "fp8_tensor", shared_recipe="w4a16", quantize=True)
    assert layer.shared.up.format.element == "int4"


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        (CONFIG, {"norms": (Norm("output"),) * 2}, "one norm at most"),
        (CONFIG, {"norms": Norm("output")}, "must be a tuple"),
        (CONFIG, {"norms": (Norm("shared_output"),)}, "needs a shared expert"),
        (CONFIG, {"shared_scale": 0.5}, "shared_scale=0.5 needs a shared expert"),
        (CONFIG, {"shared_activation": "relu"}, "needs a shared expert"),
        (CONFIG, {"carries_router_state": True}, "set router_mlp_size"),
        (CONFIG, {"routing_scale": True}, "unknown routing_scale"),
        (CONFIG, {"sequence_capacity": 0}, "at least 1"),
        (BESIDE, {"shared_gate": True}, "use one"),
        (BESIDE, {"routing": Sinkhorn(2)}, "use a TopK"),
        (BESIDE, {"norms": (Norm("expert_output"),)}, "not defined for zero experts"),
    ],
)
def test_refused_configs(config, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataclasses.replace(config, **fields)


def test_refused_calls():
    with pytest.raises(ValueError, match="per_expert=True applies to 'expert_output'"):
        Norm("output", per_expert=True)
    layer = make_layer(LATENT, shared_recipe="fp8_block")
    with pytest.raises(ValueError, match="with latent_size=32, copies of an MLP"):
        jmoe.upcycle(layer, gate=normal(20, 48), up=normal(20, 48), down=normal(48, 20))
    with pytest.raises(ValueError, match="cannot differentiate the rounding of recipe 'fp8_block'"):
        nnx.view(layer, higher_order=True)(X)
    with pytest.raises(ValueError, match="router has no state"):
        layer.router_state(X)
    layer.config = dataclasses.replace(LATENT, output_bias=True)
    with pytest.raises(ValueError, match="calls for output_bias, which the layer lacks"):
        layer(X)
