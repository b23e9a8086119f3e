"""The variables say how they are sharded, to Flax's tools and to Orbax."""

import dataclasses

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from helpers import CONFIG, normal, on_mesh
from jax import P
from jax.sharding import AxisType
from numpy_layers import numpy_layer

import jmoe
from jmoe.nn.stack import stack_layers, take_layer

pytestmark = pytest.mark.newest

PARALLEL = on_mesh((2, 2, 1), fsdp=True, annotate=True)
LOGICAL = dataclasses.replace(PARALLEL, annotate=False, logical_axes=("exp", "embed", "mlp"))


def build(parallel=PARALLEL, recipe=None):
    layer = jmoe.MoE(CONFIG, parallel=parallel, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    if recipe:
        layer.quantize(recipe)
    return layer


def specs(module):
    found = nnx.to_flat_state(nnx.get_partition_spec(nnx.state(module)))
    return {".".join(map(str, path)): variable.get_value() for path, variable in found}


def assert_metadata_is_true(layer):
    for path, variable in nnx.to_flat_state(nnx.state(layer)):
        stated = jax.NamedSharding(layer.parallel.mesh, specs(layer)[".".join(path)])
        assert variable[...].sharding.is_equivalent_to(stated, variable.ndim), path


def test_the_metadata_is_true_through_a_layer_s_life():
    layer = build(recipe="fp8_channel")
    layer.add_lora(2, rngs=nnx.Rngs(0))
    assert specs(layer)["experts.up.values"] == P("expert", "tensor", "data")
    assert specs(layer)["experts.up.scales"] == P("expert", "tensor")  # One scale for each row.
    assert_metadata_is_true(layer)
    stack = stack_layers(lambda _: layer, range(3))
    assert_metadata_is_true(stack)
    assert specs(take_layer(stack, 1)) == specs(layer)
    layer.dequantize()
    assert_metadata_is_true(layer)


def test_unasked_a_sharded_state_has_the_structure_of_one_device_s():
    plain = dataclasses.replace(PARALLEL, annotate=False)
    chex.assert_trees_all_equal_structs(nnx.state(build(plain)), nnx.state(build(None)))


def test_a_state_by_expert_is_one_device_s_and_by_slot_restores_its_metadata():
    layer = numpy_layer(PARALLEL)
    saved = jmoe.by_expert(layer, nnx.state(layer))
    chex.assert_trees_all_equal_structs(saved, nnx.state(numpy_layer()))
    chex.assert_trees_all_equal_structs(jmoe.by_slot(layer, saved), nnx.state(build()))


def test_logical_names_follow_the_trainer_s_rules_and_its_stack():
    @nnx.vmap(in_axes=0, transform_metadata={nnx.PARTITION_NAME: "layers"})
    def make(_):
        return build(LOGICAL)

    def quantized():
        stack = make(np.arange(3))
        stack.quantize("fp8_channel")
        stack.add_lora(2, rngs=nnx.Rngs(0))
        return stack

    stack = jax.eval_shape(quantized)
    assert specs(stack)["experts.down.values"] == P("layers", "exp", "embed", "mlp")
    assert specs(stack)["experts.up.scales"] == P("layers", "exp", "mlp")
    assert specs(stack)["experts.down_lora_a"] == P("layers", "exp", None, "mlp")
    rules = ("layers", None), ("exp", "expert"), ("embed", "data"), ("mlp", None)
    with nnx.logical_axis_rules(rules):
        assert specs(stack)["experts.down.values"] == P(None, "expert", "data", None)


def test_a_stack_on_axis_1_keeps_its_names():
    def quantized():
        make = nnx.vmap(
            lambda _: build(LOGICAL), out_axes=1, transform_metadata={nnx.PARTITION_NAME: "layers"}
        )
        stack = make(np.arange(3))
        stack.quantize("fp8_channel")
        return stack

    found = specs(jax.eval_shape(quantized))
    assert found["experts.up.values"] == P("exp", "layers", "mlp", "embed")
    assert found["experts.up.scales"] == P("exp", "layers", "mlp")


def test_quantize_keeps_metadata_that_was_set_by_hand():
    def make():
        layer = build(None)
        layer.experts.up.set_metadata(out_sharding=("mine",), tag="kept")
        layer.quantize("fp8_channel")
        layer.dequantize()
        return layer

    up = jax.eval_shape(make).experts.up
    assert (up.out_sharding, up.tag) == (("mine",), "kept")


def test_moments_that_are_made_under_jit_are_sharded_like_their_weights():
    with jax.set_mesh(PARALLEL.mesh):
        optimizer = nnx.jit(lambda: nnx.Optimizer(build(), optax.adam(1), wrt=nnx.Param))()
    moment = optimizer.opt_state[0].mu["experts"]["up"][...]
    assert moment.addressable_shards[0].data.shape == (4, 20, 24)


def test_an_optimizer_may_keep_arrays_of_other_shapes():
    with jax.set_mesh(PARALLEL.mesh):
        optimizer = nnx.Optimizer(build(), optax.adafactor(1), wrt=nnx.Param)
    assert optimizer.opt_state[0].v_row["experts"]["up"].shape == (1,)


def test_linen_s_bridge_reads_the_metadata():
    bridged = nnx.bridge.to_linen(jmoe.MoE, CONFIG, parallel=PARALLEL)
    variables = jax.eval_shape(bridged.init, jax.random.key(0), normal(8, 48))
    found = linen.get_partition_spec(variables)["params"]
    assert found["experts"]["down"] == P("expert", "data", "tensor")
    assert found["router"]["weight"] == P()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_orbax_restores_into_an_abstract_layer(axis_type, tmp_path):
    source = numpy_layer()
    parallel = on_mesh((2, 2, 1), axis_type, fsdp=True, num_slots=10, annotate=True)
    source.quantize("fp8_channel")
    layer = nnx.eval_shape(lambda: build(parallel, "fp8_channel"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "0", nnx.state(source))
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "0", jmoe.by_expert(layer, nnx.state(layer)))
    assert saved["experts"]["up"]["values"][...].addressable_shards[0].data.shape == (4, 20, 24)
    nnx.update(layer, jmoe.by_slot(layer, saved))
    assert_metadata_is_true(layer)
    slots = layer.placement.slot_experts
    assert set(slots) == set(range(8))
    np.testing.assert_array_equal(
        layer.experts.down.scales[...], np.asarray(source.experts.down.scales[...])[slots]
    )
