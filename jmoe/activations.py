"""The activation, which is the elementwise function between an expert's two GEMMs.

An activation is a name in `_NAMED`, a `GLU`, or a user's function. `jmoe/reference/experts.py`
states each named one again, so add a new name there too.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.utils.checks import check_choice, check_positive
from jmoe.utils.display import brief_repr
from jmoe.utils.equality import ComparedByState

# A callable takes (gate, up) if experts are gated, and (up) if not.
Activation = str | Callable[..., jax.Array]

# JAX's own derivative of erf asks for an accuracy of `exp` that TPU kernels cannot give.
_erf = jax.custom_jvp(lax.erf)
_erf.defjvps(lambda tangent, _, x: tangent * (2 / math.sqrt(math.pi)) * jnp.exp(-x * x))

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": lambda x: x * jax.nn.sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * 0.5**0.5)),  # Pallas kernels have no erfc.
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "relu2": lambda x: jnp.square(jnp.where(x <= 0, 0, x)),
}


@dataclasses.dataclass(frozen=True, eq=False)
class GLU(ComparedByState):
    """A gated activation, `function(gate) * (up + up_offset)`, with optional clamps.

    A subclass counts as a custom activation: jmoe calls it, and assumes nothing from its fields.

    Attributes:
      function: The gate's nonlinearity: `"silu"`, `"gelu"`, `"gelu_tanh"`, `"relu"` or `"relu2"`.
      limit: If set, `gate` is clamped from above at `limit`, and `up` to `[-limit, limit]`.
      clamp: Whether `gate` is clamped `"before"` or `"after"` the function.
      alpha: Turns silu into `gate * sigmoid(alpha * gate)`. The other functions do not take it.
      up_offset: Is added to `up`, after its clamp.

    Example:
      >>> glu = jmoe.GLU("relu", limit=7.0)
      >>> glu(gate=jnp.array([-1.0, 2.0, 9.0]), up=jnp.array([3.0, 3.0, 3.0])).tolist()
      [0.0, 6.0, 21.0]
    """

    function: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] = "silu"
    _: dataclasses.KW_ONLY
    limit: float | None = None
    clamp: Literal["before", "after"] = "before"
    alpha: float = 1.0
    up_offset: float = 0.0

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        check_choice("function", self.function, _FUNCTIONS)
        check_choice("clamp", self.clamp, ("before", "after"))
        check_positive("alpha", self.alpha)
        if self.limit is not None:
            check_positive("limit", self.limit)
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha={self.alpha} applies to 'silu', not to {self.function!r}")

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """Computes an expert's hidden activation.

        Args:
          gate: The output of the gate matrix, `[..., I]`.
          up: The output of the up matrix, `[..., I]`.

        Returns:
          The hidden activation, `[..., I]`.
        """
        if self.clamp == "before":
            gate = self._capped(gate)
        if self.alpha == 1:
            gate = _FUNCTIONS[self.function](gate)
        else:
            gate = gate * jax.nn.sigmoid(self.alpha * gate)
        if self.clamp == "after":
            gate = self._capped(gate)
        if self.limit is not None:
            up = jnp.where(up < -self.limit, -self.limit, self._capped(up))
        return gate * (up + self.up_offset if self.up_offset else up)

    def _capped(self, x: jax.Array) -> jax.Array:
        # At the limit itself the gradient is 1, as in PyTorch; `minimum` would give one half.
        return x if self.limit is None else jnp.where(x > self.limit, self.limit, x)


_NAMED: dict[str, Callable[..., jax.Array]] = {
    "swiglu": GLU("silu"),
    "geglu": GLU("gelu"),
    "geglu_tanh": GLU("gelu_tanh"),
    "gpt_oss": GLU("silu", limit=7.0, alpha=1.702, up_offset=1.0),
    # "silu" is left out: in a transformers config it means SwiGLU, and here it would be ungated.
    **{name: function for name, function in _FUNCTIONS.items() if name != "silu"},
}


def as_function(activation: Activation) -> Callable[..., jax.Array]:
    """Returns the function that a name stands for, or a user's function after checking it."""
    if not callable(activation):
        check_choice("activation", activation, _NAMED)
        return _NAMED[activation]
    if not isinstance(activation, Hashable) or _num_arguments(activation) not in (1, 2):
        raise TypeError(
            f"activation={activation!r} must be hashable and take (gate, up) or, for ungated "
            "experts, (up); wrap it in a function with just those parameters"
        )
    return activation


def is_gated(activation: Activation) -> bool:
    """Returns whether experts with this activation have a gate matrix."""
    return _num_arguments(as_function(activation)) == 2


def _num_arguments(function: Callable[..., jax.Array]) -> int:
    """Counts a function's required positional parameters."""
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in inspect.signature(function).parameters.values()
    )
