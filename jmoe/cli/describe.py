"""`jmoe inspect`: what a checkpoint's MoE layers compute, and how they are stored."""

import dataclasses
import itertools
import math

import jax

from jmoe.interop.export.support import known_exports
from jmoe.interop.families.passed_over import warn_of_passed_over_keys
from jmoe.interop.family import model_type_of
from jmoe.interop.files.checkpoint import Checkpoint
from jmoe.interop.mapping.find import StoredLayer, all_moe_layers
from jmoe.quant.array import QuantizedArray


def describe(source: str, revision: str | None, layers: list[int] | None) -> None:
    """Checks the MoE layers as loading would, and prints one description for each kind."""
    checkpoint = Checkpoint(source, revision)
    model_type, found = model_type_of(checkpoint.hf_config), all_moe_layers(checkpoint)
    print(f"{source}: {model_type}, with MoE in layers {_ranges(found) or 'none'}", flush=True)
    if not (layers or checkpoint.is_local) and len(found) > 1:
        layers = found[:1]
        print(f"Only layer {found[0]} is downloaded and checked; name others with --layers.")
    groups: dict[str, list[int]] = {}
    stored_layers = [StoredLayer(checkpoint, layer) for layer in layers or found]
    for stored in stored_layers:
        warn_of_passed_over_keys(source, checkpoint.hf_config, stored.config)
        stored.check_scales()
        groups.setdefault(_description(stored), []).append(stored.index)
    for description, members in groups.items():
        print(f"\nLayers {_ranges(members)}\n{description}")
    exports = known_exports(model_type)
    print("\nExports" if exports else "\nExports: none")
    for target, formats in exports.items():
        print(f"  {target:<25}{', '.join(formats)}")


def _description(stored: StoredLayer) -> str:
    """Returns a table of the config's fields that are not at their default, and of the arrays."""
    rows = {
        field.name: getattr(stored.config, field.name)
        for field in dataclasses.fields(stored.config)
        if getattr(stored.config, field.name) != field.default
    }
    for path, array in stored.arrays.items():
        storage = array.format if isinstance(array, QuantizedArray) else array.dtype.name
        name = stored.slices[path].name.removeprefix(stored.prefix)
        static = ", static input scale" if path in stored.input_scales else ""
        rows[path] = f"{list(array.shape)} {storage}{static}, from {name}"
    size = sum(math.prod(p.shape) * p.dtype.itemsize for p in jax.tree.leaves(stored.arrays))
    rows["bytes in a layer"] = f"{size:,}"
    return "\n".join(f"  {name:<25}{value}" for name, value in rows.items())


def _ranges(numbers: list[int]) -> str:
    """Formats `[0, 2, 3, 4]` as "0, 2-4"."""
    pairs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in pairs]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
