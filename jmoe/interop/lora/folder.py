"""Reads the files of a PEFT adapter, and finds the tensor that each pair of factors belongs to."""

import math
import os
import re
import reprlib
import warnings
from typing import Any, Literal

import numpy as np

from jmoe.interop.files.checkpoint import MOST_CONFIG_BYTES, Checkpoint
from jmoe.interop.files.json_text import read_object
from jmoe.interop.files.locations import Folder, Source, locate, missing_file_error
from jmoe.interop.files.safetensors import Shard
from jmoe.interop.lora.factors import LayerAdapter, Lora, is_matrix, peft_transposes, to_layer
from jmoe.interop.mapping.find import (
    StoredLayer,
    all_moe_layers,
    candidate_prefixes,
    owned_prefixes,
)
from jmoe.interop.mapping.slices import TensorSlice, array_shapes, make_slice
from jmoe.utils.checks import FLOAT_DTYPES, check_count, check_positive

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_ROOT = "base_model.model."  # What PEFT puts before the names of the model.

# Each wrapper that PEFT puts around a module, after the first, adds a `base_layer`.
_FACTOR = re.compile(r"(?P<module>.+?)(?P<depth>(\.base_layer)*)\.lora_(?P<factor>[AB])\.weight")
# The settings under which PEFT computes something else than `W + scale * B @ A`.
_VARIANTS = ["use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"]
_VARIANTS += ["arrow_config", "kasa_config", "monteclora_config", "layer_replication"]
# The other ways to start, such as "pissa", also change W whenever the adapter is loaded.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_REMEDY = "merge it into the model with PEFT's merge_and_unload()"


