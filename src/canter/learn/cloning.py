"""Pretrains the actor of any algorithm by behaviour cloning."""

import math
from collections.abc import Sequence
from typing import Any

from canter.data.group import Group
from canter.data.timings import Timings
from canter.datasets.steps import Steps
from canter.learn.bc import BC
from canter.learn.population import Population
from canter.learn.sources.recorded import Recorded

_EPOCHS, _LEAST_UPDATES, _MOST_UPDATES = 60, 500, 5000
_CLONING = BC(learning_rate=[(0, 3e-3), (1, 1e-4)], minibatch_size=128)


def clone(
    population: Population, names: Sequence[str], steps: Steps, group: Group, devices: Any, timings: Timings
) -> None:
    """Trains those policies' actors, with the statistics that they have. Optimisers and critics stay as they are."""
    options = {"seed": 0, "clip_rewards": False, "devices": devices, "timings": timings}
    clones = Population(_CLONING, population.model, group.without_state(), 1, **options)
    source = Recorded(_CLONING, clones.model, clones.leaves, clones.device, steps)
    for name in names:
        clones.add(name)
        new, state = clones.states[name], population.states[name]
        statistics, params = {key: state.statistics[key] for key in new.statistics}, population.actor_params(state)
        clones.change(name, rng=state.rng, statistics=statistics, source=source)
        clones.set_actor_params(name, {key: params[key] for key in clones.actor_params(new)})
    updates = min(max(_EPOCHS * len(steps.is_last) / _CLONING.minibatch_size, _LEAST_UPDATES), _MOST_UPDATES)
    for number in range(rounds := math.ceil(updates / _CLONING.rollout_steps)):
        clones.rehearse(number / rounds)
    for name in names:
        params = population.actor_params(population.states[name]) | clones.actor_params(clones.states[name])
        population.set_actor_params(name, params)
