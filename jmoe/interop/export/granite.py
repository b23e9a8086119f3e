"""Rewrites a Granite model as the Mixtral model that computes the same logits.

transformers has no loader that applies scales to Granite's experts, and would read their codes as
weights. Granite is Mixtral with four multipliers, each of which can be moved into a weight.
"""

import math
from typing import Any

import numpy as np

from jmoe.interop.export.source import Decoded
from jmoe.interop.files.hf_config import HFConfig

_MULTIPLIERS = [f"{part}_multiplier" for part in ("embedding", "residual", "attention")]
_MULTIPLIERS += ["logits_scaling"]
# Granite's defaults, where Mixtral has others.
_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}


class GraniteAsMixtral:
    """The changes that make a Mixtral checkpoint of a Granite one.

    The residual stream is divided by `residual_multiplier`, so that attention and the experts add
    to it unscaled, and keep their weights. RMS norms hide that once their epsilon is divided too.

    Attributes:
      config: The content of the new config.json.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        hf = HFConfig(content)
        if hf.flag("attention_bias", False):
            raise hf.error(
                "attention_bias",
                "cannot be exported for transformers, which loads quantized Granite experts only "
                "as Mixtral's; choose the target 'vllm' or 'sglang'",
            )
        embedding, residual, attention, logits = (hf.number(key, 1.0) for key in _MULTIPLIERS)
        heads = hf.integer("num_attention_heads")
        head_size = hf.integer("head_dim", hf.integer("hidden_size") // heads)
        stream = embedding / residual
        head = stream if hf.flag("tie_word_embeddings", False) else 1.0
        self._factors = {
            "embed_tokens.weight": stream,
            "lm_head.weight": head,
            "self_attn.q_proj.weight": attention * math.sqrt(head_size),
            "norm.weight": 1 / (logits * head),
        }
        self.config = _DEFAULTS | {k: v for k, v in content.items() if k not in _MULTIPLIERS}
        if "rope_theta" in hf.section("rope_parameters"):
            del self.config["rope_theta"]
        self.config |= {
            "model_type": "mixtral",
            "architectures": ["MixtralForCausalLM"],
            "num_key_value_heads": hf.integer("num_key_value_heads", heads),
            "rms_norm_eps": hf.number("rms_norm_eps", _DEFAULTS["rms_norm_eps"]) / residual**2,
        }

    def scaled(self, name: str, tensor: np.ndarray | Decoded) -> np.ndarray | Decoded:
        """Returns a tensor as Mixtral holds it, in the same dtype."""
        ends = (end for end in self._factors if f".{name}".endswith(f".{end}"))
        if (factor := self._factors.get(next(ends, ""), 1.0)) == 1:
            return tensor
        floats = tensor.floats if isinstance(tensor, Decoded) else tensor.astype(np.float32)
        with np.errstate(over="ignore"):
            result = (floats * factor).astype(tensor.dtype)
        if np.isinf(result).sum() > np.isinf(floats).sum():
            raise ValueError(
                f"{name!r} times {factor:.3g}, as Mixtral needs it, is too large for "
                f"{tensor.dtype.name}; save the model in bfloat16 first"
            )
        return result
