"""The families whose shared expert has a clamp or a weight of its own."""

import dataclasses
import re
from functools import partial

from jmoe.activations import GLU
from jmoe.config import MoEConfig
from jmoe.interop.families import after_deepseek, keys, like_deepseek, namings, sparse_layers
from jmoe.interop.families.namings import CORRECTION, FUSED_EXPERTS
from jmoe.interop.family import Family, Naming
from jmoe.interop.files.hf_config import HFConfig
from jmoe.weights import MATRICES

_LIMITS, _SHARED_LIMITS = "swiglu_limits", "swiglu_limits_shared"


def bailing_hybrid(hf: HFConfig, layer: int) -> MoEConfig:
    hf = after_deepseek.with_kimi_keys(hf).with_aliases(
        (_LIMITS, "expert_swiglu_limit_list"), (_SHARED_LIMITS, "share_expert_swiglu_limit_list")
    )
    config = like_deepseek.deepseek_v3(hf, layer, scale=2.5, groups=(8, 4), normalize=True)
    return _with_limits(config, hf, layer)


def step3p7(hf: HFConfig, layer: int) -> MoEConfig:
    keys.refuse(hf, "mlp_bias", "biases in the shared expert alone")
    hf = hf.with_aliases(("share_expert_dim", "share_expert_dims"))
    routing = keys.top_k(hf, score="sigmoid", scale=hf.number("moe_router_scaling_factor", 1.0))
    size = hf.integer("share_expert_dim", 1280)
    config = keys.moe_config(hf, routing, selection_bias=True, shared_intermediate_size=size)
    return _with_limits(config, hf, layer)


def _with_limits(config: MoEConfig, hf: HFConfig, layer: int) -> MoEConfig:
    """Clamps each kind of expert by its own list of limits, in which 0 means no clamp."""

    def activation(key: str) -> GLU:
        limits = hf.optional_list(key) or []
        if limits and len(limits) < hf.integer("num_hidden_layers"):
            raise hf.error(key, "must have an entry for each layer")
        own = HFConfig({key: limits[layer] if layer < len(limits) else 0})
        function = keys.choose(hf, "hidden_act", "silu", keys.CLAMPED_FUNCTIONS)
        limit = own.get(key) and own.number(key, 0)
        return GLU(function, limit=limit, clamp="after") if limit else GLU(function)

    return _with_activations(config, activation(_LIMITS), activation(_SHARED_LIMITS))


def _with_activations(config: MoEConfig, routed: GLU, shared: GLU) -> MoEConfig:
    is_own = config.shared_intermediate_size and shared != routed
    return dataclasses.replace(
        config, activation=routed, shared_activation=shared if is_own else None
    )


def hy_v4(hf: HFConfig, layer: int) -> MoEConfig:
    shared = GLU(keys.choose(hf, "hidden_act", "silu", keys.CLAMPED_FUNCTIONS))
    config = after_deepseek.like_v3(hf, layer, scale=2.827)
    return _with_activations(config, GLU(limit=keys.limit(hf, 10.0)), shared)


def inkling(hf: HFConfig, layer: int) -> MoEConfig:
    # The published config gives the experts' size as `intermediate_size`, beside this key.
    size_key = keys.MOE_SIZE if hf.get("dense_intermediate_size") is None else "intermediate_size"
    return keys.moe_config(
        hf,
        keys.top_k(hf, score="sigmoid", scale=hf.number("route_scale", 8.0)),
        size_key,
        selection_bias=True,
        routing_scale="global",
        shared_intermediate_size=hf.integer(size_key),
        num_shared_logits=hf.integer("n_shared_experts", 2),
    )


def cohere2(hf: HFConfig, layer: int) -> MoEConfig:
    score = keys.choose(
        hf, "expert_selection_fn", "softmax", {n: n for n in ("softmax", "sigmoid")}
    )
    size = hf.integer("intermediate_size") * hf.integer("num_shared_experts", 0, minimum=0)
    scales = {"sum": 1.0, "average": 0.5}
    scale = (
        keys.choose(hf, "shared_expert_combination_strategy", "average", scales) if size else 1.0
    )
    normalize = score == "softmax" or keys.normalizes(hf, True)
    routing = keys.top_k(hf, score=score, normalize=normalize, scale=scale)
    return keys.moe_config(
        hf, routing, "intermediate_size", shared_intermediate_size=size, shared_scale=scale
    )


def _step_layers(hf: HFConfig) -> list[bool]:
    key = "moe_layers_enum"
    if hf.get(key) is None:
        has_flags = hf.get("moe_layer_freq") is not None
        return sparse_layers.by_frequency(hf) if has_flags else sparse_layers.all_but_first(hf, 3)
    items = hf[key].split(",") if isinstance(hf[key], str) else hf.optional_list(key) or []
    texts = [text for item in items if (text := str(item).strip())]
    if not all(re.fullmatch("[0-9]{1,9}", text) for text in texts):
        raise hf.error(key, "must list the indices of layers")
    listed = set(map(int, texts))
    return [i in listed for i in range(hf.integer("num_hidden_layers"))]


def _after_dense(key: str, default: int) -> sparse_layers.Rule:
    return sparse_layers.by_layer_type(sparse_layers.after_dense(key, default))


_STEP_PUBLISHED = {
    **namings.router("moe.gate.weight", "moe.router_bias"),
    **namings.mlp("experts", "moe"),
    **namings.mlp("shared", "share_expert"),
}
_INKLING_SCALE = {"router.scale": "gate.global_scale"}
_INKLING_PUBLISHED = {
    **namings.INKLING2[0].tensors,
    **dict.fromkeys(("shared.gate", "shared.up"), "shared_experts.shared_w13_weight"),
    "shared.down": "shared_experts.shared_w2_weight",
}
_INKLING_IN_MEMORY = {
    **namings.router("gate.weight", f"gate.{CORRECTION}"),
    **FUSED_EXPERTS,
    **{f"shared.{matrix}": f"shared_experts.{matrix}_proj" for matrix in MATRICES},
}
# transformers undoes a renaming in the attention here too, when it saves.
_HY_V4_SAVED = Naming(
    "mlp", {**namings.DEEPSEEK[1].tensors, "shared.gate": "shared_experts.linear_gate.weight"}
)
_HY_V4 = Family(
    config=hy_v4,
    # It is published as it is in memory, and an adapter takes the names of the last naming.
    namings=[namings.DEEPSEEK[1], _HY_V4_SAVED, *namings.DEEPSEEK],
    sparse_layers=sparse_layers.by_layer_type(partial(sparse_layers.all_but_first, count=1)),
)

FAMILIES = {
    "bailing_hybrid": Family(
        config=bailing_hybrid,
        namings=namings.SARVAM,
        sparse_layers=_after_dense("first_k_dense_replace", 2),
    ),
    "cohere2_moe": Family(
        config=cohere2,
        namings=namings.per_expert_or_fused(namings.GATE | namings.SHARED_EXPERTS),
        sparse_layers=_after_dense("first_k_dense_replace", 0),
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl": _HY_V4,
    "inkling": Family(
        config=inkling,
        namings=[
            Naming("mlp", _INKLING_PUBLISHED | _INKLING_SCALE, interleaved=True),
            Naming("mlp", _INKLING_IN_MEMORY | _INKLING_SCALE),
        ],
        sparse_layers=_after_dense("dense_mlp_idx", 0),
    ),
    "step3p7": Family(
        config=step3p7,
        namings=[Naming("", _STEP_PUBLISHED), namings.DEEPSEEK[1]],
        sparse_layers=sparse_layers.by_layer_type(_step_layers),
    ),
}
