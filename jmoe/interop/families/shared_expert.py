"""The families with a shared expert whose layers are neither Qwen's nor DeepSeek's."""

import copy

from jmoe.config import MoEConfig
from jmoe.interop.families import keys, namings, sparse_layers
from jmoe.interop.family import Family
from jmoe.interop.files.hf_config import HFConfig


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


FAMILIES = {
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
