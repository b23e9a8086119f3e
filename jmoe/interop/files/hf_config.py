"""A model's config.json, read the same way whichever aliases its keys use."""

from collections.abc import Mapping
from typing import Any

from jmoe.utils.checks import check_count

# Each row holds the keys that different families use for the same value.
_ALIASES = (
    ("hidden_size", "d_model"),
    ("num_hidden_layers", "n_layers"),
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    ("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k"),
    ("layers_block_type", "layer_types"),
)


class HFConfig(dict[str, Any]):
    """The content of a Hugging Face config.json, as a dict.

    The `text_config` of a multimodal model is merged in and takes precedence. A value is found
    under every alias of its key, and indexing raises a `ValueError` for an absent or null key.

    Attributes:
      model_types: The `model_type` of the model, and then that of its text model.
    """

    def __init__(self, content: Mapping[str, Any]) -> None:
        text = content.get("text_config")
        text = text if isinstance(text, Mapping) else {}
        super().__init__(content)
        self.update({key: value for key, value in text.items() if value is not None})
        self.model_types = [part["model_type"] for part in (content, text) if "model_type" in part]
        for keys in _ALIASES:
            given = _given(text, keys) or _given(content, keys)
            values = list(given.values())
            if any(value != values[0] for value in values):
                raise ValueError(f"config.json has {given}, which must agree; keep the right one")
            if values:
                self.update(dict.fromkeys(keys, values[0]))

    def __getitem__(self, key: str) -> Any:
        if self.get(key) is None:
            raise ValueError(f"config.json has no {key!r}; add it")
        return self.get(key)

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        """Returns an integer of at least `minimum`. Without a `default`, it must be there."""
        value = default if default is not None and self.get(key) is None else self[key]
        check_count(f"config.json's {key}", value, minimum)
        return value

    def optional_list(self, key: str) -> list[Any] | None:
        """Returns a list, or `None` if the key is absent or null."""
        if not isinstance(value := self.get(key), list | tuple | None):
            raise ValueError(f"config.json's {key}={value!r} must be a list")
        return None if value is None else list(value)


def _given(content: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Returns the entries of `content` for those `keys` whose value is not null."""
    return {key: content[key] for key in keys if content.get(key) is not None}
