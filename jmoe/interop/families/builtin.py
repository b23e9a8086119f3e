"""The table of built-in families.

To add a family, give it an entry here and in `tests/oracles/tiny_models.py`, which tests it against
transformers.
"""

from functools import partial

from jmoe.interop.families import configs, namings, sparse_layers
from jmoe.interop.family import Family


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
        config=partial(configs.deepseek_v3, scale=scale, groups=groups, normalize=normalize),
        namings=namings.DEEPSEEK,
        sparse_layers=rule,
        mtp_prefix="layers.{layer}.",
    )


_MIXTRAL = Family(config=configs.mixtral, namings=namings.MIXTRAL)
_OLMOE = Family(config=configs.olmoe, namings=namings.OLMOE)
_GRANITE = Family(
    config=configs.granite, namings=namings.GRANITE, sparse_layers=sparse_layers.granite
)

BUILTIN_FAMILIES: dict[str, Family] = {
    "mixtral": _MIXTRAL,
    "minimax": _MIXTRAL,
    "minimax_m2": Family(config=configs.minimax_m2, namings=namings.MINIMAX_M2),
    "phimoe": Family(config=configs.phimoe, namings=namings.PHIMOE),
    "olmoe": _OLMOE,
    "flex_olmo": _OLMOE,
    "qwen2_moe": Family(
        config=configs.qwen2, namings=namings.QWEN2, sparse_layers=sparse_layers.qwen
    ),
    "qwen3_moe": Family(
        config=configs.qwen3, namings=namings.QWEN3, sparse_layers=sparse_layers.qwen
    ),
    "qwen3_next": Family(
        config=partial(configs.qwen2, normalize=True),
        namings=namings.QWEN2,
        sparse_layers=sparse_layers.qwen,
        mtp_prefix="mtp.layers.{mtp}.",
    ),
    "qwen3_5_moe": Family(
        config=configs.qwen3_5, namings=namings.QWEN2, mtp_prefix="mtp.layers.{mtp}."
    ),
    "deepseek_v2": Family(
        config=configs.deepseek_v2, namings=namings.DEEPSEEK, sparse_layers=_first_k_dense(0)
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
    "deepseek_v4": Family(
        config=configs.deepseek_v4, namings=namings.DEEPSEEK_V4, mtp_prefix="mtp.{mtp}."
    ),
    "gpt_oss": Family(config=configs.gpt_oss, namings=namings.GPT_OSS, returns_pair=True),
    "llama4": Family(
        config=configs.llama4,
        namings=namings.LLAMA4,
        sparse_layers=sparse_layers.llama4,
        returns_pair=True,
    ),
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "ernie4_5_moe": Family(
        config=configs.ernie,
        namings=namings.ERNIE,
        sparse_layers=sparse_layers.ernie,
        mtp_prefix="mtp_block.{mtp}.",
    ),
    "hunyuan_v1_moe": Family(config=configs.hunyuan, namings=namings.HUNYUAN),
    "afmoe": Family(
        config=configs.afmoe,
        namings=namings.AFMOE,
        sparse_layers=sparse_layers.after_dense("num_dense_layers", 1),
    ),
    "dbrx": Family(
        config=configs.dbrx,
        namings=namings.DBRX,
        layer_prefix="blocks.{layer}.",
        root="transformer.",
    ),
    "jamba": Family(config=configs.jamba, namings=namings.JAMBA, sparse_layers=sparse_layers.jamba),
    "nemotron_h": Family(
        config=configs.nemotron_h,
        namings=namings.NEMOTRON_H,
        sparse_layers=sparse_layers.nemotron_h,
        mtp_prefix="mtp.layers.{mtp}.",
        root="backbone.",
    ),
    "lfm2_moe": Family(
        config=configs.lfm2,
        namings=namings.LFM2,
        sparse_layers=sparse_layers.after_dense("num_dense_layers", 2),
    ),
}
