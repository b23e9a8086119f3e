"""Faults that other MoE layers have had, each with the smallest input that shows it."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from helpers import (
    DISPATCHES,
    all_finite,
    assert_close,
    layer_gradients,
    make_layer,
    normal,
    on_mesh,
    random_routing,
    random_weights,
    rare,
    scalar_experts,
    with_gradients,
)

import jmoe
from jmoe import Routing, quant
from jmoe.parallel import Placement
from jmoe.routing import Static, TopK


def logits_of(*scores):
    return np.log(np.array([scores]) / (1 - np.array([scores]))).astype(np.float32)


def ranks(count, **keywords):
    return on_mesh((count,), **keywords) if count > 1 else None


def each_dispatch(*usual):
    """Some dispatches by default, and all with `--exhaustive`."""
    marks = {name: [] if name in usual else [pytest.mark.exhaustive] for name in DISPATCHES}
    return pytest.mark.parametrize("dispatch", [pytest.param(n, marks=m) for n, m in marks.items()])


def toy_layer(*factors, router=None, shared=None, **keywords):
    """Experts that multiply a positive scalar by their factor."""
    layer = make_layer(
        hidden_size=1,
        intermediate_size=1,
        num_experts=len(factors),
        activation="relu",
        shared_intermediate_size=0 if shared is None else 1,
        **keywords,
    )
    for part, weights in ((layer.experts, factors), (layer.shared, (shared,))):
        if part is not None:
            part.up[...], part.down[...] = (
                getattr(scalar_experts(*weights), n) for n in ("up", "down")
            )
    if router is not None:
        layer.router.weight[...] = router
    return layer


def toy_moe(x, ids, weights, experts=(1, 2, 3, 4), **keywords):
    routing = Routing(np.asarray(ids), jnp.asarray(weights, jnp.float32))
    return jmoe.fused_moe(x, routing, scalar_experts(*experts), activation="relu", **keywords)


ONE = np.ones((1, 1), np.float32)


class TestRouting:
    def test_a_rejected_group_cannot_win_under_a_negative_bias(self):
        method = TopK(2, score="sigmoid", num_groups=2, top_groups=1)
        routing = method(logits_of(0.6, 0.5, 0.1, 0.1), -np.ones(4, np.float32))
        assert routing.expert_ids.tolist() == [[0, 1]]

    @pytest.mark.parametrize(("group_score", "expected"), [("top2", [2, 3]), ("max", [0, 1])])
    def test_groups_are_ranked_as_asked(self, group_score, expected):
        method = TopK(2, score="sigmoid", num_groups=2, top_groups=1, group_score=group_score)
        assert method(logits_of(0.9, 0.1, 0.6, 0.5)).expert_ids.tolist() == [expected]

    def test_selection_bias_stays_out_of_the_weights(self):
        routing = TopK(2, score="sigmoid")(logits_of(0.6, 0.2, 0.5, 0.1), np.eye(4, dtype="f4")[1])
        assert routing.expert_ids.tolist() == [[1, 0]]
        np.testing.assert_allclose(routing.weights, [[0.25, 0.75]], rtol=1e-6)

    def test_selection_bias_survives_saving_a_bfloat16_layer(self):
        options = {"routing": TopK(2, score="sigmoid"), "num_experts": 4, "selection_bias": True}
        saved, loaded = (make_layer(param_dtype=jnp.bfloat16, **options) for _ in range(2))
        saved.router.selection_bias[...] = jnp.array(
            [8, 8.01, 8.02, 8.03], saved.router.selection_bias.dtype
        )
        stored = serialization.msgpack_serialize(nnx.to_pure_dict(nnx.state(saved)))
        nnx.update(loaded, serialization.msgpack_restore(stored))
        assert loaded(np.zeros((1, 48), jnp.bfloat16))[1].expert_ids.tolist() == [[3, 2]]

    @pytest.mark.parametrize("recipe", [rare(None), "fp8_tensor"])
    def test_padding_may_hold_anything(self, recipe):
        layer = make_layer(
            recipe=recipe, shared_intermediate_size=8, shared_gate=True, num_zero_experts=1
        )
        mask = np.arange(8) < 5
        padded = [
            np.where(mask[:, None], normal(8, 48), np.float32(fill)) for fill in (0, np.nan, np.inf)
        ]
        expected, *others = (layer_gradients(layer, x, mask=mask) for x in padded)
        chex.assert_trees_all_equal(expected, *others)
        y, stats, (_, dx) = expected
        assert all_finite(expected)
        assert not np.any([y[5:], dx[5:]])
        assert all(a != b and min(a, b) >= 0 for a, b in stats.expert_ids[:5])

    @pytest.mark.parametrize("k", [1, 2])
    def test_routed_scale_is_applied_once(self, k):
        layer = toy_layer(1, 1, 1, 1, routing=TopK(k, scale=2.5))
        assert layer(ONE)[0].item() == pytest.approx(2.5)

    def test_shared_expert_is_not_scaled(self):
        layer = toy_layer(0, 0, 0, 0, shared=1, routing=TopK(2, scale=2.5))
        assert layer(ONE)[0].item() == 1

    @pytest.mark.parametrize(("ids", "expected"), [([2, 2], 3), ([0, -1], 0.25)])
    def test_repeated_ids_and_empty_assignments(self, ids, expected):
        assert toy_moe(ONE, [ids], [[0.25, 0.75]]).item() == expected

    def test_replay_of_padded_sequences_under_fp8(self):
        layer, mask = make_layer(recipe="fp8_block"), np.arange(5) < np.array([[3], [5]])
        x = normal(2, 5, 48)
        y, stats = layer(x, mask=mask)

        def pad(a, value):
            return np.pad(a, [(0, 0), (0, 3)] + [(0, 0)] * (a.ndim - 2), constant_values=value)

        replayed, _ = layer(
            pad(x, np.nan), mask=pad(mask, False), expert_ids=pad(stats.expert_ids, 0)
        )
        assert_close(replayed, pad(y, 0), 1e-6)

    @pytest.mark.parametrize("count", [1, 2])
    def test_an_empty_assignment_has_no_gradient(self, count):
        gradient = jax.jit(
            jax.grad(lambda w: toy_moe(ONE, [[1, -1]], w, parallel=ranks(count)).sum())
        )
        assert gradient(np.array([[0.5, 0]], np.float32)).tolist() == [[2, 0]]

    def test_router_gradient_with_empty_assignments_is_the_same_on_two_ranks(self):
        layers = [
            toy_layer(1, 2, 3, 4, routing=TopK(2, normalize=False), parallel=ranks(n))
            for n in (1, 2)
        ]
        one, two = (layer_gradients(layer, ONE, expert_ids=np.array([[1, -1]])) for layer in layers)
        assert_close(two, one)

    def test_balance_statistics_leave_out_padding_and_recomputation(self):
        layer = make_layer(hidden_size=4, num_experts=4, routing=TopK(1))
        layer.router.weight[...] = np.log(0.1 + 0.6 * np.eye(4, dtype=np.float32))
        x, mask = np.eye(4, dtype=np.float32)[[0, 1, 2, 3, 0, 0, 0, 0]], np.arange(8) < 4

        def loss(layer):
            y, stats = layer(x, mask=mask)
            return y.sum() + stats.balance_loss, stats

        for stats in (loss(layer)[1], nnx.jit(nnx.grad(nnx.remat(loss), has_aux=True))(layer)[1]):
            assert stats.expert_load.tolist() == [1, 1, 1, 1]
            assert stats.balance_loss == pytest.approx(1.0)
        assert layer(x)[1].balance_loss == pytest.approx(1.45)


class TestCapacity:
    def test_dropped_tokens_are_zero_and_counted(self):
        y, stats, gradients = layer_gradients(
            toy_layer(1, routing=TopK(1), capacity_factor=0.25), np.ones((8, 1), np.float32)
        )
        assert y.ravel().tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
        assert stats.dropped == 6
        assert all_finite(gradients)

    @pytest.mark.parametrize(
        ("crowd", "factor", "dropped"), [(3, 1, 0), (4, 1, 0), (5, 1, 1), (8, 100, 0)]
    )
    def test_around_the_limit(self, crowd, factor, dropped):
        ids = (np.arange(8) >= crowd).astype(int)[:, None]
        ids[7] = ids[7] if crowd > 3 else -1  # Keeps the other expert within its capacity of 4.
        y, stats = toy_layer(1, 2, routing=Static(ids), capacity_factor=factor)(
            np.ones((8, 1), "f4")
        )
        assert stats.dropped == dropped
        assert y[:crowd].ravel().tolist() == [1] * (crowd - dropped) + [0] * dropped


class TestFp8:
    @pytest.mark.parametrize("recipe", ["fp8_block", "fp8_channel", "mxfp8"])
    def test_zero_blocks_and_nan_padding(self, recipe):
        ids = np.repeat([0, 2, 3, -1], [1, 33, 2, 4])[:, None]
        routing = dataclasses.replace(random_routing(40, 4, 1), expert_ids=ids)
        x, cotangent, weights = (
            normal(40, 128),
            normal(40, 128, seed=1),
            random_weights(4, 256, 128),
        )
        x[1] = cotangent[2] = weights.up[2, :128] = x[36:] = cotangent[36:] = 0
        run = jax.jit(with_gradients(jmoe.fused_moe, recipe=recipe))
        clean = jax.device_get(run(x, routing, weights, cotangent))
        assert all_finite(clean)
        assert not np.any([clean["output"][1], clean["x"][2]])
        assert not np.any(clean["down"][2, :, :128])
        assert not any(
            np.any(run(x, routing, weights, 0 * cotangent)[n]) for n in clean if n != "output"
        )

        x[36:] = cotangent[36:] = np.nan
        chex.assert_trees_all_equal(run(x, routing, weights, cotangent), clean)

    @pytest.mark.parametrize("recipe", ["fp8_block", "fp8_tensor"])
    def test_ranks_with_different_magnitudes(self, recipe):
        x = np.array([[1], [1], [100], [100]], np.float32)
        y = toy_moe(
            x, np.zeros((4, 1), int), np.ones((4, 1)), (1, 1), recipe=recipe, parallel=ranks(2)
        )
        np.testing.assert_allclose(y, x, rtol=2**-4)

    def test_partial_block_keeps_the_block_size(self):
        codes, scales = np.ones((200, 128), jnp.float8_e4m3fn), np.array([[1], [2]], np.float32)
        values = quant.QuantizedArray(codes, scales, quant.FP8_BLOCK).dequantize()
        np.testing.assert_array_equal(values[:, 5], np.repeat([1, 2], [128, 72]))

    @pytest.mark.parametrize("count", [1, 2])
    def test_gate_and_up_keep_their_own_scales_at_width_192(self, count):
        def codes(scale, *shape):
            grid = (2, *(-(-n // 128) for n in shape))
            values = np.ones((2, *shape), jnp.float8_e4m3fn)
            return quant.QuantizedArray(values, np.full(grid, scale, np.float32), quant.FP8_BLOCK)

        weights = jmoe.ExpertWeights(
            gate=codes(1, 192, 1), up=codes(2, 192, 1), down=codes(1, 1, 192)
        )
        routing = Routing(np.array([[1]]), ONE)
        y = jmoe.fused_moe(ONE, routing, weights, recipe="fp8_block", parallel=ranks(count))
        assert y.item() == pytest.approx(192 * 2 / (1 + np.exp(-1)), rel=1e-5)

    def test_scales_cannot_go_missing(self):
        q = quant.quantize(normal(4, 8, 8), quant.FP8_BLOCK)
        with pytest.raises(ValueError, match=r"scales has shape \[3, 1, 1\].*needs \[4, 1, 1\]"):
            quant.QuantizedArray(q.values, q.scales[:3], q.format)
        with pytest.raises(TypeError, match=r"weights\.up has dtype float8_e4m3fn"):
            jmoe.fused_moe(
                normal(1, 8),
                random_routing(1, 4, 1),
                jmoe.ExpertWeights(gate=q, up=q.values, down=q),
            )

    def test_new_weights_reach_a_compiled_function(self):
        layer, doubled, x = (
            make_layer(recipe="fp8_block"),
            make_layer(recipe="fp8_block"),
            normal(5, 48),
        )
        doubled.experts.down[...] *= 2
        layer.quantize()
        doubled.quantize()
        run = jax.jit(lambda layer: layer(x)[0]).lower(layer).compile()
        before = run(layer)
        nnx.update(layer, nnx.state(doubled))
        np.testing.assert_array_equal(run(layer), 2 * before)

    def test_experts_move_with_their_scales(self):
        def make():
            layer = toy_layer(1, 2, 4, 8, routing=TopK(1), parallel=on_mesh((2,)))
            layer.quantize(quant.Recipe(quant.FP8_TENSOR))
            return layer

        def output(layer):
            return layer(np.ones((4, 1), "f4"), expert_ids=np.arange(4)[:, None])[0].ravel()

        layer = make()
        expected = output(layer)
        np.testing.assert_allclose(expected, [1, 2, 4, 8], rtol=1e-6)
        layer.set_placement(Placement([2, 0, 3, 1], num_experts=4, num_ranks=2))
        np.testing.assert_array_equal(output(layer), expected)
        saved = jax.device_get(jmoe.by_expert(layer, nnx.state(layer)))

        layer = make_layer(layer.config, parallel=on_mesh((2,), num_slots=6), seed=1)
        layer.quantize(quant.Recipe(quant.FP8_TENSOR))
        nnx.update(layer, jmoe.by_slot(layer, saved))
        layer.set_placement(Placement([2, 0, 3, 1, 0, 2], num_experts=4, num_ranks=2))
        np.testing.assert_array_equal(output(layer), expected)


@pytest.mark.newest
class TestExpertParallel:
    @each_dispatch("all_to_all", "replicated")
    @pytest.mark.parametrize(("k", "count"), [(1, 2), (2, 4)])
    def test_routed_scale_and_shared_expert_count_once(self, dispatch, k, count):
        parallel = ranks(count, dispatch=dispatch)
        layer = toy_layer(1, 1, 1, 1, shared=1, routing=TopK(k, scale=2.5), parallel=parallel)
        assert layer(ONE)[0].item() == pytest.approx(2.5 + 1)

    @each_dispatch("all_to_all")
    def test_ranks_that_receive_nothing_or_send_nothing(self, dispatch):
        routing = Routing(np.tile([0, 1], (256, 1)), random_routing(256, 8, 2).weights)
        ours = jax.jit(with_gradients(jmoe.fused_moe, parallel=ranks(4, dispatch=dispatch)))
        for first_real in (0, 64):
            routing.expert_ids[:first_real] = -1
            arguments = normal(256, 16), routing, random_weights(8, 12, 16), normal(256, 16, seed=1)
            actual = ours(*arguments)
            assert_close(actual, with_gradients(jmoe.reference.fused_moe)(*arguments))
            assert not np.any(np.asarray(actual["up"])[2:])

    @each_dispatch("low_latency")
    def test_dropped_tokens_are_zero_and_counted(self, dispatch):
        parallel, x = ranks(2, dispatch=dispatch), np.ones((8, 1), np.float32)
        layer = toy_layer(1, 1, routing=TopK(1), capacity_factor=0.5, parallel=parallel)
        y, stats, gradients = layer_gradients(layer, x, expert_ids=np.zeros((8, 1), int))
        assert y.ravel().tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
        assert stats.dropped == 6
        assert all_finite(gradients)

    @each_dispatch("all_to_all", "ragged")
    def test_every_load_around_a_buffer_s_limit(self, dispatch):
        parallel, x = ranks(4, dispatch=dispatch), np.arange(1, 513, dtype="f4")[:, None]
        for crowd in range(129):  # From each rank, to one expert.
            ids = np.where(np.arange(512) % 128 < crowd, 3, -1)[:, None]
            y = toy_moe(x, ids, np.ones((512, 1)), parallel=parallel)
            np.testing.assert_array_equal(y, np.where(ids == 3, 4 * x, 0))

    @pytest.mark.parametrize("shape", [(1,), (2,), (4,), (2, 2, 1)])
    def test_expert_gradients_do_not_scale_with_the_ranks(self, shape):
        parallel, ones = on_mesh(shape), np.ones((8, 1), np.float32)

        def loss(weights):
            routing = Routing(np.zeros((8, 1), int), ones)
            y = jmoe.fused_moe(ones, routing, weights, activation="relu", parallel=parallel)
            return y.mean()

        gradients = jax.jit(jax.grad(loss))(scalar_experts(1, 1, 1, 1))
        assert gradients.down.ravel().tolist() == [1, 0, 0, 0]

    def test_ragged_gradients_stay_right_from_step_to_step(self):
        """On a CPU this runs the offsets, and not the collective that was at fault."""
        ragged, padded = (
            jax.jit(with_gradients(jmoe.fused_moe, parallel=ranks(4, dispatch=dispatch)))
            for dispatch in ("ragged", "low_latency")
        )
        even = random_routing(256, 8, 2)
        for routing in (even, Routing(even.expert_ids // 5, even.weights), even):
            arguments = normal(256, 16), routing, random_weights(8, 12, 16), normal(256, 16, seed=1)
            assert_close(ragged(*arguments), padded(*arguments))
