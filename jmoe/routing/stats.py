"""The statistics of a call's routing: each expert's load, and the auxiliary losses."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jmoe.routing.protocol import Routing
from jmoe.utils.checks import check_array, check_floats
from jmoe.utils.display import brief_repr
from jmoe.utils.tracing import standard_promotion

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
        have a real token. A sequence runs along the second to last axis of the input, unless the
        call's `segment_ids` pack several into that axis.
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class RouterStats(MoEStats):
    """What a call with `router_stats=True` returns: `MoEStats`, and the router's own results.

    Attributes:
      expert_ids, expert_load, balance_loss, sequence_balance_loss, z_loss, dropped, lost: As in
        `MoEStats`.
      logits: float32 `[..., E]`, as the routing method got them. They include the router's bias,
        but not the selection bias, and are zero for padding. They are differentiable.
      probability_sums: float32 `[E]`, each expert's probability summed over the real tokens. It
        adds up over microbatches as `expert_load` does, for `jmoe.balance_loss`.

    Example:
      >>> config = jmoe.MoEConfig(
      ...     hidden_size=16, intermediate_size=8, num_experts=4, routing=jmoe.routing.TopK(k=2)
      ... )
      >>> y, stats = jmoe.MoE(config, rngs=nnx.Rngs(0))(jnp.ones((3, 16)), router_stats=True)
      >>> stats.logits.shape, round(float(stats.probability_sums.sum()))
      ((3, 4), 3)
    """

    logits: jax.Array
    probability_sums: jax.Array


def without_details(stats: MoEStats) -> MoEStats:
    """Returns only the fields that every call has."""
    return MoEStats(**{f.name: getattr(stats, f.name) for f in dataclasses.fields(MoEStats)})


@standard_promotion()
def balance_loss(expert_load: jax.Array, probability_sums: jax.Array) -> jax.Array:
    """Computes the balance loss `E * sum(f * p)` of any set of tokens, such as a whole batch.

    The mean of the microbatches' own losses is larger than the batch's, because it also asks each
    microbatch to be even. Sum both arguments over the microbatches instead.

    Args:
      expert_load: `[..., E]`, the assignments to each expert. It is normalized to give `f`.
      probability_sums: `[..., E]`, from `RouterStats`. It is normalized to give `p`, so it may
        cover other tokens than the load does.

    Returns:
      float32 `[...]`, such as one loss for each layer of a stack. It is zero without any token.

    Example:
      Each of two microbatches favors one expert, and together they are even.

      >>> load, sums = np.array([[4, 0], [0, 4]]), np.float32([[3, 1], [1, 3]])
      >>> jmoe.balance_loss(load, sums).tolist()
      [1.5, 1.5]
      >>> jmoe.balance_loss(load.sum(axis=0), sums.sum(axis=0)).tolist()
      1.0
    """
    check_array("expert_load", expert_load)
    check_floats("probability_sums", probability_sums, expert_load.shape or ("E",))
    sums = jnp.asarray(probability_sums, jnp.float32)
    shares, means = (_normalized(x) for x in (jnp.asarray(expert_load, jnp.float32), sums))
    return sums.shape[-1] * jnp.sum(shares * means, axis=-1)


def summarize(
    logits: jax.Array,
    routing: Routing,
    real: jax.Array,
    dropped: jax.Array,
    segment_ids: jax.Array | None = None,
) -> RouterStats:
    """Computes the statistics of a routing. `lost` is zero, for the caller to fill in.

    Args:
      logits: `[T, E]`.
      routing: The routing of the same T tokens, with empty assignments for those that are not real.
      real: Bool `[..., sequence length]` with T entries, true for the tokens that count.
      dropped: The number of assignments that were dropped for capacity.
      segment_ids: In the shape of `real`. They tell apart the sequences that share a row.
    """
    num_experts, k = logits.shape[1], routing.expert_ids.shape[1]
    by_sequence = (math.prod(real.shape[:-1]), math.prod(real.shape[-1:]))
    is_real = real.reshape(-1, 1)

    def sum_sequences(x: jax.Array) -> jax.Array:
        """Sums `[T, n]` over the real tokens of each sequence, to `[sequences, n]`."""
        return jnp.where(is_real, x, 0).reshape(*by_sequence, x.shape[1]).sum(axis=1)

    probabilities = routing.probabilities
    chosen = routing.expert_ids[..., None] == jnp.arange(num_experts)
    counts = chosen.sum(axis=1, dtype=jnp.int32)
    load = sum_sequences(counts)
    probabilities = jax.nn.softmax(logits) if probabilities is None else probabilities
    probability_sums = sum_sequences(probabilities)
    tokens = real.reshape(by_sequence).sum(axis=1)
    sequences = load, probability_sums, tokens
    if segment_ids is not None and real.size:
        segments = _number_segments(segment_ids.reshape(by_sequence), real.reshape(by_sequence))
        add = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=by_sequence[1]))
        sequences = (
            add(counts.reshape(*by_sequence, -1), segments),
            add(probabilities.astype(jnp.float32).reshape(*by_sequence, -1), segments),
            add(jnp.ones(by_sequence, jnp.int32), segments),
        )
    limit = _LARGEST_LOG_PARTITION
    log_partition = jax.nn.logsumexp(jnp.clip(logits, -limit, limit), axis=1, keepdims=True)
    return RouterStats(
        expert_ids=routing.expert_ids.reshape(*real.shape, k),
        expert_load=load.sum(axis=0, dtype=jnp.int32),
        balance_loss=_balance_loss(load.sum(axis=0), probability_sums.sum(axis=0), tokens.sum()),
        sequence_balance_loss=_mean(_balance_loss(*sequences).sum(), (sequences[2] > 0).sum()),
        z_loss=_mean(sum_sequences(log_partition**2).sum(), tokens.sum()),
        dropped=dropped,
        lost=jnp.zeros_like(dropped),
        logits=logits.reshape(*real.shape, num_experts),
        probability_sums=probability_sums.sum(axis=0, dtype=jnp.float32),
    )


def _number_segments(segment_ids: jax.Array, real: jax.Array) -> jax.Array:
    """Replaces any ids `[rows, n]` by numbers below n, and by n for a token that is not real."""
    numbers = jax.vmap(jnp.searchsorted)(jnp.sort(segment_ids, axis=1), segment_ids)
    return jnp.where(real, numbers, real.shape[1])


def _normalized(x: jax.Array) -> jax.Array:
    """Divides `x` by its sum along the last axis, unless that is zero."""
    total = x.sum(axis=-1, keepdims=True)
    return x / jnp.where(total == 0, 1, total)


def _mean(total: jax.Array, count: jax.Array) -> jax.Array:
    """Returns `total / count`, or `total` where the count is zero."""
    return total / jnp.maximum(count, 1).astype(jnp.float32)


def _balance_loss(load: jax.Array, probability_sums: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns `E * sum(f * p)` from sums `[..., E]` over `tokens [...]` tokens."""
    shares = _mean(load, load.sum(axis=-1, keepdims=True))
    return load.shape[-1] * _mean(jnp.sum(shares * probability_sums, axis=-1), tokens)
