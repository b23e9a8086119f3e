"""What a routing method returns, and how the layer calls one."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jmoe.utils.checks import check_floats, check_integers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Which experts each of T tokens goes to, and with what weights. A pytree.

    Attributes:
      expert_ids: int32 `[T, k]`. -1 is an empty slot. A repeated id counts twice.
      weights: float32 `[T, k]`. The weight of an empty slot is never read.
      probabilities: float32 `[T, E]` with rows that sum to 1, which the balance losses push towards
        even. `None` means the softmax of the logits.
      weigh_inputs: Whether a weight multiplies the expert's input, and not its output.
    """

    expert_ids: jax.Array
    weights: jax.Array
    _: dataclasses.KW_ONLY
    probabilities: jax.Array | None = None
    weigh_inputs: bool = dataclasses.field(default=False, metadata={"static": True})


RoutingMethod: TypeAlias = Callable[..., Routing]
"""An immutable, hashable callable from float32 logits `[T, E]` to a `Routing`.

It may also name any of these parameters, and the layer passes those that it names:

- `bias`: the selection bias `[E]`, or `None`.
- `expert_ids`: recorded ids `[T, k]` to replay, or `None`.
- `token_ids`: `[T]`, or `None`.
- `mask`: bool `[T]`, true for real tokens. The layer empties the other tokens' slots in any case.
- `training`: whether the layer is in training mode.
- `key`: a random key in training mode, else `None`.

A parameter with a default keeps it in place of `None`. `**kwargs` receives `mask`, `training` and
`token_ids`; the other three must be named.
"""

_NEEDS_SUPPORT = {"bias": "selection_bias=True", "expert_ids": "routing replay"}


def takes(method: RoutingMethod, name: str) -> bool:
    """Whether a method names one of the optional parameters."""
    return name in inspect.signature(method).parameters


def check_takes(method: RoutingMethod, name: str) -> None:
    """Requires a parameter that must not be ignored in silence."""
    if not takes(method, name):
        raise TypeError(
            f"{_NEEDS_SUPPORT[name]} needs a routing method with a parameter named {name!r}, "
            f"and {method!r} has none; add one, or use a method that has it, such as TopK"
        )


def call(method: RoutingMethod, logits: jax.Array, **offered: Any) -> Routing:
    """Calls a method with those of the offered arguments that it names, and checks the result."""
    for name in _NEEDS_SUPPORT:
        if offered.get(name) is not None:
            check_takes(method, name)
    parameters = inspect.signature(method).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())

    def is_passed(name: str) -> bool:
        if name not in parameters:
            return takes_any and name != "key" and offered[name] is not None
        return offered[name] is not None or parameters[name].default is inspect.Parameter.empty

    routing = method(logits, **{name: offered[name] for name in filter(is_passed, offered)})
    check_routing("the routing method's result", routing, (len(logits),))
    if routing.probabilities is not None:
        check_floats("routing.probabilities", routing.probabilities, logits.shape)
    return routing


def check_routing(name: str, routing: Routing, token_shape: tuple[int, ...]) -> None:
    """Requires a `Routing` for tokens of the given shape."""
    if not isinstance(routing, Routing):
        raise TypeError(
            f"{name} must be a jmoe.Routing(expert_ids, weights), not {type(routing).__name__}"
        )
    check_integers("routing.expert_ids", routing.expert_ids, (*token_shape, "k"))
    check_floats("routing.weights", routing.weights, routing.expert_ids.shape)
