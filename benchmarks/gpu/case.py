"""The cases that are counted and timed: whole layers with their router, by name."""

import dataclasses
import re
from collections.abc import Iterable

import jmoe
from benchmarks.common.shapes import SHAPES
from jmoe.quant.recipes import as_recipe

CASES_HELP = (
    "cases such as qwen3-train-8192-fp8_block, or shapes, which stand for eight cases each: "
    f"{', '.join(SHAPES)}; default: qwen3"
)


@dataclasses.dataclass(frozen=True)
class Case:
    """One layer at one batch size. Its name is like `qwen3-train-8192-fp8_block`.

    Attributes:
      shape: A key of `SHAPES`.
      phase: `"train"` is both passes, with bfloat16 master weights and no balance loss. `"forward"`
        and `"decode"` are the forward pass after `layer.quantize()`.
      num_tokens: The batch size.
      recipe: The name of a recipe, or `None` for bfloat16, which the case's name spells `bf16`.
      resized: A config to use in place of the shape's.
    """

    shape: str
    phase: str
    num_tokens: int
    recipe: str | None
    resized: jmoe.MoEConfig | None = None

    @classmethod
    def parse(cls, name: str) -> "Case":
        """Returns the case with this name, or raises `ValueError`."""
        pattern = rf"({'|'.join(SHAPES)})-(decode|forward|train)-([1-9]\d*)-(\w+)"
        if not (found := re.fullmatch(pattern, name)):
            raise ValueError(
                f"{name!r} is not a case; write shape-phase-tokens-recipe, as in "
                f"qwen3-train-8192-bf16, with one of the shapes {', '.join(SHAPES)} and one of the "
                "phases decode, forward, train"
            )
        recipe = None if found[4] == "bf16" else found[4]
        as_recipe(recipe)
        return cls(found[1], found[2], int(found[3]), recipe)

    def __str__(self) -> str:
        return f"{self.shape}-{self.phase}-{self.num_tokens}-{self.recipe or 'bf16'}"

    @property
    def config(self) -> jmoe.MoEConfig:
        return self.resized or SHAPES[self.shape]

    @property
    def is_training(self) -> bool:
        return self.phase == "train"

    @property
    def expert_bytes(self) -> int:
        """The bytes of one expert's matrices in bfloat16."""
        return 6 * self.config.hidden_size * self.config.intermediate_size

    @property
    def flops(self) -> int:
        """The FLOPs of the expert GEMMs without padding. The backward pass has twice as many."""
        config, passes = self.config, 3 if self.is_training else 1
        each_row = 6 * config.hidden_size * config.intermediate_size
        return passes * self.num_tokens * config.routing.k * each_row

    def num_layers(self, dry_run: bool) -> int:
        """Returns how many layers one timed call runs, each with weights of its own.

        Decoding with a single layer would measure Python and the L2 cache.
        """
        fitting = int(24e9 // (self.config.num_experts * self.expert_bytes))
        return min(2 if dry_run else 8, max(fitting, 1)) if self.phase == "decode" else 1


def parse_cases(names: Iterable[str]) -> list[Case]:
    """Returns the cases with these names, in which a shape's name stands for its usual cases."""
    groups = (usual_cases(name) if name in SHAPES else [Case.parse(name)] for name in names)
    return list(dict.fromkeys(case for group in groups for case in group))


def usual_cases(shape: str) -> list[Case]:
    """Returns the eight cases of a shape that the docs report."""
    batches = ("decode", 1), ("decode", 64), ("forward", 8192), ("train", 8192)
    return [Case(shape, *batch, recipe) for batch in batches for recipe in (None, "fp8_block")]
