"""A model's config.json, read the same way whichever aliases its keys use."""

import copy
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

MOST_LAYERS, MOST_EXPERTS, _LARGEST_SIZE = 1024, 65_536, 2**24
_MAXIMA = {
    "num_hidden_layers": MOST_LAYERS,
    "num_layers": MOST_LAYERS,
    "num_hash_layers": MOST_LAYERS,
    "num_experts": MOST_EXPERTS,
    "zero_expert_num": MOST_EXPERTS,
}
_FLOAT32 = np.finfo(np.float32)

# Each row holds the keys that different families use for the same value.
_ALIASES = (
    ("hidden_size", "d_model"),
    ("num_hidden_layers", "n_layers"),
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    ("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k"),
    ("layers_block_type", "layer_types"),
)
# Where multimodal models keep the config of their text model.
_TEXT_CONFIGS = (("text_config",), ("language_config",), ("thinker_config", "text_config"))


class HFConfig(dict[str, Any]):
    """The content of a Hugging Face config.json, as a dict.

    The `text_config` of a multimodal model is merged in and takes precedence. A value is found
    under every alias of its key, and indexing raises a `ValueError` for an absent or null key.

    Attributes:
      model_types: The `model_type` of the model, and then that of its text model.
    """

    _spellings: Mapping[str, str] = {}  # From each alias to the key that the file has.

    def __init__(self, content: Mapping[str, Any]) -> None:
        text = _text_config(content)
        super().__init__(content)
        self.update({key: value for key, value in text.items() if value is not None})
        self.model_types = [part["model_type"] for part in (content, text) if "model_type" in part]
        self._spellings = {}
        for keys in _ALIASES:
            self._join(keys, _given(text, keys) or _given(content, keys))

    def with_aliases(self, *aliases: tuple[str, ...]) -> "HFConfig":
        """Returns a copy in which the keys of each tuple give one value, as in some one family."""
        joined = copy.copy(self)
        for keys in aliases:
            joined._join(keys, _given(self, keys))
        return joined

    def _join(self, keys: tuple[str, ...], given: dict[str, Any]) -> None:
        """Gives all `keys` the value of the `given` ones."""
        values = list(given.values())
        if any(value != values[0] for value in values):
            raise ValueError(
                f"config.json has {reprlib.repr(given)}, which must agree; keep the right one"
            )
        if values:
            self.update(dict.fromkeys(keys, values[0]))
            spelled = self._spellings.get(first := next(iter(given)), first)
            self._spellings = {**self._spellings, **dict.fromkeys(keys, spelled)}

    def __getitem__(self, key: str) -> Any:
        if self.get(key) is None:
            raise ValueError(f"config.json has no {key!r}; add it")
        return self.get(key)

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        """Returns an integer of at least `minimum`. Without a `default`, it must be there."""
        value = default if default is not None and self.get(key) is None else self[key]
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
            raise self.error(key, f"must be an integer of at least {minimum}")
        if value > (maximum := _MAXIMA.get(key, _LARGEST_SIZE)):
            raise self.error(key, f"is over the limit of {maximum:,}; check that it is meant")
        return int(value)

    def number(self, key: str, default: float, *, or_zero: bool = False) -> float:
        """Returns a number above zero or, with `or_zero`, at least zero, that float32 can hold."""
        value = self.get(key, default)
        is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
        smallest = 0 if or_zero else float(_FLOAT32.smallest_normal)
        if not (is_number and smallest <= value <= float(_FLOAT32.max)):
            bound = "zero or more" if or_zero else "above zero"
            raise self.error(key, f"must be a number within the range of float32, {bound}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        """Returns a bool. An absent key means `default`, but a null means False."""
        if not isinstance(value := self.get(key, default), bool | None):
            raise self.error(key, "must be True or False")
        return bool(value)

    def section(self, key: str) -> dict[str, Any]:
        """Returns a nested object, which is empty if the key is absent or null."""
        if not isinstance(value := self.get(key), dict | None):
            raise self.error(key, "must be an object")
        return value or {}

    def optional_list(self, key: str) -> list[Any] | None:
        """Returns a list with an entry for each of some layers, or `None` for an absent key."""
        if not isinstance(value := self.get(key), list | tuple | None):
            raise self.error(key, "must be a list")
        if value is not None and len(value) > MOST_LAYERS:
            raise self.error(key, f"is over the limit of {MOST_LAYERS:,} layers")
        return None if value is None else list(value)

    def layer_indices(self, key: str) -> set[int] | None:
        """Returns the integers of a list, or `None` for an absent key."""
        if (indices := self.optional_list(key)) is None:
            return None
        if not all(isinstance(index, int | np.integer) for index in indices):
            raise self.error(key, "must be a list of integers")
        return set(indices)

    def error(self, key: str, problem: str) -> ValueError:
        """Returns the error for the value of `key`, which it spells as the file does."""
        spelled = self._spellings.get(key, key)
        return ValueError(f"config.json's {spelled}={reprlib.repr(self.get(key))} {problem}")


def as_hf_config(config: Mapping[str, Any]) -> HFConfig:
    """Returns the `HFConfig` of a user's `config=` argument."""
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config is a {type(config).__name__}; pass the content of config.json as a dict, "
            "such as a transformers config's to_dict()"
        )
    return HFConfig(config)


def _text_config(content: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config of a multimodal model's text model, or an empty one."""
    for path in _TEXT_CONFIGS:
        part: Any = content
        for key in path:
            part = part.get(key) if isinstance(part, Mapping) else None
        if isinstance(part, Mapping):
            return part
    return {}


def _given(content: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Returns the entries of `content` for those `keys` whose value is not null."""
    return {key: content[key] for key in keys if content.get(key) is not None}
