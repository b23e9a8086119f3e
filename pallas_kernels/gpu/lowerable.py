"""Rewriting an epilogue into operations that Mosaic GPU lowers well.

An epilogue is ordinary JAX code, which may hold the derivative of an activation. It is traced to a
jaxpr, and the jaxpr is replayed inside the kernel with a few of its primitives replaced.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jmoe.pallas_kernels.base import Arrays

# Abramowitz and Stegun's formula 7.1.26, with the highest power first.
_ERF_RATE = 0.3275911
_ERF_COEFFICIENTS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def call_rewritten(function: Callable[..., Arrays], *arguments: Array | Arrays) -> Arrays:
    """Returns `function(*arguments)`, computed with the replacements that `_apply` lists."""
    return _evaluate(jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments))


def _evaluate(closed: core.ClosedJaxpr, arguments: Arrays) -> Arrays:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atoms: Sequence[core.Var | core.Literal]) -> Arrays:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(equation: core.JaxprEqn, inputs: Arrays) -> Arrays:
    """Evaluates one equation or its replacement. Calls are inlined, to reach what they hold."""
    primitive = equation.primitive
    if primitive.name == "jit":
        return _evaluate(equation.params["jaxpr"], inputs)
    if primitive.name == "custom_jvp_call":
        return _evaluate(equation.params["call_jaxpr"], inputs)
    if primitive.name == "add_any":  # Mosaic GPU cannot lower autodiff's own addition.
        return [inputs[0] + inputs[1]]
    if primitive.name == "erf":  # Mosaic GPU finds no layout for its own erf.
        return [_erf(*inputs)]
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    if primitive.name == "convert_element_type" and result.ndim and result.dtype.itemsize == 2:
        # One instruction downcasts two values to 16 bits. If an upcast follows, the compiler uses a
        # slow conversion for each value instead, unless this barrier stands between them.
        result = lax.optimization_barrier(result)
    return result if primitive.multiple_results else [result]


def _erf(x: Array) -> Array:
    """Approximates the error function to within 1e-6."""
    t = 1 / (1 + _ERF_RATE * jnp.abs(x))
    series = _ERF_COEFFICIENTS[0] * t
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = (series + coefficient) * t
    tail = series * jnp.exp(-x * x)
    return jnp.where(x < 0, tail - 1, 1 - tail)
