"""Training warns if the router cannot learn from the task, and nothing else does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import normal
from numpy_layers import abstract_layer

import jmoe
from jmoe.routing import Hash, LoadBalanced, Sinkhorn, SparseMixer, TopK

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("error::UserWarning")]

X, TOKEN_IDS = normal(4, 48), np.arange(4) % 2
WARNING = "the router gets no gradient.*use normalize=False"


def own_normalized(logits):
    ids = logits.argmax(axis=1, keepdims=True)
    scores = jnp.take_along_axis(jax.nn.sigmoid(logits), ids, axis=1)
    return jmoe.Routing(ids, scores / scores.sum(axis=1, keepdims=True))


def loss(layer, x=X):
    return layer(x, token_ids=TOKEN_IDS)[0].sum()


def trace(function, method):
    nnx.eval_shape(function, abstract_layer(routing=method))


@pytest.mark.parametrize(
    "method",
    [
        TopK(1),
        Sinkhorn(1, normalize=True),
        Hash(np.array([[0], [5]])),
        SparseMixer(1, epsilon=0),
        own_normalized,
    ],
    ids=["TopK", "Sinkhorn", "Hash", "SparseMixer", "own"],
)
def test_training_through_one_normalized_weight_warns(method):
    with pytest.warns(UserWarning, match=WARNING) as caught:
        trace(nnx.grad(loss), method)
    assert sum(each.category is UserWarning for each in caught) == 1


@pytest.mark.parametrize("method", [TopK(1, normalize=False), SparseMixer(1), LoadBalanced(1)])
def test_other_methods_with_one_expert_train_quietly(method):
    trace(nnx.grad(loss), method)


def test_inference_and_a_frozen_router_are_quiet():
    trace(loss, TopK(1))
    trace(lambda layer: jax.grad(loss, argnums=1)(layer, X), TopK(1))
    trace(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.PathContains("experts"))), TopK(1))


def test_a_method_that_is_called_directly_warns_too():
    def total(logits):
        return TopK(1)(logits).weights.sum()

    assert jax.jit(total)(X) == len(X)
    with pytest.warns(UserWarning, match=WARNING):
        assert not jax.jit(jax.grad(total))(X).any()
