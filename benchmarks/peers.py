"""What `layer.py` compares jmoe with: transformers in a second process, and JAX's grouped dots."""

import functools
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from problems import sorted_layer

import jmoe


class Transformers:
    """The process that runs transformers, which may use another Python."""

    def __init__(self, python: str, folder: Path, layer: jmoe.MoE) -> None:
        self.folder = folder
        self.save("router", layer.router.weight[...])
        for name in ("gate", "up", "down"):
            self.save(name, getattr(layer.experts, name)[...])
        script, k = Path(__file__).with_name("torch_peer.py"), layer.config.routing.k
        self.process = subprocess.Popen(
            [python, script, folder, str(k)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.versions = self._answer()

    def save(self, name: str, array: jax.Array) -> None:
        np.save(self.folder / f"{name}.npy", np.asarray(array).view(np.int16))

    def seconds(self, implementation: str, train: bool, save: bool = False) -> float:
        request = {"implementation": implementation, "train": train, "save": save}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self._answer()

    def output(self, implementation: str, train: bool) -> np.ndarray:
        self.seconds(implementation, train, save=True)
        return np.load(self.folder / "y.npy")

    def _answer(self) -> float | str:
        if not (line := self.process.stdout.readline()):
            sys.exit("the peer stopped; --peer-python must have torch and transformers")
        return json.loads(line)


def jax_peers(layer: jmoe.MoE) -> dict[str, Callable[[jax.Array], jax.Array]]:
    """Sort, gather and a grouped dot: `lax.ragged_dot`, and tokamax's if it is installed."""
    matmuls = {"ragged_dot": lax.ragged_dot}
    if importlib.util.find_spec("tokamax"):
        import tokamax
        from absl import flags

        flags.FLAGS.mark_as_parsed()  # Or tokamax would read this script's arguments.
        matmuls["tokamax"] = tokamax.ragged_dot

    @functools.partial(jax.jit, static_argnums=0)
    def run(name: str, weights: list[jax.Array], x: jax.Array) -> jax.Array:
        routing = layer.config.routing(jnp.dot(x, weights[0], preferred_element_type=jnp.float32))
        return sorted_layer(matmuls[name], x, routing, weights[1:])

    arrays = layer.router.weight, layer.experts.gate, layer.experts.up, layer.experts.down
    weights = [w[...].mT for w in arrays]
    return {name: functools.partial(run, name, weights) for name in matmuls}
