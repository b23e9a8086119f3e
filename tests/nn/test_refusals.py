"""A combination that cannot run is refused with its reason and a remedy."""

import re

import jax
import pytest
from helpers import on_mesh
from numpy_layers import abstract_layer

import jmoe

HAS_HOPPER = jax.version.__version_info__ >= (0, 11, 2)


def refusal_of(num_tokens, **keywords):
    """Returns the message with which a call of such a layer is refused, or None."""
    with jmoe.testing.interpret_kernels():
        try:
            abstract_layer(**keywords).explain(num_tokens)
        except ValueError as refusal:
            return str(refusal)
    return None


@pytest.mark.parametrize(
    ("backend", "recipe", "reason"),
    [
        ("tpu", "mxfp8", "only as FP8 by FP8.*not 'e4m3 1x32 ue8m0' by 'e4m3 1x32 ue8m0'"),
        ("tpu", "nvfp4", "only as FP8 by FP8.*not 'e2m1 1x16 e4m3' by 'e2m1 1x16 e4m3'"),
        ("tpu", "w4a8", "only as FP8 by FP8.*not 'e4m3 1xall' by 'int4 1x128'"),
        ("tpu", "w4a16", "MXFP4 weights, not 'int4 1x128'"),
        ("hopper", None, "not float32" if HAS_HOPPER else "needs jax 0.11.2 or later"),
    ],
)
def test_a_backend_refuses_what_its_kernels_lack(backend, recipe, reason):
    refusal = refusal_of(7, backend=backend, recipe=recipe)
    assert re.fullmatch(
        f"backend '{backend}' cannot run this: .*{reason}.*; use backend.*", refusal
    )
    assert refusal_of(7, backend="auto", recipe=recipe) is None


@pytest.mark.parametrize(
    ("recipe", "format", "width"),
    [
        ("fp8_block", "e4m3 128x128", 128),
        ("fp8_block_ue8m0", "e4m3 128x128 ue8m0", 128),
        ("w4a16", "int4 1x128", 128),
        ("mxfp8", "e4m3 1x32 ue8m0", 32),
        ("mxfp4", "e2m1 1x32 ue8m0", 32),
        # These scales span a whole row or matrix, so no shard is wide enough.
        ("fp8_tensor", "e4m3 allxall", None),
        ("fp8_channel", "e4m3 1xall", None),
        ("w4a8", "e4m3 1xall", None),
        ("nvfp4", "e2m1 1x16 e4m3", None),
    ],
)
def test_a_tensor_axis_refuses_to_cut_a_scale_block(recipe, format, width):
    keywords = {"recipe": recipe, "parallel": on_mesh((1, 2, 2))}
    shard = width * 3 // 2 if width else 128
    remedy = f"make the shards multiples of {width} wide" if width else "use a recipe.*'mxfp8'"
    assert re.search(
        f"2 shards of {shard}, which would cut a scale block of format '{format}'; {remedy}",
        refusal_of(7, intermediate_size=2 * shard, **keywords),
    )
    if width:
        assert refusal_of(7, intermediate_size=2 * width, **keywords) is None
