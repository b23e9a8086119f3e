"""`fused_moe` and a layer work inside a `shard_map` that the user wrote."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import (
    DISPATCHES,
    assert_close,
    make_layer,
    normal,
    on_mesh,
    random_routing,
    random_weights,
    rare,
    with_gradients,
)

import jmoe

# The tokens, their routing, the experts, and the cotangent of the output.
ARGUMENTS = normal(256, 16), random_routing(256, 8, 2), random_weights(8, 12, 16), normal(256, 16)
reference = jax.jit(with_gradients(jmoe.reference.fused_moe))


@pytest.mark.parametrize(
    ("dispatch", "check_vma"),
    [
        rare(*case, unless=case in {("all_to_all", True), ("replicated", False)})
        for case in itertools.product(DISPATCHES, (True, False))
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
    # Crowd the tokens onto three experts, so that bounded buffers need further rounds.
    arguments = x, dataclasses.replace(routing, expert_ids=routing.expert_ids // 3), *rest
    expected = reference(*arguments)
    assert_close(jax.jit(with_gradients(own))(*arguments), expected)


def test_a_layer_inside_the_user_s_shard_map():
    parallel, x = on_mesh((4,), num_slots=12), normal(32, 16)
    layer = make_layer(
        parallel=parallel, hidden_size=16, shared_intermediate_size=12, expert_bias=True
    )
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
