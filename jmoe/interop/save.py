"""Saves MoE layers into a copy of the checkpoint that they came from."""

from collections.abc import Mapping

import numpy as np

from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.files.locations import Source
from jmoe.interop.files.writer import check_destination, write_atomically
from jmoe.interop.lora.attach import under_source_adapter
from jmoe.interop.mapping.find import StoredLayer
from jmoe.interop.mapping.write import changed_tensors, check_layer, check_siblings
from jmoe.nn.layer import MoE


def save_checkpoint(
    source: Source,
    out: Source,
    layers: Mapping[int, MoE],
    *,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a copy of a checkpoint in which some MoE layers have new weights.

    The tensors keep the source's names, layout, dtype and format, so float weights are rounded to
    the source's dtype or quantized to its format. Stored codes and scales stay wherever the floats
    still fit them. `out` appears whole or not at all.

    Args:
      source: The checkpoint to copy: a folder, or a Hugging Face model id. It is never written to.
      out: The folder to write.
      layers: The layers to save, by their index in the model. Each must have the config that
        `load_moe` gives for that index, apart from `capacity_factor` and `input_jitter`. A LoRA
        adapter is refused, unless it is the one beside the source's weights, which is copied.
      revision: For a model id, the branch, tag or commit.
      overwrite: Whether to replace a checkpoint that is already at `out`. The folder's other
        files stay.

    Example:
      >>> from transformers import MixtralConfig, MixtralForCausalLM
      >>> config = MixtralConfig(hidden_size=64, intermediate_size=32, num_hidden_layers=2)
      >>> MixtralForCausalLM(config).save_pretrained("tiny-mixtral")
      >>> layer = jmoe.interop.load_moe("tiny-mixtral", layer=1)
      >>> layer.experts.down[...] *= 0.5
      >>> jmoe.interop.save_checkpoint("tiny-mixtral", "tuned", layers={1: layer})
      >>> model = MixtralForCausalLM.from_pretrained("tuned")
    """
    if not isinstance(layers, Mapping):
        raise TypeError(
            f"layers must be a dict such as {{12: layer}}, not a {type(layers).__name__}"
        )
    checkpoint = Checkpoint(source, revision)
    destination = check_destination(checkpoint, out, overwrite)
    pending = {index: StoredLayer(checkpoint, index) for index in layers}
    for index, stored in pending.items():
        check_layer(stored, layers[index])
    for stored in pending.values():
        check_siblings(stored, layers)
    layers = under_source_adapter(checkpoint, pending, layers)

    shards = checkpoint.shards()
    changed: dict[str, np.ndarray] = {}
    with write_atomically(checkpoint, destination, overwrite) as writer:
        for file, shard in shards.items():
            # To bound host memory, a layer is fetched from its devices only when the first shard
            # that holds part of it is written, and each tensor is dropped once it is written.
            for index in [i for i, stored in pending.items() if stored.names & set(shard.names)]:
                changed |= changed_tensors(pending.pop(index), layers[index], changed)
            if changed.keys().isdisjoint(shard.names):
                writer.copy_shard(file)
            else:
                writer.write_shard(
                    file,
                    {n: changed.pop(n) if n in changed else shard.read(n) for n in shard.names},
                )
