"""Running statistics of observations and rewards, and the scaling that follows from them."""

from collections.abc import Mapping

import numpy as np

from canter.data.batch import Batch
from canter.data.group import REWARD
from canter.data.ragged import Array
from canter.learn.sources.experience import RETURNS, Experience
from canter.learn.update.critic_inputs import CriticInputs
from canter.nets.model import Model
from canter.nets.ops import Params
from canter.nets.readers.dense import TAIL

Moments = dict[str, Array]
"""`[3, size]` count, mean and variance, for each statistic of the observations and for the rewards."""

_STEADY_COUNT = 200_000
_LARGEST = float(np.finfo(np.float32).max)


class Normalizer:
    """Works out moments for one group's policies, each of which keeps its own.

    Args:
        by_return: Whether rewards are scaled so that returns are near 1, which suits a critic that shares its gradient
            clip with the actor. Otherwise the rewards themselves are, which keeps them in scale with an entropy bonus.
        clip_rewards: Clip them to 1 either way, as is usual for Atari, and do not scale them.
    """

    def __init__(self, model: Model, gamma: float, columns: int, *, by_return: bool, clip_rewards: bool) -> None:
        self._model, self._gamma, self._clip_rewards = model, gamma, clip_rewards
        self._by_return = by_return
        self._discounted = np.zeros(columns)

    @property
    def scales_rewards(self) -> bool:
        return self._model.normalize and not self._clip_rewards

    def more_outputs(self, batch: Batch) -> dict[str, Array]:
        """What `updated` needs beside the batch's own outputs, or in place of them."""
        if self._clip_rewards:
            return {REWARD: np.clip(batch.reward, -1, 1)}
        if not self._model.normalize:
            return {}
        return {RETURNS: discounted_sums(batch, self._gamma, self._discounted) if self._by_return else batch.reward}

    def clipped(self, experience: Experience) -> Experience:
        """For experience that has not come through `more_outputs`."""
        clipped = {REWARD: np.clip(experience.outputs[REWARD], -1, 1)} if self._clip_rewards else {}
        return experience._replace(outputs=experience.outputs | clipped)

    def updated(self, moments: Moments, experience: Experience, critic: CriticInputs) -> Moments:
        observed = {name: field[: experience.rows] for name, field in experience.inputs.items()}
        samples = dict(self._model.features.samples(observed)) | dict(critic.samples(observed))
        if RETURNS in experience.outputs:
            samples[RETURNS] = experience.outputs[RETURNS][:, None]
        new = {key: merged(moments.get(key), rows) for key, rows in samples.items() if len(rows)}
        for key, moment in new.items():
            if not (abs(moment[1]) + np.sqrt(moment[2]) < _LARGEST).all():
                raise FloatingPointError(f"The env's {key.partition('/')[2] or key} is too large for a 32-bit float.")
        return moments | new

    def statistics(self, moments: Moments, old: Params) -> Params:
        """The parameters that standardise observations."""
        statistics = dict(old)
        for key in moments.keys() - {RETURNS}:
            _, mean, variance = moments[key]
            statistics[f"{key}/origin"] = origin = mean.astype(np.float32)
            statistics[f"{key}/mean"] = (mean - origin).astype(np.float32)
            statistics[f"{key}/scale"] = _inverse_deviation(variance).astype(np.float32)
            statistics[f"{key}/tail"] = np.full(1, TAIL, np.float32)
        return statistics

    def reward_scale(self, moments: Mapping[str, Array]) -> float:
        """They are never clipped, which would make a policy blind to the size of rare large ones."""
        if RETURNS not in moments:
            return 1.0
        _, mean, variance = moments[RETURNS][:, 0]
        # The mean counts too, since rewards may hardly vary.
        variance = max(variance, mean**2 / 16) if self._by_return else variance + mean**2
        return float(_inverse_deviation(variance)) or 1.0


def _inverse_deviation(variance: Array) -> Array:
    """0 for a number that has never varied."""
    return 1 / np.sqrt(np.where(variance > _LARGEST**-2, variance, np.inf))


def steadied(moments: Moments) -> Moments:
    """The same, but those of observations as if from so many that new ones move them slowly."""
    least = np.array([[_STEADY_COUNT], [-np.inf], [-np.inf]])
    return {key: moment if key == RETURNS else np.maximum(moment, least) for key, moment in moments.items()}


def loosened(moments: Moments, count: int) -> Moments:
    """Undoes `steadied`: the moments of observations count for at most that many."""
    most = np.array([[count], [np.inf], [np.inf]])
    return {key: moment if key == RETURNS else np.minimum(moment, most) for key, moment in moments.items()}


def merged(moments: Array | None, rows: Array) -> Array:
    """`[3, size]` count, mean and variance, after also seeing `rows` `[n, size]` (Chan et al., 1979)."""
    seen, old_mean, old_variance = np.zeros((3, rows.shape[1])) if moments is None else moments
    count = seen + len(rows)
    weight = len(rows) / count
    # Measured from the first row, a constant has a variance of exactly 0, and not one of rounding errors.
    offsets = np.subtract(rows.T, rows[:1].T, dtype=np.float64, order="C")
    mean = offsets.sum(1) / len(rows)
    offsets -= mean[:, None]
    shift, spread = rows[0] - old_mean + mean, np.einsum("ij,ij->i", offsets, offsets) / len(rows)
    variance = old_variance * (1 - weight) + spread * weight + shift**2 * weight * (1 - weight)
    return np.stack([count, old_mean + shift * weight, variance])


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
