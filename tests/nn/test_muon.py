"""Optax's Muon on the experts, as the page on training sets it up."""

import jax
import numpy as np
import optax
import pytest
from documented import code_blocks
from flax import nnx
from helpers import ROOT, assert_close, make_layer, normal, on_mesh, rare
from jax.sharding import AxisType


def documented_dimension_numbers():
    (block,) = (b for b in code_blocks(ROOT / "docs/training.md") if "def dimension_numbers" in b)
    names = {"jax": jax, "optax": optax}
    exec(block.split("\nmuon = ")[0], names)
    return names["dimension_numbers"]


def orthogonalized(matrix):
    """Applies five Newton-Schulz steps to the singular values, which is all that they change."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.newest
@pytest.mark.parametrize(
    "mesh",
    [
        None,
        rare({"shape": (2, 2, 1), "fsdp": True}),
        rare({"shape": (2,), "axis_type": AxisType.Explicit}),
    ],
    ids=str,
)
def test_muon_orthogonalizes_each_expert_on_its_own(mesh):
    parameters = nnx.state(make_layer(parallel=mesh and on_mesh(**mesh)), nnx.Param)
    gradients = jax.tree.map(lambda w: jax.device_put(normal(*w.shape), w.sharding), parameters)
    muon = optax.contrib.muon(1.0, muon_weight_dimension_numbers=documented_dimension_numbers())
    updates = jax.jit(lambda g, w: muon.update(g, muon.init(w), w)[0])(gradients, parameters)
    for name in "gate", "up", "down":
        gradient = np.asarray(gradients["experts"][name][...], np.float64)
        scale = max(1, gradient.shape[1] / gradient.shape[2]) ** 0.5
        expected = -scale * np.stack([orthogonalized(matrix) for matrix in gradient])
        assert_close(updates["experts"][name][...], expected, 1e-4)
    step = updates["router"]["weight"][...]  # Adam's first step has one size for all weights.
    assert_close(step, -np.abs(step).mean() * np.sign(gradients["router"]["weight"][...]), 1e-4)
