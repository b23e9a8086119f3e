"""`jmoe inspect`: what a checkpoint's MoE blocks compute, and how they are stored."""

import dataclasses
import itertools
import math

import jax

from jmoe.interop.export.targets import known_exports
from jmoe.interop.family import model_type_of
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.mapping.find import Block, all_moe_layers
from jmoe.quant.array import QuantizedArray


def describe(source: str, revision: str | None, layers: list[int] | None) -> None:
    """Checks each block as loading would, and prints those that are alike together."""
    checkpoint = Checkpoint(source, revision)
    model_type, found = model_type_of(checkpoint.settings), all_moe_layers(checkpoint)
    print(f"{source}: {model_type}, with MoE in layers {_ranges(found) or 'none'}", flush=True)
    if not (layers or checkpoint.is_local) and len(found) > 1:
        layers = found[:1]
        print(f"Only layer {found[0]} is downloaded and checked; name others with --layers.")
    groups: dict[str, list[int]] = {}
    blocks = [Block(checkpoint, layer) for layer in layers or found]
    for block in blocks:
        groups.setdefault(_description(block), []).append(block.layer)
    for description, members in groups.items():
        print(f"\nLayers {_ranges(members)}\n{description}")
    is_quantized = checkpoint.quantization or any(block.has_codes for block in blocks)
    exports = {} if is_quantized else known_exports(model_type)
    print("\nExports" if exports else "\nExports: none")
    for target, formats in exports.items():
        print(f"  {target:<25}{', '.join(formats)}")


def _description(block: Block) -> str:
    rows = {
        field.name: getattr(block.config, field.name)
        for field in dataclasses.fields(block.config)
        if getattr(block.config, field.name) != field.default
    }
    for path, piece in block.pieces.items():
        stored = piece.format if isinstance(piece, QuantizedArray) else piece.dtype.name
        name = block.slots[path].name.removeprefix(block.prefix)
        static = ", static input scale" if path in block.input_scales else ""
        rows[path] = f"{list(piece.shape)} {stored}{static}, from {name}"
    size = sum(math.prod(p.shape) * p.dtype.itemsize for p in jax.tree.leaves(block.pieces))
    rows["bytes in a layer"] = f"{size:,}"
    return "\n".join(f"  {name:<25}{value}" for name, value in rows.items())


def _ranges(numbers: list[int]) -> str:
    """`[0, 2, 3, 4]` as `"0, 2-4"`."""
    pairs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in pairs]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
