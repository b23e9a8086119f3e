"""Compiles the Blackwell kernels with NVIDIA's compiler, down to SASS. No GPU is needed.

In SASS, `tcgen05.mma` is `UTCHMMA` for 16-bit floats, `UTCQMMA` for FP8 and `UTCOMMA.4X` for NVFP4.
`UTCCP` copies block scales to tensor memory, and `.2CTA` marks the instruction of a pair.
"""

import dataclasses

import jax.numpy as jnp
import pytest
from gpu_checks import REAL_CASES, on_gpu

from benchmarks.common.shapes import SHAPES
from jmoe.backends import registry
from jmoe.pallas_kernels.tuning import EVERY_KERNEL, Choices
from jmoe.quant import FP8_BLOCK, Recipe

GATHER = "UTMALDG.2D.GATHER4"
FORWARD = {
    None: {"UTCHMMA"},
    "fp8_block": {"UTCQMMA"},
    "fp8_channel": {"UTCQMMA"},
    "fp8_tensor": {"UTCQMMA"},
    "fp8_block_ue8m0": {"UTCQMMA", "UTCCP"},
    "mxfp8": {"UTCQMMA", "UTCCP"},
    "nvfp4": {"UTCOMMA.4X", "UTCCP"},
    "mxfp4": {"UTCHMMA"},
    "w4a16": {"UTCHMMA"},
    "w4a8": {"UTCQMMA"},
    Recipe(FP8_BLOCK): {"UTCHMMA"},
}
# The backward pass of any other recipe has the kernels of `None`.
TRAINED = None, "fp8_block", "fp8_channel", "fp8_tensor", "fp8_block_ue8m0", "mxfp8"


def compile_and_check(compiler, config, num_tokens, expected, **keywords):
    compiled = compiler.layer(config, num_tokens, **keywords)
    assert compiler.instructions(rf"UTC\wMMA(?:\.4X|\.2CTA)*|UTCCP|{GATHER}") == expected
    return compiled


# Between them they have every mode and both kinds of tile. `--exhaustive` adds the rest.
COVERING = {
    ("qwen3", 8192, None, True),
    ("deepseek", 128, "fp8_block", False),
    ("mixtral", 8192, "nvfp4", False),
    ("gpt_oss", 1, "mxfp4", False),
}


def real_cases():
    for shape, num_tokens in REAL_CASES:
        for recipe in FORWARD:
            for train in (False, True) if recipe in TRAINED else (False,):
                case = shape, num_tokens, recipe, train
                name = f"{shape}-{num_tokens}-{recipe}-{'train' if train else 'serve'}"
                yield on_gpu("b200", *case, usual=case in COVERING, id=name)


@pytest.mark.parametrize(("model", "shape", "num_tokens", "recipe", "train"), list(real_cases()))
def test_real_layers(compiler, model, shape, num_tokens, recipe, train):
    arguments, keywords = (SHAPES[shape], num_tokens), {"recipe": recipe, "train": train}
    gathers = {GATHER} if train or num_tokens > 64 else set()
    compiled = compile_and_check(compiler, *arguments, FORWARD[recipe] | gathers, **keywords)
    compiler.check_launches(compiled, *arguments, **keywords)


@pytest.mark.parametrize(
    ("model", "recipe", "train", "expected"),
    [
        on_gpu("b200", None, True, {"UTCHMMA.2CTA"}),
        on_gpu("b200", "mxfp8", True, {"UTCQMMA.2CTA", "UTCCP"}),
        on_gpu("b200", "mxfp8", False, {"UTCQMMA.2CTA", "UTCCP"}),
        on_gpu("b200", "nvfp4", False, {"UTCOMMA.2CTA.4X", "UTCCP"}),
    ],
)
def test_pairs(compiler, model, recipe, train, expected):
    with registry.tuning(((EVERY_KERNEL, Choices(multicast=True)),)):
        compile_and_check(compiler, SHAPES["qwen3"], 8192, expected, recipe=recipe, train=train)


@pytest.mark.parametrize(
    ("model", "recipe", "sizes", "dtype"),
    [
        on_gpu("b200", None, (1000, 360), jnp.float16),
        on_gpu("b200", "fp8_block", (1008, 720), jnp.float32),
        on_gpu("b200", "mxfp8", (160, 136), jnp.bfloat16),
    ],
)
def test_ragged_sizes_and_other_dtypes(compiler, model, recipe, sizes, dtype):
    hidden, intermediate = sizes
    config = dataclasses.replace(
        SHAPES["granite"], hidden_size=hidden, intermediate_size=intermediate, activation="geglu"
    )
    expected = FORWARD[recipe] | {GATHER}
    compile_and_check(compiler, config, 70, expected, recipe=recipe, dtype=dtype, train=True)
