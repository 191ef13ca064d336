"""The pilot's second part, in one worker: trials of constant actions, of twins and of seeds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from canter.collect.rollout_loop import Acting
from canter.data.ragged import Array
from canter.learn.interface.facts import Effects
from canter.machine import one_blas_thread
from canter.nets.actions.distributions import first_deviation, units_around
from canter.plan import constants, effects
from canter.plan.constants import Constant
from canter.plan.flight import Picker
from canter.plan.trials import Around, Part, Trials, at_random
from canter.workers.worker import Worker

_STEPS_OF_CONSTANT, _STEPS_OF_TWIN, _STEPS_TO_COMPARE = 128, 200, 16
# Pairing costs variety of episodes. It pays from this correlation of twins' rewards, or from the second where the
# actions explain less than that share of the returns.
_LEAST_LUCK, _LEAST_LUCK_IN_RETURNS, _SMALL_SHARE = 0.7, 0.5, 0.15


class Brief(NamedTuple):
    """What to try.

    Attributes:
        seeds: Of the trials, and of the episode with which training then begins.
        length: Of an episode.
        has_rule: Whether there is a base policy.
        correction: The scale of a continuous correction to that.
        may_start: Whether the policy will start at the best constant action, if that is clearly good.
        may_pair: Whether training or a search will pair episodes, if that is found to be sound and useful.
        indexed: The name of the set that the action indexes.
    """

    seeds: tuple[int, int]
    length: float
    steps: float
    seconds: float
    has_rule: bool
    correction: Array | None
    may_start: bool
    may_pair: bool
    indexed: str | None


class Probed(NamedTuple):
    """What the trials have shown. `seeds_decide` is False if it was not tested."""

    constant: Constant | None = None
    effects: Effects | None = None
    seeds_decide: bool = False


def probe(worker: Worker, brief: Brief) -> Probed:
    """Plays, and then resets the env for training."""
    with one_blas_thread():
        probed = _probed(Trials(worker.env_batch.first_alone(brief.seeds[0])), brief)
    worker.env_batch.reset({0: (brief.seeds[1], None)})
    return probed


def _probed(trials: Trials, brief: Brief) -> Probed:
    seed, length, constant = brief.seeds[0] // 2, math.ceil(brief.length), None
    steps, seconds = brief.steps, brief.seconds
    if not brief.has_rule and constants.can_try(trials.group):
        trials.allow(steps / 2, seconds := seconds / 2)
        constant = constants.best_constant(trials, seed, min(length, _STEPS_OF_CONSTANT))
        steps = steps / 2 + trials.steps_left if steps < math.inf else steps
    trials.allow(steps, seconds)
    actor, half = _like_new_policy(trials, brief, constant), math.ceil(min(length, _STEPS_OF_TWIN) / 2)
    found = effects.measure(trials, seed, half, half, actor)
    trials.allow(math.inf, math.inf)
    is_worth_pairing = brief.may_pair and (brief.has_rule or (found is not None and _is_mostly_luck(found)))
    opening = Part(_STEPS_TO_COMPARE, seed, Around(None, None) if brief.has_rule else actor)
    return Probed(constant, found, is_worth_pairing and trials.seeds_decide(seed, opening))


def _is_mostly_luck(found: Effects) -> bool:
    return found.luck > (_LEAST_LUCK_IN_RETURNS if found.share_of_return < _SMALL_SHARE else _LEAST_LUCK)


def _like_new_policy(trials: Trials, brief: Brief, constant: Constant | None) -> Callable[[int], Acting]:
    group = trials.group
    space: Any = group.action.space
    if brief.correction is not None:
        deviation = first_deviation(size := math.prod(space.shape)) * np.broadcast_to(brief.correction, size)
        return Around(space, None, deviation.reshape(space.shape))
    if constant and constant.is_start and brief.may_start:
        centre, unit = (np.reshape(part, space.shape) for part in units_around(space, constant.action.ravel()))
        return Around(space, centre, first_deviation(centre.size) * unit)
    for leaf in (leaf for leaf in group.obs.leaves if leaf.name == brief.indexed and not group.mask_source):
        return lambda entropy: Picker(group, leaf, entropy, stays_within=True)
    return at_random
