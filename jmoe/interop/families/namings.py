"""What each built-in family calls the tensors of an MoE layer.

Most families have two namings. Their published checkpoints hold a tensor for each expert, and that
naming comes first. In memory, and with `save_original_format=False`, transformers stacks the
experts and fuses gate with up.
"""

import dataclasses

from jmoe.interop.family import Naming
from jmoe.weights import MATRICES

Names = dict[str, str]  # From a path in the layer's state to a tensor's name, as in `Naming`.

PROJ, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
EXPERT_MATRICES = ("experts.gate", "experts.up", "experts.down")


def mlp(part: str, module: str, linears: tuple[str, str, str] = PROJ) -> Names:
    """Names the matrices of `part`, "experts" or "shared", as three linear layers of `module`."""
    pairs = zip(MATRICES, linears, strict=True)
    return {f"{part}.{matrix}": f"{module}.{linear}.weight" for matrix, linear in pairs}


def fused(gate_up: str, down: str, suffix: str = "") -> Names:
    """Names two tensors that hold all routed experts. A `suffix` of "_bias" names their biases."""
    pairs = zip(MATRICES, (gate_up, gate_up, down), strict=True)
    return {f"experts.{matrix}{suffix}": name + suffix for matrix, name in pairs}


def router(weight: str, selection_bias: str | None = None) -> Names:
    bias = {"router.selection_bias": selection_bias} if selection_bias else {}
    return {"router.weight": weight} | bias


PROJ_EXPERTS = mlp("experts", "experts.{expert}")
NUMBERED_EXPERTS = mlp("experts", "experts.{expert}", NUMBERED)
FUSED_EXPERTS = fused("experts.gate_up_proj", "experts.down_proj")
SHARED_EXPERTS = mlp("shared", "shared_experts")


def per_expert_or_fused(
    others: Names, module: str = "mlp", experts: Names = PROJ_EXPERTS
) -> list[Naming]:
    """Returns the usual two namings. `others` names everything but the routed experts."""
    return [Naming(module, others | experts), Naming(module, others | FUSED_EXPERTS)]


def _like_mixtral(published_router: Names, router_in_memory: Names) -> list[Naming]:
    """Returns Mixtral's two namings, which also differ in the name of the module."""
    return [
        Naming("block_sparse_moe", published_router | NUMBERED_EXPERTS),
        Naming("mlp", router_in_memory | FUSED_EXPERTS),
    ]


# Most families call their router "gate", which is unrelated to an expert's gate matrix.
GATE, ROUTER = router("gate.weight"), router("router.weight")
CORRECTION = "e_score_correction_bias"

MIXTRAL = _like_mixtral(GATE, GATE)
PHIMOE = _like_mixtral(GATE, ROUTER)
MINIMAX_M2 = _like_mixtral(router("gate.weight", CORRECTION), router("gate.weight", CORRECTION))
OLMOE = QWEN3 = per_expert_or_fused(GATE)
QWEN2 = per_expert_or_fused(
    GATE | mlp("shared", "shared_expert") | {"shared_gate": "shared_expert_gate.weight"}
)
HUNYUAN = per_expert_or_fused(router("gate.wg.weight") | mlp("shared", "shared_mlp"))
AFMOE = per_expert_or_fused(router("router.gate.weight", "expert_bias") | SHARED_EXPERTS)
JAMBA = per_expert_or_fused(ROUTER, "feed_forward")
LFM2 = per_expert_or_fused(router("gate.weight", "expert_bias"), "feed_forward", NUMBERED_EXPERTS)

DEEPSEEK_ROUTER_AND_SHARED = router("gate.weight", f"gate.{CORRECTION}") | SHARED_EXPERTS
DEEPSEEK = per_expert_or_fused(DEEPSEEK_ROUTER_AND_SHARED)


def _like_deepseek(published: Names, module: str = "mlp") -> list[Naming]:
    """Returns the namings of a family that is DeepSeek's in memory, but for `published` names."""
    return [Naming(module, {**DEEPSEEK[0].tensors, **published}), *DEEPSEEK]


_SELECTION_BIAS = "router.selection_bias"
EXAONE = _like_deepseek({_SELECTION_BIAS: CORRECTION})
SARVAM = _like_deepseek({_SELECTION_BIAS: "gate.expert_bias"})
LAGUNA = _like_deepseek({_SELECTION_BIAS: f"experts.{CORRECTION}"} | mlp("shared", "shared_expert"))
KIMI_LINEAR = _like_deepseek(NUMBERED_EXPERTS, "block_sparse_moe")
HY_V3 = [
    Naming(
        "mlp",
        router("router.gate.weight", "expert_bias") | mlp("shared", "shared_mlp") | PROJ_EXPERTS,
    ),
    *per_expert_or_fused(router("gate.weight", CORRECTION) | SHARED_EXPERTS),
]
# These two publish a layer's tensors in several modules of the decoder layer.
_IN_MLP = {path: f"mlp.{name}" for path, name in DEEPSEEK[0].tensors.items()}
KOLIBRI = [Naming("", _IN_MLP | {_SELECTION_BIAS: "moe.router.expert_bias"}), *DEEPSEEK]
MISTRAL_LARGE4 = [
    Naming("", GATE | NUMBERED_EXPERTS | mlp("shared", "shared_experts", NUMBERED)),
    *DEEPSEEK,
]
LONGCAT = per_expert_or_fused(router("router.classifier.weight", f"router.{CORRECTION}"))

