"""Starts a policy of any algorithm as a copy of a teacher."""

import copy
import math
from typing import Any

from canter.data.group import Group
from canter.data.timings import Timings
from canter.learn.bc import BC
from canter.learn.population import Population
from canter.logs.steps import Steps

_EPOCHS, _LEAST_UPDATES, _MOST_UPDATES = 60, 500, 5000
_CLONING = BC(learning_rate=[(0, 3e-3), (1, 1e-4)], minibatch_size=128)


def clone(population: Population, names: list[str], steps: Steps, group: Group, devices: Any, timings: Timings) -> None:
    """Trains their actors by `BC`, with the statistics that they have. Optimisers and critics stay as they are."""
    group = copy.copy(group)
    group.state_space = None
    pupils = Population(
        _CLONING, population.model, group, 1, seed=0, clip_rewards=False, devices=devices, timings=timings
    )
    pupils.set_demonstrations(steps)
    for name in names:
        pupils.add(name)
        pupil, state = pupils.states[name], population.states[name]
        pupil.rng, pupil.statistics = state.rng, {key: state.statistics[key] for key in pupil.statistics}
        own = population.actor_params(state)
        pupil.arrays = pupils.learner.with_actor(pupil.arrays, {key: own[key] for key in pupils.actor_params(pupil)})
    updates = min(max(_EPOCHS * len(steps.is_last) / _CLONING.minibatch_size, _LEAST_UPDATES), _MOST_UPDATES)
    for number in range(rounds := math.ceil(updates / _CLONING.rollout_steps)):
        pupils.learn_offline(number / rounds)
    for name in names:
        state = population.states[name]
        params = population.actor_params(state) | pupils.actor_params(pupils.states[name])
        state.arrays = population.learner.with_actor(state.arrays, params)
