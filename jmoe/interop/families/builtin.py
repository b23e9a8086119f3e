"""The table of built-in families, joined from those of each kind.

To add a family, give it an entry in its kind's `FAMILIES`, and a tiny model in
`tests/oracles/tiny_settings.py`, which the tests compare with transformers.
"""

from jmoe.interop.families import (
    after_deepseek,
    like_deepseek,
    like_mixtral,
    like_qwen,
    own_shared,
    shared_expert,
    two_stacks,
    with_norms,
)
from jmoe.interop.family import Family

BUILTIN_FAMILIES: dict[str, Family] = {
    **like_mixtral.FAMILIES,
    **like_qwen.FAMILIES,
    **like_deepseek.FAMILIES,
    **after_deepseek.FAMILIES,
    **shared_expert.FAMILIES,
    **own_shared.FAMILIES,
    **with_norms.FAMILIES,
    **two_stacks.FAMILIES,
}
