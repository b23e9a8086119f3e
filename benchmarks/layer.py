"""Times jmoe's layer beside transformers' MoE block and JAX's grouped dots.

All run in bfloat16 on the same weights and tokens, in turns, after a check that they agree.
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from peers import Transformers, jax_peers
from problems import SHAPES

import jmoe

PAUSE = 0.1  # Seconds for one library's threads to stop spinning before the other's turn.
# For the median token. A few route otherwise, as transformers routes in bfloat16.
AGREEMENT, FP8_AGREEMENT = 2e-2, 0.15
Timers = dict[str, Callable[[], float]]


def make_layer(config: jmoe.MoEConfig) -> jmoe.MoE:
    """A token whose first feature is 1 gets -log(rank) added to the logits of the experts."""
    layer = jmoe.MoE(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    ranks = 1 + np.random.default_rng(0).permutation(config.num_experts)
    router = layer.router.weight
    router[...] = router[...].at[:, 0].set(-np.log(ranks).astype(jnp.bfloat16))
    return layer


def make_batches(config: jmoe.MoEConfig, num_tokens: int, load: str) -> jax.Array:
    """Short calls take fresh tokens each time, so that their experts are not in the cache."""
    shape = (max(32 // num_tokens, 1), num_tokens, config.hidden_size)
    tokens = jax.random.normal(jax.random.key(num_tokens), shape, jnp.bfloat16)
    return tokens.at[..., 0].set(load == "zipf")


def compiled(layer: jmoe.MoE, train: bool) -> Callable[[jax.Array], Any]:
    """The output or, in training, the gradients of the input and of all parameters."""
    state, tree = jax.tree.flatten(layer)

    def forward(x: jax.Array, state: list[jax.Array]) -> jax.Array:
        return tree.unflatten(state)(x)[0]

    def loss(x: jax.Array, state: list[jax.Array]) -> jax.Array:
        return jnp.sum(forward(x, state).astype(jnp.float32) ** 2)

    function = jax.jit(jax.grad(loss, (0, 1)) if train else forward)
    return lambda x: function(x, state)


def seconds(function: Callable[[jax.Array], Any], batches: list[jax.Array]) -> float:
    start = time.perf_counter()
    for x in batches:
        jax.block_until_ready(function(x))
    return (time.perf_counter() - start) / len(batches)


def medians(timers: Timers, rounds: int) -> dict[str, float]:
    """Milliseconds. They take turns, so that a slow spell costs all alike."""
    samples = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(PAUSE)
            samples[name].append(timer())
    return {name: 1e3 * statistics.median(values) for name, values in samples.items()}


def check_agreement(name: str, theirs: Any, ours: Any) -> None:
    theirs, ours = (np.asarray(jax.tree.leaves(y)[0], np.float32) for y in (theirs, ours))
    error = np.median(np.linalg.norm(theirs - ours, axis=1) / np.linalg.norm(ours, axis=1))
    if not error < (FP8_AGREEMENT if "fp8" in name else AGREEMENT):
        sys.exit(f"{name} differs from jmoe by {error:.2%} on the median token")


def measure(
    functions: dict[str, Any], peer: Transformers, tokens: jax.Array, rounds: int, train: bool
) -> dict[str, float]:
    """The times of `functions`, of which the first is jmoe, and of the faster of transformers."""
    peer.save("x", tokens)
    batches, timers = list(tokens), {}
    expected = jax.tree.leaves(functions["jmoe"](batches[0]))[0]
    for name, function in functions.items():
        check_agreement(name, function(batches[0]), expected)
        is_ours = name == "jmoe" or "fp8" in name
        timers[name] = functools.partial(seconds, function, batches if is_ours else batches[:1])
    # In training, eager makes a gradient of all experts for each expert, and takes minutes.
    implementations = ("grouped_mm",) if train else ("eager", "grouped_mm")
    for name in implementations:
        check_agreement(name, peer.output(name, train), expected)
        timers[name] = functools.partial(peer.seconds, name, train)
    ms = medians(timers, rounds)
    return ms | {"transformers": min(ms[name] for name in implementations)}


def report_forward(layer: jmoe.MoE, peer: Transformers, args: argparse.Namespace) -> None:
    served = nnx.clone(layer)
    served.quantize(jmoe.quant.Recipe(jmoe.quant.FP8_BLOCK))
    ours, fp8, others = compiled(layer, False), compiled(served, False), jax_peers(layer)
    headings = ["Tokens", "Load", "jmoe, ms", "transformers, ms", "Speed", "With FP8 weights"]
    print(row(*headings, *(f"Against {name}" for name in others)))
    print(row(*["---"] * (len(headings) + len(others))))
    speeds = []
    for n, load in ((n, load) for n in args.tokens for load in ("even", "zipf")):
        functions = {"jmoe": ours} | ({"fp8": fp8} if n <= 16 else {})
        functions |= others if 1 < n <= args.ragged_up_to else {}
        rounds = args.rounds if n < 1024 else (args.rounds + 1) // 2
        ms = measure(functions, peer, make_batches(layer.config, n, load), rounds, train=False)
        mine, theirs = ms["jmoe"], ms["transformers"]
        speeds.append(theirs / mine)
        with_fp8 = f"{theirs / ms['fp8']:.2f}" if "fp8" in ms else ""
        against = (f"{ms[name] / mine:.0f}" if name in ms else "" for name in others)
        cells = f"{mine:.1f}", f"{theirs:.1f}", f"{speeds[-1]:.2f}", with_fp8, *against
        print(row(n, load, *cells), flush=True)
    print(f"Geometric mean of the speeds: {statistics.geometric_mean(speeds):.2f}\n")


def report_training(layer: jmoe.MoE, peer: Transformers, args: argparse.Namespace) -> None:
    quantized = nnx.clone(layer)
    jmoe.apply_recipe(quantized, "fp8_block")
    functions = {"jmoe": compiled(layer, True), "fp8": compiled(quantized, True)}
    print(row("Tokens", "Load", "jmoe, ms", "transformers, ms", "Speed", "`fp8_block` / bfloat16"))
    print(row(*["---"] * 6))
    for load in ("even", "zipf"):
        tokens = make_batches(layer.config, n := max(args.tokens), load)
        ms = measure(functions, peer, tokens, (args.rounds + 2) // 3, train=True)
        mine, theirs = ms["jmoe"], ms["transformers"]
        cells = f"{mine:.0f}", f"{theirs:.0f}", f"{theirs / mine:.2f}", f"{ms['fp8'] / mine:.2f}"
        print(row(n, load, *cells), flush=True)


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    reports = {"forward": report_forward, "training": report_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3", choices=("qwen3", "granite", "tiny"))
    parser.add_argument("--passes", nargs="+", choices=reports, default=list(reports))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512, 4096])
    parser.add_argument("--rounds", type=int, default=9, help="fewer for the longest calls")
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument(
        "--ragged-up-to", type=int, default=16, help="tokens; its memory grows with E x tokens"
    )
    args = parser.parse_args()

    layer = make_layer(SHAPES[args.shape])
    with tempfile.TemporaryDirectory() as folder:
        peer = Transformers(args.peer_python, Path(folder), layer)
        with peer.process:
            print(f"The {args.shape} shape. A speed is the peer's time over jmoe's.")
            print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; {peer.versions}\n")
            for name in args.passes:
                reports[name](layer, peer, args)


if __name__ == "__main__":
    main()
