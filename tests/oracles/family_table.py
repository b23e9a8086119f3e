"""Makes the tables of docs/families.md from the code. Run this file to rewrite them there."""

import dataclasses
import re

from helpers import ROOT
from tiny_models import SETTINGS
from tiny_settings import H
from tiny_settings_features import WITHOUT_MODEL

from jmoe.activations import GLU, as_function
from jmoe.interop.families.model_types import PUBLISHED_NAMES, REFUSED
from jmoe.interop.family import family_of
from jmoe.interop.files.hf_config import HFConfig
from jmoe.routing import TopK

PAGE = ROOT / "docs/families.md"
_TABLE = re.compile(r"^\| `model_type` \|.*\n(?:\|.*\n)*", re.MULTILINE)
_CHOICES = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
# What a family needs beyond its sizes, as transformers has no default or refuses its own.
_NEEDED = {"dots1": {"n_shared_experts": 1}, "dbrx": {"d_model": 64}}
_NEEDED |= {"unlimited_ocr": {"num_attention_heads": 2, "num_key_value_heads": 2}}
_NEEDED |= {"gemma4_text": {"enable_moe_block": True}, "zaya": {"num_experts_per_tok": 1}}
_NEEDED |= {"muse_spark": _NEEDED["unlimited_ocr"] | {"hidden_size": H}}
_NEEDED |= {"switch_transformers": {"num_layers": 6}}
_NEEDED |= WITHOUT_MODEL

_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrt_softplus": "root of softplus"}
_METHODS = {"Hash": "by token id", "SparseMixer": "SparseMixer", "Rescaled": "normalized"}
_METHODS |= {"BiasedLogits": "sigmoid, chosen by logits", "SoftCappedSwiGLU": "soft-capped SwiGLU"}
_METHODS |= {"WithSkip": "may skip"}
_GATED = {"silu": "SwiGLU", "gelu": "GeGLU", "gelu_tanh": "GeGLU", "relu": "ReGLU"}
_UNGATED = {"relu2": "squared ReLU", "relu": "ReLU", "gelu": "GELU", "gelu_tanh": "GELU"}
_IN_OTHER_COLUMNS = {"hidden_size", "intermediate_size", "num_experts", "routing", "activation"}
_IN_OTHER_COLUMNS |= {"selection_bias", "shared_intermediate_size"}


def only_sizes(family):
    """Returns a family's config.json with the sizes of its layers, and no other settings."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 6, "vocab_size": 2**18}
    for key, value in SETTINGS.get(family, {}).items():
        if re.search(
            "intermediate_size|ffn_hidden_size|ffn_(config|dim)|d_ff|layers_block_type", key
        ):
            sizes[key] = value
        elif key.endswith("_experts") and "shared" not in key:
            sizes[key] = 64
        elif key in _CHOICES:
            sizes[key] = 2
    return sizes | _NEEDED.get(family, {})


def layer_configs(family, content):
    """Returns the `MoEConfig` of each decoder layer, or False for a layer without experts."""
    hf_config = HFConfig(content | {"model_type": family})
    flags = family_of(hf_config).sparse_layers(hf_config)
    return [flag and family_of(hf_config).config(hf_config, i) for i, flag in enumerate(flags)]


def _router(config):
    routing = getattr(config.routing, "top_k", config.routing)
    words = [_SCORES[routing.score]] if isinstance(routing, TopK) else []
    words += [_METHODS[name]] if (name := type(config.routing).__name__) != "TopK" else []
    words += ["normalized"] * (isinstance(config.routing, TopK) and routing.normalize)
    words += ["groups"] * (getattr(routing, "num_groups", 1) > 1)
    words += ["weighs the input"] * getattr(routing, "weigh_inputs", False)
    words += ["selection bias"] * config.selection_bias
    return ", ".join(words)


def _activation(config):
    function = as_function(config.activation)
    if isinstance(function, GLU):
        name = _GATED[function.function]
        return f"clamped {name}" if function.limit else name
    return _UNGATED.get(config.activation) or _METHODS[type(function).__name__]


def _other_fields(config):
    fields = (f for f in dataclasses.fields(config) if f.name not in _IN_OTHER_COLUMNS)
    return ", ".join(f"`{f.name}`" for f in fields if getattr(config, f.name) != f.default)


def _cells(family):
    """Describes a family's layers. A cell lists each kind, if its layers are of several."""
    configs = list(filter(None, layer_configs(family, only_sizes(family))))
    columns = (
        _router,
        _activation,
        lambda c: "yes" * bool(c.shared_intermediate_size),
        _other_fields,
    )
    cells = ("; ".join(filter(None, dict.fromkeys(map(each, configs)))) for each in columns)
    return tuple(cell[:1].upper() + cell[1:] for cell in cells)


def _table(heads, rows):
    lines = [
        f"| {' | '.join(row)} |".replace("|  ", "| ") for row in (["`model_type`", *heads], *rows)
    ]
    return "\n".join([lines[0], "|---" * (len(heads) + 1) + "|", *lines[1:], ""])


def tables():
    """Returns the table of built-in families, a row for each kind, and that of refused ones."""
    kinds = {}
    for family in sorted(SETTINGS | WITHOUT_MODEL, key=lambda family: family.removesuffix("_text")):
        name = family.removesuffix("_text")
        others = [f" (or `{other}`)" for other, same in PUBLISHED_NAMES.items() if same == name]
        kinds.setdefault(_cells(family), []).append(f"`{name}`{''.join(others)}")
    known = [(", ".join(names), *cells) for cells, names in sorted(kinds.items())]
    refused = [
        (f"`{name}`", f"{why[0].upper()}{why[1:]}.") for name, why in sorted(REFUSED.items())
    ]
    heads = ["Router", "Activation", "Shared expert", "Other fields of `MoEConfig`"]
    return [_table(heads, known), _table(["Why it is refused"], refused)]


def documented_tables():
    return _TABLE.findall(PAGE.read_text())


if __name__ == "__main__":
    current = iter(tables())
    PAGE.write_text(_TABLE.sub(lambda _: next(current), PAGE.read_text()))
