"""The recipes that only Hopper has Pallas kernels for, and the choices of its tuner."""

import jax
import pytest
from backend_suite import check_decoding, check_training
from helpers import PALLAS_BACKENDS, rare

from jmoe.backends import registry
from jmoe.pallas_kernels.tuning import EVERY_KERNEL, Choices
from jmoe.quant import FP8_BLOCK_UE8M0, FP8_CHANNEL, FP8_TILE, INT4, NVFP4, Format, Recipe

pytestmark = [*PALLAS_BACKENDS[1].marks, pytest.mark.usefixtures("interpreters")]


@pytest.mark.parametrize("recipe", ["nvfp4", "w4a8", "mxfp8", rare("w4a16")])
def test_training(recipe):
    check_training("hopper", (24, 72, 160), [30, 0, 11], recipe=recipe)


@pytest.mark.parametrize(
    "recipe",
    [
        "w4a16",
        "nvfp4",
        "w4a8",
        rare("mxfp8"),
        rare("fp8_tensor"),
        rare(Recipe(NVFP4)),
        rare(Recipe(FP8_BLOCK_UE8M0)),
        rare(Recipe(Format("int4", (1, 32)))),
        rare(Recipe(Format("int4", (1, None)))),
        rare(Recipe(INT4, FP8_TILE)),
    ],
    ids=str,
)
def test_decoding(recipe):
    check_decoding("hopper", recipe=recipe)


@pytest.mark.parametrize("weights", [FP8_CHANNEL, rare(Format("int4", (128, 128)))], ids=str)
def test_ungated_experts_whose_tiles_are_too_narrow_to_quantize(weights):
    check_decoding("hopper", recipe=Recipe(weights, FP8_TILE), activation="relu2")


def test_an_output_of_one_slab_is_stored_through_its_untiled_name():
    """Mosaic would not clip a tiled store past its edge, which the interpreter cannot show."""
    from jmoe.pallas_kernels.gpu.staging import staging_buffers

    for columns, is_ragged in (64, True), (72, True), (128, False):
        output = jax.ShapeDtypeStruct((128, columns), "bfloat16")
        assert staging_buffers([output], 1, 128)["bfloat16"].is_ragged == is_ragged


@pytest.mark.parametrize(
    ("recipe", "chosen", "num_taken"),
    [
        (None, {"gather": True, "ping_pong": True}, {"gather": 5, "ping_pong": 7}),
        (None, {"multicast": True, "max_stages": 2, "raster_m": 2}, {"multicast": 7}),
        ("fp8_block", {"multicast": True, "ping_pong": True}, {"multicast": 6, "ping_pong": 6}),
        rare("fp8_block", {"gather": True, "max_stages": 3}, {"gather": 2}),
        rare("mxfp4", {"gather": True}, {"gather": 5}),
    ],
    ids=str,
)
def test_choices(recipe, chosen, num_taken, monkeypatch):
    """`num_taken` counts the kernels of a training step that each choice fits."""
    from jmoe.pallas_kernels.hopper import gemm, pipeline, wgrad

    taken = []

    def spy(*arguments):
        taken.append(arguments[-2].choices)
        return pipeline.run_pipeline(*arguments)

    for module in (gemm, wgrad):
        monkeypatch.setattr(module, "run_pipeline", spy)
    with registry.tuning(((EVERY_KERNEL, Choices(**chosen)),)):
        jax.block_until_ready(check_training("hopper", (80, 120, 200), [130, 0, 3], recipe=recipe))
    assert {name: sum(getattr(x, name) for x in taken) for name in num_taken} == num_taken
