"""Measures what actions do, from twins: two plays of one seed whose actions differ at first and then are the same."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from canter.collect.rollout_loop import Acting
from canter.data.ragged import Array
from canter.learn.interface.facts import Effects
from canter.plan.trials import Course, Part, Trials, TrialsEndedError

_TWINS, _LEAST_TWINS, _LEAST_ROWS = 8, 2, 50
_FADED, _QUIET_STEPS = 0.1, 5
_LEAST_ERRORS, _LEAST_CORRELATION = 4.5, 0.25
_SMOOTH = 0.95


class Twin(NamedTuple):
    """Two courses, cut to the same length."""

    one: Course
    other: Course

    @property
    def gaps(self) -> Array:
        """`[T]`, between their rewards."""
        return self.one.rewards - self.other.rewards


def measure(trials: Trials, seed: int, apart: int, after: int, actor: Callable[[int], Acting]) -> Effects | None:
    """The twins' actions differ for `apart` steps, and have the same noise for `after` more."""
    twins = []
    try:
        for own in range(seed, seed + 3 * _TWINS, 3):
            pair = [trials.play(own, Part(apart, own + side, actor), Part(after, own, actor)) for side in (1, 2)]
            steps = min(len(course.rewards) for course in pair)
            twins.append(Twin(*(course.first(steps) for course in pair)))
    except TrialsEndedError:
        pass
    return effects_in(twins, apart) if len(twins) >= _LEAST_TWINS else None


def effects_in(twins: Sequence[Twin], apart: int) -> Effects:
    on_reward = _fading([abs(twin.gaps)[:, None] for twin in twins], apart)
    on_observation = _fading([abs(twin.one.observations - twin.other.observations) for twin in twins], apart)
    have_ended = all(twin.one.has_ended for twin in twins)
    if on_observation is None and have_ended and _are_all_alike(twins):
        on_observation = 0
    have_same_length = all(twin.one.has_ended == twin.other.has_ended for twin in twins)
    returns = np.array([[course.rewards.sum() for course in twin] for twin in twins])
    # Actions differed in only a part of each course, so in a whole one they would do more.
    by_actions = np.mean([twin.gaps.sum() ** 2 / 2 * max(len(twin.gaps) / apart, 1) for twin in twins])
    return Effects(
        luck=_correlation(*(np.concatenate([twin[side].rewards[:apart] for twin in twins]) for side in (0, 1))),
        share_of_return=float(min(by_actions / returns.var(ddof=1), 1.0)) if returns.var() else 1.0,
        delay=max(on_reward or 0, _last_new_effect(twins, apart)),
        reach=None
        if on_reward is None or on_observation is None or not have_same_length
        else max(on_reward, on_observation),
        half_life=_half_life(twins),
    )


def _are_all_alike(twins: Sequence[Twin]) -> bool:
    """Whether the actions have left the observations as they were, as in a contextual bandit."""
    return all(one.observations.size and (one.observations == other.observations).all() for one, other in twins)


def _correlation(x: Array, y: Array) -> float:
    """0 if there are too few numbers, or they never vary."""
    is_measurable = len(x) >= _LEAST_ROWS and np.ptp(x) > 0 and np.ptp(y) > 0
    return float(np.corrcoef(x, y)[0, 1]) if is_measurable else 0.0


def _fading(gaps: Sequence[Array], apart: int) -> int | None:
    """The steps after the last different action until every column of the gaps `[T, size]` has stayed small.

    None if some column does not fade in the steps that most of the twins have, or none was ever moved.
    """
    steps = int(np.median([len(one) for one in gaps]))
    mean = np.mean([one[:steps] for one in gaps if len(one) >= steps], 0)
    if steps < apart + _QUIET_STEPS or not (level := mean[:apart].max(0, initial=0)).any():
        return None
    is_loud = (mean[apart:] > _FADED * level).any(1)
    last = int(is_loud.nonzero()[0].max(initial=-1)) + 1
    return last if last <= len(is_loud) * 3 // 4 else None


def _last_new_effect(twins: Sequence[Twin], apart: int) -> int:
    """The longest lag at which a number of the action predicts a change in the reward. It needs no repeatable seeds."""
    found = 0
    for lag in range(1, max(len(twin.gaps) for twin in twins)):
        rows = [(twin, max(min(apart, len(twin.gaps) - lag), 0)) for twin in twins]
        actions = np.concatenate([(twin.one.actions - twin.other.actions)[:count] for twin, count in rows])
        changes = np.concatenate([np.diff(twin.gaps)[lag - 1 :][:count] for twin, count in rows])
        if len(changes) < _LEAST_ROWS:
            break
        products = actions * changes[:, None]
        # Each product's own square gives its variance, so that one huge reward is no evidence.
        errors = abs(products.sum(0)) / (np.linalg.norm(products, axis=0) + 1e-300)
        sizes = abs(products.sum(0)) / (np.linalg.norm(actions, axis=0) * np.linalg.norm(changes) + 1e-300)
        found = lag if ((errors > _LEAST_ERRORS) & (sizes > _LEAST_CORRELATION)).any() else found
    return found


def _half_life(twins: Sequence[Twin]) -> int | None:
    """None unless the gap between the rewards changes smoothly. A last reward may be a crash's, and is left out."""
    gaps = [twin.gaps[:-1] for twin in twins]
    order = np.sort(np.concatenate(gaps))
    ranks = [order.searchsorted(one) + order.searchsorted(one, "right") for one in gaps]  # So no large reward decides.

    def kept(lag: int) -> float:
        return _correlation(np.concatenate([one[:-lag] for one in ranks]), np.concatenate([one[lag:] for one in ranks]))

    return next(lag for lag in itertools.count(2) if kept(lag) < 1 / 2) if kept(1) > _SMOOTH else None
