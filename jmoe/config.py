"""`MoEConfig`, which says what a layer computes."""

import dataclasses
from collections.abc import Hashable
from typing import Literal

from jmoe.activations import Activation, as_function
from jmoe.norms import PLACES, Norm, Place
from jmoe.routing.protocol import RoutingMethod, check_takes
from jmoe.routing.steps import BuiltIn
from jmoe.routing.top_k import TopK
from jmoe.utils.checks import check_choice, check_count, check_flags, check_positive
from jmoe.utils.display import brief_repr

_OPTIONAL_SIZES = (
    "shared_intermediate_size",
    "num_zero_experts",
    "num_shared_logits",
    "latent_size",
    "router_mlp_size",
)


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
      sequence_capacity: If set, an expert takes at most this many assignments from each sequence,
        which is the last axis of the tokens or a segment of it. Drops are counted as above.
      latent_size: If not 0, the routed experts read and write tokens of this size. The matrix
        `latent_in` projects the tokens to it, and `latent_out` projects the experts' sum back. The
        router and the shared expert read the tokens as they are.
      norms: The layer's RMS norms, each a `Norm` at a place of its own.
      logit_scale: Multiplies the router's logits, after its bias.
      routing_scale: Whether a learned `router.scale` multiplies the routing weights. It holds a
        factor for each logit if this is `"per_expert"`, and a single one if it is `"global"`.
      router_mlp_size: If not 0, the router is an MLP of this width. It projects the tokens to its
        state, which `MoE.router_state` returns, and applies two GELU layers before `router.weight`.
      carries_router_state: Whether such a router adds the previous layer's state to its own, under
        a learned scale.
      shared_activation: The shared expert's activation, if that is not `activation`.
      shared_scale: Multiplies the shared expert's output.
      num_shared_logits: If not 0, there are this many shared experts, each of
        `shared_intermediate_size`, and the router has a further logit for each. Their scores and
        those of the chosen experts are normalized together. It needs a `TopK` that normalizes.
      output_bias: Whether a learned bias is added to the sum of all experts.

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
    sequence_capacity: int | None = None
    latent_size: int = 0
    norms: tuple[Norm, ...] = ()
    logit_scale: float = 1.0
    routing_scale: Literal["per_expert", "global"] | None = None
    router_mlp_size: int = 0
    carries_router_state: bool = False
    shared_activation: Activation | None = None
    shared_scale: float = 1.0
    num_shared_logits: int = 0
    output_bias: bool = False

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        for name in ("hidden_size", "intermediate_size", "num_experts"):
            check_count(name, getattr(self, name))
        for name in _OPTIONAL_SIZES:
            check_count(name, getattr(self, name), minimum=0)
        check_flags(self, "expert_bias", "router_bias", "selection_bias", "shared_gate")
        check_flags(self, "carries_router_state", "output_bias")
        check_positive("input_jitter", self.input_jitter, or_zero=True)
        if self.capacity_factor is not None:
            check_positive("capacity_factor", self.capacity_factor)
        if self.sequence_capacity is not None:
            check_count("sequence_capacity", self.sequence_capacity)
        as_function(self.activation)
        object.__setattr__(self, "norms", _checked_norms(self))
        _check_router(self)
        _check_shared(self)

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


def _checked_norms(config: MoEConfig) -> tuple[Norm, ...]:
    """Returns the norms in the order of their places, so that equal layers have equal configs."""
    norms: object = config.norms
    if not (isinstance(norms, tuple | list) and all(isinstance(norm, Norm) for norm in norms)):
        raise TypeError(f"norms={norms!r} must be a tuple such as (jmoe.Norm('output'),)")
    places = [norm.place for norm in norms]
    if len(set(places)) < len(places):
        raise ValueError(f"norms has the places {places}; give each place one norm at most")
    if "expert_output" in places and config.num_zero_experts:
        raise ValueError(
            "a norm at 'expert_output' is not defined for zero experts; use num_zero_experts=0"
        )
    return tuple(sorted(norms, key=lambda norm: PLACES.index(norm.place)))


