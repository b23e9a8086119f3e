"""The Hopper kernels that route and quantize, in the interpreter, against the code for XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import PALLAS_BACKENDS, assert_close, make_layer, normal, rare

import jmoe
from jmoe.pallas_kernels.api import Kernels
from jmoe.pallas_kernels.base import Matrix, Target, TileSchedule
from jmoe.pallas_kernels.glue import DenseRows, Quantize
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.quant import FP8_BLOCK, FP8_BLOCK_UE8M0, FP8_TILE, FP8_TILE_UE8M0, quantize
from jmoe.routing import TopK

pytestmark = [*PALLAS_BACKENDS[1].marks, pytest.mark.usefixtures("interpreters")]
BF16 = jnp.dtype(jnp.bfloat16)


@pytest.fixture
def kernels():
    on_cpu = jax.default_backend() == "cpu"
    return Kernels("hopper", Target("", 2), Interpreter(detect_races=True) if on_cpu else None)


@pytest.mark.parametrize(
    ("method", "shape", "has_bias"),
    [
        pytest.param(TopK(8), (70, 128), False, marks=pytest.mark.newest),
        (TopK(3, normalize=False, soft_cap=2.0, scale=1.5), (9, 3), False),
        (TopK(4, score="sigmoid", num_groups=6, top_groups=2, group_score="top2"), (9, 48), True),
        (TopK(33, score="sqrt_softplus", num_groups=4, top_groups=3), (9, 72), False),
        rare(TopK(2, num_groups=40, top_groups=3), (67, 80), True),
    ],
    ids=str,
)
def test_top_k_chooses_the_experts_that_xla_does(kernels, method, shape, has_bias):
    logits = normal(*shape).round(0)  # With many ties, and with zeros of both signs.
    logits[1], logits[2, 1:], logits[3, ::2], logits[4] = 0, -np.inf, np.inf, -np.abs(logits[4])
    logits[5, -1], logits[6, :3] = np.nan, (2e38, 3e38, 1e38)
    bias = np.where(np.arange(shape[1]) == 7, -np.inf, normal(shape[1]).round(0)).astype("f4")
    bias = bias if has_bias else None
    ids, weights = jax.jit(lambda *a: kernels.top_k(*method._for_kernel(*a)))(logits, bias)
    expected, is_nan = jax.jit(method)(logits, bias), np.isnan(logits).any(axis=1, keepdims=True)
    np.testing.assert_array_equal(ids, np.where(is_nan, -1, expected.expert_ids))
    exact = np.where(is_nan, 0, expected.weights)
    if method.score == "softmax" and method.normalize:
        # Beside a logit of 1e38 that was not chosen, the softmax of XLA rounds the others to one.
        chosen = np.take_along_axis(logits.clip(-1e38, 1e38).astype("f8"), np.asarray(ids), 1)[6]
        exact[6] = np.exp(chosen - chosen.max()) / np.exp(chosen - chosen.max()).sum()
    np.testing.assert_allclose(weights, exact, 1e-5, 1e-7)


@pytest.mark.parametrize(
    "method",
    [TopK(2), TopK(3, score="sigmoid", scale=2.5, soft_cap=3.0), rare(TopK(2, normalize=False))],
    ids=str,
)
def test_a_layer_routes_and_learns_as_on_xla(method, monkeypatch):
    """The experts are left out, since they would hide a small error in the router's gradient."""
    monkeypatch.setattr(
        "jmoe.ops.block.apply_experts", lambda _, x, routing, *__: routing.weights[:, :1] * x
    )
    x, mask = normal(7, 48), np.arange(7) != 2
    x[2], x[4, 1], x[5] = np.nan, np.inf, 0

    def loss(layer, x):
        y, stats = layer(x, mask=mask)
        return jnp.sin(jnp.delete(y, 4, axis=0).astype("f4")).sum() + stats.balance_loss, (y, stats)

    def run(backend):
        layer = make_layer(
            routing=method, selection_bias=method.k == 3, recipe="fp8_block", backend=backend
        )
        gradients, (y, stats) = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, x)
        assert np.isnan(y).all(axis=1).tolist() == [i == 4 for i in range(7)]
        return stats, gradients[0]["router"], gradients[1]

    calls, top_k = [], Kernels.top_k
    monkeypatch.setattr(Kernels, "top_k", lambda *a: calls.append(1) or top_k(*a))
    jax.clear_caches()
    actual, expected = run("hopper"), run("xla")
    jax.clear_caches()
    assert len(calls) == 1
    np.testing.assert_array_equal(actual[0].expert_ids, expected[0].expert_ids)
    assert_close(actual, expected)


