"""Loading straight into a layer's sharding, and saving from it."""

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal, on_mesh
from jax.sharding import AxisType
from small_checkpoint import BLOCK_FP8, CODES, SHAPES, E, H, read, stacked, write

import jmoe
from jmoe.interop import load_moe, save_checkpoint

LAYOUTS = {
    "experts": ((4,), {}),
    "replicas": ((3,), {"num_slots": 6}),
    "all experts on each rank": ((2,), {"dispatch": "split_active"}),
    "tensor, FSDP and replicas": ((2, 2, 2), {"fsdp": True, "num_slots": 6}),
}
SHUFFLED = jmoe.parallel.Placement([3, 1, 2, 0, 3, 1], num_experts=E, num_ranks=2)


def parallel_for(layout="tensor, FSDP and replicas", axis_type=AxisType.Explicit):
    shape, keywords = LAYOUTS[layout]
    return on_mesh(shape, axis_type, **keywords)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loaded_layer_lies_where_a_new_one_would(layout, tmp_path):
    parallel = parallel_for(layout)
    layer = load_moe(write(tmp_path), 1, parallel=parallel)
    new = nnx.eval_shape(lambda: jmoe.MoE(layer.config, parallel=parallel, rngs=nnx.Rngs(0)))
    for found, wanted in zip(*map(jax.tree.leaves, (layer, new)), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert found.sharding.shard_shape(found.shape) == wanted.sharding.shard_shape(found.shape)
        assert found.sharding.device_set == set(parallel.mesh.devices.flat)
    slots = np.arange(E) if layer.slot_experts is None else layer.placement.slot_experts
    for matrix in SHAPES:
        np.testing.assert_array_equal(getattr(layer.experts, matrix)[...], stacked(matrix)[slots])


def test_loaded_codes_carry_logical_names_that_the_mesh_does_not_know(tmp_path):
    parallel = on_mesh((2,), logical_axes=("exp", "embed", "mlp"))
    with jax.set_mesh(parallel.mesh):
        layer = load_moe(write(tmp_path, CODES, **BLOCK_FP8), 1, parallel=parallel)
    down = layer.experts.down
    assert down.values.out_sharding == down.scales.out_sharding == ("exp", "embed", "mlp")


@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.exhaustive)]
)
def test_sharded_codes_compute_what_one_device_does(axis_type, tmp_path):
    source, x = write(tmp_path, CODES, **BLOCK_FP8), normal(16, H)
    layer = load_moe(source, 1, parallel=parallel_for(axis_type=axis_type))
    codes = layer.experts.up.get_value()
    assert codes.values.addressable_shards[0].data.shape == (3, 128, 64)
    assert codes.scales.addressable_shards[0].data.shape == (3, 1, 1)
    assert_close(layer(x)[0], load_moe(source, 1)(x)[0])


def test_a_tensor_axis_that_cuts_stored_blocks_needs_floats(tmp_path):
    source, parallel = write(tmp_path, CODES, **BLOCK_FP8), on_mesh((1, 2, 4), AxisType.Explicit)
    with pytest.raises(ValueError, match="would cut a scale block"):
        load_moe(source, 1, parallel=parallel)
    floats = load_moe(source, 1, parallel=parallel, dequantize=True).experts.up[...]
    assert floats.addressable_shards[0].data.shape == (2, 64, H)
    np.testing.assert_array_equal(floats, load_moe(source, 1, dequantize=True).experts.up[...])


@pytest.mark.parametrize("stored", ["floats", "codes", "floats into codes"])
def test_saving_writes_each_expert_once_and_in_order(stored, tmp_path):
    floats, codes = write(tmp_path / "floats"), write(tmp_path / "codes", CODES, **BLOCK_FP8)
    origin, destination = (codes, 1) if stored == "codes" else (floats, 2), floats
    if stored != "floats":  # Other codes than the layer's, so that every expert must be written.
        flipped = {name: tensor[::-1] for name, tensor in CODES.items()}
        destination = write(tmp_path / "flipped", flipped, **BLOCK_FP8)
    layer = load_moe(*origin, parallel=parallel_for())
    layer.set_placement(SHUFFLED)
    save_checkpoint(destination, tmp_path / "sharded", {1: layer})
    save_checkpoint(destination, tmp_path / "single", {1: load_moe(*origin)})
    found, expected, before = map(read, (tmp_path / "sharded", tmp_path / "single", destination))
    assert {n: t.tobytes() for n, t in found.items()} == {
        n: t.tobytes() for n, t in expected.items()
    }
    assert stacked("up", found).tobytes() != stacked("up", before).tobytes()
    assert (layer.placement, layer.experts.up.get_value().shape[0]) == (SHUFFLED, 6)


def test_a_dead_rank_is_saved_from_its_replicas_or_not_at_all(tmp_path):
    source = write(tmp_path / "source")
    layer = load_moe(source, 2, parallel=on_mesh((4,), num_slots=8))
    layer.mark_dead(0)
    up = np.array(layer.experts.up[...])
    up[:2] = np.nan
    layer.experts.up[...] = jax.device_put(up, layer.experts.up[...].sharding)
    save_checkpoint(source, tmp_path / "out", {1: layer})
    expected = stacked("up", prefix="model.layers.2.mlp.")
    np.testing.assert_array_equal(stacked("up", read(tmp_path / "out")), expected)

    layer.mark_dead(1)
    with pytest.raises(ValueError, match=r"no live rank holds experts \[1\]"):
        save_checkpoint(source, tmp_path / "refused", {1: layer})
    assert not (tmp_path / "refused").exists()
