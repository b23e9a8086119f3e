"""Checks of a layer against `jmoe.reference`. They need chex: install the `testing` extra."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from jmoe import reference
from jmoe.backends import registry
from jmoe.nn.layer import MoE
from jmoe.nn.precision import recipes_of
from jmoe.pallas_kernels.interpret import Interpreter
from jmoe.reference.tolerances import Tolerance, relative_error, tolerance
from jmoe.utils import meshes

try:
    import chex
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jmoe.testing needs chex; run `pip install chex`") from error

__all__ = [
    "Tolerance",
    "assert_matches_reference",
    "interpret_kernels",
    "relative_error",
    "tolerance",
]

_Keywords = dict[str, Any]  # The optional arguments of a layer's call.


@contextlib.contextmanager
def interpret_kernels(*, detect_races: bool = False) -> Iterator[None]:
    """Lets the GPU and TPU backends, when named, run on the CPU in the Pallas interpreters.

    It is a context manager, and does not affect `backend="auto"`. Memory that a kernel has not
    written reads as NaN.

    The interpreters run in callbacks, which sets two rules for a mesh. Leave one simulated device
    out of it, or the callbacks can take all of XLA's threads and hang. And with Explicit axes, take
    gradients under `jax.jit`.

    Args:
      detect_races: Whether a data race in a kernel raises an error. This is several times slower.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> layer = jmoe.MoE(config, backend="tpu", rngs=nnx.Rngs(0))
      >>> with jmoe.testing.interpret_kernels():
      ...     y, stats = layer(jnp.ones((3, 16)))
      >>> y.shape
      (3, 16)
    """
    with registry.interpreter(Interpreter(detect_races)):
        yield


@jax.transfer_guard("allow")
def assert_matches_reference(
    layer: MoE,
    x: jax.Array,
    *,
    mask: jax.Array | None = None,
    expert_ids: jax.Array | None = None,
    token_ids: jax.Array | None = None,
) -> None:
    """Asserts that a layer's output and all its gradients agree with `jmoe.reference`.

    It runs a copy of the layer in evaluation mode, and takes the gradients of the input and of
    every parameter for a fixed random cotangent.

    Args:
      layer: The layer, with any recipe, backend and parallelism.
      x: The tokens, `[..., H]`.
      mask, expert_ids, token_ids: As in a call of the layer.

    Raises:
      AssertionError: If a result is not finite, or its error is above what `tolerance` gives.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> x = jax.random.normal(jax.random.key(0), (3, 16))
      >>> jmoe.testing.assert_matches_reference(jmoe.MoE(config, rngs=nnx.Rngs(0)), x)
    """
    layer = nnx.clone(layer)
    layer.eval()
    graph, state = nnx.split(layer)
    parameters, rest = nnx.split_state(state, nnx.Param, ...)
    keywords = {"mask": mask, "expert_ids": expert_ids, "token_ids": token_ids}

    def run_layer(
        parameters: nnx.State, x: jax.Array, rest: nnx.State, keywords: _Keywords
    ) -> jax.Array:
        return nnx.merge(graph, parameters, rest)(x, **keywords)[0]

    def run_reference(
        parameters: nnx.State, x: jax.Array, rest: nnx.State, keywords: _Keywords
    ) -> jax.Array:
        return reference.moe(nnx.merge(graph, parameters, rest), x, **keywords)

    arguments = parameters, x, rest, keywords
    dtype = jax.eval_shape(run_layer, *arguments).dtype
    cotangent = np.random.default_rng(0).standard_normal(x.shape).astype(dtype)
    with jax.set_mesh(layer.parallel.mesh) if layer.parallel else contextlib.nullcontext():
        actual = jax.device_get(jax.jit(_with_gradients(run_layer))(cotangent, *arguments))
    with jax.set_mesh(None):
        arguments = _on_default_device(arguments)
        expected = jax.jit(_with_gradients(run_reference))(cotangent, *arguments)

    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_tree_all_finite(actual)
    bounds = max(tolerance(dtype, recipe) for recipe in recipes_of(layer))
    for name, value in actual.items():
        # A parameter's dtype may be less precise than the computation's, and its gradient too.
        bound = max(bounds[name != "output"], tolerance(value.dtype).gradient)
        error = relative_error(value, expected[name])
        chex.assert_scalar_in(
            error,
            0,
            bound,
            custom_message=f"{name}: relative error {error:.3g} against the reference",
        )


def _with_gradients(function: Callable[..., jax.Array]) -> Callable[..., dict[str, jax.Array]]:
    """Makes a function of `(parameters, x, ...)` return its output and gradients, by name.

    The new function takes the output's cotangent as an extra first argument.
    """

    def run(
        cotangent: jax.Array, parameters: nnx.State, x: jax.Array, *rest: object
    ) -> dict[str, jax.Array]:
        y, vjp = jax.vjp(lambda p, x: function(p, x, *rest), parameters, x)
        cotangent = jnp.asarray(cotangent, y.dtype)
        if (spec := meshes.spec_of(y)) != PartitionSpec(*[None] * y.ndim):
            cotangent = jax.sharding.reshard(cotangent, jax.typeof(y).sharding.update(spec=spec))
        gradients, dx = vjp(cotangent)
        return {"output": y, "gradient of x": dx} | {
            f"gradient of {'.'.join(map(str, path))}": variable.get_value()
            for path, variable in nnx.to_flat_state(gradients)
        }

    return run


def _on_default_device(tree: Any) -> Any:
    return jax.tree.map(jnp.asarray, jax.device_get(tree))
