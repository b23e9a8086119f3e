"""Every way of dispatching gives what one device gives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    DISPATCHES,
    assert_close,
    layer_gradients,
    make_layer,
    normal,
    on_mesh,
    random_routing,
    random_weights,
    rare,
    routings,
    scalar_experts,
    with_gradients,
)
from jax import lax
from jax.sharding import AxisType

import jmoe
from jmoe.parallel import Dispatcher

OPTIONS = {"hidden_size": 16, "shared_intermediate_size": 12, "expert_bias": True}
X = normal(7, 147, 16)  # 1029 tokens divide over no mesh.
CASES = routings(X.shape[:-1], num_experts=8)


def results(layer):
    return [layer_gradients(layer, X, **case) for case in CASES.values()]


@functools.cache
def on_one_device(**options):
    return results(make_layer(**OPTIONS, **options))


def check(parallel, bound=1e-5, **options):
    """Compares every case, and the weights' gradients within `bound`."""
    for actual, expected in zip(
        results(make_layer(parallel=parallel, **OPTIONS, **options)),
        on_one_device(**options),
        strict=True,
    ):
        (y, stats, (_, dx)), (y_1, stats_1, (_, dx_1)) = actual, expected
        assert_close((y, stats, dx), (y_1, stats_1, dx_1), min(bound, 1e-3))
        assert_close(actual, expected, bound)


def meshes():
    """Each dispatch on one mesh, and each mesh at least once. `--exhaustive` adds the rest."""
    usual = zip(DISPATCHES, [(8,), (4,), (2,), (2, 2, 2), (2, 2, 2), (4,)], strict=True)
    usual = set(usual)
    for dispatch in DISPATCHES:
        for shape in [(2,), (4,), (8,), (2, 2, 2)]:
            yield rare(dispatch, shape, unless=(dispatch, shape) in usual, id=f"{dispatch}-{shape}")


@pytest.mark.parametrize(("dispatch", "shape"), list(meshes()))
def test_output_statistics_and_raw_gradients(dispatch, shape):
    axis_type = AxisType.Explicit if DISPATCHES.index(dispatch) % 2 else AxisType.Auto
    check(on_mesh(shape, axis_type, dispatch=dispatch, fsdp=len(shape) > 1))


def test_micro_batches_chunks_and_rounds_together():
    parallel = on_mesh((8,), dispatch="all_to_all", overlap=True, max_tokens=75, headroom=1)
    text = make_layer(parallel=parallel, **OPTIONS).explain(num_tokens=1029)
    assert text.count("overlap on") == 2
    assert "2 of 66 tokens" in text
    assert "a round brings" in text
    check(parallel)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dispatch", DISPATCHES[:4])
def test_data_axes_agree_on_the_rounds(dispatch):
    check(on_mesh((2, 4, 1), dispatch=dispatch, headroom=1, overlap=True))


def fp8_cases():
    usual = {("all_to_all", "fp8_block"), ("ragged", "fp8_tensor")}
    for dispatch in DISPATCHES:
        for recipe in ("fp8_block", "fp8_tensor", "mxfp8"):
            yield rare(dispatch, recipe, unless=(dispatch, recipe) in usual)


@functools.cache
def fp8_outputs(dispatch, recipe, **keywords):
    parallel = dispatch and on_mesh((4,), dispatch=dispatch, **keywords)
    layer = make_layer(parallel=parallel, recipe=recipe, **OPTIONS)
    x = X * np.logspace(0, 1, 7, dtype=np.float32)[:, None, None]  # Ranks differ in magnitude.
    return {name: np.asarray(layer(x, **case)[0]) for name, case in CASES.items()}


@pytest.mark.parametrize(("dispatch", "recipe"), list(fp8_cases()))
def test_fp8_output_depends_on_neither_dispatcher_nor_other_tokens(dispatch, recipe):
    outputs = fp8_outputs(dispatch, recipe)
    assert_close(outputs, fp8_outputs(None, recipe), 1e-6)
    if recipe != "fp8_tensor":
        real = CASES["masked rank"]["mask"]
        assert_close(outputs["masked rank"][real], outputs["zipf"][real], 1e-6)


@pytest.mark.exhaustive
def test_fp8_gradients_cross_the_wire():
    # A weight's gradient rounds blocks of rows, which further rounds cut elsewhere.
    check(on_mesh((4,), dispatch="all_to_all", headroom=1), 5e-2, recipe="fp8_block")


def test_fp8_gradients_are_one_device_s_in_a_single_round():
    spread, alone = (
        jax.jit(with_gradients(jmoe.fused_moe, recipe="fp8_block", parallel=parallel))(*ARGUMENTS)
        for parallel in (on_mesh((2,), dispatch="all_to_all"), None)
    )
    assert_close(spread, alone)


def test_fp8_combine_rounds_each_rank_s_sum_once():
    ragged, gathered = (fp8_outputs(d, None, fp8_combine=True) for d in ("ragged", "all_gather"))
    assert_close(ragged, gathered, 1e-6)
    error = jmoe.testing.relative_error(ragged["even"], fp8_outputs(None, None)["even"])
    assert 1e-3 < error < 3e-2


