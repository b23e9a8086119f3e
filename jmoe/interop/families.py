"""Model families as data: how a config reads, and what the tensors are called."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jmoe.checks import check_choice, check_count
from jmoe.config import MoEConfig
from jmoe.routing import TopK

_REQUIRED: Any = object()
_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
}


class Settings:
    """A config.json, whose keys have aliases."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content

    def get(self, *keys: str, default: Any = _REQUIRED) -> Any:
        """The value of the first key that is set."""
        for key in keys:
            if self._content.get(key) is not None:
                return self._content[key]
        if default is _REQUIRED:
            raise ValueError(f"config.json has no {' or '.join(map(repr, keys))}; add it")
        return default

    def count(self, *keys: str, default: Any = _REQUIRED) -> int:
        """The same, for a positive integer."""
        value = self.get(*keys, default=default)
        check_count(f"config.json's {keys[0]}", value)
        return value


@dataclasses.dataclass(frozen=True)
class Naming:
    """One way in which a family's block is stored.

    Attributes:
      block: The prefix of all its tensors, with `{layer}`.
      router: The router's weight `[E, H]`.
      gate, up, down: `[out, in]` with `{expert}` in the name, else `[E, out, in]`. If gate and up
        have one name, that tensor holds the gate's rows and then those of up.
    """

    block: str
    router: str
    gate: str
    up: str
    down: str


@dataclasses.dataclass(frozen=True)
class Family:
    """A `model_type` of transformers."""

    config: Callable[[Settings], MoEConfig]
    namings: tuple[Naming, ...]
    is_moe_layer: Callable[[Settings, int], bool] = lambda settings, layer: True


def _softmax_block(settings: Settings, width_key: str, **routing: Any) -> MoEConfig:
    activation = settings.get("hidden_act", default="silu")
    check_choice("hidden_act", activation, _ACTIVATIONS)
    return MoEConfig(
        hidden_size=settings.count("hidden_size"),
        intermediate_size=settings.count(width_key),
        num_experts=settings.count("num_local_experts", "num_experts"),
        routing=TopK(settings.count("num_experts_per_tok"), **routing),
        activation=_ACTIVATIONS[activation],
    )


def _qwen_is_moe_layer(settings: Settings, layer: int) -> bool:
    step = settings.count("decoder_sparse_step", default=1)
    return layer not in settings.get("mlp_only_layers", default=()) and (layer + 1) % step == 0


def _per_expert(block: str, gate: str, up: str, down: str) -> Naming:
    names = (f"experts.{{expert}}.{name}.weight" for name in (gate, up, down))
    return Naming(block, "gate.weight", *names)


_MLP, _SPARSE = "model.layers.{layer}.mlp.", "model.layers.{layer}.block_sparse_moe."
# The names that transformers uses in memory, and writes with save_original_format=False.
_FUSED = ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
_GRANITE = ("input_linear.weight", "input_linear.weight", "output_linear.weight")

FAMILIES = {
    "granitemoe": Family(
        lambda s: _softmax_block(s, "intermediate_size"),
        (
            Naming(_SPARSE, "router.layer.weight", *_GRANITE),
            Naming(_SPARSE, "router.weight", *_FUSED),
        ),
    ),
    "mixtral": Family(
        lambda s: dataclasses.replace(
            _softmax_block(s, "intermediate_size"),
            input_jitter=s.get("router_jitter_noise", default=0.0),
        ),
        (_per_expert(_SPARSE, "w1", "w3", "w2"), Naming(_MLP, "gate.weight", *_FUSED)),
    ),
    "qwen3_moe": Family(
        lambda s: _softmax_block(
            s, "moe_intermediate_size", normalize=s.get("norm_topk_prob", default=False)
        ),
        (
            _per_expert(_MLP, "gate_proj", "up_proj", "down_proj"),
            Naming(_MLP, "gate.weight", *_FUSED),
        ),
        _qwen_is_moe_layer,
    ),
}


def family_of(settings: Settings) -> Family:
    """The family that a config belongs to."""
    name = settings.get("model_type")
    check_choice("model_type", name, FAMILIES)
    return FAMILIES[name]
