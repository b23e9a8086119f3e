"""The DeepSeek families, and those that have their layers."""

from functools import partial
from typing import Any

import numpy as np

from jmoe.activations import GLU
from jmoe.config import MoEConfig
from jmoe.interop.families import keys, namings, sparse_layers
from jmoe.interop.family import Family
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import Hash, RoutingMethod, TopK

_LARGEST_HASH_TABLE = 2**23


def deepseek_v2(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "mlp_bias", "biases in the shared expert alone")
    has_groups = keys.choose(
        hf, "topk_method", "greedy", {"greedy": False, "group_limited_greedy": True}
    )
    groups = keys.groups(hf, 1, 1, "max") if has_groups else {}
    scale = hf.number("routed_scaling_factor", 1.0)
    routing = keys.top_k(hf, normalize=False, scale=scale, **groups)
    return keys.moe_config(
        hf, routing, shared_intermediate_size=keys.shared_size(hf, "n_shared_experts", 2)
    )


def deepseek_v3_routing(
    hf: HFConfig, scale: float = 1.0, groups: tuple[int, int] = (1, 1), normalize: bool = True
) -> TopK:
    """Returns DeepSeek-V3's router. The arguments are the defaults of absent keys."""
    return keys.top_k(
        hf,
        score="sigmoid",
        normalize=keys.normalizes(hf, normalize),
        scale=hf.number("routed_scaling_factor", scale),
        **keys.groups(hf, *groups, "top2"),
    )


def deepseek_v3(
    hf: HFConfig, layer: int, *, scale: float, groups: tuple[int, int], normalize: bool
) -> MoEConfig:
    size = keys.shared_size(hf, "n_shared_experts", 1)
    routing = deepseek_v3_routing(hf, scale, groups, normalize)
    return keys.moe_config(hf, routing, selection_bias=True, shared_intermediate_size=size)


def deepseek_v4(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "mlp_bias", "biases in the shared expert alone")
    if (kinds := hf.optional_list("mlp_layer_types")) is None:
        kinds = ["hash_moe"] * hf.integer("num_hash_layers", 3, minimum=0)
    is_hash = kinds[: hf.integer("num_hidden_layers")][layer : layer + 1] == ["hash_moe"]
    weighting: dict[str, Any] = {
        "score": keys.choose(hf, "scoring_func", "sqrtsoftplus", keys.SCORES),
        "scale": hf.number("routed_scaling_factor", 1.5),
    }
    routing: RoutingMethod = keys.top_k(hf, **weighting)
    if is_hash:
        # These zeros give only the shape. `StoredLayer` replaces them with the stored table.
        shape = hf.integer("vocab_size"), keys.num_chosen(hf)
        if shape[0] * shape[1] > _LARGEST_HASH_TABLE:
            limit = f"the limit of {_LARGEST_HASH_TABLE:,} entries"
            raise hf.error("vocab_size", f"makes a hash table {list(shape)}, over {limit}")
        routing = Hash(np.zeros(shape, np.int32), **weighting)
    function = keys.choose(hf, "hidden_act", "silu", keys.CLAMPED_FUNCTIONS)
    return keys.moe_config(
        hf,
        routing,
        activation=GLU(function, limit=keys.limit(hf, 10.0)),
        selection_bias=not is_hash,
        shared_intermediate_size=hf.integer(keys.MOE_SIZE),
    )


def nemotron_h(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "mlp_bias", "biases in the shared expert alone")
    return keys.moe_config(
        hf,
        deepseek_v3_routing(hf),
        activation=keys.choose(hf, "mlp_hidden_act", "relu2", keys.UNGATED_ACTIVATIONS),
        selection_bias=True,
        shared_intermediate_size=hf.integer("moe_shared_expert_intermediate_size"),
        latent_size=hf.integer("moe_latent_size", 0, minimum=0),
    )


def _first_k_dense(default: int) -> sparse_layers.Rule:
    return sparse_layers.after_dense("first_k_dense_replace", default)


def _like_deepseek_v3(
    rule: sparse_layers.Rule,
    *,
    scale: float = 1.0,
    groups: tuple[int, int] = (1, 1),
    normalize: bool = True,
) -> Family:
    """Returns a family with DeepSeek-V3's layers. The keywords are defaults for its router."""
    return Family(
        config=partial(deepseek_v3, scale=scale, groups=groups, normalize=normalize),
        namings=namings.DEEPSEEK,
        sparse_layers=rule,
        mtp_prefix="layers.{layer}.",
    )


FAMILIES = {
    "deepseek_v2": Family(
        config=deepseek_v2, namings=namings.DEEPSEEK, sparse_layers=_first_k_dense(0)
    ),
    "deepseek_v3": _like_deepseek_v3(_first_k_dense(3), scale=2.5, groups=(8, 4)),
    "deepseek_v32": _like_deepseek_v3(
        sparse_layers.by_layer_type(_first_k_dense(3)), scale=2.5, groups=(8, 4)
    ),
    "glm4_moe": _like_deepseek_v3(_first_k_dense(1)),
    "glm4_moe_lite": _like_deepseek_v3(
        sparse_layers.by_layer_type(sparse_layers.all_but_first), scale=1.8
    ),
    "glm_moe_dsa": _like_deepseek_v3(sparse_layers.by_layer_type(_first_k_dense(3)), scale=2.5),
    "dots1": _like_deepseek_v3(_first_k_dense(0), normalize=False),
    "deepseek_v4": Family(config=deepseek_v4, namings=namings.DEEPSEEK_V4, mtp_prefix="mtp.{mtp}."),
    "nemotron_h": Family(
        config=nemotron_h,
        namings=namings.NEMOTRON_H,
        sparse_layers=sparse_layers.nemotron_h,
        mtp_prefix="mtp.layers.{mtp}.",
        root="backbone.",
    ),
}
