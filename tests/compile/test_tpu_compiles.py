"""Lowers the TPU kernels to Mosaic with jax, and compiles them with libtpu. No TPU is needed.

Lowering checks the `BlockSpec`s and the operations. Only the compiler checks alignment and memory.
"""

import dataclasses
import itertools
import re
from unittest import mock

import jax.numpy as jnp
import pytest

from benchmarks.common.aot import compile_layer, described_tpus, lower_layer, temporary_mib, tpus
from benchmarks.common.shapes import SHAPES
from benchmarks.parallel import deepseek_v3
from jmoe.quant import MXFP8, Recipe

# These have each generation, shape, batch and recipe at least once. `--exhaustive` adds the rest.
COVERING = {
    ("v5e", "gpt_oss", 1, "fp8_block"),
    ("v5p", "mixtral", 8192, None),
    ("v6e", "deepseek", 128, None),
    ("tpu7x", "qwen3", 128, "fp8_block"),
}


def training_cases():
    for case in itertools.product(
        ["v5e", "v5p", "v6e", "tpu7x"],
        ["qwen3", "deepseek", "mixtral", "gpt_oss"],
        [1, 128, 8192],
        [None, "fp8_block"],
    ):
        yield pytest.param(*case, marks=[] if case in COVERING else [pytest.mark.exhaustive])


def lowered_text(generation, num_chips, *arguments, **keywords):
    # These two functions ask a mesh for its devices. An abstract mesh has none, and neither
    # function is needed here, because the mesh's axis is already Auto.
    with (
        mock.patch("jmoe.parallel.expert_parallel._check_axes"),
        mock.patch("jmoe.utils.meshes.auto_mesh", lambda mesh: mesh),
    ):
        return lower_layer(described_tpus(generation, num_chips), *arguments, **keywords).as_text()


def compiled_text(generation, num_chips, *arguments, **keywords):
    return compile_layer(tpus(generation)[:num_chips], *arguments, **keywords).as_text()


@pytest.fixture(
    params=[
        pytest.param(lowered_text, marks=pytest.mark.tpu_lowering, id="lowered"),
        pytest.param(compiled_text, marks=pytest.mark.tpu_compiler, id="compiled"),
    ]
)
def program(request):
    """A function that returns the text of a layer's program, either lowered or compiled."""
    return request.param


def kernels(text):
    """Returns the sorted names of the kernels that a program calls. "rows" is the GEMM kernel."""
    lines = [x for x in text.splitlines() if re.search('(_target="|@)tpu_custom_call', x)]
    return sorted(re.search(r"jmoe_(mlp|rows|weight_gradient)", line)[1] for line in lines)


@pytest.mark.parametrize(("generation", "shape", "num_tokens", "recipe"), list(training_cases()))
def test_training_step(program, generation, shape, num_tokens, recipe):
    # DeepSeek-V3's experts and their gradients take 42 GiB, more than a v5e or v6e has.
    num_chips = 8 if shape == "deepseek" and generation[-1] == "e" else 1
    text = program(generation, num_chips, SHAPES[shape], num_tokens, train=True, recipe=recipe)
    backward = ["rows"] * 2 + ["weight_gradient"] * 3
    if num_chips > 1 and num_tokens == 8192:
        # The batch's two halves, and the overflow rounds, which also recompute gate and up.
        assert kernels(text) == sorted(["rows", "rows", *backward] * 3 + ["rows"])
    else:
        assert kernels(text) in (["mlp", *backward], ["rows", "rows", *backward])


@pytest.mark.tpu_compiler
def test_memory_of_a_training_step():
    """The usual layer, which sorts, gathers and calls megablox, needs 852 MiB for this step."""
    compiled = compile_layer(tpus("v6e")[:1], SHAPES["qwen3"], 4096, train=True)
    assert "mlp" in kernels(compiled.as_text())
    assert temporary_mib(compiled) <= 0.6 * 852


@pytest.mark.parametrize(
    ("generation", "shape", "num_chips", "keywords"),
    [
        ("v5p", "gpt_oss", 1, {"recipe": "mxfp4"}),
        ("v6e", "granite", 4, {"recipe": "fp8_channel"}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("v5e", "qwen3", 1, {"recipe": Recipe(MXFP8)}),
                ("tpu7x", "qwen3", 1, {"recipe": "fp8_channel", "train": True}),
                ("v6e", "qwen3", 1, {"recipe": "fp8_tensor", "train": True}),
                ("tpu7x", "granite", 1, {"dtype": jnp.float32, "train": True}),
            ]
        ),
    ],
    ids=str,
)
def test_variants(program, generation, shape, num_chips, keywords):
    assert kernels(
        program(generation, num_chips, SHAPES[shape], 128, **{"train": False, **keywords})
    )


# "relu2" is the square of "relu", and so has all its operations.
@pytest.mark.parametrize(
    "activation",
    ["geglu", "geglu_tanh", "relu2", pytest.param("relu", marks=pytest.mark.exhaustive)],
)
def test_activations(program, activation):
    config = dataclasses.replace(SHAPES["tiny"], activation=activation)
    assert "mlp" in kernels(program("v6e", 1, config, 16, train=True))


@pytest.mark.tpu_compiler
@pytest.mark.exhaustive
def test_ragged_dispatch_uses_the_real_collective():
    compiled = compile_layer(tpus("v6e")[:4], SHAPES["tiny"], 512, train=True, dispatch="ragged")
    assert "ragged-all-to-all" in compiled.as_text()


@pytest.mark.tpu_compiler
@pytest.mark.exhaustive
@pytest.mark.timeout(2400)
def test_deepseek_on_256_chips_fits_and_overlaps():
    compiled = deepseek_v3.on_tpus("fp8_block")
    assert deepseek_v3.total_gib(compiled) < 31
    counts = deepseek_v3.gemms_in_flight(compiled.as_text())
    assert min(sum(counts[:2]), sum(counts[2:])) > 0  # Each pass has two halves.