class PeftAdapter:
    """The files that PEFT's `save_pretrained` writes.

    Attributes:
      source: What error messages call the adapter.
      names: The name in the file of each tensor, by its name without `PEFT_ROOT`.
    """

    def __init__(self, location: Folder, source: str) -> None:
        config, weights = map(location.find, (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        if config is None or weights is None:
            raise missing_file_error(source, ADAPTER_WEIGHTS if config else ADAPTER_CONFIG)
        self.source, self._shard = source, Shard(weights)
        self._config = read_object(config, MOST_CONFIG_BYTES)
        self.names = {name.removeprefix(PEFT_ROOT): name for name in self._shard.names}

    def touches(self, stored: StoredLayer) -> list[str]:
        """Lists the adapter's tensors that lie in one layer."""
        prefixes = owned_prefixes(stored.tensors, stored.index)
        return [name for name in self.names if name.startswith(prefixes)]

    def of_layer(self, stored: StoredLayer) -> LayerAdapter:
        """Returns the adapter's share of one layer in NumPy, or raises if any of it has no use."""
        candidates, own = candidate_prefixes(stored.tensors, stored.index), self.touches(stored)
        if own or self._config.get("layer_replication"):
            self._check_plain_lora()
        if not own:
            return LayerAdapter({}, {})
        modules, shapes, fits = self._by_module(own), array_shapes(stored.config), []
        for prefix, naming in (pair for pair in candidates if own[0].startswith(pair[0])):
            slices = {path: make_slice(naming, path, s, prefix) for path, s in shapes.items()}
            owners = {name.rpartition(".")[0] for where in slices.values() for name in where.names}
            fits.append((sorted(modules.keys() - owners), naming, slices))
        # Of two namings with the same names, the later is that of the model in memory.
        unknown, naming, slices = min(fits[::-1], key=lambda fit: len(fit[0]))
        if unknown:
            raise self._unused(unknown[0])
        loras = []
        for module, by_depth in modules.items():
            tensors = self._tensors_of(module, slices, len(by_depth))
            for depth, (name, where) in enumerate(reversed(tensors.items())):
                a, b = (self._factor(module, by_depth, depth, factor) for factor in "AB")
                scale = self._scale(name, a.shape[0] if a.ndim else 0, where)
                loras.append(Lora(name, a, b, scale, peft_transposes(naming, where)))
        return to_layer(slices, loras, np)

    def _check_plain_lora(self) -> None:
        found = {key: self._config[key] for key in _VARIANTS if self._config.get(key)}
        if (kind := self._config.get("peft_type")) != "LORA":
            found = {"peft_type": kind}
        if (start := self._config.get("init_lora_weights")) not in _PLAIN_STARTS:
            found["init_lora_weights"] = start
        for key, value in found.items():
            raise ValueError(
                f"the adapter in {self.source} has {key}={reprlib.repr(value)}, and jmoe applies "
                f"only plain LoRA; {_REMEDY}"
            )

    def _by_module(self, names: list[str]) -> dict[str, dict[int, dict[str, str]]]:
        """Sorts the names of factors by module, by the depth of their wrapper, and into A and B."""
        modules: dict[str, dict[int, dict[str, str]]] = {}
        for name in names:
            if not (match := _FACTOR.fullmatch(name)):
                raise self._unused(name)
            by_depth = modules.setdefault(match["module"], {})
            by_depth.setdefault(match["depth"].count("."), {})[match["factor"]] = name
        return modules

    def _tensors_of(
        self, module: str, slices: dict[str, TensorSlice], count: int
    ) -> dict[str, TensorSlice]:
        """Returns the `count` tensors of a module that the adapter wraps, the innermost first."""
        tensors = {
            name: where
            for where in slices.values()
            for name in where.names
            if name.rpartition(".")[0] == module
        }
        targeted = {name: where for name, where in tensors.items() if self._targets(name)}
        if not targeted and (linear := f"{module}.weight") in tensors:
            targeted = {linear: tensors[linear]}
        if len(targeted) != count:
            raise ValueError(
                f"the adapter in {self.source} has {count} pairs of factors for {module!r}, and "
                f"its target_parameters name {list(targeted)}; mend its {ADAPTER_CONFIG}"
            )
        for path, where in slices.items():
            if is_matrix(path) and where.name in targeted and self._targets(where.name):
                self._check_version(where)
        return targeted

    def _targets(self, name: str) -> bool:
        """Returns whether `target_parameters` names a tensor. If not, it is adapted as a module."""
        targets = self._setting("target_parameters", list)
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def _check_version(self, where: TensorSlice) -> None:
        """Refuses factors that may be swapped, which their shapes do not show for a square."""
        version = str(self._config.get("peft_version"))
        if where.shape[0] > 1 and not where.transposed and version.startswith("0.18."):
            raise ValueError(
                f"the adapter in {self.source} is from PEFT {version}, which lays out the factors "
                f"of {where.name!r} in another way; with that version, {_REMEDY}"
            )

    def _factor(
        self, module: str, by_depth: dict[int, dict[str, str]], depth: int, factor: str
    ) -> np.ndarray:
        if (name := by_depth.get(depth, {}).get(factor)) is None:
            raise ValueError(
                f"the adapter in {self.source} lacks "
                f"'{module}{'.base_layer' * depth}.lora_{factor}.weight'; save it again"
            )
        tensor = self._shard.read(self.names[name])
        if tensor.dtype.name not in FLOAT_DTYPES:
            raise ValueError(
                f"{name!r} of the adapter in {self.source} has dtype {tensor.dtype.name}; "
                f"save it in one of {', '.join(FLOAT_DTYPES)}"
            )
        return tensor

    def _scale(self, name: str, num_rows: int, where: TensorSlice) -> float:
        """Returns the scale of the tensor `name`, whose A has `num_rows`."""
        key = name if self._targets(name) else name.removesuffix(".weight")
        rank = self._by_pattern("rank_pattern", key, self._config.get("r", 8))
        alpha = self._by_pattern("alpha_pattern", key, self._config.get("lora_alpha", 8))
        check_count(f"the adapter in {self.source}: r", rank)
        check_positive(f"the adapter in {self.source}: lora_alpha", alpha, or_zero=True)
        count = where.stored_shape[0] if len(where.shape) == 3 else 1
        if num_rows != count * rank:
            raise ValueError(
                f"the adapter in {self.source} has r={rank} for the {count} matrices of {name!r}, "
                f"but an A of {num_rows} rows; check that it was made for this model"
            )
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _by_pattern(self, setting: str, key: str, default: Any) -> Any:
        """Returns the value of the first regex in a setting that matches the end of `key`."""
        for pattern, value in self._setting(setting, dict).items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", key):
                    return value
            except re.error as error:
                raise ValueError(
                    f"the adapter in {self.source} has {reprlib.repr(pattern)} in its {setting}, "
                    f"which is no regex ({error}); mend its {ADAPTER_CONFIG}"
                ) from None
        return default

    def _setting(self, key: str, kind: type) -> Any:
        if not isinstance(value := self._config.get(key) or kind(), kind):
            raise ValueError(
                f"the adapter in {self.source} has {key}={reprlib.repr(value)}; "
                f"make it a {kind.__name__}"
            )
        return value

    def _unused(self, name: str) -> ValueError:
        return ValueError(
            f"the adapter in {self.source} has {name!r} in an MoE layer, which is no LoRA factor "
            f"of one of its matrices; jmoe will not leave it out, so {_REMEDY}"
        )


def warn_of_adapter(checkpoint: Checkpoint, consequence: str) -> None:
    """Warns the caller of a public function if an adapter lies beside a checkpoint's weights."""
    if checkpoint.location.find(ADAPTER_CONFIG, is_optional=True):
        message = f"{checkpoint.source} has a PEFT adapter beside its weights, {consequence}"
        warnings.warn(message, stacklevel=3)


def find_adapter(
    checkpoint: Checkpoint, adapter: Source | Literal[False] | None = None
) -> PeftAdapter | None:
    """Opens the `adapter=` of `load_moe`. `None` stands for one that lies beside the weights."""
    if adapter is False:
        return None
    if adapter is None:
        if checkpoint.location.find(ADAPTER_CONFIG, is_optional=True) is None:
            return None
        found = PeftAdapter(checkpoint.location, checkpoint.source)
    elif isinstance(adapter, str | os.PathLike):
        found = PeftAdapter(locate(adapter, None, ADAPTER_CONFIG), os.fspath(adapter))
    else:
        raise TypeError(f"adapter={adapter!r} must be a folder, a model id, None or False")
    layers = all_moe_layers(checkpoint)
    prefixes = owned_prefixes(checkpoint, *layers)
    outside = [name for name in found.names if not name.startswith(prefixes)]
    if stray := [name for name in outside if ".experts." in name]:
        raise ValueError(
            f"the adapter in {found.source} has {stray[0]!r}, which lies in no MoE layer of "
            f"{checkpoint.source}; check that it was made for this model"
        )
    if adapter is not None and len(outside) == len(found.names):
        warnings.warn(
            f"the adapter in {found.source} holds nothing for the MoE layers of "
            f"{checkpoint.source}, so they load unchanged",
            stacklevel=3,
        )
    return found