_FUSED_SHARED = mlp("shared", "shared_experts", ("gate_up_proj", "gate_up_proj", "down_proj"))
MINIMAX_M3 = [
    Naming("block_sparse_moe", {**MINIMAX_M2[0].tensors, **SHARED_EXPERTS}),
    Naming("mlp", DEEPSEEK_ROUTER_AND_SHARED | FUSED_EXPERTS | _FUSED_SHARED),
]

_HASH_TABLE = {"router.table": "gate.tid2eid"}
_V4_PUBLISHED = router("gate.weight", "gate.bias") | mlp("shared", "shared_experts", NUMBERED)
DEEPSEEK_V4 = [
    Naming("ffn", _V4_PUBLISHED | _HASH_TABLE | NUMBERED_EXPERTS),
    Naming("mlp", DEEPSEEK_ROUTER_AND_SHARED | _HASH_TABLE | FUSED_EXPERTS),
]

_ERNIE_BIAS = f"moe_statics.{CORRECTION}"
ERNIE = [
    Naming("mlp", router("gate.weight", _ERNIE_BIAS) | SHARED_EXPERTS | PROJ_EXPERTS),
    Naming("mlp", router("gate.weight", f"gate.{_ERNIE_BIAS}") | SHARED_EXPERTS | FUSED_EXPERTS),
]

_UNGATED = {
    p: name
    for p, name in (DEEPSEEK_ROUTER_AND_SHARED | PROJ_EXPERTS).items()
    if not p.endswith(".gate")
}
_UNGATED |= {"latent_in": "fc1_latent_proj.weight", "latent_out": "fc2_latent_proj.weight"}
_UNGATED_STACKED = {"experts.up": "experts.up_proj", "experts.down": "experts.down_proj"}
NEMOTRON_H = [Naming("mixer", _UNGATED), Naming("mixer", _UNGATED | _UNGATED_STACKED)]

# The families below publish all experts of a layer in one tensor.

_FUSED_BIASES = fused("experts.gate_up_proj", "experts.down_proj", "_bias")
GPT_OSS = [
    Naming(
        "mlp",
        ROUTER | {"router.bias": "router.bias"} | FUSED_EXPERTS | _FUSED_BIASES,
        transposed=EXPERT_MATRICES,
        interleaved=True,
    )
]

PRIVACY_FILTER = [dataclasses.replace(GPT_OSS[0], interleaved=False)]

# Qwen3-VL is published transposed, and transformers saves it as it holds it, under the same names.
QWEN3_VL = [Naming("mlp", GATE | FUSED_EXPERTS, transposed=EXPERT_MATRICES), *QWEN3]
MISTRAL4 = DEEPSEEK[::-1]
LARA = QWEN2[::-1]
INKLING2 = [
    Naming(
        "mlp",
        router("gate.weight", "gate.bias") | fused("experts.w13_weight", "experts.w2_weight"),
        interleaved=True,
    ),
    DEEPSEEK[1],
]
ARIA = [
    Naming("mlp", ROUTER | SHARED_EXPERTS | experts, transposed=EXPERT_MATRICES)
    for experts in (fused("experts.fc1.weight", "experts.fc2.weight"), FUSED_EXPERTS)
]

_LLAMA4 = ROUTER | mlp("shared", "shared_expert")
LLAMA4 = [
    Naming("feed_forward", _LLAMA4 | FUSED_EXPERTS, transposed=EXPERT_MATRICES),
    Naming("feed_forward", _LLAMA4 | PROJ_EXPERTS),
]

_NESTED_ROUTER = router("router.layer.weight")
_GRANITE_EXPERTS = fused("input_linear.weight", "output_linear.weight")
GRANITE = [
    Naming("block_sparse_moe", _NESTED_ROUTER | _GRANITE_EXPERTS),
    Naming("block_sparse_moe", ROUTER | FUSED_EXPERTS),
    Naming("block_sparse_moe", _NESTED_ROUTER | PROJ_EXPERTS),  # What engines take with scales.
]

_DBRX_EXPERTS = {
    "experts.gate": "experts.mlp.w1",
    "experts.up": "experts.mlp.v1",
    "experts.down": "experts.mlp.w2",
}
DBRX = [Naming("ffn", _DBRX_EXPERTS | _NESTED_ROUTER, transposed=("experts.down",))]


def published_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape in which a tensor is published. Some families have other axes than jmoe."""
    if name.endswith(tuple(f".ffn.{each}" for each in _DBRX_EXPERTS.values())):
        return (shape[0] * shape[1], *shape[2:])
    if name.endswith((".shared_w13_weight", ".shared_w2_weight")):  # Even one keeps its axis.
        return (1, *shape)[-3:]
    return (1, *shape) if name.endswith(f".{_ERNIE_BIAS}") else shape
