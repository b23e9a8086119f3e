"""This machine's limits, and how the layer's costs grow. All is bfloat16, at the Qwen3 shape."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
from flax import nnx
from layer import make_batches, medians, row, seconds
from problems import SHAPES

import jmoe

CONFIG = SHAPES["qwen3"]
forward = jax.jit(lambda layer, x: layer(x)[0])


def make_layer(config: jmoe.MoEConfig = CONFIG) -> jmoe.MoE:
    return jmoe.MoE(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))


def tokens(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, CONFIG.hidden_size), jnp.bfloat16)


def report_limits() -> None:
    square, words = jnp.ones((2048, 2048), jnp.bfloat16), jnp.ones(2**28, jnp.float32)
    matmul = jax.jit(lambda a: jnp.matmul(a, a, preferred_element_type=jnp.float32))
    calls = {"matmul": (matmul, [square] * 4), "read": (jax.jit(jnp.sum), [words])}
    ms = medians({name: functools.partial(seconds, *call) for name, call in calls.items()}, 9)
    print(row("A dense matmul, GFLOP/s", f"{2 * 2048**3 / ms['matmul'] / 1e6:.0f}"))
    print(row("A streaming read, GB/s", f"{words.nbytes / ms['read'] / 1e6:.0f}"))


def report_kept() -> None:
    layer = nnx.eval_shape(make_layer)
    kept = jax.eval_shape(lambda *arguments: jax.vjp(forward, *arguments)[1], layer, tokens(4096))
    size = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(kept))
    weights = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(layer.experts))
    print(row("Kept for the backward pass at 4096 tokens, MiB", f"{(size - weights) / 2**20:.1f}"))


def report_growth(few: int = 2048) -> None:
    layer, timers, memory = make_layer(), {}, []
    for count in (few, 10 * few):
        program = forward.lower(layer, tokens(count)).compile()
        batches = list(make_batches(CONFIG, count, "even"))
        timers[count] = functools.partial(seconds, functools.partial(program, layer), batches)
        memory.append(program.memory_analysis().temp_size_in_bytes)
    ms = medians(timers, 3)
    print(row(f"Time at {10 * few} tokens over that at {few}", f"{ms[10 * few] / ms[few]:.1f}"))
    print(row("The same for temporaries", f"{memory[1] / memory[0]:.1f}"))


def compile_seconds(num_experts: int) -> float:
    """For a training step, with its tracing."""
    layer = nnx.eval_shape(lambda: make_layer(dataclasses.replace(CONFIG, num_experts=num_experts)))
    jax.clear_caches()
    start = time.perf_counter()
    step = jax.grad(lambda *arguments: jnp.sum(forward(*arguments).astype(float) ** 2), (0, 1))
    jax.jit(step).lower(layer, tokens(4096)).compile()
    return time.perf_counter() - start


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    report_limits()
    report_kept()
    report_growth()
    ms = medians({count: functools.partial(compile_seconds, count) for count in (8, 256)}, 3)
    print(row("Compiling a training step with 8 experts, s", f"{ms[8] / 1e3:.1f}"))
    print(row("The same with 256, over that", f"{ms[256] / ms[8]:.2f}"))


if __name__ == "__main__":
    main()
