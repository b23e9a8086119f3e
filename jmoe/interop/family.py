"""Describes a family of models to jmoe, and keeps the registry of families."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping, Sequence

from jmoe.config import EXTRA_PATHS, MoEConfig
from jmoe.interop.families.model_types import FIRST_RELEASE, PUBLISHED_NAMES, REFUSED
from jmoe.interop.files.hf_config import HFConfig
from jmoe.utils.checks import check_choice
from jmoe.weights import BIASES, MATRICES

# A tensor's full name is a root, the family's layer prefix, `Naming.block` and one of
# `Naming.tensors`, as in "model." + "layers.3." + "mlp." + "gate.weight". The root depends on
# whether a language model, a multimodal model or a bare decoder was saved.
ROOTS = ["model.", "backbone.", "transformer."]
ROOTS += ["model.language_model.", "language_model.model.", "language_model."]
ROOTS += ["model.decoder.", "model.llm.", "thinker.model.", "thinker.model.language_model.", ""]

_PATHS = ["router.weight", "router.bias", "router.selection_bias", "router.table", "shared_gate"]
_PATHS += [f"{part}.{name}" for part in ("experts", "shared") for name in MATRICES + BIASES]
_PATHS += EXTRA_PATHS


@dataclasses.dataclass(frozen=True)
class Naming:
    """The names and the layout of an MoE layer's tensors in a checkpoint.

    Attributes:
      block: The name of the MoE module within a decoder layer, such as `"mlp"`. It is `""` if the
        tensors lie in several of the decoder layer's modules. `tensors` then names those too, and
        every other module is left alone.
      tensors: Maps a path in the layer's state, such as `"experts.up"`, to a tensor's name within
        that module. A name that contains `{expert}` stands for one tensor for each expert. Any
        other name is one tensor that holds all experts. If gate and up have the same name, that
        tensor holds the rows of gate and then those of up. The path `"router.table"` is the table
        of hash routing. Entries that a layer's config does not call for are ignored.
      transposed: The paths of the matrices that are stored as `[in, out]`. The others are
        `[out, in]`, as in `torch.nn.Linear`.
      interleaved: Whether a tensor that holds both gate and up alternates between their rows.

    Example:
      This is how Qwen3-MoE is held in memory, with gate and up in one tensor `[E, 2 * I, H]`.

      >>> naming = jmoe.interop.Naming(
      ...     "mlp",
      ...     {
      ...         "router.weight": "gate.weight",
      ...         "experts.gate": "experts.gate_up_proj",
      ...         "experts.up": "experts.gate_up_proj",
      ...         "experts.down": "experts.down_proj",
      ...     },
      ... )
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
                raise ValueError(f"tensors has no name for {path!r}, which every layer has; add it")


def block_prefix(naming: Naming) -> str:
    """Returns what stands between a decoder layer's prefix and the names in `naming.tensors`."""
    return f"{naming.block}." if naming.block else ""


def own_prefixes(prefix: str, naming: Naming) -> set[str]:
    """Returns what the names of an MoE layer's tensors start with, and no other names do.

    `prefix` ends with the naming's `block_prefix`.
    """
    if naming.block:
        return {prefix}
    return {prefix + "".join(name.partition(".")[:2]) for name in naming.tensors.values()}


