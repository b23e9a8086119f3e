"""What the device gives to the simplest programs: a copy, and a dense matmul in each precision."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.gpu.jobs import Ready
from benchmarks.gpu.results import Result, outcome, time_calls


def time_ceilings(dry_run: bool) -> Ready:
    """Measures bytes read and written in a second, and FLOP/s, on random values."""
    return Ready(functools.partial(_measure, dry_run))


def _measure(dry_run: bool) -> Result:
    # Compiling is part of this, so that XLA picks its matmul kernels on an idle device.
    def seconds(function: jax.stages.Wrapped, *arrays: jax.Array) -> float:
        call = functools.partial(function, *arrays)
        jax.block_until_ready(call())
        return time_calls(call, jax.block_until_ready, 1, dry_run)["seconds"]

    @jax.jit
    def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.dot(a, b.T, preferred_element_type=jnp.float32).astype(jnp.bfloat16)

    n = 64 if dry_run else 8192
    values = jax.random.normal(jax.random.key(0), (8, n, n), jnp.bfloat16)
    a, b = values[0], values[1]
    codes = [x.astype(jnp.float8_e4m3fn) for x in (a, b)]
    return outcome(
        None,
        copy=2 * values.nbytes / seconds(jax.jit(jnp.copy), values),
        bf16=2 * n**3 / seconds(matmul, a, b),
        fp8=2 * n**3 / seconds(matmul, *codes),
    )
