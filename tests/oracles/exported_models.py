"""Tiny models whose sizes suit every format, and the floats that their exports stand for."""

import functools
import re
import tempfile
from pathlib import Path

from tiny_models import SETTINGS, make_model
from torch_helpers import torch

from jmoe import interop
from jmoe.interop.export.source import FloatSource, as_floats, without_quantization
from jmoe.interop.family import family_of
from jmoe.interop.files.checkpoint import Checkpoint

HIDDEN, WIDTH = 256, 128
_FOLDERS = tempfile.TemporaryDirectory()
# From a `model_type` to its key in `SETTINGS`.
TINY = {name.removesuffix("_text"): name for name in SETTINGS}
_WIDTHS = re.compile(r".*(intermediate_size|ffn_hidden_size|expert_hidden_size|latent_size).*")
# The tiny model's heads do not suit the larger hidden size of these.
_HEADS = {
    "glm4v_moe": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [8, 12, 12]}},
    "mimo_v2_flash": {"num_attention_heads": 4, "num_key_value_heads": 2},
}


def large_enough(family, **settings):
    """Returns a family's tiny model, with whole blocks of 128 x 128 in every expert."""
    sizes = {key: WIDTH for key in SETTINGS[TINY[family]] if _WIDTHS.fullmatch(key)}
    return make_model(
        TINY[family], **sizes | {"hidden_size": HIDDEN} | _HEADS.get(family, {}) | settings
    )


@functools.cache
def published(family, dtype=torch.float32):
    """Returns a folder that holds a family's model, and lasts until the process ends."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    large_enough(family).to(dtype).save_pretrained(folder)
    return folder


def export_and_twin(source, folder, format, target, **keywords):
    """Writes an export and its twin: a float checkpoint of the values that jmoe reads from it."""
    export, twin = folder / "export", folder / "twin"
    interop.quantize_checkpoint(
        source, export, format=format, target=target, progress=False, **keywords
    )
    checkpoint = Checkpoint(export)
    if checkpoint.hf_config.get("dtype") == "bfloat16":
        interop.quantize_checkpoint(export, twin, format="bfloat16", progress=False)
        return export, twin
    floats = FloatSource(checkpoint, family_of(checkpoint.hf_config).namings[0])
    pairs = [pair for file in checkpoint.shards() for pair in floats.read_shard(file, int)]
    tensors = {name: as_floats(tensor) for name, tensor in pairs}
    interop.write_checkpoint(twin, without_quantization(checkpoint.raw_config), tensors)
    return export, twin
