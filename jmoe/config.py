"""`MoEConfig`, which says what a layer computes."""

import dataclasses
from collections.abc import Hashable

from jmoe.activations import Activation, as_function
from jmoe.routing.protocol import RoutingMethod, check_takes
from jmoe.routing.steps import BuiltIn
from jmoe.utils.checks import check_count, check_flags, check_positive
from jmoe.utils.display import brief_repr


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """What a layer computes, as a checkpoint defines it.

    How the layer runs, such as its precision, kernels and sharding, is chosen on `MoE`.

    Attributes:
      hidden_size: H, the size of a token.
      intermediate_size: I, the size of the hidden activation inside an expert.
      num_experts: E, the number of routed experts, not counting zero experts.
      routing: A method from `jmoe.routing`, or any function from logits `[T, E]` to a `Routing`.
      activation: A name such as `"swiglu"` or `"relu2"`, a `GLU`, or an elementwise function of
        `(gate, up)`. A function of `(up)` alone makes experts without a gate matrix.
      expert_bias: Whether each matrix of an expert, routed or shared, has a bias.
      router_bias: Whether the router adds a learned bias to its logits.
      selection_bias: Whether the router has a bias for loss-free balancing, which steers the choice
        of experts and does not enter their weights.
      shared_intermediate_size: The intermediate size of a shared expert, which every token passes
        through, or 0 for none. For several shared experts, give the sum of their sizes.
      shared_gate: Whether the shared expert's output is multiplied by a learned sigmoid gate.
      num_zero_experts: The number of further experts that have no weights and return their input.
        Their ids start at E.
      capacity_factor: If set, an expert takes at most this multiple of an even share of the
        assignments, rounded up. Later tokens' assignments to it are dropped, and counted in
        `stats.dropped`. It applies in evaluation mode too. `None` drops nothing.
      input_jitter: In training, the router's input is multiplied by uniform noise between
        `1 - input_jitter` and `1 + input_jitter`. The experts get the input unchanged.

    Example:
      >>> from jmoe.routing import TopK
      >>> jmoe.MoEConfig(hidden_size=4096, intermediate_size=14336, num_experts=8, routing=TopK(2))
      MoEConfig(hidden_size=4096, intermediate_size=14336, num_experts=8, routing=TopK(k=2))
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    routing: RoutingMethod
    activation: Activation = "swiglu"
    expert_bias: bool = False
    router_bias: bool = False
    selection_bias: bool = False
    shared_intermediate_size: int = 0
    shared_gate: bool = False
    num_zero_experts: int = 0
    capacity_factor: float | None = None
    input_jitter: float = 0.0

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        for name in ("hidden_size", "intermediate_size", "num_experts"):
            check_count(name, getattr(self, name))
        for name in ("shared_intermediate_size", "num_zero_experts"):
            check_count(name, getattr(self, name), minimum=0)
        check_flags(self, "expert_bias", "router_bias", "selection_bias", "shared_gate")
        check_positive("input_jitter", self.input_jitter, or_zero=True)
        if self.capacity_factor is not None:
            check_positive("capacity_factor", self.capacity_factor)
        if self.shared_gate and not self.shared_intermediate_size:
            raise ValueError("shared_gate=True needs a shared expert; set shared_intermediate_size")
        as_function(self.activation)

        routing: object = self.routing
        if isinstance(routing, type) or not (callable(routing) and isinstance(routing, Hashable)):
            raise TypeError(
                f"routing={routing!r} is not a routing method; pass an instance such as "
                "jmoe.routing.TopK(k=2), a function, or a frozen dataclass with __call__"
            )
        if isinstance(routing, BuiltIn):
            routing._check(num_choices(self))
        if self.selection_bias:
            check_takes(self.routing, "bias")


def num_choices(config: MoEConfig) -> int:
    """Returns the number of the router's logits: the routed experts plus the zero experts."""
    return config.num_experts + config.num_zero_experts
