"""Rewriting an epilogue into the operations that Mosaic GPU lowers well."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

# Abramowitz and Stegun's formula 7.1.26, with the highest power first.
_ERF_RATE = 0.3275911
_ERF_COEFFICIENTS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def call_rewritten(function: Callable[..., list[jax.Array]], *arguments: Any) -> list[jax.Array]:
    """Calls `function`, which may use autodiff and may round to 16 bits and back."""
    return _evaluate(jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments))


def _evaluate(closed: Any, arguments: list[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(equation: Any, inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    if primitive.name == "jit":
        return _evaluate(equation.params["jaxpr"], inputs)
    if primitive.name == "custom_jvp_call":
        return _evaluate(equation.params["call_jaxpr"], inputs)
    if primitive.name == "add_any":  # Autodiff's own addition has no lowering.
        return [inputs[0] + inputs[1]]
    if primitive.name == "erf":
        return [_erf(*inputs)]
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    if primitive.name == "convert_element_type" and result.ndim and result.dtype.itemsize == 2:
        # Keeps the paired conversion. Widened again at once, each value would take a slow one.
        result = lax.optimization_barrier(result)
    return result if primitive.multiple_results else [result]


def _erf(x: jax.Array) -> jax.Array:
    """Within 1e-6. Mosaic GPU finds no layout for its own."""
    t = 1 / (1 + _ERF_RATE * jnp.abs(x))
    series = _ERF_COEFFICIENTS[0] * t
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = (series + coefficient) * t
    tail = series * jnp.exp(-x * x)
    return jnp.where(x < 0, tail - 1, 1 - tail)
