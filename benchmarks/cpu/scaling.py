"""How the layer's costs grow on a CPU, beside the machine's limits. All is bfloat16."""

import argparse
import contextlib
import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from benchmarks.common.shapes import SHAPES
from benchmarks.common.timing import Timer, medians, print_table, take_turns
from benchmarks.cpu.arguments import add_common_arguments, positive
from benchmarks.cpu.contenders import chosen_backend, jmoe_contender
from benchmarks.cpu.limits import Machine
from benchmarks.cpu.programs import num_cores
from benchmarks.cpu.race import FIRST_BUDGETS
from benchmarks.cpu.workload import Workload
from jmoe.nn.parts import read_weights

STEP_TOKENS = 4096
COMPILING_ROUNDS = 3
Figures = dict[str, str]


def forward(layer: jmoe.MoE, x: jax.Array) -> jax.Array:
    return layer(x)[0]


def abstract_step(config: jmoe.MoEConfig, backend: str) -> tuple[jmoe.MoE, jax.ShapeDtypeStruct]:
    """A layer and its tokens, with no memory behind them."""
    layer = nnx.eval_shape(
        lambda: jmoe.MoE(config, backend=backend, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    return layer, jax.ShapeDtypeStruct((STEP_TOKENS, config.hidden_size), jnp.bfloat16)


def growth(
    workload: Workload, layer: jmoe.MoE, machine: Machine, load: str, args: argparse.Namespace
) -> Figures:
    """The forward pass on some tokens and on ten times as many, in turns."""
    counts, timers, memory, limits = (args.tokens, 10 * args.tokens), [], [], machine.limits()
    for count in counts:
        contender, batches = jmoe_contender([layer], train=False), workload.batches(count, load)
        seconds, _ = contender.warm_up(batches, patience=None)
        timers.append(Timer(contender.run, FIRST_BUDGETS * args.budget))
        timers[-1].add_warm_up(seconds, seconds * len(batches))
        memory.append(contender.temporary_bytes() / 2**20)
    take_turns([*limits.timers.values(), *timers], args.rounds)
    floor = limits.floors(workload.work(batches, read_weights(layer.experts), False), "bfloat16")
    return {
        "Load": load.capitalize(),
        "Backend": f"`{chosen_backend(layer, counts[1])}`",
        **{f"{count} tokens, ms": str(timer) for count, timer in zip(counts, timers, strict=True)},
        "Of the arithmetic limit": f"{floor['arithmetic'] / timers[1].seconds:.0%}",
        "Ratio of times": f"{timers[1].seconds / timers[0].seconds:.1f}",
        "Temporaries, MiB": f"{memory[0]:.1f} and {memory[1]:.1f}",
        "Ratio of temporaries": f"{memory[1] / memory[0]:.1f}",
    }


def kept(config: jmoe.MoEConfig, backend: str) -> Figures:
    layer, x = abstract_step(config, backend)
    residuals = jax.eval_shape(lambda *inputs: jax.vjp(jax.jit(forward), *inputs)[1], layer, x)
    size, weights = (
        sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(tree))
        for tree in (residuals, layer.experts)
    )
    mib = (size - weights) / 2**20
    return {f"Kept for the backward pass at {STEP_TOKENS} tokens, MiB": f"{mib:.1f}"}


def compiling(config: jmoe.MoEConfig, backend: str, rounds: int) -> Figures:
    """For a training step, with its tracing."""

    def seconds(num_experts: int) -> float:
        layer, x = abstract_step(dataclasses.replace(config, num_experts=num_experts), backend)
        jax.clear_caches()
        start = time.perf_counter()
        step = jax.grad(lambda *inputs: jnp.sum(forward(*inputs).astype(float) ** 2), (0, 1))
        jax.jit(step).lower(layer, x).compile()
        return time.perf_counter() - start

    times = medians({count: functools.partial(seconds, count) for count in (8, 256)}, rounds)
    return {
        "Compiling a training step with 8 experts, s": f"{times[8]:.1f}",
        "The same with 256, over that": f"{times[256] / times[8]:.2f}",
    }


def report(shape: str, machine: Machine, args: argparse.Namespace) -> None:
    workload = Workload(config := SHAPES[shape])
    layer = workload.layer(workload.experts("bfloat16"), args.backend)
    print(f"## The {shape} shape on {num_cores()} cores, with jax {jax.__version__}\n", flush=True)
    rows = [growth(workload, layer, machine, load, args) for load in args.loads]
    print_table("Forward, with ten times the tokens", rows)
    figures = kept(config, args.backend)
    if args.compiling:
        figures |= compiling(config, args.backend, COMPILING_ROUNDS)
    print_table("Training", [{"What": what, "Figure": figure} for what, figure in figures.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--tokens", type=positive, default=1024, help="and ten times as many")
    parser.add_argument("--compiling", action="store_true", help="also times compiling a step")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    with contextlib.closing(Machine()) as machine:
        for shape in args.shape:
            report(shape, machine, args)


if __name__ == "__main__":
    main()
