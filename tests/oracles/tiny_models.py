"""A tiny random transformers model of each family."""

import re

import jax
import numpy as np
import pytest
import tiny_blocks
import tiny_settings
import tiny_settings_features
from flax import nnx
from helpers import rare
from tiny_settings import COMMON, TOWER, E
from torch_helpers import torch, transformers

transformers.logging.disable_progress_bar()

# Each of these modules has `SETTINGS` for some families, and the `QUICK` ones among them.
_TABLES = [tiny_settings, tiny_settings_features]
SETTINGS = {family: settings for table in _TABLES for family, settings in table.SETTINGS.items()}
QUICK = {family for table in _TABLES for family in table.QUICK}


def each_family(*quick, but=()):
    """Parametrizes a test over the `quick` families, and over all of them with --exhaustive."""
    families = [rare(f, unless=f in quick) for f in SETTINGS if f not in but]
    return pytest.mark.parametrize("family", families)


def config_of(family, text, within=None):
    """Returns a config whose text model has the keys `text`. `within` names a model around it."""
    outer = transformers.CONFIG_MAPPING[within or family.replace("nllb_", "nllb-")]
    if "attn_config" in outer.sub_configs or not outer.sub_configs:  # DBRX's parts are no towers.
        return outer(**text)
    return outer(**_tiny_parts(outer(), text | ({"model_type": family} if within else {})))


def _tiny_parts(config, text):
    """Returns tiny sizes for a multimodal config and for all configs within it."""
    parts = {key: value for key, value in TOWER.items() if key in vars(config)}
    if "Talker" in type(config).__name__:  # Qwen3-Omni's talker has no default for this key.
        parts["spatial_merge_size"] = 2
    for name in config.sub_configs:
        if (part := getattr(config, name)) is not None:
            parts[name] = dict(text) if name == "text_config" else _tiny_parts(part, text)
    return parts


def _auto_class(config):
    """Returns the class of transformers that builds the whole model for a config."""
    heads = ["CausalLM", "ImageTextToText", "Seq2SeqLM", "TokenClassification"]
    if config.get_text_config() is not config:
        heads = ["ImageTextToText", "TextToWaveform", *heads]
    classes = (getattr(transformers, f"AutoModelFor{head}") for head in heads)
    return next((c for c in classes if type(config) in c._model_mapping), transformers.AutoModel)


def make_model(family, *, within=None, **settings):
    """Returns a family's tiny model in evaluation mode, with `settings` added to its config.

    Every weight is redrawn, since transformers leaves some biases and routers at zero, where a
    wrong formula would pass.
    """
    torch.manual_seed(0)
    config = config_of(family, COMMON | SETTINGS[family] | settings, within)
    model = _auto_class(config).from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), E).argsort()[:, :2])
        elif "norm" not in name and tensor.is_floating_point():
            tensor.normal_(std=0.2)
    for module in moe_modules(model).values():
        for name, tensor in module.state_dict().items():
            if "norm" in name:
                tensor += 0.2 * torch.randn(tensor.shape)
    return tiny_blocks.mended(model).eval()


def reload(folder, dtype=torch.float32, **keywords):
    """Loads a folder in transformers, and checks that no tensor was missing or unexpected."""
    model, report = _auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder,
        dtype=dtype,
        experts_implementation="eager",
        output_loading_info=True,
        **keywords,
    )
    assert not any(report.values()), report
    return tiny_blocks.mended(model)


def _is_block(module):
    children = dict(module.named_children()).keys()
    return "experts" in children or {"router", "output_linear"} <= children


def moe_modules(model):
    """Returns the MoE module of each decoder layer that has one, by index."""
    found = [(name, module) for name, module in model.named_modules() if _is_block(module)]
    found = [
        (name, module) for name, module in found if not re.search("vision|talker|attention", name)
    ]
    return tiny_blocks.by_index(model, found)


def state_of(layer):
    """Returns a layer's arrays as bytes, by path."""
    state = nnx.to_flat_state(nnx.state(layer, nnx.Not(nnx.RngState)))
    return {path: np.asarray(jax.device_get(v.get_value())).tobytes() for path, v in state}
