"""The Qwen families, and those that have their layers."""

import dataclasses
from functools import partial

from jmoe.config import MoEConfig
from jmoe.interop.families import keys, namings, sparse_layers
from jmoe.interop.family import Family
from jmoe.interop.files.hf_config import HFConfig


def qwen3(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(hf, keys.top_k(hf, normalize=keys.normalizes(hf, False)))


def qwen2(hf: HFConfig, layer: int, *, normalize: bool = False) -> MoEConfig:
    size = hf.integer("shared_expert_intermediate_size")
    routing = keys.top_k(hf, normalize=keys.normalizes(hf, normalize))
    return keys.moe_config(hf, routing, shared_intermediate_size=size, shared_gate=True)


def qwen3_5(hf: HFConfig, layer: int) -> MoEConfig:
    return dataclasses.replace(qwen2(hf, layer), routing=keys.top_k(hf))


FAMILIES = {
    "qwen2_moe": Family(config=qwen2, namings=namings.QWEN2, sparse_layers=sparse_layers.qwen),
    "qwen3_moe": Family(config=qwen3, namings=namings.QWEN3, sparse_layers=sparse_layers.qwen),
    "qwen3_next": Family(
        config=partial(qwen2, normalize=True),
        namings=namings.QWEN2,
        sparse_layers=sparse_layers.qwen,
        mtp_prefix="mtp.layers.{mtp}.",
    ),
    "qwen3_5_moe": Family(config=qwen3_5, namings=namings.QWEN2, mtp_prefix="mtp.layers.{mtp}."),
}
