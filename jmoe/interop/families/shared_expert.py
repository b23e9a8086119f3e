"""The families with a shared expert whose layers are neither Qwen's nor DeepSeek's."""

import copy
from functools import partial
from typing import Any

from jmoe.config import MoEConfig
from jmoe.interop.families import keys, namings, sparse_layers
from jmoe.interop.families.functions import BiasedLogits
from jmoe.interop.family import Family
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import RoutingMethod


def llama4(hf: HFConfig, layer: int) -> MoEConfig:
    routing = keys.top_k(hf, score="sigmoid", normalize=False, weigh_inputs=True)
    size_key = "intermediate_size"
    return keys.moe_config(hf, routing, size_key, shared_intermediate_size=hf.integer(size_key))


def ernie(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "use_bias", "biases in the shared expert alone")
    if hf.get("moe_norm_min", 1e-12) != 1e-12:
        keys.refuse(hf, "moe_norm_min", "floor under the sum of the routing weights")
    size = keys.shared_size(hf, "moe_num_shared_experts", 2)
    return keys.moe_config(hf, keys.top_k(hf), selection_bias=True, shared_intermediate_size=size)


def hunyuan(hf: HFConfig, layer: int) -> MoEConfig:
    # These two keys hold one value for all layers, or a list with a value for each.
    hf = copy.copy(hf)
    for key in ("num_experts", "num_experts_per_tok"):
        if isinstance(values := hf[key], list):
            if layer >= len(values):
                raise hf.error(key, f"has no entry for layer {layer}")
            hf[key] = values[layer]
    size_key = "intermediate_size"
    return keys.moe_config(
        hf, keys.top_k(hf), size_key, shared_intermediate_size=hf.integer(size_key)
    )


def afmoe(hf: HFConfig, layer: int) -> MoEConfig:
    routing = keys.top_k(hf, score="sigmoid", scale=hf.number("route_scale", 1.0))
    size = keys.shared_size(hf, "num_shared_experts", 2)
    return keys.moe_config(hf, routing, selection_bias=True, shared_intermediate_size=size)


def aria(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "mlp_bias", "biases in the shared expert alone")
    keys.require_silu(hf)
    size_key = "intermediate_size"
    size = hf.integer(size_key) * hf.integer("moe_num_shared_experts", 2, minimum=0)
    return keys.moe_config(hf, keys.top_k(hf), size_key, shared_intermediate_size=size)


def _with_shared_expert(hf: HFConfig, routing: RoutingMethod, **fields: Any) -> MoEConfig:
    size = hf.integer("shared_expert_intermediate_size")
    return keys.moe_config(hf, routing, shared_intermediate_size=size, **fields)


def flint(hf: HFConfig, layer: int) -> MoEConfig:
    return _with_shared_expert(
        hf, keys.top_k(hf, score="sigmoid", normalize=keys.normalizes(hf, True))
    )


def lara(hf: HFConfig, layer: int) -> MoEConfig:
    return _with_shared_expert(hf, keys.top_k(hf, normalize=keys.normalizes(hf, True)))


def laguna(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "moe_apply_router_weight_on_input", "scale on the output of weighted inputs")
    routing = keys.top_k(
        hf,
        score="sigmoid",
        scale=hf.number("moe_routed_scaling_factor", 1.0),
        soft_cap=hf.number("moe_router_logit_softcapping", 0.0, or_zero=True) or None,
    )
    return _with_shared_expert(hf, routing, selection_bias=True)


def kolibri(hf: HFConfig, layer: int) -> MoEConfig:
    routing = BiasedLogits(keys.num_chosen(hf), keys.normalizes(hf, False))
    return _with_shared_expert(hf, routing, selection_bias=True)


def minimax_m3(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(
        hf,
        keys.top_k(hf, score="sigmoid", scale=hf.number("routed_scaling_factor", 2.0)),
        "intermediate_size",
        activation=keys.clamped_swiglu(hf),
        selection_bias=True,
        shared_intermediate_size=hf.integer("shared_intermediate_size"),
    )


_TWO_DENSE = partial(sparse_layers.qwen, dense=(0, 1))

FAMILIES = {
    "aria": Family(config=aria, namings=namings.ARIA),
    "flint": Family(config=flint, namings=namings.QWEN2, sparse_layers=_TWO_DENSE),
    "lara_mini": Family(config=lara, namings=namings.LARA),
    "laguna": Family(
        config=laguna,
        namings=namings.LAGUNA,
        sparse_layers=sparse_layers.by_layer_type(sparse_layers.all_but_first),
    ),
    "kolibri1": Family(config=kolibri, namings=namings.KOLIBRI),
    "kolibri1_1": Family(config=kolibri, namings=namings.KOLIBRI, sparse_layers=_TWO_DENSE),
    "minimax_m3_vl": Family(
        config=minimax_m3,
        namings=namings.MINIMAX_M3,
        sparse_layers=sparse_layers.by_layer_type(sparse_layers.by_frequency),
    ),
    "llama4": Family(
        config=llama4,
        namings=namings.LLAMA4,
        sparse_layers=sparse_layers.llama4,
        returns_pair=True,
    ),
    "ernie4_5_moe": Family(
        config=ernie,
        namings=namings.ERNIE,
        sparse_layers=sparse_layers.ernie,
        mtp_prefix="mtp_block.{mtp}.",
    ),
    "hunyuan_v1_moe": Family(config=hunyuan, namings=namings.HUNYUAN),
    "afmoe": Family(
        config=afmoe,
        namings=namings.AFMOE,
        sparse_layers=sparse_layers.after_dense("num_dense_layers", 1),
    ),
}