@pytest.mark.parametrize("num_tiles", [2, 5])
def test_dense_tiles_list_the_experts_with_a_token_within_their_room(kernels, num_tiles):
    chosen, experts = [0, 63, 64, 69], np.full((128, 64), 70, np.int32)
    experts[chosen, [5, 0, 63, 9]] = chosen
    schedule, rows = kernels.dense_tiles(70, num_tiles, DenseRows(experts, normal(128, 64)))
    count = min(num_tiles, 4)
    assert (schedule.first_tiles.tolist(), schedule.tile_experts[:count].tolist()) == (
        [count],
        chosen[:count],
    )
    np.testing.assert_array_equal(rows.experts.reshape(-1, 64), experts[[*chosen, 1][:num_tiles]])
    np.testing.assert_array_equal(
        rows.weights.reshape(-1, 64)[:count], normal(128, 64)[chosen[:count]]
    )


def awkward(*shape, dtype=BF16):
    """Returns floats of many magnitudes, with blocks of zeros, tiny values, NaN and inf."""
    x = normal(*shape) * 10 ** normal(*shape[:-1], 1, seed=1)
    x[..., :128, :128], x[..., 130, 131], x[..., 3, 128:] = 0, np.nan, 1e-37
    x[..., -1, 0] = np.inf if shape[-2] > 200 else 448
    return x.astype(dtype)


def assert_same_bits(values, scales, expected):
    """NaN has two codes, which mean the same."""
    for a, b in ((values, expected.values), (scales, expected.scales)):
        a, b = np.asarray(a), np.asarray(b)
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a.astype("f4"), b.astype("f4"))
        np.testing.assert_array_equal(
            np.signbit(np.nan_to_num(a.astype("f4"))), np.signbit(np.nan_to_num(b.astype("f4")))
        )


@pytest.mark.parametrize(
    ("format", "dtype"),
    [pytest.param(FP8_BLOCK, BF16, marks=pytest.mark.newest), (FP8_BLOCK_UE8M0, np.float32)],
    ids=str,
)
def test_weights_get_the_bits_of_quantize(kernels, format, dtype):
    w = awkward(2, 133, 150, dtype=dtype)
    how = Quantize(straight=True, transposed=True, power_of_two=format.scale == "ue8m0")
    straight, transposed = kernels.quantize_weights(how, w)
    assert_same_bits(straight.values, straight.scales, quantize(w, format))
    assert_same_bits(transposed.values, transposed.scales, quantize(w.mT, format))


@pytest.mark.parametrize("format", [FP8_TILE, FP8_TILE_UE8M0], ids=str)
def test_rows_get_the_bits_of_quantize(kernels, format):
    x, how = awkward(256, 150), {"transposed": True, "power_of_two": format.scale == "ue8m0"}
    schedule = TileSchedule(np.int32([0, 1, 1]), np.int32([0, 1, 2]))  # The third tile is idle.

    def run(matrix, **keywords):
        padded = jax.tree.map(lambda a: jnp.concatenate([a, a[:128]]), matrix)
        return kernels.quantize_rows(Quantize(**how, **keywords), BF16, (padded, schedule))

    def assert_by_column(found, floats):
        scales = found.scales[:2, :150].T
        assert_same_bits(found.values[:, :256], scales, quantize(floats.T, format))

    straight, transposed = run(Matrix(x), straight=True)
    assert_same_bits(straight.values[:256], straight.scales[:256], q := quantize(x, format))
    assert_by_column(transposed, x)
    assert_by_column(run(Matrix(q.values, q.scales), straight=False)[1], q.dequantize(BF16))


def test_kept_codes_are_transposed_once(monkeypatch):
    layer, x = (
        make_layer(recipe="fp8_block", backend="hopper", dtype=BF16, num_experts=2),
        normal(3, 48),
    )
    gradient = nnx.grad(lambda layer, x: layer(x)[0].astype("f4").sum(), argnums=(0, 1))
    expected = nnx.jit(gradient)(
        make_layer(recipe="fp8_block", backend="xla", dtype=BF16, num_experts=2), x
    )
    with jmoe.keep_codes(layer):
        monkeypatch.delattr(Kernels, "quantize_weights")
        monkeypatch.delattr("jmoe.backends.gpu.operands.transpose")
        assert_close(nnx.jit(gradient)(layer, x), expected, 3e-2)
