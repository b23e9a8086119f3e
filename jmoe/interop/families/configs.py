"""From each family's config.json to an `MoEConfig`, with the defaults that transformers has."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.activations import GLU, Activation
from jmoe.config import MoEConfig
from jmoe.interop.files.hf_config import Settings
from jmoe.routing import Hash, RoutingMethod, SparseMixer, TopK
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_choice, check_positive

_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": GLU("relu")}
_GATED |= {"gelu_new": "geglu_tanh", "gelu_pytorch_tanh": "geglu_tanh"}
_UNGATED = {"relu2": "relu2", "relu": "relu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
_WIDTH = "moe_intermediate_size"


@dataclasses.dataclass(frozen=True)
class Rescaled:
    """Top-k routing whose weights are `scale * w / (epsilon + the p-norm of w)`."""

    top_k: TopK
    p: float = 1.0
    epsilon: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_positive("p", self.p)
        check_positive("scale", self.scale)

    def __call__(
        self, logits: jax.Array, bias: jax.Array | None = None, expert_ids: jax.Array | None = None
    ) -> Routing:
        routing = self.top_k(logits, bias, expert_ids=expert_ids)
        norm = jnp.linalg.norm(routing.weights, self.p, axis=1, keepdims=True)
        weights = self.scale * routing.weights / (self.epsilon + norm)
        return dataclasses.replace(routing, weights=weights)


def _choose(s: Settings, key: str, default: str, choices: dict[str, Any]) -> Any:
    check_choice(key, name := s.get(key) or default, choices)
    return choices[name]


def _refuse(s: Settings, key: str, feature: str) -> None:
    if s.get(key):
        raise ValueError(
            f"config.json has {key}={s[key]!r}, and jmoe.MoE has no {feature}; "
            "build this block around jmoe.fused_moe"
        )


def _block(s: Settings, routing: RoutingMethod, width: str = _WIDTH, **fields: Any) -> MoEConfig:
    if "activation" not in fields:
        fields["activation"] = _choose(s, "hidden_act", "silu", _GATED)
    return MoEConfig(
        hidden_size=s.count("hidden_size"),
        intermediate_size=s.count(width),
        num_experts=s.count("num_experts"),
        routing=routing,
        **fields,
    )


def _top_k(s: Settings, **fields: Any) -> TopK:
    return TopK(s.count("num_experts_per_tok"), **fields)


def _normalizes(s: Settings, default: bool) -> bool:
    value = s.get("norm_topk_prob", default)
    return False if value is None else value


def _shared_width(s: Settings, key: str, default: int) -> int:
    return s.count(_WIDTH) * s.count(key, default, minimum=0)


def _groups(s: Settings, num_groups: int, top_groups: int, score: str) -> dict[str, Any]:
    num_groups, top_groups = s.count("n_group", num_groups), s.count("topk_group", top_groups)
    if num_groups == top_groups:
        return {}
    return {"num_groups": num_groups, "top_groups": top_groups, "group_score": score}


def granite(s: Settings, layer: int) -> MoEConfig:
    return _block(s, _top_k(s), "intermediate_size")


def mixtral(s: Settings, layer: int) -> MoEConfig:
    return dataclasses.replace(granite(s, layer), input_jitter=s.get("router_jitter_noise") or 0.0)


def minimax_m2(s: Settings, layer: int) -> MoEConfig:
    routing = _top_k(s, score="sigmoid")
    return dataclasses.replace(mixtral(s, layer), routing=routing, selection_bias=True)


def olmoe(s: Settings, layer: int) -> MoEConfig:
    return _block(s, _top_k(s, normalize=_normalizes(s, False)), "intermediate_size")


def jamba(s: Settings, layer: int) -> MoEConfig:
    return _block(s, _top_k(s, normalize=False), "intermediate_size")


def qwen3(s: Settings, layer: int) -> MoEConfig:
    return _block(s, _top_k(s, normalize=_normalizes(s, False)))


def qwen2(s: Settings, layer: int, *, normalize: bool = False) -> MoEConfig:
    width = s.count("shared_expert_intermediate_size")
    routing = _top_k(s, normalize=_normalizes(s, normalize))
    return _block(s, routing, shared_intermediate_size=width, shared_gate=True)


def qwen3_5(s: Settings, layer: int) -> MoEConfig:
    return dataclasses.replace(qwen2(s, layer), routing=_top_k(s))


def deepseek_v2(s: Settings, layer: int) -> MoEConfig:
    _refuse(s, "mlp_bias", "biases in the shared expert alone")
    has_groups = _choose(
        s, "topk_method", "greedy", {"greedy": False, "group_limited_greedy": True}
    )
    groups = _groups(s, 1, 1, "max") if has_groups else {}
    routing = _top_k(s, normalize=False, scale=s.get("routed_scaling_factor", 1.0), **groups)
    return _block(s, routing, shared_intermediate_size=_shared_width(s, "n_shared_experts", 2))


def _v3_routing(
    s: Settings, scale: float = 1.0, groups: tuple[int, int] = (1, 1), normalize: bool = True
) -> TopK:
    return _top_k(
        s,
        score="sigmoid",
        normalize=_normalizes(s, normalize),
        scale=s.get("routed_scaling_factor", scale),
        **_groups(s, *groups, "top2"),
    )


def deepseek_v3(s: Settings, layer: int, **defaults: Any) -> MoEConfig:
    width = _shared_width(s, "n_shared_experts", 1)
    routing = _v3_routing(s, **defaults)
    return _block(s, routing, selection_bias=True, shared_intermediate_size=width)


def deepseek_v4(s: Settings, layer: int) -> MoEConfig:
    _refuse(s, "mlp_bias", "biases in the shared expert alone")
    if (kinds := s.items_of("mlp_layer_types")) is None:
        kinds = ["hash_moe"] * s.count("num_hash_layers", 3, minimum=0)
    is_hash = kinds[: s.count("num_hidden_layers")][layer : layer + 1] == ["hash_moe"]
    weighing = {
        "score": _choose(s, "scoring_func", "sqrtsoftplus", _SCORES),
        "scale": s.get("routed_scaling_factor", 1.5),
    }
    routing: RoutingMethod = _top_k(s, **weighing)
    if is_hash:  # The table is a tensor. This one gives its shape until that is read.
        shape = s.count("vocab_size"), s.count("num_experts_per_tok")
        routing = Hash(np.zeros(shape, np.int32), **weighing)
    function = _choose(s, "hidden_act", "silu", {"silu": "silu", "gelu": "gelu"})
    return _block(
        s,
        routing,
        activation=GLU(function, limit=s.get("swiglu_limit", 10.0)),
        selection_bias=not is_hash,
        shared_intermediate_size=s.count(_WIDTH),
    )


def nemotron_h(s: Settings, layer: int) -> MoEConfig:
    _refuse(s, "moe_latent_size", "projections around the routed experts")
    _refuse(s, "mlp_bias", "biases in the shared expert alone")
    return _block(
        s,
        _v3_routing(s),
        activation=_choose(s, "mlp_hidden_act", "relu2", _UNGATED),
        selection_bias=True,
        shared_intermediate_size=s.count("moe_shared_expert_intermediate_size"),
    )


def gpt_oss(s: Settings, layer: int) -> MoEConfig:
    limit, alpha = s.get("swiglu_limit", 7.0), s.get("swiglu_alpha", 1.702)
    activation: Activation = GLU(limit=limit, alpha=alpha, up_offset=1.0)
    return _block(
        s, _top_k(s), "intermediate_size", activation=activation, expert_bias=True, router_bias=True
    )


def llama4(s: Settings, layer: int) -> MoEConfig:
    routing = _top_k(s, score="sigmoid", normalize=False, weigh_inputs=True)
    width = "intermediate_size"
    return _block(s, routing, width, shared_intermediate_size=s.count(width))


def phimoe(s: Settings, layer: int) -> MoEConfig:
    epsilon, jitter = s.get("router_jitter_noise", 0.01), s.get("input_jitter_noise") or 0.0
    routing = SparseMixer(s.count("num_experts_per_tok"), epsilon=epsilon)
    return _block(s, routing, "intermediate_size", input_jitter=jitter)


def ernie(s: Settings, layer: int) -> MoEConfig:
    _refuse(s, "use_bias", "biases in the shared expert alone")
    if s.get("moe_norm_min", 1e-12) != 1e-12:
        _refuse(s, "moe_norm_min", "floor under the sum of the routing weights")
    width = _shared_width(s, "moe_num_shared_experts", 2)
    return _block(s, _top_k(s), selection_bias=True, shared_intermediate_size=width)


def hunyuan(s: Settings, layer: int) -> MoEConfig:
    per_layer = {key: s[key] for key in ("num_experts", "num_experts_per_tok")}
    s = Settings({key: s.get(key) for key in ("hidden_size", "intermediate_size", "hidden_act")})
    for key, value in per_layer.items():
        s[key] = dict(enumerate(value)).get(layer) if isinstance(value, list) else value
    width = "intermediate_size"
    return _block(s, _top_k(s), width, shared_intermediate_size=s.count(width))


def afmoe(s: Settings, layer: int) -> MoEConfig:
    routing = _top_k(s, score="sigmoid", scale=s.get("route_scale", 1.0))
    width = _shared_width(s, "num_shared_experts", 2)
    return _block(s, routing, selection_bias=True, shared_intermediate_size=width)


def dbrx(s: Settings, layer: int) -> MoEConfig:
    ffn = Settings(dict(s["ffn_config"], hidden_size=s["hidden_size"]))
    ffn["hidden_act"] = (ffn.get("ffn_act_fn") or {}).get("name")
    p = ffn.get("moe_normalize_expert_weights", 1)
    top_k = _top_k(ffn, normalize=p is not None)
    routing = top_k if p in (None, 1) else Rescaled(top_k, p=p)
    return _block(ffn, routing, "ffn_hidden_size", input_jitter=ffn.get("moe_jitter_eps") or 0.0)


def lfm2(s: Settings, layer: int) -> MoEConfig:
    scale, top_k = s.get("routed_scaling_factor", 1.0), _top_k(s, score="sigmoid", normalize=False)
    routing: RoutingMethod = dataclasses.replace(top_k, scale=scale)
    if _normalizes(s, True):  # Unlike other families' 1e-20, this epsilon shows in float32.
        routing = Rescaled(top_k, epsilon=1e-6, scale=scale)
    return _block(s, routing, activation="swiglu", selection_bias=s.get("use_expert_bias", True))