def _check_router(config: MoEConfig) -> None:
    check_positive("logit_scale", config.logit_scale)
    if config.routing_scale is not None:
        check_choice("routing_scale", config.routing_scale, ("per_expert", "global"))
    if config.carries_router_state and not config.router_mlp_size:
        raise ValueError("carries_router_state=True needs a router's MLP; set router_mlp_size")


def _check_shared(config: MoEConfig) -> None:
    check_positive("shared_scale", config.shared_scale)
    as_function(shared_activation_of(config))
    names = "shared_gate", "shared_activation", "num_shared_logits"
    used = [f"{name}={value!r}" for name in names if (value := getattr(config, name))]
    used += [f"shared_scale={config.shared_scale}"] if config.shared_scale != 1 else []
    used += ["a norm at 'shared_output'"] if norm_at(config, "shared_output") else []
    if used and not config.shared_intermediate_size:
        raise ValueError(f"{used[0]} needs a shared expert; set shared_intermediate_size")
    if not config.num_shared_logits:
        return
    if config.shared_gate:
        raise ValueError("shared_gate and num_shared_logits both weigh the shared expert; use one")
    routing = config.routing
    if type(routing) is not TopK or not routing.normalize or routing.weigh_inputs:
        raise ValueError(
            f"num_shared_logits cannot normalize the weights of routing={routing!r}; use a TopK "
            "with normalize=True and weigh_inputs=False"
        )


def num_choices(config: MoEConfig) -> int:
    """Returns the number of experts that a token chooses from: the routed and the zero experts."""
    return config.num_experts + config.num_zero_experts


def num_logits(config: MoEConfig) -> int:
    """Returns the number of the router's logits: those of its choices, then of shared experts."""
    return num_choices(config) + config.num_shared_logits


def router_shape(config: MoEConfig) -> tuple[int, int]:
    """Returns the shape of the matrix that gives the logits."""
    return num_logits(config), config.router_mlp_size or config.hidden_size


def routed_size(config: MoEConfig) -> int:
    """Returns the size of the tokens that the routed experts read and write."""
    return config.latent_size or config.hidden_size


def shared_activation_of(config: MoEConfig) -> Activation:
    return config.activation if config.shared_activation is None else config.shared_activation


def norm_at(config: MoEConfig, place: Place) -> Norm | None:
    return next((norm for norm in config.norms if norm.place == place), None)


def extra_shapes(config: MoEConfig) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the optional parameters around the experts, by their paths."""
    hidden, routed, width = config.hidden_size, routed_size(config), config.router_mlp_size
    shapes: dict[str, tuple[int, ...]] = {}
    if width:
        for name, in_size in {"state": hidden, "mlp_1": width, "mlp_2": width}.items():
            shapes |= {f"router.{name}_weight": (width, in_size), f"router.{name}_bias": (width,)}
    if config.carries_router_state:
        shapes["router.state_scale"] = (width,)
    if config.routing_scale:
        shapes["router.scale"] = (1 if config.routing_scale == "global" else num_logits(config),)
    if config.latent_size:
        shapes |= {"latent_in": (routed, hidden), "latent_out": (hidden, routed)}
    if config.output_bias:
        shapes["output_bias"] = (hidden,)
    sizes = {"router_input": width or hidden, "shared_output": hidden, "output": hidden}
    for norm in config.norms:
        experts = (config.num_experts,) if norm.per_expert else ()
        shapes[f"norms.{norm.place}"] = (*experts, sizes.get(norm.place, routed))
    return shapes


# Every path that `extra_shapes` can give.
EXTRA_PATHS = (
    *(f"router.{a}_{b}" for a in ("state", "mlp_1", "mlp_2") for b in ("weight", "bias")),
    *("router.state_scale", "router.scale", "latent_in", "latent_out", "output_bias"),
    *(f"norms.{place}" for place in PLACES),
)
