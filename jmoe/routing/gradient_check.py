"""Warns when a router is trained through routing weights that do not depend on its logits.

A single weight that is normalized is always 1. The formula is right, and some checkpoints need it,
but the task's loss then never reaches the router. The warning comes from a differentiation rule, so
inference never meets it.
"""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jmoe.routing import protocol
from jmoe.routing.protocol import RoutingMethod

_NUM_TOKENS = 1024  # Enough for the near ties through which `SparseMixer` has its gradient.


def watch_logits(log_scores: jax.Array) -> jax.Array:
    """Returns the scores behind one normalized weight, and warns if they are differentiated.

    This is for a method that is called directly. Within a layer, `watch_router` decides.
    """
    if protocol.is_called_by_layer.get():
        return log_scores
    return _on_derivative(lambda: _warn("one normalized weight (k=1)"), log_scores, log_scores)


def watch_router(method: RoutingMethod, router: jax.Array, y: jax.Array) -> jax.Array:
    """Returns a layer's output `y`, and warns if `router [E, H]` is differentiated in vain."""
    num_experts = router.shape[-2]

    def check() -> None:
        if _has_constant_weights(method, num_experts):
            _warn(f"routing={method!r}")

    return _on_derivative(check, y, router)


def _warn(cause: str) -> None:
    warnings.warn(
        f"with {cause}, the routing weights do not depend on the logits, so the router gets no "
        "gradient from the layer's output and learns from the auxiliary losses alone; use "
        "normalize=False, or a method that gives a token several candidates",
        stacklevel=1,
    )


def _on_derivative(notify: Callable[[], None], value: jax.Array, watched: jax.Array) -> jax.Array:
    """Returns `value`, and calls `notify` when JAX differentiates it with respect to `watched`."""
    if not isinstance(watched, jax.core.Tracer):
        return value

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        if not isinstance(tangents[1], SymbolicZero):
            notify()
        return primals[0], tangents[0]

    identity = jax.custom_jvp(lambda value, _: value)
    identity.defjvp(rule, symbolic_zeros=True)
    return identity(value, watched)


@functools.lru_cache(maxsize=64)
def _has_constant_weights(method: RoutingMethod, num_experts: int) -> bool:
    """Tries a method on random logits, which also judges one that the user wrote."""
    try:
        # A new thread is outside the caller's trace and mesh.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return not pool.submit(_probe, method, num_experts).result().any()
    except Exception:  # A user's method may accept only its own batch, and raise anything.
        return False


@jax.transfer_guard("allow")
def _probe(method: RoutingMethod, num_experts: int) -> np.ndarray:
    """Returns bool `[T, E]`: whether a random cotangent of the weights reaches each logit."""

    def weights(logits: jax.Array) -> jax.Array:
        return protocol.call(
            method,
            logits,
            bias=None,
            expert_ids=None,
            token_ids=jnp.zeros(_NUM_TOKENS, jnp.int32),
            mask=jnp.ones(_NUM_TOKENS, bool),
            training=True,
            key=jax.random.key(0),
        ).weights

    shape = 2, _NUM_TOKENS, num_experts
    logits, noise = np.random.default_rng(0).standard_normal(shape, np.float32)

    def gradient(logits: jax.Array, noise: jax.Array) -> jax.Array:
        found, pull_back = jax.vjp(weights, logits)
        return pull_back(jnp.resize(noise, found.shape).astype(found.dtype))[0]

    # A gradient below this bound is the rounding error of a weight such as `score / score`.
    return ~(np.abs(np.asarray(jax.jit(gradient)(logits, noise))) < 1e-5)
