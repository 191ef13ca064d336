"""Searches for a gain and an offset on each number of a base policy's action, by playing whole episodes.

A policy gradient sees a rule only through the noise that it adds at each step, and may miss a gain that needs several
numbers to move together. A few constants can be tuned without any noise, on paired episodes, in a small part of a run.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.choice import Choice
from canter.data.group import Group
from canter.data.intervals import LEAST_EPISODES
from canter.data.ragged import Array
from canter.machine import one_blas_thread
from canter.nets.actions.correction import Trim
from canter.plan.trials import Part, Trials, TrialsEndedError, Trimmed
from canter.score.verdicts import Difference
from canter.store.run import Run
from canter.workers.pool import WorkerPool
from canter.workers.worker import Worker

_CANDIDATES, _LEAST_SEEDS = 8, 2  # In a generation, each seed is played by that many candidates.
_LEAST_GENERATIONS, _GENERATIONS_FOR_EACH_NUMBER = 8, 10
_GAIN_STEP, _OFFSET_STEP = 0.15, 0.4  # The first spread of the candidates. An offset's is in units of correction_scale.
_MEAN_RATE, _SPREAD_RATE = 0.7, 0.1
_TIMES_LENGTH = 4

Match = tuple[int, Sequence[Trim]]
"""A seed, and the trims that each play its episode."""


class Trimming(NamedTuple):
    """A trim that has beaten the rule, and by how much, on episodes that the search did not play."""

    trim: Trim
    difference: Difference

    def choices(self) -> dict[str, Choice]:
        reason = f"over {LEAST_EPISODES} new episodes, the rule with this gain and offset was {self.difference}"
        return {
            "base_gain": Choice(list(self.trim.gain), reason),
            "base_offset": Choice(list(self.trim.offset), reason),
        }


def may_search(run: Run, group: Group) -> bool:
    """The trimmed rule takes the rule's place as the best policy, so the search must judge as the run does."""
    is_unset = run.base_policy is not None and run.base_gain is None and run.base_offset is None
    is_judged_alike = not (run.constraints or run.best_by or run.eval_every or isinstance(run.env, list | tuple))
    return is_unset and is_judged_alike and isinstance(group.action.space, spaces.Box)


class Search:
    """A separable natural evolution strategy (Wierstra et al., 2014), with mirrored candidates.

    Args:
        first_seeds: For each worker that plays, the seed with which its first env then begins training.
        length: Of an episode.
        steps: The most that it may take, and likewise `seconds`.
    """

    def __init__(
        self, pool: WorkerPool, first_seeds: Sequence[int], length: float, steps: float, seconds: float
    ) -> None:
        self._pool, self._first_seeds, self._length = pool, first_seeds, length
        self._most_steps, self._seconds, self._began = steps, seconds, perf_counter()
        self._steps = self._episodes = 0
        self._width = max(len(first_seeds), _LEAST_SEEDS)

    def best(self, scale: Array, seed: int, step_seconds: float) -> Trimming | None:
        """None if there is no room to search, or if the result does not clearly beat the rule."""
        least = (_LEAST_GENERATIONS * self._width * _CANDIDATES + 2 * LEAST_EPISODES) * self._length
        if least > self._most_steps or least * step_seconds > self._seconds * len(self._first_seeds):
            return None
        seeds, unchanged = itertools.count(seed), Trim()
        try:
            trim = self._evolved(scale, np.random.default_rng(seed), seeds)
            ours, theirs = np.transpose(self._play([(next(seeds), [trim, unchanged]) for _ in range(LEAST_EPISODES)]))
        except TrialsEndedError:
            return None
        difference = Difference.between(ours.tolist(), theirs.tolist(), "return", minimize=False, is_paired=True)
        return Trimming(trim, difference) if difference.verdict == "better" else None

    def _evolved(self, scale: Array, rng: np.random.Generator, seeds: Iterator[int]) -> Trim:
        mean = np.stack([np.ones_like(scale), np.zeros_like(scale)])
        spread = np.stack([np.full_like(scale, _GAIN_STEP), _OFFSET_STEP * scale])
        for _ in range(_GENERATIONS_FOR_EACH_NUMBER * mean.size):
            noise = rng.standard_normal((self._width, _CANDIDATES // 2, *mean.shape))
            noise = np.concatenate([noise, -noise], 1)
            returns = self._play([(next(seeds), [Trim(*one) for one in mean + spread * row]) for row in noise])
            weights = np.array(list(map(_utilities, returns))) / self._width
            mean += _MEAN_RATE * spread * np.tensordot(weights, noise, 2)
            spread *= np.exp(_SPREAD_RATE * np.tensordot(weights, noise**2 - 1, 2))
            if not self._has_room_for(self._width * _CANDIDATES + 2 * LEAST_EPISODES):
                break
        return Trim(*([float(f"{number:.3g}") for number in row] for row in mean))

    def _has_room_for(self, episodes: int) -> bool:
        used = max(self._steps / self._most_steps, (perf_counter() - self._began) / self._seconds)
        return used * (1 + episodes / self._episodes) <= 1

    def _play(self, matches: Sequence[Match]) -> list[list[float]]:
        """The returns of each match."""
        count, longest = len(self._first_seeds), math.ceil(_TIMES_LENGTH * self._length)
        # What is left of the budget is only an estimate. This limit stops an env that has become far slower.
        seconds = 2 * self._seconds - (perf_counter() - self._began)
        replies = self._pool.ask(
            {at: (play, matches[at::count], longest, seconds, seed) for at, seed in enumerate(self._first_seeds)}
        )
        if None in replies.values():
            raise TrialsEndedError
        played = [replies[at % count][at // count] for at in range(len(matches))]
        self._episodes += sum(map(len, played))
        self._steps += sum(steps for match in played for _, steps in match)
        return [[total for total, _ in match] for match in played]


def _utilities(returns: Sequence[float]) -> Array:
    """They add up to 0, and favour the better half by rank. Equal returns share theirs."""
    order = np.argsort(np.negative(returns))
    by_rank = np.maximum(math.log(len(order) / 2 + 1) - np.log(np.arange(len(order)) + 1), 0)
    are_equal = np.equal.outer(returns, np.take(returns, order))
    return np.asarray(are_equal @ by_rank / are_equal.sum(1) / by_rank.sum() - 1 / len(order))


def play(
    worker: Worker, matches: Sequence[Match], longest: int, seconds: float, first_seed: int
) -> list[list[tuple[float, int]]] | None:
    """In a worker, each episode's return and length. None if one has failed or has not ended."""
    trials = Trials(worker.env_batch.first_alone(first_seed))
    trials.allow(math.inf, seconds)

    def episode(seed: int, actor: Trimmed) -> tuple[float, int]:
        course = trials.play(seed, Part(longest, seed, actor))
        if not course.has_ended:
            raise TrialsEndedError
        return float(course.rewards.sum()), len(course.rewards)

    try:
        with one_blas_thread():
            space = trials.group.action.space
            return [[episode(seed, Trimmed(space, trim)) for trim in trims] for seed, trims in matches]
    except TrialsEndedError:
        return None
    finally:
        worker.env_batch.reset({0: (first_seed, None)})
