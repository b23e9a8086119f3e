"""The usual JAX layer around `ragged_dot_mgpu`, the grouped matmul among JAX's Mosaic examples."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import jmoe
from benchmarks.common.sorted_layer import sorted_layer
from benchmarks.gpu.case import Case
from benchmarks.gpu.jobs import Ready
from benchmarks.gpu.peers import PEER_BOUNDS
from benchmarks.gpu.programs import Workload, on_backend
from benchmarks.gpu.results import Result, time_calls

# Two settings from the example's own tuning loop. The faster one counts.
SETTINGS = [
    {"block_m": m, "block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 2}
    for m in (64, 128)
]


def time_ragged_dot(case: Case, dry_run: bool) -> Ready:
    """Compiles the layer. The kernel cannot run on a CPU, so a dry run takes `lax.ragged_dot`."""
    workload = Workload(case, dry_run)
    matmuls = [_on_cpu] if dry_run else [functools.partial(on_gpu, each) for each in SETTINGS]
    programs = [workload.lower(functools.partial(layer_around, m)).compile() for m in matmuls]
    oracle = workload.lower(on_backend("xla")).compile()

    def measure(program: jax.stages.Compiled) -> Result:
        result = workload.check(program, oracle, ["even"], PEER_BOUNDS)
        call = functools.partial(program, workload.arguments("even"))
        return result | time_calls(call, jax.block_until_ready, workload.num_layers, dry_run)

    return Ready(
        lambda: min(map(measure, programs), key=lambda r: (r["status"] != "ok", r["seconds"]))
    )


def layer_around(matmul: Callable[..., jax.Array], layer: jmoe.MoE, x: jax.Array) -> jax.Array:
    """Runs a layer's weights through `sorted_layer`. `matmul` takes them as `[E, out, in]`."""
    logits = jnp.dot(x, layer.router.weight[...].T, preferred_element_type=jnp.float32)
    weights = [w[...] for w in (layer.experts.gate, layer.experts.up, layer.experts.down)]
    return sorted_layer(matmul, x, layer.config.routing(logits), weights)


def on_gpu(settings: dict[str, int], x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    return ragged_dot(x, w, group_sizes=sizes, transpose_rhs=True, **settings)


def _on_cpu(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    return jax.lax.ragged_dot(x, w.mT, sizes)
