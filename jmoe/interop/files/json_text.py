"""Parses JSON that came from someone else, within limits on time and memory."""

import json
from pathlib import Path
from typing import Any

MB = 1_000_000
# Parsing costs by the value, and not by the byte. A shard's header has about 8 for each tensor.
_MOST_VALUES = 2_000_000
_DEEPEST = 64


def parse_object(data: bytes) -> dict[str, Any]:
    """Returns the JSON object in `data`, or raises a `ValueError` that starts with "is"."""
    if sum(map(data.count, b",[{")) > _MOST_VALUES:
        raise ValueError(f"is over the limit of {_MOST_VALUES:,} JSON values")
    too_deep = ValueError(f"is nested past the limit of {_DEEPEST} levels")
    try:
        content = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ValueError("is no JSON object")
    level: list[Any] = [content]
    for _ in range(_DEEPEST):
        children = (each.values() if type(each) is dict else each for each in level)
        level = [child for group in children for child in group if type(child) in (dict, list)]
    if level:
        raise too_deep
    return content


def read_object(path: Path, most_bytes: int) -> dict[str, Any]:
    """Returns the JSON object in a file of at most `most_bytes`."""
    if (size := path.stat().st_size) > most_bytes:
        raise ValueError(
            f"{path} has {size:,} bytes, over the limit of {most_bytes // MB} MB; "
            "download or save it again"
        )
    data = path.read_bytes()
    if data.startswith(b"version "):
        raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
    try:
        return parse_object(data)
    except ValueError as error:
        raise ValueError(f"{path} {error}; download or save it again") from None
