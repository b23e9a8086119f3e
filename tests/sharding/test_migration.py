"""Moving experts and their optimizer state between slots, and checkpoints across placements."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import CONFIG, assert_close, normal, on_mesh, routings
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from numpy_layers import numpy_layer
from placed_layers import CROWDED, SHUFFLED, SURVIVORS, placed_layer, placement, saved

import jmoe
from jmoe.sharding import migration

X = normal(512, 48)
ZIPF = routings((512,), 8)["zipf"]


@settings(max_examples=25)
@given(st.integers(0, 999))
def test_a_move_keeps_every_bit(seed):
    rng = np.random.default_rng(seed)
    old = rng.permutation(np.r_[np.arange(8), rng.integers(-1, 8, 4)]).astype(np.int32)
    new = rng.integers(0, 8, 12, np.int32)
    words = rng.integers(0, 2**16, (9, 5, 64), np.uint16)  # With NaNs and subnormals.
    arrays = [("up", words[old].view(jnp.bfloat16))]
    (moved,) = migration.move_slots(on_mesh((4,)), arrays, old, new)
    np.testing.assert_array_equal(np.asarray(moved).view(np.uint16), words[new])


def test_a_copy_by_expert_does_not_follow_the_layer():
    layer = numpy_layer(on_mesh((4,)))
    copy, expected = jmoe.by_expert(layer, nnx.state(layer)), saved(layer)
    layer.set_placement(placement(7, 0, 3, 1, 2, 6, 5, 4))
    chex.assert_trees_all_equal(jax.device_get(copy), expected)


def test_optax_states_and_averages_move_along():
    layer, _ = placed_layer()
    average = jax.device_get(nnx.state(layer, nnx.Param))
    masked = optax.masked(optax.trace(0.9), lambda p: jax.tree.map(lambda x: x.ndim == 3, p))
    _, state = jax.jit(lambda p: masked.update(p, masked.init(p)))(average)
    layer.set_placement(SHUFFLED, optimizer=[state, average])
    for moved in (state.inner_state.trace, average):
        np.testing.assert_array_equal(moved["experts"]["up"][...], layer.experts.up[...])
    restored = jmoe.by_slot(layer, jax.device_get(jmoe.by_expert(layer, state)))
    chex.assert_trees_all_equal(*jax.device_get([restored, state]))


class Model(nnx.Module):
    def __init__(self, parallel):
        self.layers = nnx.List(
            [jmoe.MoE(CONFIG, parallel=parallel, rngs=nnx.Rngs(i)) for i in (0, 1)]
        )


@nnx.jit
def train_step(model, optimizer):
    def loss(model):
        return sum(jnp.sin(layer(X, **ZIPF)[0]).sum() for layer in model.layers)

    optimizer.update(model, nnx.grad(loss)(model))


def start_training(parallel):
    model = Model(parallel)
    return model, nnx.Optimizer(model, optax.adam(1e-2, eps=1e-2), wrt=nnx.Param)


def test_training_across_a_move_and_a_checkpoint(tmp_path):
    def states(model, optimizer):
        return {
            name: jmoe.by_expert(model, nnx.state(x))
            for name, x in (("model", model), ("optimizer", optimizer))
        }

    parallel = on_mesh((2, 4, 1), AxisType.Explicit, num_slots=12, fsdp=True, dispatch="all_gather")
    alone = start_training(None)
    with jax.set_mesh(parallel.mesh):
        model, optimizer = start_training(parallel)
        for each in (SHUFFLED, CROWDED):
            train_step(model, optimizer)
            model.layers[1].set_placement(each, optimizer=optimizer, model=model)
        train_step(model, optimizer)
    for _ in range(3):
        train_step(*alone)
    assert_close(states(model, optimizer), states(*alone))
    up = np.asarray(model.layers[1].experts.up[...])
    chex.assert_trees_all_equal(*up[CROWDED.slot_experts == 5])
    with pytest.raises(ValueError, match="pass model="):
        model.layers[1].set_placement(SHUFFLED, optimizer=optimizer)

    other = start_training(on_mesh((2,), num_slots=10))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", states(model, optimizer))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", states(*other))
    for each, name in zip(other, ("model", "optimizer"), strict=True):
        nnx.update(each, jmoe.by_slot(other[0], restored[name]))
    assert other[0].layers[0].experts.up.shape[0] == 10
    chex.assert_trees_all_equal(*jax.device_get([states(*other), states(model, optimizer)]))


def test_a_stack_takes_a_placement_for_each_layer():
    parallel = on_mesh((4,), AxisType.Explicit, num_slots=12)
    with jax.set_mesh(parallel.mesh):
        make = nnx.vmap(lambda key: jmoe.MoE(CONFIG, parallel=parallel, rngs=nnx.Rngs(key)))
        stack = make(jax.random.split(jax.random.key(0)))
    before = saved(stack)
    stack.set_placement([SHUFFLED, CROWDED])
    assert stack.placement == (SHUFFLED, CROWDED)
    expected = before["experts"]["up"][1][CROWDED.slot_experts]
    np.testing.assert_array_equal(np.asarray(stack.experts.up[...])[1], expected)
    nnx.update(stack, jmoe.by_slot(stack, before))
    chex.assert_trees_all_equal(saved(stack), before)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda m: m.set_placement(placement(*[0] * 12)), r"omits experts \[1, 2"),
        (lambda m: m.set_placement(placement(*range(8))), "num_slots=8, and this layer has"),
        (lambda m: m.set_placement(placement(*range(8), *range(4), num_ranks=2)), "num_ranks=2"),
        (lambda m: m.set_placement(np.arange(12)), "must be a Placement"),
        (lambda m: m.mark_dead(4), "ranks 0 to 3"),
        (lambda m: nnx.jit(lambda m: m.set_placement(SHUFFLED))(m), "outside jit"),
        (lambda m: jmoe.by_slot(m, nnx.state(m)), "by slot already"),
        (lambda m: jmoe.by_expert(m, saved(m)), r"should start with \[12\]"),
        (lambda m: jmoe.by_expert(m, {}), "expected an nnx.State"),
        (lambda m: jmoe.by_expert(m, nnx.state(nnx.List([m]))), "0.experts.down, which the MoE"),
        (lambda m: jmoe.by_slot(nnx.List([m]), saved(m)), "experts.down, which the List lacks"),
        (lambda m: m.set_placement(SHUFFLED, optimizer=optax.sgd(1)), "must be an nnx.Optimizer"),
        (lambda m: numpy_layer().set_placement(SHUFFLED), "does not divide its experts"),
    ],
)
def test_refusals_change_nothing(act, message):
    layer, _ = placed_layer()
    before = jax.device_get(nnx.state(layer))
    with pytest.raises((TypeError, ValueError), match=message):
        act(layer)
    chex.assert_trees_all_equal(jax.device_get(nnx.state(layer)), before)


def test_a_failed_move_leaves_the_old_placement_working():
    layer, alone = placed_layer()
    layer.mark_dead(1)
    before = jax.device_get(nnx.state(layer))
    alone.experts.up.set_value(alone.experts.up[...].astype(jnp.bfloat16))
    with pytest.raises(ValueError, match=r"source has no experts\.up of float32 \[8, 20, 48\]"):
        layer.set_placement(SURVIVORS, source=alone)
    with pytest.raises(ValueError, match="source is a state by slot"):
        layer.set_placement(SURVIVORS, source=before)
    chex.assert_trees_all_equal(jax.device_get(nnx.state(layer)), before)
