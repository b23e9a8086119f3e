"""Reads the keys of config.json that many families share, into the parts of an `MoEConfig`.

Each function takes config.json, `hf`. A `default` is what transformers gives an absent key.
"""

import reprlib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from jmoe.activations import GLU
from jmoe.config import MoEConfig
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import RoutingMethod, TopK

Choice = TypeVar("Choice")

# From the names of transformers to those of jmoe.
GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": GLU("relu")}
GATED_ACTIVATIONS |= {"gelu_new": "geglu_tanh", "gelu_pytorch_tanh": "geglu_tanh"}
UNGATED_ACTIVATIONS = {
    "relu2": "relu2",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
CLAMPED_FUNCTIONS: dict[str, Literal["silu", "gelu"]] = {"silu": "silu", "gelu": "gelu"}
SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
MOE_SIZE = "moe_intermediate_size"


def choose(hf: HFConfig, key: str, default: str, choices: Mapping[str, Choice]) -> Choice:
    """Returns the entry of `choices` that the value of `key` names."""
    if not isinstance(name := hf.get(key) or default, str) or name not in choices:
        raise ValueError(
            f"unknown {key} {reprlib.repr(name)} in config.json; "
            f"choose from {', '.join(map(repr, choices))}"
        )
    return choices[name]


def refuse(hf: HFConfig, key: str, feature: str) -> None:
    """Raises if `key` is set, since it turns on a `feature` that `jmoe.MoE` lacks."""
    if hf.get(key):
        raise ValueError(
            f"config.json has {key}={reprlib.repr(hf[key])}, and jmoe.MoE has no {feature}; "
            "build this layer around jmoe.fused_moe"
        )


def moe_config(
    hf: HFConfig, routing: RoutingMethod, size_key: str = MOE_SIZE, **fields: Any
) -> MoEConfig:
    """Builds a config whose `intermediate_size` is `hf[size_key]`, with further `fields`."""
    if "activation" not in fields:
        fields["activation"] = choose(hf, "hidden_act", "silu", GATED_ACTIVATIONS)
    return MoEConfig(
        hidden_size=hf.integer("hidden_size"),
        intermediate_size=hf.integer(size_key),
        num_experts=hf.integer("num_experts"),
        routing=routing,
        **fields,
    )


def num_chosen(hf: HFConfig) -> int:
    if (k := hf.integer("num_experts_per_tok")) > (num_experts := hf.integer("num_experts")):
        raise hf.error("num_experts_per_tok", f"must be at most the {num_experts} experts")
    return k


def top_k(hf: HFConfig, **fields: Any) -> TopK:
    return TopK(num_chosen(hf), **fields)


def jitter(hf: HFConfig, key: str) -> float:
    return hf.number(key, 0.0, or_zero=True) if hf.get(key) else 0.0


def limit(hf: HFConfig, default: float) -> float | None:
    """Returns `swiglu_limit`. An absent key means `default`, but a null means no limit."""
    return None if hf.get("swiglu_limit", default) is None else hf.number("swiglu_limit", default)


def normalizes(hf: HFConfig, default: bool) -> bool:
    return hf.flag("norm_topk_prob", default)


def shared_size(hf: HFConfig, key: str, default: int) -> int:
    """Returns the size of the one MLP that stands for the `hf[key]` shared experts."""
    return hf.integer(MOE_SIZE) * hf.integer(key, default, minimum=0)


def groups(hf: HFConfig, num_groups: int, top_groups: int, score: str) -> dict[str, Any]:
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
    if top_groups > num_groups or top_groups * size < num_chosen(hf):
        raise ValueError(
            f"config.json's topk_group={top_groups} must be at most n_group={num_groups}, and "
            f"enough groups of {size} to supply {num_chosen(hf)} experts"
        )
    return {"num_groups": num_groups, "top_groups": top_groups, "group_score": score}


def require_silu(hf: HFConfig) -> None:
    """Checks `hidden_act` for a family in which only the shared expert follows it."""
    choose(hf, "hidden_act", "silu", {"silu": None, "swish": None})


def clamped_swiglu(hf: HFConfig) -> GLU:
    """Returns the activation that gpt-oss introduced."""
    return GLU(limit=limit(hf, 7.0), alpha=hf.number("swiglu_alpha", 1.702), up_offset=1.0)
