"""From layers back to a checkpoint."""

from collections.abc import Mapping

import numpy as np

from jmoe.interop.files.checkpoint import Checkpoint, Source
from jmoe.interop.files.writer import check_destination, writing
from jmoe.interop.mapping.find import Block
from jmoe.interop.mapping.write import check_layer, edited_tensors
from jmoe.nn.layer import MoE


def save_checkpoint(
    source: Source,
    out: Source,
    layers: Mapping[int, MoE],
    *,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a copy of a checkpoint in which some MoE blocks hold the weights of jmoe layers.

    The tensors keep the source's names, layout, dtype and format, so float weights are rounded to
    its dtype or quantized to its format. `out` appears whole or not at all.

    Args:
      source: A folder, or a Hugging Face model id. It is never written to.
      out: The folder to write.
      layers: The layers, by their index in the model.
      revision: For a model id, the branch, tag or commit.
      overwrite: Whether to replace a checkpoint that is already at `out`.
    """
    if not isinstance(layers, Mapping):
        raise TypeError(
            f"layers must be a dict such as {{12: layer}}, not a {type(layers).__name__}"
        )
    checkpoint = Checkpoint(source, revision)
    destination = check_destination(checkpoint, out, overwrite)
    waiting = {index: Block(checkpoint, index) for index in layers}
    for index, block in waiting.items():
        check_layer(block, layers[index])

    shards = checkpoint.shards()
    edited: dict[str, np.ndarray] = {}
    with writing(checkpoint, destination, overwrite) as output:
        for file, shard in shards.items():
            # A layer comes to the host when its first shard is due, and leaves with its last.
            for index in [i for i, block in waiting.items() if block.names & set(shard.names)]:
                edited |= edited_tensors(waiting.pop(index), layers[index])
            if edited.keys().isdisjoint(shard.names):
                output.copy_shard(file)
            else:
                output.write_shard(
                    file, {n: edited.pop(n) if n in edited else shard.read(n) for n in shard.names}
                )
