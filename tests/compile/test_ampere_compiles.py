"""Compiles the `ampere` kernels with NVIDIA's compiler, down to SASS. No GPU is needed.

In SASS, `mma.sync` is `HMMA` for 16-bit floats and `QMMA` for FP8, and `ldmatrix` is `LDSM`. A
stage is filled by `LDGSTS`, which is `cp.async`. There must be no TMA (`UTMALDG`): on sm_120 it
calls into the driver, which then takes gigabytes of memory.
"""

import dataclasses
import functools
import re

import jax.numpy as jnp
import pytest
from gpu_checks import REAL_CASES, on_gpu

import jmoe
from benchmarks.common.shapes import SHAPES
from benchmarks.gpu import traffic
from jmoe.quant import FP8_BLOCK, MXFP8, NVFP4, Recipe
from jmoe.quant.recipes import RECIPES
from jmoe.routing import TopK

MODELS = "a100", "rtx3090", "rtx4090", "rtx5090"
BF16, FP16, FP8 = "HMMA.16816.F32.BF16", "HMMA.16816.F32", "QMMA.16832.F32.E4M3.E4M3"


def check_instructions(compiler, *products):
    found = compiler.instructions(r"[HQ]G?MMA[\w.]*|LDSM|LDGSTS|UTMALDG|__cuda_syscall")
    assert found == {*products, "LDSM", "LDGSTS"}


def product_for(model, recipe):
    """Returns the instruction of the forward pass."""
    return FP8 if str(recipe).startswith("fp8_") and model in ("rtx4090", "rtx5090") else BF16


USUAL = {("a100", "qwen3", 8192, True), ("rtx5090", "gpt_oss", 128, False)}


@pytest.mark.parametrize(
    ("model", "shape", "num_tokens", "train"),
    [
        on_gpu(model, *case, train, usual=(model, *case, train) in USUAL)
        for model in MODELS
        for case in REAL_CASES
        for train in (True, False)
    ],
)
def test_real_layers(compiler, model, shape, num_tokens, train):
    compiled = compiler.layer(SHAPES[shape], num_tokens, train=train)
    check_instructions(compiler, BF16)
    compiler.check_launches(compiled, SHAPES[shape], num_tokens, train=train)


USUAL_RECIPES = {("rtx3090", "mxfp4", 1), ("rtx4090", "fp8_block", 128)}


@pytest.mark.parametrize(
    ("model", "recipe", "num_tokens"),
    [
        on_gpu(model, recipe, count, usual=(model, recipe, count) in USUAL_RECIPES)
        for model in MODELS
        for recipe in (*RECIPES, Recipe(FP8_BLOCK), Recipe(MXFP8), Recipe(NVFP4))
        for count in (1, 128, 8192)
    ],
    ids=str,
)
def test_serving_quantized_weights(compiler, model, recipe, num_tokens):
    """gpt-oss-20b's sizes are no multiples of a tile, and yet its weights must not be copied."""
    config = SHAPES["gpt_oss" if recipe == "mxfp4" else "qwen3"]
    compiled = compiler.layer(config, num_tokens, train=False, recipe=recipe)
    check_instructions(compiler, product_for(model, recipe))
    if num_tokens == 1:
        by_xla = [x for x in traffic.launches_of(compiled) if not x.name.startswith("mpmd_map")]
        assert max(launch.written for launch in by_xla) < 4 * 2**20  # The scales are larger.
    # A chip that cannot multiply FP8 has XLA widen the rows of each GEMM, in launches of their own.
    if recipe in ("mxfp4", "w4a16") or (recipe, product_for(model, recipe)) == ("fp8_block", FP8):
        compiler.check_launches(compiled, config, num_tokens, train=False, recipe=recipe)


@pytest.mark.parametrize(
    ("model", "shape"),
    [on_gpu(model, shape) for model in MODELS for shape in ("deepseek", "mixtral", "gpt_oss")],
)
def test_block_fp8_at_the_other_shapes(compiler, model, shape):
    """The kernel that quantizes the hidden activation has the fewest registers to spare."""
    keywords = {"train": False, "recipe": "fp8_block"}
    compiled = compiler.layer(SHAPES[shape], 8192, **keywords)
    compiler.check_launches(compiled, SHAPES[shape], 8192, **keywords)


@pytest.mark.parametrize(
    ("model", "recipe"), [on_gpu(model, recipe) for model in MODELS for recipe in RECIPES]
)
def test_training_under_a_recipe(compiler, model, recipe):
    compiled = compiler.layer(SHAPES["qwen3"], 8192, train=True, recipe=recipe)
    check_instructions(compiler, product_for(model, recipe), BF16)
    assert not re.search(r"\swhile\(", compiled.as_text())


@pytest.mark.parametrize(
    ("model", "activation", "num_tokens", "recipe", "train"),
    [
        on_gpu(model, *case)
        for model in ("a100", "rtx5090")
        for case in [
            ("relu2", 8192, None, True),
            ("geglu", 64, None, False),
            ("geglu_tanh", 32, Recipe(MXFP8), False),
        ]
    ],
    ids=str,
)
def test_float16_at_ragged_sizes(compiler, model, activation, num_tokens, recipe, train):
    sizes = {"hidden_size": 1000 + 24 * bool(recipe), "intermediate_size": 352}
    routing = TopK(1, weigh_inputs=True)
    config = dataclasses.replace(SHAPES["granite"], activation=activation, routing=routing, **sizes)
    compiler.layer(config, num_tokens, train=train, recipe=recipe, dtype=jnp.float16)
    check_instructions(compiler, FP16)


@pytest.mark.parametrize(
    ("model", "num_tokens", "train"),
    [on_gpu("h100", 1, False, usual=True), on_gpu("h100", 8192, True)],
)
def test_named_on_an_h100_it_keeps_cp_async(compiler, model, num_tokens, train, monkeypatch):
    monkeypatch.setattr(jmoe, "MoE", functools.partial(jmoe.MoE, backend="ampere"))
    compiler.layer(SHAPES["qwen3"], num_tokens, train=train)
    check_instructions(compiler, BF16)
