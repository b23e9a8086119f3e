"""How configs, layers, statistics and placements print."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import CONFIG, on_mesh, random_weights

import jmoe
from jmoe.parallel import Balancer, Placement
from jmoe.routing import ExpertChoice, Hash, Sinkhorn, SparseMixer, TopK

SHARED = dataclasses.replace(CONFIG, shared_intermediate_size=16)


def abstract_layer(config=CONFIG, *, quantize=False, **keywords):
    def make():
        layer = jmoe.MoE(config, rngs=nnx.Rngs(0), **keywords)
        if quantize:
            layer.quantize()
        return layer

    return nnx.eval_shape(make)


def body(module):
    """Returns the lines of a repr between its first and its last."""
    return [line.strip(" ,") for line in repr(module).splitlines()[1:-1]]


@pytest.mark.parametrize(
    "text",
    [
        "TopK(k=2)",
        "TopK(k=8, score='sigmoid', scale=2.5)",
        "SparseMixer(k=2)",
        "Sinkhorn(k=1)",
        "GLU(function='silu', limit=7.0)",
        "MoEConfig(hidden_size=48, intermediate_size=20, num_experts=8, routing=TopK(k=2))",
    ],
)
def test_a_config_prints_as_it_was_written(text):
    assert repr(eval(text, vars(jmoe) | vars(jmoe.routing))) == text


@pytest.mark.parametrize("routing", [TopK(2, normalize=False), Sinkhorn(1), SparseMixer(2)])
def test_a_long_config_takes_a_line_for_each_field_and_reads_back(routing):
    config = dataclasses.replace(SHARED, routing=routing, activation=jmoe.GLU("gelu"))
    assert body(config)[-2:] == ["activation=GLU(function='gelu')", "shared_intermediate_size=16"]
    assert eval(repr(config), vars(jmoe) | vars(jmoe.routing)) == config


def test_other_choices_print_without_their_defaults():
    assert repr(Hash(np.zeros((1000, 2), int))) == "Hash(table=<table [1000, 2]>)"
    assert "score" not in repr(ExpertChoice(2))
    assert "None" not in repr(jmoe.quant.Recipe(jmoe.quant.MXFP4))
    assert repr(on_mesh((4,), num_slots=12)) == "ExpertParallel(mesh={'expert': 4}, num_slots=12)"
    assert repr(Balancer(decay=0.5)).startswith("Balancer(decay=0.5, min_gain=0.02")
    assert repr(random_weights(2, 3, 4, gated=False)) == (
        "ExpertWeights(up=float32[2, 3, 4], down=float32[2, 4, 3])"
    )


def test_a_layer_prints_a_line_for_each_array():
    layer = abstract_layer(dtype=jnp.bfloat16)
    layer.eval()
    assert body(layer) == [
        f"config={CONFIG}",
        "dtype=bfloat16",
        "deterministic=True",
        "router.weight=float32[8, 48]",
        "experts.gate=float32[8, 20, 48]",
        "experts.up=float32[8, 20, 48]",
        "experts.down=float32[8, 48, 20]",
    ]
    assert set(body(layer)) < set(body(nnx.Dict(mlp=layer)))


def test_a_quantized_layer_prints_its_format_and_unpacked_shape():
    lines = body(abstract_layer(SHARED, recipe="mxfp4", quantize=True))
    assert "recipe='mxfp4'" in lines
    assert "experts.up=codes[8, 20, 48] in e2m1 1x32 ue8m0" in lines
    assert "shared.down=codes[1, 48, 16] in e2m1 1x32 ue8m0" in lines


def test_a_sharded_layer_prints_its_axes():
    layer = jmoe.MoE(CONFIG, parallel=on_mesh((4,), num_slots=12), rngs=nnx.Rngs(0))
    lines = body(layer)
    assert f"experts.up=float32[12, 20, 48] over {jax.P('expert')}" in lines
    assert {"router.weight=float32[8, 48]", "slot_experts=int32[12]"} < set(lines)


def test_a_layer_prints_whatever_its_leaves_are():
    layer, seen = abstract_layer(recipe="mxfp4", quantize=True), []
    jax.eval_shape(lambda layer: seen.extend(body(layer)), layer)
    assert seen == body(layer)
    assert "experts.up=0" in body(jax.tree.map(lambda _: 0, layer))


def test_an_abstract_layer_says_why_it_has_no_placement():
    layer = abstract_layer(parallel=on_mesh((4,), num_slots=12))
    with pytest.raises(TypeError, match=r"this layer is abstract.*outside nnx\.eval_shape"):
        str(layer.placement)


def test_stats_print_their_figures_and_not_every_id():
    stats = jmoe.MoEStats(
        expert_ids=jnp.asarray(np.zeros((4, 32, 2), np.int32)),
        expert_load=jnp.asarray(np.int32([200, 56])),
        balance_loss=np.float32(1.234567),
        sequence_balance_loss=np.float32(1.5),
        z_loss=np.float32(4.25),
        dropped=np.int32(3),
        lost=np.int32(0),
    )
    assert body(stats)[:3] == [
        "expert_ids=int32[4, 32, 2]",
        "expert_load=[200,  56]",
        "balance_loss=1.2346",
    ]
    traced = []
    jax.eval_shape(lambda stats: traced.extend(body(stats)), stats)
    assert "expert_load=int32[2]" in traced
    stats.expert_load.delete()  # As after a donation.
    assert "expert_load=int32[2]" in body(stats)


def test_a_placement_prints_rank_by_rank():
    assert str(Placement([0, 10, -1, -1, 2, 0], num_experts=11, num_ranks=3)).splitlines() == [
        "Placement of 11 experts in 6 slots on 3 ranks",
        "  rank 0:  0 10",
        "  rank 1: dead",
        "  rank 2:  2  0",
        "  missing: 1 3 4 5 6 7 8 9",
    ]
    lines = str(Placement(np.arange(256), num_experts=256, num_ranks=256)).splitlines()
    assert (len(lines), lines[17], lines[-1]) == (34, "  ...", "  rank 255: 255")
