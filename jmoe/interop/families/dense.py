"""The MoE family that each kind of dense model is upcycled into, and the config that it gets.

A pair is listed only if both models have the same attention and norms, under the same names.
"""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from jmoe.interop.files.hf_config import HFConfig

# From the matrices of an expert to the tensors of a dense MLP, in all these models.
MLP_PREFIX = "model.layers.{layer}.mlp."
MLP_TENSORS = {name: f"{name}_proj.weight" for name in ("gate", "up", "down")}


@dataclasses.dataclass(frozen=True)
class _Target:
    """An MoE family, as seen from one dense model.

    Attributes:
      model_type, architecture: What transformers calls the family and its language model.
      count_key: The key for the number of experts.
      width_keys: The keys that take an expert's intermediate size.
      settings: Further keys that the family needs.
      defaults: The dense model's defaults, where transformers has others for the family.
      refused: The keys that turn on something that the family lacks, or does in another way.
    """

    model_type: str
    architecture: str
    count_key: str = "num_local_experts"
    width_keys: tuple[str, ...] = ("intermediate_size",)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    refused: tuple[str, ...] = ()


_MIXTRAL = _Target("mixtral", "MixtralForCausalLM")
_LLAMA_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_QWEN3 = _Target(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    "num_experts",
    ("moe_intermediate_size",),
    settings={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    defaults={"num_key_value_heads": 32, "head_dim": 128},
    refused=("use_sliding_window",),
)
_TARGETS = {
    "llama": dataclasses.replace(
        _MIXTRAL,
        settings={"sliding_window": None},
        defaults=_LLAMA_DEFAULTS | {"max_position_embeddings": 2048},
        refused=("attention_bias",),
    ),
    "mistral": dataclasses.replace(
        _MIXTRAL,
        defaults=_LLAMA_DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096},
        refused=("layer_types",),
    ),
    "qwen2": dataclasses.replace(
        _QWEN3,
        model_type="qwen2_moe",
        architecture="Qwen2MoeForCausalLM",
        width_keys=("moe_intermediate_size", "shared_expert_intermediate_size"),
        defaults={"num_key_value_heads": 32},
    ),
    "qwen3": _QWEN3,
    "granite": _Target("granitemoe", "GraniteMoeForCausalLM"),
}


def upcycled_config(
    dense: Mapping[str, Any], num_experts: int, k: int, granularity: int
) -> dict[str, Any]:
    """Returns the config.json of the MoE model that stands for the model with config `dense`."""
    hf = HFConfig(dense)
    if not isinstance(model_type := hf["model_type"], str) or model_type not in _TARGETS:
        raise ValueError(
            f"no MoE family is known to match model_type {reprlib.repr(model_type)}, only "
            f"{', '.join(map(repr, _TARGETS))}; for another model, use jmoe.upcycle on each MLP"
        )
    target = _TARGETS[model_type]
    for key in (*target.refused, "mlp_bias", "auto_map"):
        if hf.get(key):
            raise hf.error(
                key, f"has no match in {target.model_type}; use jmoe.upcycle on each MLP"
            )
    width, rest = divmod(hf.integer("intermediate_size"), granularity)
    if rest:
        raise hf.error("intermediate_size", f"is no multiple of granularity={granularity}")

    defaults = dict(target.defaults)
    if "rope_theta" in hf.section("rope_parameters"):
        defaults.pop("rope_theta", None)
    config = defaults | dict(dense) | dict(target.settings)
    heads = hf.integer("num_attention_heads")
    config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
    config |= {"model_type": target.model_type, "architectures": [target.architecture]}
    config |= {target.count_key: num_experts, "num_experts_per_tok": k}
    return config | dict.fromkeys(target.width_keys, width)
