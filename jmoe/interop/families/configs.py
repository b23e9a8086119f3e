"""Turns each built-in family's config.json into an `MoEConfig`.

A function that is named after a family is its `Family.config`. It takes config.json, `hf`, and the
index of a layer. A key that is absent has the default that transformers gives it.
"""

import copy
import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.activations import GLU, Activation
from jmoe.config import MoEConfig
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import Hash, RoutingMethod, SparseMixer, TopK
from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_positive

Choice = TypeVar("Choice")

# From the names of transformers to those of jmoe.
_GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": GLU("relu")}
_GATED_ACTIVATIONS |= {"gelu_new": "geglu_tanh", "gelu_pytorch_tanh": "geglu_tanh"}
_UNGATED_ACTIVATIONS = {
    "relu2": "relu2",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_CLAMPED_FUNCTIONS: dict[str, Literal["silu", "gelu"]] = {"silu": "silu", "gelu": "gelu"}
_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
_MOE_SIZE = "moe_intermediate_size"
_LARGEST_HASH_TABLE = 2**23


@dataclasses.dataclass(frozen=True)
class Rescaled:
    """A top-k router that normalizes its weights in a way that `TopK` cannot, for DBRX and LFM2.

    The weights `w [T, k]` of `top_k` become `scale * w / (epsilon + norm)`, where `norm` is the
    `p`-norm of each token's weights. Pickles of loaded layers name this class and its fields.
    """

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


def _choose(hf: HFConfig, key: str, default: str, choices: Mapping[str, Choice]) -> Choice:
    """Returns the entry of `choices` that the value of `key` names."""
    if not isinstance(name := hf.get(key) or default, str) or name not in choices:
        raise ValueError(
            f"unknown {key} {reprlib.repr(name)} in config.json; "
            f"choose from {', '.join(map(repr, choices))}"
        )
    return choices[name]


def _refuse(hf: HFConfig, key: str, feature: str) -> None:
    """Raises if `key` is set, since it turns on a `feature` that `jmoe.MoE` lacks."""
    if hf.get(key):
        raise ValueError(
            f"config.json has {key}={reprlib.repr(hf[key])}, and jmoe.MoE has no {feature}; "
            "build this layer around jmoe.fused_moe"
        )


def _moe_config(
    hf: HFConfig, routing: RoutingMethod, size_key: str = _MOE_SIZE, **fields: Any
) -> MoEConfig:
    """Builds a config whose `intermediate_size` is `hf[size_key]`, with further `fields`."""
    if "activation" not in fields:
        fields["activation"] = _choose(hf, "hidden_act", "silu", _GATED_ACTIVATIONS)
    return MoEConfig(
        hidden_size=hf.integer("hidden_size"),
        intermediate_size=hf.integer(size_key),
        num_experts=hf.integer("num_experts"),
        routing=routing,
        **fields,
    )


def _k(hf: HFConfig) -> int:
    if (k := hf.integer("num_experts_per_tok")) > (num_experts := hf.integer("num_experts")):
        raise hf.error("num_experts_per_tok", f"must be at most the {num_experts} experts")
    return k


def _top_k(hf: HFConfig, **fields: Any) -> TopK:
    return TopK(_k(hf), **fields)


def _jitter(hf: HFConfig, key: str) -> float:
    return hf.number(key, 0.0, or_zero=True) if hf.get(key) else 0.0


def _limit(hf: HFConfig, default: float) -> float | None:
    """Returns `swiglu_limit`. An absent key means `default`, but a null means no limit."""
    return None if hf.get("swiglu_limit", default) is None else hf.number("swiglu_limit", default)


def _normalizes(hf: HFConfig, default: bool) -> bool:
    return hf.flag("norm_topk_prob", default)


def _shared_size(hf: HFConfig, key: str, default: int) -> int:
    """Returns the size of the one MLP that stands for the `hf[key]` shared experts."""
    return hf.integer(_MOE_SIZE) * hf.integer(key, default, minimum=0)


def _groups(hf: HFConfig, num_groups: int, top_groups: int, score: str) -> dict[str, Any]:
    """Returns `TopK`'s keywords for group-limited routing. The two counts are defaults."""
    num_groups, top_groups = hf.integer("n_group", num_groups), hf.integer("topk_group", top_groups)
    if num_groups == top_groups:
        return {}
    size, rest = divmod(num_experts := hf.integer("num_experts"), num_groups)
    if rest or size < (2 if score == "top2" else 1):
        raise ValueError(
            f"config.json's n_group={num_groups} must divide the {num_experts} experts into "
            "equal groups" + (" of two or more" if score == "top2" else "")
        )
    if top_groups > num_groups or top_groups * size < _k(hf):
        raise ValueError(
            f"config.json's topk_group={top_groups} must be at most n_group={num_groups}, and "
            f"enough groups of {size} to supply {_k(hf)} experts"
        )
    return {"num_groups": num_groups, "top_groups": top_groups, "group_score": score}


def granite(hf: HFConfig, layer: int) -> MoEConfig:
    return _moe_config(hf, _top_k(hf), "intermediate_size")


def mixtral(hf: HFConfig, layer: int) -> MoEConfig:
    return dataclasses.replace(granite(hf, layer), input_jitter=_jitter(hf, "router_jitter_noise"))


def minimax_m2(hf: HFConfig, layer: int) -> MoEConfig:
    routing = _top_k(hf, score="sigmoid")
    return dataclasses.replace(mixtral(hf, layer), routing=routing, selection_bias=True)


def olmoe(hf: HFConfig, layer: int) -> MoEConfig:
    return _moe_config(hf, _top_k(hf, normalize=_normalizes(hf, False)), "intermediate_size")


def jamba(hf: HFConfig, layer: int) -> MoEConfig:
    return _moe_config(hf, _top_k(hf, normalize=False), "intermediate_size")


def qwen3(hf: HFConfig, layer: int) -> MoEConfig:
    return _moe_config(hf, _top_k(hf, normalize=_normalizes(hf, False)))


def qwen2(hf: HFConfig, layer: int, *, normalize: bool = False) -> MoEConfig:
    size = hf.integer("shared_expert_intermediate_size")
    routing = _top_k(hf, normalize=_normalizes(hf, normalize))
    return _moe_config(hf, routing, shared_intermediate_size=size, shared_gate=True)


def qwen3_5(hf: HFConfig, layer: int) -> MoEConfig:
    return dataclasses.replace(qwen2(hf, layer), routing=_top_k(hf))


def deepseek_v2(hf: HFConfig, layer: int) -> MoEConfig:
    _refuse(hf, "mlp_bias", "biases in the shared expert alone")
    has_groups = _choose(
        hf, "topk_method", "greedy", {"greedy": False, "group_limited_greedy": True}
    )
    groups = _groups(hf, 1, 1, "max") if has_groups else {}
    scale = hf.number("routed_scaling_factor", 1.0)
    routing = _top_k(hf, normalize=False, scale=scale, **groups)
    return _moe_config(
        hf, routing, shared_intermediate_size=_shared_size(hf, "n_shared_experts", 2)
    )


def _deepseek_v3_routing(
    hf: HFConfig, scale: float = 1.0, groups: tuple[int, int] = (1, 1), normalize: bool = True
) -> TopK:
    """Returns DeepSeek-V3's router. The arguments are the defaults of absent keys."""
    return _top_k(
        hf,
        score="sigmoid",
        normalize=_normalizes(hf, normalize),
        scale=hf.number("routed_scaling_factor", scale),
        **_groups(hf, *groups, "top2"),
    )


def deepseek_v3(
    hf: HFConfig, layer: int, *, scale: float, groups: tuple[int, int], normalize: bool
) -> MoEConfig:
    size = _shared_size(hf, "n_shared_experts", 1)
    routing = _deepseek_v3_routing(hf, scale, groups, normalize)
    return _moe_config(hf, routing, selection_bias=True, shared_intermediate_size=size)


def deepseek_v4(hf: HFConfig, layer: int) -> MoEConfig:
    _refuse(hf, "mlp_bias", "biases in the shared expert alone")
    if (kinds := hf.optional_list("mlp_layer_types")) is None:
        kinds = ["hash_moe"] * hf.integer("num_hash_layers", 3, minimum=0)
    is_hash = kinds[: hf.integer("num_hidden_layers")][layer : layer + 1] == ["hash_moe"]
    weighting: dict[str, Any] = {
        "score": _choose(hf, "scoring_func", "sqrtsoftplus", _SCORES),
        "scale": hf.number("routed_scaling_factor", 1.5),
    }
    routing: RoutingMethod = _top_k(hf, **weighting)
    if is_hash:
        # These zeros give only the shape. `StoredLayer` replaces them with the stored table.
        shape = hf.integer("vocab_size"), _k(hf)
        if shape[0] * shape[1] > _LARGEST_HASH_TABLE:
            limit = f"the limit of {_LARGEST_HASH_TABLE:,} entries"
            raise hf.error("vocab_size", f"makes a hash table {list(shape)}, over {limit}")
        routing = Hash(np.zeros(shape, np.int32), **weighting)
    function = _choose(hf, "hidden_act", "silu", _CLAMPED_FUNCTIONS)
    return _moe_config(
        hf,
        routing,
        activation=GLU(function, limit=_limit(hf, 10.0)),
        selection_bias=not is_hash,
        shared_intermediate_size=hf.integer(_MOE_SIZE),
    )


def nemotron_h(hf: HFConfig, layer: int) -> MoEConfig:
    _refuse(hf, "moe_latent_size", "projections around the routed experts")
    _refuse(hf, "mlp_bias", "biases in the shared expert alone")
    return _moe_config(
        hf,
        _deepseek_v3_routing(hf),
        activation=_choose(hf, "mlp_hidden_act", "relu2", _UNGATED_ACTIVATIONS),
        selection_bias=True,
        shared_intermediate_size=hf.integer("moe_shared_expert_intermediate_size"),
    )


def gpt_oss(hf: HFConfig, layer: int) -> MoEConfig:
    limit, alpha = _limit(hf, 7.0), hf.number("swiglu_alpha", 1.702)
    activation: Activation = GLU(limit=limit, alpha=alpha, up_offset=1.0)
    return _moe_config(
        hf,
        _top_k(hf),
        "intermediate_size",
        activation=activation,
        expert_bias=True,
        router_bias=True,
    )


def llama4(hf: HFConfig, layer: int) -> MoEConfig:
    routing = _top_k(hf, score="sigmoid", normalize=False, weigh_inputs=True)
    size_key = "intermediate_size"
    return _moe_config(hf, routing, size_key, shared_intermediate_size=hf.integer(size_key))


def phimoe(hf: HFConfig, layer: int) -> MoEConfig:
    routing = SparseMixer(_k(hf), epsilon=hf.number("router_jitter_noise", 0.01, or_zero=True))
    jitter = _jitter(hf, "input_jitter_noise")
    return _moe_config(hf, routing, "intermediate_size", input_jitter=jitter)


def ernie(hf: HFConfig, layer: int) -> MoEConfig:
    _refuse(hf, "use_bias", "biases in the shared expert alone")
    if hf.get("moe_norm_min", 1e-12) != 1e-12:
        _refuse(hf, "moe_norm_min", "floor under the sum of the routing weights")
    size = _shared_size(hf, "moe_num_shared_experts", 2)
    return _moe_config(hf, _top_k(hf), selection_bias=True, shared_intermediate_size=size)


def hunyuan(hf: HFConfig, layer: int) -> MoEConfig:
    # These two keys hold one value for all layers, or a list with a value for each.
    hf = copy.copy(hf)
    for key in ("num_experts", "num_experts_per_tok"):
        if isinstance(values := hf[key], list):
            if layer >= len(values):
                raise hf.error(key, f"has no entry for layer {layer}")
            hf[key] = values[layer]
    size_key = "intermediate_size"
    return _moe_config(hf, _top_k(hf), size_key, shared_intermediate_size=hf.integer(size_key))


def afmoe(hf: HFConfig, layer: int) -> MoEConfig:
    routing = _top_k(hf, score="sigmoid", scale=hf.number("route_scale", 1.0))
    size = _shared_size(hf, "num_shared_experts", 2)
    return _moe_config(hf, routing, selection_bias=True, shared_intermediate_size=size)


def dbrx(hf: HFConfig, layer: int) -> MoEConfig:
    ffn = HFConfig(hf.section("ffn_config") | {"hidden_size": hf.integer("hidden_size")})
    ffn["ffn_act_fn"] = ffn.section("ffn_act_fn").get("name")
    activation = _choose(ffn, "ffn_act_fn", "silu", _GATED_ACTIVATIONS)
    key = "moe_normalize_expert_weights"
    p = None if ffn.get(key, 1) is None else ffn.number(key, 1)
    top_k = _top_k(ffn, normalize=p is not None)
    routing = top_k if p is None or p == 1 else Rescaled(top_k, p=p)
    jitter = _jitter(ffn, "moe_jitter_eps")
    return _moe_config(ffn, routing, "ffn_hidden_size", activation=activation, input_jitter=jitter)


def lfm2(hf: HFConfig, layer: int) -> MoEConfig:
    scale = hf.number("routed_scaling_factor", 1.0)
    top_k = _top_k(hf, score="sigmoid", normalize=False)
    routing: RoutingMethod = dataclasses.replace(top_k, scale=scale)
    if _normalizes(hf, True):
        # Other families add 1e-20 to the sum, which vanishes in float32. This epsilon does not.
        routing = Rescaled(top_k, epsilon=1e-6, scale=scale)
    return _moe_config(
        hf, routing, activation="swiglu", selection_bias=hf.flag("use_expert_bias", True)
    )
