"""Shares out, over an episode's steps, a number that the env gives only at its end.

A fill rate is made on all days, and a discounted sum would credit only the last few with it. So a ridge regression
finds what each step adds, from the episodes' totals alone (Arjona-Medina et al., 2019, decompose returns likewise).
Whatever it does not explain stays on the last step, so the shares always add up to the truth.
"""

import math
from collections import deque

import numpy as np

from canter.data.batch import Batch
from canter.data.ragged import Array
from canter.machine import one_blas_thread

_QUANTILES = (0, 0.01, 0.03, 0.1, 0.3, 0.7, 0.9, 0.97, 0.99, 1)
_MOST_NUMBERS, _MOST_STEPS = 40, 100_000
_LEAST_EPISODES, _MOST_EPISODES = 30, 2000
_RIDGES = np.logspace(-4, 2, 13)


class Credit:
    """For one group of agents. Episodes that it has seen only the end of are not learnt from."""

    def __init__(self, columns: int) -> None:
        self._open: list[list[Array]] = [[] for _ in range(columns)]
        self._given: list[Array | float] = [0.0] * columns
        self._episodes = deque[tuple[Array, Array]](maxlen=_MOST_EPISODES)
        self._unfitted = 0
        self._weights: Array | None = None
        self._usual: Array | float = 0.0

    def shares(self, batch: Batch, finals: Array) -> Array:
        """`[T, N, K]`, from the same shape of values at the episodes' ends. They add up to those, less a constant."""
        numbers, done = _numbers(batch), batch.trajectory.done
        shares = (
            np.zeros(finals.shape) if self._weights is None else (self._ramps(numbers) - self._centre) @ self._weights
        )
        for column, length in enumerate(batch.active.sum(0).tolist()):
            if length and not batch.continues[column]:
                self._open[column], self._given[column] = [], 0.0
            start = 0
            for end in done[:length, column].nonzero()[0].tolist():
                given, final = self._given[column] + shares[start:end, column].sum(0), finals[end, column]
                if np.isfinite(final).all():
                    self._episodes.append(
                        (np.concatenate([*self._open[column], numbers[start : end + 1, column]]), final.copy())
                    )
                    self._usual = final.copy() if len(self._episodes) == 1 else self._usual
                    shares[end, column], self._unfitted = final - self._usual - given, self._unfitted + 1
                self._open[column], self._given[column], start = [], 0.0, end + 1
            self._open[column].append(numbers[start:length, column].copy())
            self._given[column] += shares[start:length, column].sum(0)
        if len(self._episodes) >= _LEAST_EPISODES and 4 * self._unfitted >= len(self._episodes):
            with one_blas_thread():
                self._fit()
        return shares

    def _ramps(self, numbers: Array) -> Array:
        """Each number as features that rise from 0 to 1 between two of its quantiles."""
        ramps = np.clip((numbers[..., None] - self._knots) * self._slopes, 0, 1)
        return ramps.reshape(*numbers.shape[:-1], -1)

    def _fit(self) -> None:
        """The last step has weights of its own, so that an outcome such as a crash is left to it."""
        steps = sum(len(numbers) for numbers, _ in self._episodes)
        while steps > _MOST_STEPS and len(self._episodes) > 4 * _LEAST_EPISODES:
            steps -= len(self._episodes.popleft()[0])
        self._unfitted, root = 0, math.sqrt(steps / len(self._episodes))
        sample = np.concatenate([numbers for numbers, _ in self._episodes])[:: 1 + 10 * steps // _MOST_STEPS]
        knots = np.quantile(sample, _QUANTILES, 0).T.astype(np.float32)
        self._knots, self._slopes = knots[:, :-1], 1 / np.where(np.diff(knots) > 0, np.diff(knots), np.inf)
        self._centre = self._ramps(sample).mean(0)
        x = np.array(
            [
                np.concatenate([(ramps.sum(0) - len(ramps) * self._centre) / root, ramps[-1]])
                for ramps in (self._ramps(numbers) for numbers, _ in self._episodes)
            ],
            np.float64,
        )
        y = np.array([final for _, final in self._episodes])
        self._usual = y.mean(0)
        self._weights = ridge(x - x.mean(0), y - self._usual)[: len(self._centre)] / root


def ridge(x: Array, y: Array) -> Array:
    """The weights for centred data, with the penalty that generalised cross-validation finds best for each target."""
    left, values, right = np.linalg.svd(x, full_matrices=False)
    along, penalties = left.T @ y, len(x) * _RIDGES[:, None]
    kept = values**2 / (values**2 + penalties)
    errors = (y**2).sum(0) - (2 * kept - kept**2) @ along**2
    best = (errors / np.maximum(len(x) - 1 - kept.sum(1), 1e-9)[:, None] ** 2).argmin(0)
    return right.T @ ((values / (values**2 + penalties[best])).T * along)  # type: ignore[no-any-return]


def _numbers(batch: Batch) -> Array:
    """`[T, N, F]`: each step's reward, whether it terminated, and what fits of its action and next observation."""
    trajectory, shape = batch.trajectory, batch.reward.shape
    parts = [batch.reward[..., None], batch.terminated[..., None]]
    for leaf in (*batch.group.action.dense, *batch.group.obs.dense):
        if sum(part.shape[-1] for part in parts) + math.prod(leaf.shape) <= _MOST_NUMBERS:
            is_action = leaf.name in trajectory.outputs
            field = trajectory.outputs[leaf.name] if is_action else trajectory.table(leaf.name)[trajectory.next_index()]
            parts.append(field.reshape(*shape, -1))
    return np.nan_to_num(np.concatenate(parts, -1, dtype=np.float32))
