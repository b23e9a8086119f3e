"""What `layer.py` asks of a contender, and the contenders that run in its own process."""

import functools
import importlib.util
import itertools
import re
import time
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jmoe
from benchmarks.common.sorted_layer import sorted_layer


class Contender(Protocol):
    def warm_up(self, batches: np.ndarray, patience: float | None) -> tuple[float, np.ndarray]:
        """Takes the tokens `[calls, tokens, H]`. Returns the seconds for a call, and the results.

        A result is the output or, in training, the gradient of the input. A contender that can be
        stopped raises `TimeoutError` after `patience` seconds.
        """

    def run(self) -> float:
        """Calls the layer on each of those batches again, and returns the seconds for a call."""


class Jitted:
    """`function(x, state)`, compiled ahead of its calls, which rotate over copies of the state."""

    def __init__(self, function: Callable[..., Any], states: list[Any], dtype: jnp.dtype) -> None:
        self._states, self._dtype = itertools.cycle(states), dtype
        self._compile = functools.cache(
            lambda shape: (
                jax.jit(function).lower(jax.ShapeDtypeStruct(shape, dtype), states[0]).compile()
            )
        )

    def warm_up(self, batches: np.ndarray, patience: float | None) -> tuple[float, np.ndarray]:
        self._program = self._compile(batches.shape[1:])
        self._batches = jax.block_until_ready([jnp.asarray(x, self._dtype) for x in batches])
        results = []
        return self.run(results.append), np.asarray(results, np.float32)

    def run(self, keep: Callable[[jax.Array], None] = lambda _: None) -> float:
        start = time.perf_counter()
        for x in self._batches:
            # All results of a program are ready together.
            keep(self._program(x, next(self._states))[0].block_until_ready())
        return (time.perf_counter() - start) / len(self._batches)

    def temporary_bytes(self) -> int:
        return self._program.memory_analysis().temp_size_in_bytes


def jmoe_contender(copies: list[jmoe.MoE], train: bool) -> Jitted:
    """Computes the output or, in training, the gradients of the input and of all parameters."""
    tree = jax.tree.structure(copies[0])

    def forward(x: jax.Array, state: list[jax.Array]) -> tuple[jax.Array]:
        return tree.unflatten(state)(x)[:1]

    def loss(x: jax.Array, state: list[jax.Array]) -> jax.Array:
        return jnp.sum(forward(x, state)[0].astype(jnp.float32) ** 2)

    states = [jax.tree.leaves(layer) for layer in copies]
    dtype = copies[0].router.weight.dtype
    return Jitted(jax.grad(loss, (0, 1)) if train else forward, states, dtype)


def chosen_backend(layer: jmoe.MoE, num_tokens: int) -> str:
    """The one that runs, which under `"auto"` may depend on the weights and the tokens."""
    return re.search(r"^backend +(\w+)", layer.explain(num_tokens), re.MULTILINE)[1]


def grouped_dots(layer: jmoe.MoE) -> dict[str, Jitted]:
    """Sort, gather and a grouped dot: `lax.ragged_dot`, and tokamax's if it is installed."""
    matmuls = {"ragged_dot": lax.ragged_dot}
    if importlib.util.find_spec("tokamax"):
        import tokamax
        from absl import flags

        flags.FLAGS.mark_as_parsed()  # Or tokamax would read this script's arguments.
        matmuls["tokamax"] = tokamax.ragged_dot

    def forward(matmul: Any, x: jax.Array, weights: list[jax.Array]) -> tuple[jax.Array]:
        routing = layer.config.routing(jnp.dot(x, weights[0], preferred_element_type=jnp.float32))
        return (sorted_layer(matmul, x, routing, weights[1:]),)

    arrays = layer.router.weight, layer.experts.gate, layer.experts.up, layer.experts.down
    weights = [w[...].mT for w in arrays]
    return {
        name: Jitted(functools.partial(forward, matmul), [weights], weights[0].dtype)
        for name, matmul in matmuls.items()
    }
