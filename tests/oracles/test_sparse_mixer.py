"""SparseMixer's training estimator against transformers', which draws other random numbers."""

import jax
import numpy as np
from torch_helpers import to_torch, torch

from jmoe.routing import SparseMixer


def test_outcomes_and_their_frequencies_match():
    from transformers.models.phimoe.modeling_phimoe import sparsemixer

    logits = np.tile(np.array([2.0, 1.7, 1.5, -1], np.float32), (40000, 1))
    cotangent = np.array([1, -2], np.float32)

    def ours(logits):
        routing = SparseMixer(epsilon=0.2)(logits, key=jax.random.key(0))
        return (routing.weights * cotangent).sum(), routing

    gradient, routing = jax.jit(jax.grad(ours, has_aux=True))(logits)
    torch.manual_seed(0)
    scores = to_torch(logits).requires_grad_()
    weights, ids = sparsemixer(scores, 0.2, training=True)
    (weights * to_torch(cotangent)).sum().backward()

    def outcomes(ids, weights, gradient):
        """Returns each distinct row of ids, weights and gradient, and its frequency."""
        rows = np.concatenate([ids, weights, gradient], axis=1)
        _, first, counts = np.unique(
            rows[:, :4].round(2), axis=0, return_index=True, return_counts=True
        )
        return rows[first], counts / len(rows)

    actual = outcomes(routing.expert_ids, routing.weights, gradient)
    expected = outcomes(ids.numpy(), weights.detach().numpy(), scores.grad.numpy())
    assert len(actual[0]) > 10
    # The bound allows for transformers writing 1/3 as 0.3333.
    np.testing.assert_allclose(actual[0], expected[0], atol=5e-5)
    np.testing.assert_allclose(actual[1], expected[1], atol=0.01)
