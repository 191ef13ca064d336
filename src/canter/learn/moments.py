"""Running statistics, for normalising observations and rewards."""

import numpy as np

from canter.data.batch import Batch
from canter.data.ragged import Array


def updated(moments: Array | None, rows: Array) -> Array:
    """`[3, size]` count, mean and variance, after also seeing `rows` `[n, size]` (Chan et al., 1979)."""
    seen, old_mean, old_variance = np.zeros((3, rows.shape[1])) if moments is None else moments
    count = seen + len(rows)
    weight = len(rows) / count
    shift = rows.mean(0, np.float64) - old_mean
    variance = old_variance * (1 - weight) + rows.var(0, np.float64) * weight + shift**2 * weight * (1 - weight)
    return np.stack([count, old_mean + shift * weight, variance])


def inverse_deviation(moments: Array) -> Array:
    return 1 / np.sqrt(moments[2] + 1e-8)  # type: ignore[no-any-return]


def scaled_rewards(moments: Array | None, rewards: Array) -> Array:
    """Rewards as a policy learns from them, given the moments of its discounted sums if it keeps any."""
    return rewards if moments is None else np.clip(rewards * inverse_deviation(moments), -10, 10)


def discounted_sums(batch: Batch, gamma: float, carried: Array) -> Array:
    """`[T, N]`: each episode's rewards so far, the older discounted. Rewards are scaled by the spread of these.

    `carried` `[N]` holds each column's sum from one batch to the next, and is updated.
    """
    sums = np.empty(batch.reward.shape)
    running = np.where(batch.continues, carried, 0.0)
    kept = gamma * ~batch.trajectory.done
    for t, reward in enumerate(batch.reward):
        sums[t] = running = running + reward
        running = running * kept[t]
    lengths = batch.active.sum(0)
    carried[lengths > 0] = gamma * sums[lengths - 1, np.arange(len(lengths))][lengths > 0]
    return sums
