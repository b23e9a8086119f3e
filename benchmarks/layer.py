"""Times jmoe's forward pass beside transformers' MoE block and a `lax.ragged_dot` layer.

All run in bfloat16 on the same weights and tokens, in turns, after a check that they agree.
transformers runs in a second process, which may use another Python.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from problems import SHAPES, sorted_layer

import jmoe

IMPLEMENTATIONS = ("eager", "grouped_mm")
PAUSE = 0.2  # Seconds for one library's threads to stop spinning before the other's turn.
AGREEMENT = 2e-2  # For the median token. A few route otherwise, as transformers routes in bfloat16.


class Peer:
    """The process that runs transformers."""

    def __init__(self, python: str, folder: Path, layer: jmoe.MoE) -> None:
        self.folder = folder
        self.save("router", layer.router.weight[...])
        for name in ("gate", "up", "down"):
            self.save(name, getattr(layer.experts, name)[...])
        command = [
            python,
            Path(__file__).with_name("torch_peer.py"),
            folder,
            str(layer.config.routing.k),
        ]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.versions = self._answer()

    def save(self, name: str, array: jax.Array) -> None:
        np.save(self.folder / f"{name}.npy", np.asarray(array).view(np.int16))

    def seconds(self, implementation: str, save: bool = False) -> float:
        request = {"implementation": implementation, "save": save}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self._answer()

    def output(self, implementation: str) -> np.ndarray:
        self.seconds(implementation, save=True)
        return np.load(self.folder / "y.npy")

    def _answer(self) -> float | str:
        if not (line := self.process.stdout.readline()):
            sys.exit("the peer stopped; --peer-python must have torch and transformers")
        return json.loads(line)


def ragged_dot_layer(config: jmoe.MoEConfig, weights: list[jax.Array], x: jax.Array) -> jax.Array:
    """The layer as JAX's own primitive suggests it. The first weight is the router's."""
    routing = config.routing(jnp.dot(x, weights[0], preferred_element_type=jnp.float32))
    return sorted_layer(lax.ragged_dot, x, routing, weights[1:])


def seconds(function: Callable[[jax.Array], jax.Array], batches: list[jax.Array]) -> float:
    start = time.perf_counter()
    for x in batches:
        function(x).block_until_ready()
    return (time.perf_counter() - start) / len(batches)


def check_agreement(name: str, theirs: np.ndarray, ours: jax.Array) -> None:
    theirs, ours = np.asarray(theirs, np.float32), np.asarray(ours, np.float32)
    error = np.median(np.linalg.norm(theirs - ours, axis=1) / np.linalg.norm(ours, axis=1))
    if not error < AGREEMENT:
        sys.exit(f"{name} differs from jmoe by {error:.2%} on the median token")


def measure(layer: jmoe.MoE, peer: Peer, num_tokens: int, rounds: int, with_ragged: bool) -> str:
    """One row of the table."""
    # Short calls take fresh tokens each time, so that the experts they hit are not in the cache.
    shape = (max(16 // num_tokens, 1), num_tokens, layer.config.hidden_size)
    tokens = jax.random.normal(jax.random.key(num_tokens), shape, jnp.bfloat16)
    peer.save("x", tokens)
    batches = list(tokens)

    graph, state = nnx.split(layer)
    forward = (
        jax.jit(lambda state, x: nnx.merge(graph, state)(x)[0]).lower(state, batches[0]).compile()
    )
    ours = functools.partial(forward, state)
    expected = ours(batches[0])
    timers = {"jmoe": functools.partial(seconds, ours, batches)}
    for name in IMPLEMENTATIONS:
        check_agreement(name, peer.output(name), expected)
        timers[name] = functools.partial(peer.seconds, name)
    if with_ragged:
        arrays = layer.router.weight, layer.experts.gate, layer.experts.up, layer.experts.down
        function = jax.jit(functools.partial(ragged_dot_layer, layer.config))
        ragged = functools.partial(function, [w[...].mT for w in arrays])
        check_agreement("ragged_dot", ragged(batches[0]), expected)
        timers["ragged_dot"] = functools.partial(seconds, ragged, batches[:1])

    samples = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(PAUSE)
            samples[name].append(timer())
    ms = {name: 1e3 * statistics.median(values) for name, values in samples.items()}
    best = min(IMPLEMENTATIONS, key=ms.get)
    cells = [
        num_tokens,
        f"{ms['jmoe']:.1f}",
        f"{ms[best]:.1f} ({best})",
        f"{ms['jmoe'] / ms[best]:.2f}",
        f"{ms['ragged_dot'] / ms['jmoe']:.0f}" if with_ragged else "",
        f"{forward.memory_analysis().temp_size_in_bytes / 1e6:.0f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3", choices=("qwen3", "granite", "tiny"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512, 4096])
    parser.add_argument("--rounds", type=int, default=9, help="each figure is their median")
    parser.add_argument("--peer-python", default=sys.executable, help="has torch and transformers")
    parser.add_argument(
        "--ragged-up-to", type=int, default=16, help="tokens; its memory grows with E x tokens"
    )
    args = parser.parse_args()

    layer = jmoe.MoE(SHAPES[args.shape], param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(args.peer_python, Path(folder), layer)
        with peer.process:
            print(f"The {args.shape} shape")
            print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; {peer.versions}\n")
            print(
                "| Tokens | jmoe, ms | transformers, ms | jmoe / transformers "
                f"| `ragged_dot` / jmoe | jmoe's temporaries, MB |\n{'|---' * 6}|"
            )
            for n in args.tokens:
                print(measure(layer, peer, n, args.rounds, n <= args.ragged_up_to), flush=True)


if __name__ == "__main__":
    main()
