"""What a routing method returns, and how the layer calls one."""

import contextvars
import dataclasses
import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax

from jmoe.utils.checks import check_floats, check_integers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """The experts that each of T tokens is sent to, and the weights of their outputs. A pytree.

    Each of a token's k choices is called an assignment.

    Attributes:
      expert_ids: int32 `[T, k]`. -1 marks an empty assignment. A repeated id counts twice.
      weights: float32 `[T, k]`. The weight of an empty assignment is never read.
      probabilities: float32 `[T, E]` with rows that sum to 1, from which the balance losses are
        computed. `None` means the softmax of the logits.
      weigh_inputs: Whether a weight multiplies the expert's input instead of its output.

    Example:
      >>> routing = jmoe.Routing(
      ...     expert_ids=np.array([[0, 3], [2, -1]]),  # The second token has only one expert.
      ...     weights=np.float32([[0.75, 0.25], [1.0, 0.0]]),
      ... )
      >>> routing.expert_ids.shape
      (2, 2)
    """

    expert_ids: jax.Array
    weights: jax.Array
    _: dataclasses.KW_ONLY
    probabilities: jax.Array | None = None
    weigh_inputs: bool = dataclasses.field(default=False, metadata={"static": True})


RoutingMethod: TypeAlias = Callable[..., Routing]
"""An immutable, hashable callable from float32 logits `[T, E]` to a `Routing`.

It may also have any of these parameters. The layer passes the ones that the method has:

- `bias`: the selection bias `[E]`, or `None`.
- `expert_ids`: recorded ids `[T, k]` to replay, or `None`.
- `token_ids`: each token's id in the vocabulary, `[T]`, or `None`.
- `mask`: bool `[T]`, true for real tokens. The layer discards the other tokens' experts anyway.
- `training`: whether the layer is in training mode.
- `key`: a random key in training mode, else `None`.

Where the value would be `None`, a parameter that has a default keeps its default. `**kwargs`
receives only `mask`, `training` and `token_ids`; the other three must be named.
"""

# The parameters that a method must name if their feature is used, each with that feature.
_NEEDS_SUPPORT = {"bias": "selection_bias=True", "expert_ids": "routing replay"}

# Whether the method that is running was called through `call`, and not directly by the user.
is_called_by_layer = contextvars.ContextVar("is_called_by_layer", default=False)


def takes(method: RoutingMethod, name: str) -> bool:
    """Returns whether a routing method has a parameter called `name`."""
    return name in inspect.signature(method).parameters


def check_takes(method: RoutingMethod, name: str) -> None:
    """Requires that a routing method has the parameter `name`, so that no input is ignored."""
    if not takes(method, name):
        raise TypeError(
            f"{_NEEDS_SUPPORT[name]} needs a routing method with a parameter named {name!r}, "
            f"and {method!r} has none; add one, or use a method that has it, such as TopK"
        )


def call(method: RoutingMethod, logits: jax.Array, **offered: jax.Array | bool | None) -> Routing:
    """Calls a routing method with the optional arguments that it takes, and checks the result.

    Args:
      method: The routing method.
      logits: float32 `[T, E]`.
      **offered: A value, or `None`, for each optional parameter that `RoutingMethod` lists.
    """
    for name in _NEEDS_SUPPORT:
        if offered.get(name) is not None:
            check_takes(method, name)
    parameters = inspect.signature(method).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())

    def is_passed(name: str) -> bool:
        if name not in parameters:
            return takes_any and name != "key" and offered[name] is not None
        return offered[name] is not None or parameters[name].default is inspect.Parameter.empty

    outside = is_called_by_layer.set(True)
    try:
        routing = method(logits, **{name: offered[name] for name in filter(is_passed, offered)})
    finally:
        is_called_by_layer.reset(outside)
    check_routing("the routing method's result", routing, (len(logits),))
    if routing.probabilities is not None:
        check_floats("routing.probabilities", routing.probabilities, logits.shape)
    return routing


def check_routing(name: str, routing: Routing, token_shape: tuple[int, ...]) -> None:
    """Requires a `Routing` whose ids and weights have the shape `[*token_shape, k]`."""
    if not isinstance(routing, Routing):
        raise TypeError(
            f"{name} must be a jmoe.Routing(expert_ids, weights), not {type(routing).__name__}"
        )
    check_integers("routing.expert_ids", routing.expert_ids, (*token_shape, "k"))
    check_floats("routing.weights", routing.weights, routing.expert_ids.shape)
