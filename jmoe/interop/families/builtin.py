"""The built-in families: what their tensors are called, and which layers are sparse."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from jmoe.interop.families import configs
from jmoe.interop.family import FAMILIES, Family, Naming
from jmoe.interop.files.hf_config import Settings
from jmoe.weights import MATRICES

Names = dict[str, str]
SparseLayers = Callable[[Settings], list[bool]]


def _mlp(part: str, module: str, names: str = "gate_proj up_proj down_proj") -> Names:
    pairs = zip(MATRICES, names.split(), strict=True)
    return {f"{part}.{matrix}": f"{module}.{name}.weight" for matrix, name in pairs}


def _fused(gate_and_up: str, down: str, suffix: str = "") -> Names:
    names = zip(MATRICES, (gate_and_up, gate_and_up, down), strict=True)
    return {f"experts.{matrix}{suffix}": name + suffix for matrix, name in names}


_PROJ, _W = _mlp("experts", "experts.{expert}"), _mlp("experts", "experts.{expert}", "w1 w3 w2")
# What transformers has in memory, and writes with save_original_format=False.
_FUSED = _fused("experts.gate_up_proj", "experts.down_proj")
_GATE, _ROUTER = {"router.weight": "gate.weight"}, {"router.weight": "router.weight"}
_BIAS = "router.selection_bias"
_V3 = _GATE | {_BIAS: "gate.e_score_correction_bias"} | _mlp("shared", "shared_experts")
_QWEN = _GATE | _mlp("shared", "shared_expert") | {"shared_gate": "shared_expert_gate.weight"}
_TRANSPOSED = ("experts.gate", "experts.up", "experts.down")


def _namings(others: Names, block: str = "mlp", experts: Names = _PROJ) -> list[Naming]:
    """Published with a tensor for each expert, and fused in memory."""
    return [Naming(block, others | experts), Naming(block, others | _FUSED)]


def _like_mixtral(others: Names, in_memory: Names) -> list[Naming]:
    return [Naming("block_sparse_moe", _GATE | others | _W), Naming("mlp", in_memory | _FUSED)]


def _layers(s: Settings) -> range:
    return range(s.count("num_hidden_layers"))


def _after(key: str, default: int) -> SparseLayers:
    return lambda s: [i >= s.count(key, default, minimum=0) for i in _layers(s)]


def _by_type(otherwise: SparseLayers) -> SparseLayers:
    def sparse_layers(s: Settings) -> list[bool]:
        kinds = s.items_of("mlp_layer_types")
        if kinds is None:
            return otherwise(s)
        return [kind == "sparse" for kind in kinds[: len(_layers(s))]]

    return sparse_layers


def _qwen_layers(s: Settings) -> list[bool]:
    dense, step = s.items_of("mlp_only_layers") or (), s.count("decoder_sparse_step", 1)
    has_experts = s.count("num_experts", minimum=0) > 0
    return [has_experts and i not in dense and (i + 1) % step == 0 for i in _layers(s)]


def _llama4_layers(s: Settings) -> list[bool]:
    listed, step = s.items_of("moe_layers"), s.count("interleave_moe_layer_step", 1)
    return [(i + 1) % step == 0 if listed is None else i in listed for i in _layers(s)]


def _ernie_layers(s: Settings) -> list[bool]:
    first, step = s.count("moe_layer_start_index", 1, minimum=0), s.count("moe_layer_interval", 1)
    last = s.count("moe_layer_end_index", -1, minimum=-1)
    return [(i + 1) % step == 0 and first <= i and (last < 0 or i <= last) for i in _layers(s)]


def _jamba_layers(s: Settings) -> list[bool]:
    period, offset = s.count("expert_layer_period", 2), s.count("expert_layer_offset", 1, minimum=0)
    return [s.count("num_experts") > 1 and i % period == offset for i in _layers(s)]


def _nemotron_layers(s: Settings) -> list[bool]:
    kinds = s.items_of("layers_block_type") or s["hybrid_override_pattern"]
    return [kind in ("moe", "E") for kind in kinds]


def _like_v3(sparse_layers: SparseLayers, **defaults: Any) -> Family:
    return Family(
        config=partial(configs.deepseek_v3, **defaults),
        namings=_namings(_V3),
        sparse_layers=sparse_layers,
        mtp_prefix="layers.{layer}.",
    )


_MIXTRAL = Family(config=configs.mixtral, namings=_like_mixtral({}, _GATE))
_M2_BIAS = {_BIAS: "e_score_correction_bias"}
_OLMOE = Family(config=configs.olmoe, namings=_namings(_GATE))
_QWEN2 = Family(config=configs.qwen2, namings=_namings(_QWEN), sparse_layers=_qwen_layers)
_QWEN_MTP = "mtp.layers.{mtp}."
_V4 = _V3 | {"router.table": "gate.tid2eid"}
_V4_PUBLISHED = _V4 | {_BIAS: "gate.bias"} | _mlp("shared", "shared_experts", "w1 w3 w2")
_GPT_OSS = _ROUTER | {"router.bias": "router.bias"} | _FUSED
_GPT_OSS |= _fused("experts.gate_up_proj", "experts.down_proj", "_bias")
_LLAMA4 = _ROUTER | _mlp("shared", "shared_expert")
_LAYER = {"router.weight": "router.layer.weight"}
_GRANITE = Family(
    config=configs.granite,
    namings=[
        Naming("block_sparse_moe", _LAYER | _fused("input_linear.weight", "output_linear.weight")),
        Naming("block_sparse_moe", _ROUTER | _FUSED),
    ],
    sparse_layers=lambda s: [s.count("num_experts", minimum=0) > 0 for _ in _layers(s)],
)
_ERNIE_BIAS = "moe_statics.e_score_correction_bias"
_DBRX = dict(
    zip(_TRANSPOSED, ("experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2"), strict=True), **_LAYER
)
_UNGATED = {path: name for path, name in (_V3 | _PROJ).items() if not path.endswith(".gate")}
_STACKED = {"experts.up": "experts.up_proj", "experts.down": "experts.down_proj"}
_FIRST_K = "first_k_dense_replace"

FAMILIES.update(
    mixtral=_MIXTRAL,
    minimax=_MIXTRAL,
    minimax_m2=Family(config=configs.minimax_m2, namings=_like_mixtral(_M2_BIAS, _GATE | _M2_BIAS)),
    phimoe=Family(config=configs.phimoe, namings=_like_mixtral({}, _ROUTER)),
    olmoe=_OLMOE,
    flex_olmo=_OLMOE,
    qwen2_moe=_QWEN2,
    qwen3_moe=Family(config=configs.qwen3, namings=_namings(_GATE), sparse_layers=_qwen_layers),
    qwen3_next=dataclasses.replace(
        _QWEN2, config=partial(configs.qwen2, normalize=True), mtp_prefix=_QWEN_MTP
    ),
    qwen3_5_moe=Family(config=configs.qwen3_5, namings=_namings(_QWEN), mtp_prefix=_QWEN_MTP),
    deepseek_v2=Family(
        config=configs.deepseek_v2, namings=_namings(_V3), sparse_layers=_after(_FIRST_K, 0)
    ),
    deepseek_v3=_like_v3(_after(_FIRST_K, 3), scale=2.5, groups=(8, 4)),
    deepseek_v32=_like_v3(_by_type(_after(_FIRST_K, 3)), scale=2.5, groups=(8, 4)),
    glm4_moe=_like_v3(_after(_FIRST_K, 1)),
    glm4_moe_lite=_like_v3(_by_type(lambda s: [i > 0 for i in _layers(s)]), scale=1.8),
    glm_moe_dsa=_like_v3(_by_type(_after(_FIRST_K, 3)), scale=2.5),
    dots1=_like_v3(_after(_FIRST_K, 0), normalize=False),
    deepseek_v4=Family(
        config=configs.deepseek_v4,
        namings=[Naming("ffn", _V4_PUBLISHED | _W), Naming("mlp", _V4 | _FUSED)],
        mtp_prefix="mtp.{mtp}.",
    ),
    gpt_oss=Family(
        config=configs.gpt_oss,
        namings=[Naming("mlp", _GPT_OSS, transposed=_TRANSPOSED, interleaved=True)],
        returns_pair=True,
    ),
    llama4=Family(
        config=configs.llama4,
        namings=[
            Naming("feed_forward", _LLAMA4 | _FUSED, transposed=_TRANSPOSED),
            Naming("feed_forward", _LLAMA4 | _PROJ),
        ],
        sparse_layers=_llama4_layers,
        returns_pair=True,
    ),
    granitemoe=_GRANITE,
    granitemoeshared=_GRANITE,
    granitemoehybrid=_GRANITE,
    ernie4_5_moe=Family(
        config=configs.ernie,
        namings=[
            Naming("mlp", _V3 | {_BIAS: _ERNIE_BIAS} | _PROJ),
            Naming("mlp", _V3 | {_BIAS: f"gate.{_ERNIE_BIAS}"} | _FUSED),
        ],
        sparse_layers=_ernie_layers,
        mtp_prefix="mtp_block.{mtp}.",
    ),
    hunyuan_v1_moe=Family(
        config=configs.hunyuan,
        namings=_namings({"router.weight": "gate.wg.weight"} | _mlp("shared", "shared_mlp")),
    ),
    afmoe=Family(
        config=configs.afmoe,
        namings=_namings(_V3 | {"router.weight": "router.gate.weight", _BIAS: "expert_bias"}),
        sparse_layers=_after("num_dense_layers", 1),
    ),
    dbrx=Family(
        config=configs.dbrx,
        namings=[Naming("ffn", _DBRX, transposed=("experts.down",))],
        layer_prefix="blocks.{layer}.",
    ),
    jamba=Family(
        config=configs.jamba, namings=_namings(_ROUTER, "feed_forward"), sparse_layers=_jamba_layers
    ),
    nemotron_h=Family(
        config=configs.nemotron_h,
        namings=[Naming("mixer", _UNGATED), Naming("mixer", _UNGATED | _STACKED)],
        sparse_layers=_nemotron_layers,
        mtp_prefix="mtp.layers.{mtp}.",
    ),
    lfm2_moe=Family(
        config=configs.lfm2,
        namings=_namings(_GATE | {_BIAS: "expert_bias"}, "feed_forward", _W),
        sparse_layers=_after("num_dense_layers", 2),
    ),
)
