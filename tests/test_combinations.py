"""Any mixture of choices matches the reference, or is refused with its reason."""

import random
import re

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DISPATCHES, make_layer, normal, on_mesh, rare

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
REASONS = r"backend '\w+' cannot run this: \w+.*; use backend|would cut a scale block"


def draw(seed):
    rng = random.Random(seed)
    keywords = {name: rng.choice(values) for name, values in CHOICES.items()}
    shape, dispatch = rng.choice([None, (2,), (4,), (1, 2, 2)]), rng.choice(DISPATCHES)
    spread = {"overlap": rng.choice([None, True]), "max_tokens": rng.choice([None, None, 9])}
    parallel = shape and on_mesh(shape, dispatch=dispatch, **spread)
    return keywords, parallel, rng.choice([1, 7, 37, 131])


@pytest.mark.parametrize("seed", [rare(seed, unless=6 <= seed < 10) for seed in range(48)])
def test_random_combination(seed):
    keywords, parallel, num_tokens = draw(seed)
    x, places = normal(num_tokens, keywords["hidden_size"]), np.arange(num_tokens)
    with jmoe.testing.interpret_kernels():
        try:
            layer = make_layer(parallel=parallel, **keywords)
            layer.explain(num_tokens)
        except ValueError as refusal:
            assert re.search(REASONS, str(refusal))  # noqa: PT017
            return
        jmoe.testing.assert_matches_reference(layer, x, mask=places % 5 != 4, token_ids=places % 3)
