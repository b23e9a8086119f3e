"""The backends to test, read from the registry, and the checks that several files run on them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    CPU_BACKENDS,
    assert_close,
    assert_within,
    normal,
    random_routing,
    random_weights,
    with_gradients,
)

import jmoe
from jmoe import reference
from jmoe.backends import registry
from jmoe.testing import tolerance

BF16 = jnp.bfloat16
# Backends that may refuse a case of the suite. For any other, a refusal is a failure.
PARTIAL_BACKENDS = {"numpy"}
# What the `backend` fixture is given in place of a backend's plain name.
_VARIANTS = {"cpu": CPU_BACKENDS}


def _refusal_here(name):
    """Returns why a backend cannot run a plain call on this machine, even when interpreted."""
    x, weights = normal(1, 128, dtype=BF16), random_weights(1, 128, 128, dtype=BF16)
    call = functools.partial(jmoe.fused_moe, backend=name)
    try:
        with jmoe.testing.interpret_kernels():  # With no tokens, it only plans the call.
            jax.eval_shape(call, x[:0], random_routing(0, 1, 1), weights)
    except registry.RefusedError as refusal:
        return refusal.reason
    return None


def _parameters():
    for name in registry.BACKENDS:
        reason = _refusal_here(name)
        marks = [pytest.mark.skipif(reason is not None, reason=f"{name}: {reason}")]
        # The results of these depend on the version of jax, through its interpreter or its FFI.
        marks += [pytest.mark.newest] * (name in ("hopper", "cpu"))
        # CI has no time for these, and runs the sample in `test_<name>_gemms.py`.
        marks += [pytest.mark.exhaustive] * (name in ("ampere", "blackwell"))
        yield from (pytest.param(variant, marks=marks) for variant in _VARIANTS.get(name, [name]))
    yield pytest.param("numpy")


BACKENDS = list(_parameters())


@functools.cache
def training_step(function, **options):
    """Returns `with_gradients` under a `jit` that tests share, so that it compiles once."""
    return jax.jit(with_gradients(function, **options))


def ids_with_sizes(sizes, num_tokens):
    """Returns ids `[num_tokens, 2]` that give expert e `sizes[e]` tokens, in a random order."""
    ids = np.full(2 * num_tokens, -1, np.int32)
    ids[: sum(sizes)] = np.repeat(np.arange(len(sizes)), sizes)
    return np.random.default_rng(0).permutation(ids).reshape(num_tokens, 2)


def training_arguments(shape, sizes, *, weigh_inputs=False, biases=False, gated=True):
    """Returns bfloat16 `x`, routing, weights and a cotangent, for `shape = (T, I, H)`."""
    (t, i, h), e = shape, len(sizes)
    routing_weights = random_routing(t, e, 2).weights
    return (
        normal(t, h, dtype=BF16, scale=4 if biases else 1),
        jmoe.Routing(ids_with_sizes(sizes, t), routing_weights, weigh_inputs=weigh_inputs),
        random_weights(e, i, h, dtype=BF16, gated=gated, biases=biases),
        normal(t, h, seed=1, dtype=BF16),
    )


def with_nan_where_unused(arguments):
    """Returns a copy of `training_arguments` with NaN in every value that must not be read."""
    x, routing, weights, cotangent = copy = jax.tree.map(np.copy, arguments)
    empty = routing.expert_ids < 0
    x[empty.all(axis=1)] = cotangent[empty.all(axis=1)] = routing.weights[empty] = np.nan
    for w in jax.tree.leaves(weights):
        w[~np.isin(np.arange(len(w)), routing.expert_ids)] = np.nan
    return copy


def check_training(backend, shape, sizes, *, weigh_inputs=False, biases=False, **options):
    """Compares a training step with the reference, with NaN wherever nothing may be read.

    Returns:
      The step's results, and its arguments without the NaN.
    """
    gated = options.get("activation") not in ("relu2", "gelu")
    clean = training_arguments(shape, sizes, weigh_inputs=weigh_inputs, biases=biases, gated=gated)
    actual = training_step(jmoe.fused_moe, backend=backend, **options)(
        *with_nan_where_unused(clean)
    )
    expected = training_step(reference.fused_moe, **options)(*clean)
    assert_within(actual, expected, tolerance(BF16, options.get("recipe")))
    return actual, clean


def check_decoding(backend, *, biases=False, **options):
    """Compares plain calls with few tokens with the reference, with NaN wherever nothing is read.

    Among the routings are tokens that name an expert twice, and one with no expert at all.
    """
    run, expect = (
        jax.jit(functools.partial(function, **options))
        for function in (functools.partial(jmoe.fused_moe, backend=backend), reference.fused_moe)
    )
    gated = options.get("activation") != "relu2"
    for sizes in [9, 0, 1, 0, 7, 2], [0] * 6:
        clean = training_arguments((11, 136, 160), sizes, biases=biases, gated=gated)
        actual, expected = run(*with_nan_where_unused(clean)[:3]), expect(*clean[:3])
        assert_close(actual, expected, tolerance(BF16, options.get("recipe")).output)
