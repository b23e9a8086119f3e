"""What a call's routing looked like, and the losses that shape it."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jmoe.routing.protocol import Routing
from jmoe.utils.display import brief_repr

_LARGEST_LOG_PARTITION = 1e15  # Its square, summed over any batch, stays within float32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEStats:
    """Statistics over the real tokens of one call, on all devices together. A pytree.

    They describe the router's choice, before any capacity drops. E counts zero experts too. No
    loss has a coefficient applied. What a jitted function does not use is never computed.

    Attributes:
      expert_ids: int32 `[..., k]`, with -1 for an empty slot. Pass it back to replay the routing.
      expert_load: int32 `[E]`, the number of slots that chose each expert.
      balance_loss: `E * sum(f * p)`, where `f` is each expert's share of the slots and `p` its mean
        probability. An even load scores 1 whatever k is.
      sequence_balance_loss: The same within each sequence, which is the axis before the last of
        `x`, averaged over the sequences that have a real token.
      z_loss: The mean of `logsumexp(logits) ** 2`.
      dropped: int32, the number of slots that found their expert full.
      lost: int32, the number of slots whose expert has no copy on a live rank. The output lacks
        their terms.
    """

    expert_ids: jax.Array
    expert_load: jax.Array
    balance_loss: jax.Array
    sequence_balance_loss: jax.Array
    z_loss: jax.Array
    dropped: jax.Array
    lost: jax.Array

    __repr__ = brief_repr


def summarize(logits: jax.Array, routing: Routing, real: jax.Array, dropped: jax.Array) -> MoEStats:
    """The statistics of a routing whose masked tokens have empty slots.

    Args:
      logits: `[T, E]`.
      routing: For the same T tokens.
      real: Bool, in the caller's shape of the tokens.
      dropped: The number of slots dropped.
    """
    num_experts, k = logits.shape[1], routing.expert_ids.shape[1]
    by_sequence = (math.prod(real.shape[:-1]), math.prod(real.shape[-1:]))
    is_real = real.reshape(-1, 1)

    def sum_sequences(x: jax.Array) -> jax.Array:
        return jnp.where(is_real, x, 0).reshape(*by_sequence, x.shape[1]).sum(axis=1)

    probabilities = routing.probabilities
    chosen = routing.expert_ids[..., None] == jnp.arange(num_experts)
    load = sum_sequences(chosen.sum(axis=1, dtype=jnp.int32))
    mass = sum_sequences(jax.nn.softmax(logits) if probabilities is None else probabilities)
    tokens = real.reshape(by_sequence).sum(axis=1)
    limit = _LARGEST_LOG_PARTITION
    log_partition = jax.nn.logsumexp(jnp.clip(logits, -limit, limit), axis=1, keepdims=True)
    return MoEStats(
        expert_ids=routing.expert_ids.reshape(*real.shape, k),
        expert_load=load.sum(axis=0, dtype=jnp.int32),
        balance_loss=_balance(load.sum(axis=0), mass.sum(axis=0), tokens.sum()),
        sequence_balance_loss=_mean(_balance(load, mass, tokens).sum(), (tokens > 0).sum()),
        z_loss=_mean(sum_sequences(log_partition**2).sum(), tokens.sum()),
        dropped=dropped,
        lost=jnp.zeros_like(dropped),
    )


def _mean(total: jax.Array, count: jax.Array) -> jax.Array:
    return total / jnp.maximum(count, 1).astype(jnp.float32)


def _balance(load: jax.Array, mass: jax.Array, tokens: jax.Array) -> jax.Array:
    shares = _mean(load, load.sum(axis=-1, keepdims=True))
    return load.shape[-1] * _mean(jnp.sum(shares * mass, axis=-1), tokens)
