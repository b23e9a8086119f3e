"""Warns of routing keys in config.json that a family passes over, as transformers does.

A model's own training code, or an inference engine, may honour such a key and route otherwise.
"""

import reprlib
import warnings
from typing import Any

from jmoe.config import MoEConfig
from jmoe.interop.families.functions import Rescaled
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import TopK

_SCORES = {"sqrt_softplus": "sqrtsoftplus"}
_SCORE_KEYS = ("scoring_func", "score_func", "score_function", "moe_router_activation_func")


def warn_of_passed_over_keys(source: str, hf: HFConfig, config: MoEConfig) -> None:
    """Warns of each key whose value is not what the layer's top-k router does."""
    if config.shared_gate and "talker_config" in hf:  # Qwen3-Omni's talker has keys of its own.
        hf = HFConfig(hf.section("talker_config"))
    found = [
        f"{key}={reprlib.repr(hf[key])}"
        for keys, honoured in _honoured_values(hf, config).items()
        for key in keys
        if hf.get(key) is not None and hf[key] not in honoured
    ]
    if found:
        warnings.warn(
            f"config.json of {source} has {', '.join(found)}, which this family passes over, in "
            f"jmoe as in transformers. The layer routes with {config.routing!r}; if the model was "
            "trained otherwise, describe it with jmoe.interop.register_family",
            stacklevel=2,
        )


def _honoured_values(hf: HFConfig, config: MoEConfig) -> dict[tuple[str, ...], list[Any]]:
    """Returns, for the keys that families use for each setting, the values that the layer meets."""
    routing = config.routing
    top_k = routing.top_k if isinstance(routing, Rescaled) else routing
    if not isinstance(top_k, TopK):
        return {}
    is_rescaled, has_groups = top_k is not routing, top_k.num_groups > 1
    method = "group_limited_greedy" if has_groups else "greedy"
    values: dict[tuple[str, ...], list[Any]] = {
        ("norm_topk_prob", "route_norm", "moe_renormalize"): [top_k.normalize or is_rescaled],
        _SCORE_KEYS: [_SCORES.get(top_k.score, top_k.score)],
        ("routed_scaling_factor", "route_scale"): [getattr(routing, "scale", 1)],
        ("topk_method",): ["noaux_tc"] if config.selection_bias else [method],
        ("use_expert_bias", "use_routing_bias"): [config.selection_bias],
        ("router_logit_softcapping",): [top_k.soft_cap or 0],
        ("moe_drop_tokens", "drop_tokens"): [config.capacity_factor is not None],
    }
    if not has_groups:
        if hf.get("topk_method") == "group_limited_greedy":  # With all groups kept, it is greedy.
            values["topk_method",].append("group_limited_greedy")
        if hf.get("topk_method") != "greedy":
            values["topk_group",] = [hf.get("n_group") or hf.get("num_expert_group") or 1]
            values["num_limited_groups",] = [hf.get("num_expert_groups")]
    return values
