"""What jmoe must know of a model family, and the register of families."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jmoe.config import MoEConfig
from jmoe.interop.files.hf_config import Settings
from jmoe.utils.checks import check_choice
from jmoe.weights import BIASES, MATRICES

# What may stand before a layer's prefix: a language model, a multimodal one, or a bare decoder.
ROOTS = ["model.", "backbone.", "transformer."]
ROOTS += ["model.language_model.", "language_model.model.", "language_model.", ""]

_PATHS = ["router.weight", "router.bias", "router.selection_bias", "router.table", "shared_gate"]
_PATHS += [f"{part}.{name}" for part in ("experts", "shared") for name in MATRICES + BIASES]


@dataclasses.dataclass(frozen=True)
class Naming:
    """One way in which a family's block is stored.

    Attributes:
      block: The name of the block within a decoder layer, such as `"mlp"`.
      tensors: From a path in the layer's state, such as `"experts.up"`, to a tensor's name within
        the block. A name with `{expert}` holds one expert, and any other holds all. If gate and up
        have one name, that tensor holds the gate's rows and then those of up. `"router.table"` is
        the table of hash routing. Entries that a layer's config does not call for are ignored.
      transposed: The paths of the matrices that are stored `[in, out]`.
      interleaved: Whether a tensor that holds gate and up alternates between their rows.
    """

    block: str
    tensors: Mapping[str, str]
    _: dataclasses.KW_ONLY
    transposed: tuple[str, ...] = ()
    interleaved: bool = False

    def __post_init__(self) -> None:
        for path in (*self.tensors, *self.transposed):
            check_choice("path", path, _PATHS)
        for path in ("router.weight", "experts.up", "experts.down"):
            if path not in self.tensors:
                raise ValueError(f"tensors has no name for {path!r}, which every block has; add it")


def _all_layers(settings: Settings) -> list[bool]:
    return [True] * settings.count("num_hidden_layers")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How to read the MoE blocks of one `model_type`.

    Its functions are given config.json as a dict, with `text_config` merged in, in which the
    aliases of a key, such as `num_experts` and `n_routed_experts`, all work.

    Attributes:
      config: From that dict and a layer's index to what the layer's block computes.
      namings: The ways in which the block is stored. The first is that of published checkpoints,
        and is the one that an export writes. One must be that of the module in transformers.
      sparse_layers: From that dict to whether each decoder layer has an MoE block. By default,
        all `num_hidden_layers` have.
      layer_prefix: What the names of a decoder layer start with, after a root such as `"model."`.
      mtp_prefix: The same for multi-token prediction layers, if the family has any. They follow
        the decoder layers in `{layer}`, and count from 0 in `{mtp}`.
      returns_pair: Whether the block in transformers returns its output as the first of two values.
    """

    config: Callable[[Any, int], MoEConfig]
    namings: Sequence[Naming]
    sparse_layers: Callable[[Any], Sequence[bool]] = _all_layers
    layer_prefix: str = "layers.{layer}."
    mtp_prefix: str | None = None
    returns_pair: bool = False

    def __post_init__(self) -> None:
        namings: object = self.namings
        if not (isinstance(namings, Sequence) and {type(n) for n in namings} == {Naming}):
            raise TypeError(f"namings={namings!r} must be a list of one Naming or more")


FAMILIES: dict[str, Family] = {}


def register_family(model_type: str, family: Family | str, *, overwrite: bool = False) -> None:
    """Teaches all of `jmoe.interop` a further kind of model.

    Args:
      model_type: The `model_type` in its config.json.
      family: Its description, or the `model_type` of a known family with the same blocks.
      overwrite: Whether to replace a family that is already known.
    """
    if model_type in FAMILIES and not overwrite:
        raise ValueError(f"model_type {model_type!r} is known; pass overwrite=True to replace it")
    if not isinstance(family, Family):
        check_choice("family", family, FAMILIES)
        family = FAMILIES[family]
    FAMILIES[model_type] = family


def model_type_of(settings: Settings) -> str:
    """The known `model_type` of a config or, failing that, of its text model."""
    for name in map(str, settings.model_types):
        for spelling in (name, name.removesuffix("_text")):
            if spelling in FAMILIES:
                return spelling
    raise ValueError(
        f"unknown model_type {settings['model_type']!r} in config.json; describe it with "
        f"jmoe.interop.register_family, or use one of {', '.join(map(repr, sorted(FAMILIES)))}"
    )


def family_of(settings: Settings) -> Family:
    """The family that a config belongs to."""
    return FAMILIES[model_type_of(settings)]
