"""A tiny random transformers model of each family."""

import jax
import numpy as np
import pytest
import tiny_settings
from flax import nnx
from helpers import rare
from tiny_settings import COMMON, E
from torch_helpers import torch, transformers

transformers.logging.disable_progress_bar()

# Each of these modules has `SETTINGS` for some families, and the `QUICK` ones among them.
_TABLES = [tiny_settings]
SETTINGS = {family: settings for table in _TABLES for family, settings in table.SETTINGS.items()}
QUICK = {family for table in _TABLES for family in table.QUICK}


def each_family(*quick):
    """Parametrizes a test over the `quick` families, and over all of them with --exhaustive."""
    return pytest.mark.parametrize("family", [rare(f, unless=f in quick) for f in SETTINGS])


def make_model(family, **settings):
    """Returns a family's tiny model in evaluation mode, with `settings` added to its config.

    Every weight is redrawn, since transformers leaves some biases and routers at zero, where a
    wrong formula would pass.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | SETTINGS[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), E).argsort()[:, :2])
        elif "norm" not in name:
            tensor.normal_(std=0.2)
    return model.eval()


def reload(folder, **keywords):
    """Loads a folder in transformers, and checks that no tensor was missing or unexpected."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
        **keywords,
    )
    assert not any(report.values()), report
    return model


def moe_modules(model):
    """Returns the MoE module of each decoder layer that has one, by index."""
    found = [(name, module) for name, module in model.named_modules() if hasattr(module, "experts")]
    return {int(name.split(".")[-2]): module for name, module in found}


def state_of(layer):
    """Returns a layer's arrays as bytes, by path."""
    state = nnx.to_flat_state(nnx.state(layer, nnx.Not(nnx.RngState)))
    return {path: np.asarray(jax.device_get(v.get_value())).tobytes() for path, v in state}