def _all_layers(hf_config: HFConfig) -> list[bool]:  # A pickled `Family` names this function.
    return [True] * hf_config.integer("num_hidden_layers")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A description of the MoE layers of one `model_type`, for `register_family`.

    `config` and `sparse_layers` receive the model's config.json as a dict. Its `text_config` is
    merged in, and the common aliases of a key, such as `num_experts` and `n_routed_experts`, all
    give the same value.

    Attributes:
      config: A function from that dict and a layer's index to the layer's `MoEConfig`.
      namings: The ways in which the layer's tensors may be stored. The first must be the naming of
        published checkpoints, and is the one that an export writes. To work with a model in memory,
        one of them must be the naming of the module in transformers. Among namings with the same
        names, the tensors' shapes decide.
      sparse_layers: A function from that dict to one flag for each decoder layer, which says
        whether the layer has experts. By default, all `num_hidden_layers` have.
      root: What the names of a published language model's decoder start with. `moe_tensors` writes
        it, and reading accepts any of the usual roots.
      layer_prefix: What the names in a decoder layer start with, after a root such as `"model."`.
      mtp_prefix: The same for multi-token prediction layers, if the family has any. In it,
        `{layer}` continues the numbering of the decoder layers, and `{mtp}` counts from 0.
      returns_pair: Whether the MoE module in transformers returns a pair whose first item is the
        output. Only `patch_model` needs to know.

    Example:
      >>> def config(hf_config, layer):
      ...     return jmoe.MoEConfig(
      ...         hidden_size=hf_config["hidden_size"],
      ...         intermediate_size=hf_config["expert_width"],
      ...         num_experts=hf_config["num_experts"],
      ...         routing=jmoe.routing.TopK(hf_config["num_experts_per_tok"]),
      ...     )
      >>> names = {f"experts.{m}": f"experts.{{expert}}.{m}.weight" for m in ("gate", "up", "down")}
      >>> naming = jmoe.interop.Naming("moe", {"router.weight": "router.weight", **names})
      >>> family = jmoe.interop.Family(config=config, namings=[naming])
    """

    config: Callable[[HFConfig, int], MoEConfig]
    namings: Sequence[Naming]
    sparse_layers: Callable[[HFConfig], Sequence[bool]] = _all_layers
    layer_prefix: str = "layers.{layer}."
    mtp_prefix: str | None = None
    returns_pair: bool = False
    root: str = "model."

    def __post_init__(self) -> None:
        namings: object = self.namings
        if not (isinstance(namings, Sequence) and {type(n) for n in namings} == {Naming}):
            raise TypeError(f"namings={namings!r} must be a list of one Naming or more")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoStacks(Family):
    """A family with a second series of MoE layers, such as a decoder's after an encoder's.

    `sparse_layers` lists both, so the second series continues the numbering of the first.

    Attributes:
      num_first: A function from config.json to the number of layers in the first series.
      second_prefix, second_namings: `layer_prefix` and `namings` for the second series, in whose
        prefix `{layer}` counts from 0 again.
    """

    num_first: Callable[[HFConfig], int]
    second_prefix: str
    second_namings: Sequence[Naming]


def layer_place(hf_config: HFConfig, index: int) -> tuple[str, Sequence[Naming]]:
    """Returns the prefix of the layer that has MoE layer `index`, less a root, and its namings."""
    family = family_of(hf_config)
    if isinstance(family, TwoStacks) and (second := index - family.num_first(hf_config)) >= 0:
        return family.second_prefix.format(layer=second), family.second_namings
    mtp = index - len(family.sparse_layers(hf_config))
    pattern = family.mtp_prefix if mtp >= 0 and family.mtp_prefix else family.layer_prefix
    return pattern.format(layer=index, mtp=mtp), family.namings


# By `model_type`. Importing `jmoe.interop` adds the built-in families.
FAMILIES: dict[str, Family] = {}
_REPLACEABLE: dict[str, Family] = {}


def add_builtin_families(families: Mapping[str, Family]) -> None:
    """Registers jmoe's own families. Those that the first release lacked give way to a user's."""
    FAMILIES.update(families)
    _REPLACEABLE.update({name: families[name] for name in families.keys() - FIRST_RELEASE})


def register_family(model_type: str, family: Family | str, *, overwrite: bool = False) -> None:
    """Makes every function of `jmoe.interop` accept another kind of model, in this process.

    Args:
      model_type: The `model_type` in the model's config.json.
      family: A `Family`, or the `model_type` of a known family that has the same MoE layers.
      overwrite: Whether to replace a family that is already registered under `model_type`. One
        that was built in after jmoe 0.1 is replaced without it.

    Example:
      >>> jmoe.interop.register_family("my_tuned_qwen", "qwen3_moe")
    """
    if FAMILIES.get(model_type) is not _REPLACEABLE.get(model_type) and not overwrite:
        raise ValueError(f"model_type {model_type!r} is known; pass overwrite=True to replace it")
    if not isinstance(family, Family):
        check_choice("family", family, FAMILIES)
        family = FAMILIES[family]
    FAMILIES[model_type] = family


def model_type_of(hf_config: HFConfig) -> str:
    """Returns the registered `model_type` of a model or, failing that, of its text model."""
    given = map(str, hf_config.model_types)
    names = [each for name in given for each in (name, name.removesuffix("_text"))]
    for name in (*names, *map(PUBLISHED_NAMES.get, names)):
        if name in FAMILIES:
            return name
    for name in names:
        if name in REFUSED:
            raise ValueError(
                f"jmoe.MoE cannot compute the layers of model_type {name!r}, because "
                f"{REFUSED[name]}; read its weights with jmoe.interop.load_tensors"
            )
    shown = reprlib.repr(hf_config["model_type"])
    raise ValueError(
        f"unknown model_type {shown} in config.json; describe it with "
        f"jmoe.interop.register_family, or use one of {', '.join(map(repr, sorted(FAMILIES)))}"
    )


def family_of(hf_config: HFConfig) -> Family:
    """Returns the family that a model belongs to."""
    return FAMILIES[model_type_of(hf_config)]
