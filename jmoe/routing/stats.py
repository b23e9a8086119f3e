"""The statistics of a call's routing: each expert's load, and the auxiliary losses."""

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
    """The second result of calling a layer: statistics of its routing. A pytree.

    They cover the real tokens of the call, on all devices together, and describe the router's
    choice before any assignment is dropped for capacity. E counts the zero experts too. No loss has
    a coefficient applied. A statistic that a jitted function does not use is never computed.

    Attributes:
      expert_ids: int32 `[..., k]`, each token's experts, with -1 for an empty assignment. Pass it
        to a later call to replay the routing.
      expert_load: int32 `[E]`, the number of assignments to each expert.
      balance_loss: The Switch Transformer's loss `E * sum(f * p)`, where `f` is each expert's share
        of the assignments and `p` is its mean probability. An even load gives 1, whatever k is.
      sequence_balance_loss: The same loss within each sequence, averaged over the sequences that
        have a real token. A sequence runs along the second to last axis of the input.
      z_loss: The mean of `logsumexp(logits) ** 2`.
      dropped: int32, the number of assignments that were dropped because their expert was full.
      lost: int32, the number of assignments whose expert has no copy on a live rank. Their terms
        are missing from the output.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> y, stats = jmoe.MoE(config, rngs=nnx.Rngs(0))(jnp.ones((3, 16)))
      >>> int(stats.expert_load.sum())  # Three tokens with two experts each.
      6
      >>> loss = jnp.mean(y**2) + 0.01 * stats.balance_loss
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
    """Computes the statistics of a routing. `lost` is zero, for the caller to fill in.

    Args:
      logits: `[T, E]`.
      routing: The routing of the same T tokens, with empty assignments for those that are not real.
      real: Bool `[..., sequence length]` with T entries, true for the tokens that count.
      dropped: The number of assignments that were dropped for capacity.
    """
    num_experts, k = logits.shape[1], routing.expert_ids.shape[1]
    by_sequence = (math.prod(real.shape[:-1]), math.prod(real.shape[-1:]))
    is_real = real.reshape(-1, 1)

    def sum_sequences(x: jax.Array) -> jax.Array:
        """Sums `[T, n]` over the real tokens of each sequence, to `[sequences, n]`."""
        return jnp.where(is_real, x, 0).reshape(*by_sequence, x.shape[1]).sum(axis=1)

    probabilities = routing.probabilities
    chosen = routing.expert_ids[..., None] == jnp.arange(num_experts)
    load = sum_sequences(chosen.sum(axis=1, dtype=jnp.int32))
    probability_sums = sum_sequences(
        jax.nn.softmax(logits) if probabilities is None else probabilities
    )
    tokens = real.reshape(by_sequence).sum(axis=1)
    limit = _LARGEST_LOG_PARTITION
    log_partition = jax.nn.logsumexp(jnp.clip(logits, -limit, limit), axis=1, keepdims=True)
    return MoEStats(
        expert_ids=routing.expert_ids.reshape(*real.shape, k),
        expert_load=load.sum(axis=0, dtype=jnp.int32),
        balance_loss=_balance_loss(load.sum(axis=0), probability_sums.sum(axis=0), tokens.sum()),
        sequence_balance_loss=_mean(
            _balance_loss(load, probability_sums, tokens).sum(), (tokens > 0).sum()
        ),
        z_loss=_mean(sum_sequences(log_partition**2).sum(), tokens.sum()),
        dropped=dropped,
        lost=jnp.zeros_like(dropped),
    )


def _mean(total: jax.Array, count: jax.Array) -> jax.Array:
    """Returns `total / count`, or `total` where the count is zero."""
    return total / jnp.maximum(count, 1).astype(jnp.float32)


def _balance_loss(load: jax.Array, probability_sums: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns `E * sum(f * p)` from sums `[..., E]` over `tokens [...]` tokens."""
    shares = _mean(load, load.sum(axis=-1, keepdims=True))
    return load.shape[-1] * _mean(jnp.sum(shares * probability_sums, axis=-1), tokens)
