"""The cases that are counted and timed: whole layers with their router, by name."""

import dataclasses
import re

import jmoe
from benchmarks.common.shapes import SHAPES
from jmoe.quant.recipes import as_recipe


@dataclasses.dataclass(frozen=True)
class Case:
    """One layer at one batch size. Its name is like `qwen3-train-8192-fp8_block`.

    Attributes:
      shape: A key of `SHAPES`.
      phase: `"train"` is both passes, with bfloat16 master weights and no balance loss. `"forward"`
        and `"decode"` are the forward pass after `layer.quantize()`.
      num_tokens: The batch size.
      recipe: The name of a recipe, or `None` for bfloat16, which the case's name spells `bf16`.
    """

    shape: str
    phase: str
    num_tokens: int
    recipe: str | None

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
        return SHAPES[self.shape]

    @property
    def is_training(self) -> bool:
        return self.phase == "train"


def usual_cases(shape: str) -> list[Case]:
    """Returns the eight cases of a shape that the docs report."""
    batches = ("decode", 1), ("decode", 64), ("forward", 8192), ("train", 8192)
    return [Case(shape, *batch, recipe) for batch in batches for recipe in (None, "fp8_block")]
