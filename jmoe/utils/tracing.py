"""Guards for jmoe's code while JAX traces it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Lifts a caller's strict rank and dtype promotion, which are meant for their own code.

    It decorates each entry point, and each rule of a VJP, which JAX traces after the call is over.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def without_gradient(
    function: Callable[..., Any], message: str, nondiff_argnums: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """Makes differentiating `function` raise, where autodiff would be wrong in silence."""

    def refuse(*_: Any) -> Any:
        raise TypeError(message)

    guarded = jax.custom_jvp(function, nondiff_argnums=nondiff_argnums)
    guarded.defjvp(refuse)
    return guarded


# An identity for the inside of a VJP, where floats are moved as integers, which have no tangent.
first_order = without_gradient(
    lambda x: x,
    "jmoe's experts have first-order gradients only; for a second derivative, use jmoe.reference "
    "without a recipe",
)
