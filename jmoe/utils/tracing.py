"""Guards that keep jmoe's code correct under the caller's JAX settings and transformations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import jax
from jax._src import core

Result = TypeVar("Result")


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Suspends a caller's strict rank and dtype promotion, which are meant for their own code.

    It decorates each entry point, and each rule of a VJP, which JAX traces after the call is over.
    It also exempts jmoe's constants from `jax.transfer_guard`, since outside `jit` each Python
    number is copied to the device. The guard has seen a jitted function's arguments by then.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


def is_tracing() -> bool:
    """Returns whether the caller is under a transformation, such as `jit`."""
    return not core.trace_state_clean()


def vmapped_mesh_axes() -> frozenset[object]:
    """Returns the `spmd_axis_name`s of the `vmap`s around the caller, which no spec may name."""
    return frozenset(core.get_axis_env().spmd_axis_names)


def without_gradient(
    function: Callable[..., Result], message: str, nondiff_argnums: tuple[int, ...] = ()
) -> Callable[..., Result]:
    """Wraps a function whose automatic derivative would be wrong, so that asking for it raises.

    Args:
      function: The function to guard.
      message: The text of the `TypeError`.
      nondiff_argnums: The positions of the arguments that are not arrays.
    """

    def refuse(*_: object) -> NoReturn:
        raise TypeError(message)

    guarded = jax.custom_jvp(function, nondiff_argnums=nondiff_argnums)
    guarded.defjvp(refuse)
    return guarded


# The identity on any pytree, which raises if it is differentiated. The rules of jmoe's VJPs pass
# their inputs through it. They move floats as integers, so a second derivative would be zero.
first_order = without_gradient(
    lambda x: x,
    "jmoe's kernels have first-order gradients only; for a second derivative, call "
    "nnx.view(model, higher_order=True), or pass higher_order=True to fused_moe",
)
