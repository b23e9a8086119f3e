"""The Qwen families, and those that have their layers."""

import dataclasses
from functools import partial

from jmoe.config import MoEConfig
from jmoe.interop.families import keys, namings, sparse_layers
from jmoe.interop.family import Family
from jmoe.interop.files.hf_config import HFConfig


def qwen3(hf: HFConfig, layer: int, *, normalize: bool = False) -> MoEConfig:
    return keys.moe_config(hf, keys.top_k(hf, normalize=keys.normalizes(hf, normalize)))


def qwen3_vl(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(hf, keys.top_k(hf))


def qwen2(hf: HFConfig, layer: int, *, normalize: bool = False) -> MoEConfig:
    size = hf.integer("shared_expert_intermediate_size")
    routing = keys.top_k(hf, normalize=keys.normalizes(hf, normalize))
    return keys.moe_config(hf, routing, shared_intermediate_size=size, shared_gate=True)


def qwen3_5(hf: HFConfig, layer: int) -> MoEConfig:
    return dataclasses.replace(qwen2(hf, layer), routing=keys.top_k(hf))


def qwen3_omni(hf: HFConfig, layer: int) -> MoEConfig:
    """The thinker's layers are Qwen3's. The talker's are Qwen2's, and are numbered after those."""
    if layer < hf.integer("num_hidden_layers"):
        return qwen3(hf, layer, normalize=True)
    return qwen2(HFConfig(hf.section("talker_config")), layer)


_MTP = "mtp.layers.{mtp}."
_QWEN4 = Family(config=partial(qwen2, normalize=True), namings=namings.QWEN2, mtp_prefix=_MTP)

FAMILIES = {
    "qwen2_moe": Family(config=qwen2, namings=namings.QWEN2, sparse_layers=sparse_layers.qwen),
    "qwen3_moe": Family(config=qwen3, namings=namings.QWEN3, sparse_layers=sparse_layers.qwen),
    "qwen3_next": Family(
        config=partial(qwen2, normalize=True),
        namings=namings.QWEN2,
        sparse_layers=sparse_layers.qwen,
        mtp_prefix=_MTP,
    ),
    "qwen3_5_moe": Family(config=qwen3_5, namings=namings.QWEN2, mtp_prefix=_MTP),
    "qwen3_vl_moe": Family(
        config=qwen3_vl, namings=namings.QWEN3_VL, sparse_layers=sparse_layers.qwen
    ),
    "qwen3_omni_moe": Family(
        config=qwen3_omni,
        namings=namings.QWEN2,
        sparse_layers=sparse_layers.qwen,
        mtp_prefix="talker.model.layers.{mtp}.",
    ),
    "qwen4_exp": _QWEN4,
    "qwen4_moe": _QWEN4,
    "mellum": Family(
        config=partial(qwen3, normalize=True),
        namings=namings.QWEN3,
        sparse_layers=sparse_layers.by_layer_type(sparse_layers.all_layers),
        mtp_prefix=_MTP,
    ),
}
