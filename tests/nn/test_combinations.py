"""Any mixture of choices either matches the reference, or is refused with its reason."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DISPATCHES, make_layer, normal, on_mesh
from numpy_layers import abstract_layer

import jmoe
from jmoe import routing
from jmoe.quant.recipes import RECIPES

ROUTERS = [
    routing.TopK(2),
    routing.TopK(3, score="sigmoid", num_groups=2, top_groups=1, group_score="top2", scale=2.5),
    routing.TopK(1, score="sqrt_softplus", normalize=False, weigh_inputs=True),
    routing.SparseMixer(epsilon=0.4),
    routing.Sinkhorn(2),
    routing.ExpertChoice(3, capacity_factor=2),
    routing.Hash(np.array([[0, 5], [3, 1], [7, 3]])),
]
CHOICES = {
    "routing": ROUTERS,
    "activation": ["swiglu", "geglu", "gpt_oss", "relu2", jmoe.GLU(limit=2, clamp="after")],
    "recipe": [None, None, None, *RECIPES],
    "backend": ["auto", "xla", "xla", "tpu", "hopper"],
    "dtype": [jnp.float32, jnp.bfloat16],
    "hidden_size": [24, 72, 136],
    "intermediate_size": [10, 64, 130],
    "shared_intermediate_size": [0, 0, 9],
    "expert_bias": [False, True],
}
# The reasons for which a random draw may be refused. Any other error fails the test.
REASONS = r"backend '\w+' cannot run this: \w+.*; use backend|would cut a scale block"
HAS_HOPPER = jax.version.__version_info__ >= (0, 11, 2)


def refusal_of(num_tokens, **keywords):
    """Returns the message with which a call of such a layer is refused, or None."""
    with jmoe.testing.interpret_kernels():
        try:
            abstract_layer(**keywords).explain(num_tokens)
        except ValueError as refusal:
            return str(refusal)
    return None


def draw(rng):
    """Returns a random number of tokens, and the keywords of a random layer."""
    keywords = {name: rng.choice(values) for name, values in CHOICES.items()}
    shape, dispatch = rng.choice([None, (2,), (4,), (1, 2, 2)]), rng.choice(DISPATCHES)
    settings = {"overlap": rng.choice([None, True]), "max_tokens": rng.choice([None, None, 9])}
    keywords["parallel"] = shape and on_mesh(shape, dispatch=dispatch, **settings)
    return rng.choice([1, 7, 37, 131]), keywords


def draw_accepted(seed):
    """Draws until a combination is not refused. About two draws in five are."""
    rng = random.Random(seed)
    for _ in range(20):
        num_tokens, keywords = draw(rng)
        if (refusal := refusal_of(num_tokens, **keywords)) is None:
            return num_tokens, keywords
        assert re.search(REASONS, refusal)
    pytest.fail(f"20 combinations in a row were refused, the last because {refusal}")


def seeds():
    # Seed 29 draws `fp8_tensor` with a shared expert on two ranks. Each rank takes its own e5m2
    # scale for that expert's weight gradient, and the reference takes one for the whole batch.
    other_scales = pytest.mark.xfail(
        reason="shared.gate is 5.7% off, and the bound is 5%", raises=AssertionError, strict=True
    )
    for seed in range(48):
        marks = [] if 6 <= seed < 10 else [pytest.mark.exhaustive]
        yield pytest.param(seed, marks=[*marks, other_scales] if seed == 29 else marks)


@pytest.mark.parametrize("seed", list(seeds()))
def test_random_combination(seed):
    num_tokens, keywords = draw_accepted(seed)
    x, places = normal(num_tokens, keywords["hidden_size"]), np.arange(num_tokens)
    with jmoe.testing.interpret_kernels():
        layer = make_layer(**keywords)
        jmoe.testing.assert_matches_reference(layer, x, mask=places % 5 != 4, token_ids=places % 3)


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