class Ring(Dispatcher):
    """As a user would write one: every rank's tokens are passed around."""

    def _passed(self, x, steps):
        size = self.traffic.num_ranks
        return lax.ppermute(x, self.traffic.axis, [(r, (r + steps) % size) for r in range(size)])

    def start_dispatch(self, route, payload):
        return [self._passed(payload, steps) for steps in range(self.traffic.num_ranks)]

    def finish_dispatch(self, route, in_flight):
        return jnp.concatenate(in_flight)

    def start_combine(self, route, payload, decode):
        parts = jnp.split(payload, self.traffic.num_ranks)
        return [self._passed(part, -steps) for steps, part in enumerate(parts)]

    def finish_combine(self, route, in_flight, decode):
        return jax.tree.map(lambda *parts: sum(parts), *map(decode, in_flight))


ARGUMENTS = normal(256, 16), random_routing(256, 8, 2), random_weights(8, 12, 16), normal(256, 16)
plain = jax.jit(with_gradients(jmoe.reference.fused_moe))


def test_a_user_s_dispatcher():
    actual = with_gradients(jmoe.fused_moe, parallel=on_mesh((4,), dispatch=Ring))
    assert_close(jax.jit(actual)(*ARGUMENTS), plain(*ARGUMENTS))


def test_a_dispatcher_that_never_admits_a_token_gives_nan_and_no_hang():
    class Stubborn(Ring):
        pair_limit = 512

        def admit(self, pairs):
            return (pairs > 0) & (jnp.arange(64) != 3)

    y = jmoe.fused_moe(*ARGUMENTS[:3], parallel=on_mesh((4,), dispatch=Stubborn))
    assert np.flatnonzero(np.isnan(y).any(axis=1)).tolist() == [3, 67, 131, 195]


def test_a_dispatcher_that_breaks_its_limit_gives_nan():
    overfull = type("Overfull", (Ring,), {"pair_limit": 64})
    assert np.isnan(jmoe.fused_moe(*ARGUMENTS[:3], parallel=on_mesh((4,), dispatch=overfull))).all()


class Trickle(Ring):
    """One token a rank and round."""

    pair_limit = 2

    def admit(self, pairs):
        return (pairs > 0) & (jnp.cumsum(pairs, 1) == 1)


@pytest.mark.parametrize("keywords", [{"max_tokens": 1}, {"dispatch": Trickle}])
def test_chunks_and_rounds_add_bfloat16_gradients_in_float32(keywords):
    x = np.ones((640, 1), jnp.bfloat16)  # In bfloat16, 256 + 1 is 256.
    routing = jmoe.Routing(np.zeros((640, 1), np.int32), np.ones((640, 1), np.float32))
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), scalar_experts(1, 1))
    run = with_gradients(jmoe.fused_moe, activation="relu", parallel=on_mesh((2,), **keywords))
    assert jax.jit(run)(x, routing, weights, x)["up"][0] == 640


@pytest.mark.parametrize(
    ("dispatch", "check_vma"),
    [
        ("all_to_all", True),
        ("replicated", False),
        *(rare(dispatch, check_vma) for dispatch in DISPATCHES for check_vma in (True, False)),
    ],
)
def test_inside_the_user_s_shard_map(dispatch, check_vma):
    parallel = on_mesh((1, 4, 2), dispatch=dispatch, headroom=1)
    tokens = jax.P("data" if dispatch in DISPATCHES[4:] else ("data", "expert"))
    experts = None if dispatch == "split_active" else "expert"
    rows, columns = jax.P(experts, "tensor"), jax.P(experts, None, "tensor")
    own = jax.shard_map(
        functools.partial(jmoe.fused_moe, parallel=parallel),
        mesh=parallel.mesh,
        in_specs=(tokens, tokens, jmoe.ExpertWeights(gate=rows, up=rows, down=columns)),
        out_specs=tokens,
        check_vma=check_vma,
    )
    x, routing, *rest = ARGUMENTS
    arguments = x, dataclasses.replace(routing, expert_ids=routing.expert_ids // 3), *rest
    expected = plain(*arguments)
    assert_close(jax.jit(with_gradients(own))(*arguments), expected)


def test_a_layer_inside_the_user_s_shard_map():
    parallel, x = on_mesh((4,), num_slots=12), normal(32, 16)
    layer = make_layer(parallel=parallel, **OPTIONS)
    graph, state = nnx.split(layer)
    own = jax.shard_map(
        lambda state, x: nnx.merge(graph, state)(x)[0],
        mesh=parallel.mesh,
        in_specs=(jax.tree.map(lambda a: a.sharding.spec, state), jax.P("expert")),
        out_specs=jax.P("expert"),
    )

    def gradients(function):
        parameters, rest = nnx.split_state(state, nnx.Param, ...)
        loss = jax.grad(lambda p: jnp.sin(function(nnx.merge_state(p, rest), x)).sum())
        return jax.jit(loss)(parameters)

    assert_close(gradients(own), gradients(lambda state, x: nnx.merge(graph, state)(x)[0]))
