"""The families that, like Mixtral, have routed experts and no shared one."""

import dataclasses

from jmoe.config import MoEConfig
from jmoe.interop.families import keys, namings, sparse_layers
from jmoe.interop.families.functions import Rescaled, SoftCappedSwiGLU
from jmoe.interop.family import Family
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import RoutingMethod, SparseMixer


def granite(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(hf, keys.top_k(hf), "intermediate_size")


def mixtral(hf: HFConfig, layer: int) -> MoEConfig:
    return dataclasses.replace(
        granite(hf, layer), input_jitter=keys.jitter(hf, "router_jitter_noise")
    )


def minimax_m2(hf: HFConfig, layer: int) -> MoEConfig:
    routing = keys.top_k(hf, score="sigmoid")
    return dataclasses.replace(mixtral(hf, layer), routing=routing, selection_bias=True)


def olmoe(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(
        hf, keys.top_k(hf, normalize=keys.normalizes(hf, False)), "intermediate_size"
    )


def jamba(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(hf, keys.top_k(hf, normalize=False), "intermediate_size")


def gpt_oss(hf: HFConfig, layer: int) -> MoEConfig:
    return keys.moe_config(
        hf,
        keys.top_k(hf),
        "intermediate_size",
        activation=keys.clamped_swiglu(hf),
        expert_bias=True,
        router_bias=True,
    )


def phimoe(hf: HFConfig, layer: int) -> MoEConfig:
    routing = SparseMixer(
        keys.num_chosen(hf), epsilon=hf.number("router_jitter_noise", 0.01, or_zero=True)
    )
    jitter = keys.jitter(hf, "input_jitter_noise")
    return keys.moe_config(hf, routing, "intermediate_size", input_jitter=jitter)


def dbrx(hf: HFConfig, layer: int) -> MoEConfig:
    ffn = HFConfig(hf.section("ffn_config") | {"hidden_size": hf.integer("hidden_size")})
    ffn["ffn_act_fn"] = ffn.section("ffn_act_fn").get("name")
    activation = keys.choose(ffn, "ffn_act_fn", "silu", keys.GATED_ACTIVATIONS)
    key = "moe_normalize_expert_weights"
    p = None if ffn.get(key, 1) is None else ffn.number(key, 1)
    top_k = keys.top_k(ffn, normalize=p is not None)
    routing = top_k if p is None or p == 1 else Rescaled(top_k, p=p)
    jitter = keys.jitter(ffn, "moe_jitter_eps")
    return keys.moe_config(
        ffn, routing, "ffn_hidden_size", activation=activation, input_jitter=jitter
    )


def lfm2(hf: HFConfig, layer: int) -> MoEConfig:
    scale = hf.number("routed_scaling_factor", 1.0)
    top_k = keys.top_k(hf, score="sigmoid", normalize=False)
    routing: RoutingMethod = dataclasses.replace(top_k, scale=scale)
    if keys.normalizes(hf, True):
        # Other families add 1e-20 to the sum, which vanishes in float32. This epsilon does not.
        routing = Rescaled(top_k, epsilon=1e-6, scale=scale)
    return keys.moe_config(
        hf, routing, activation="swiglu", selection_bias=hf.flag("use_expert_bias", True)
    )


def longcat(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "router_bias", "router whose bias is stored and never added")
    hf = hf.with_aliases(("expert_ffn_hidden_size", keys.MOE_SIZE))
    routing = keys.top_k(hf, normalize=False, scale=hf.number("routed_scaling_factor", 6.0))
    count = hf.integer("zero_expert_num", 256, minimum=0)
    return keys.moe_config(hf, routing, selection_bias=True, num_zero_experts=count)


def inkling2(hf: HFConfig, layer: int) -> MoEConfig:
    hf = hf.with_aliases(
        ("route_scale", "routed_scaling_factor"), (keys.MOE_SIZE, "intermediate_size")
    )
    score = keys.choose(hf, "scoring_func", "sigmoid", keys.SCORES)
    routing = keys.top_k(hf, score=score, scale=hf.number("route_scale", 8.0))
    caps = hf.number("mlp_gate_softcap", 4.0), hf.number("mlp_up_softcap", 25.0)
    return keys.moe_config(hf, routing, activation=SoftCappedSwiGLU(*caps), selection_bias=True)


_INKLING2 = Family(config=inkling2, namings=namings.INKLING2, root="model.llm.")
_MIXTRAL = Family(config=mixtral, namings=namings.MIXTRAL)
_OLMOE = Family(config=olmoe, namings=namings.OLMOE)
_GRANITE = Family(config=granite, namings=namings.GRANITE, sparse_layers=sparse_layers.granite)

FAMILIES = {
    "mixtral": _MIXTRAL,
    "minimax": _MIXTRAL,
    "minimax_m2": Family(config=minimax_m2, namings=namings.MINIMAX_M2),
    "phimoe": Family(config=phimoe, namings=namings.PHIMOE),
    "olmoe": _OLMOE,
    "flex_olmo": _OLMOE,
    "gpt_oss": Family(config=gpt_oss, namings=namings.GPT_OSS, returns_pair=True),
    "openai_privacy_filter": Family(
        config=gpt_oss, namings=namings.PRIVACY_FILTER, returns_pair=True
    ),
    "longcat_flash": Family(
        config=longcat, namings=namings.LONGCAT, sparse_layers=sparse_layers.longcat
    ),
    "inkling2": _INKLING2,
    "inkling2_loop": _INKLING2,
    "granitemoe": _GRANITE,
    "granitemoe_swa": dataclasses.replace(_GRANITE, namings=namings.GRANITE[1:]),
    "granitemoeshared": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "dbrx": Family(
        config=dbrx,
        namings=namings.DBRX,
        layer_prefix="blocks.{layer}.",
        root="transformer.",
    ),
    "jamba": Family(config=jamba, namings=namings.JAMBA, sparse_layers=sparse_layers.jamba),
    "lfm2_moe": Family(
        config=lfm2,
        namings=namings.LFM2,
        sparse_layers=sparse_layers.after_dense("num_dense_layers", 2),
    ),
}
