"""The choices that follow from what a step costs. Only a run with a budget of time makes them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.choice import Choice
from canter.diagnose.findings import duration
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.plan.pilot import EnvFacts

# About what an off-policy update costs for each step. Beside a slower env, its thrift with steps comes cheap.
_SLOW_STEP = 7e-4
_IDLE_LEARNER = 5e-4  # Beside a slower step, even PPO's smallest minibatches take little of the time.
_MOST_NUMBERS = 1024
_LEAST_ROUNDS, _LEAST_ROLLOUT, _USEFUL_ROLLOUT, _EPISODES_FOR_EACH_ENV = 50, 4, 16, 4
_SHARE_TO_WARM_UP, _LEAST_WARM_UP = 0.1, 16


class Pace:
    """How many steps fit into a budget of seconds, on an env whose step has been timed."""

    def __init__(self, facts: EnvFacts, step_seconds: float, seconds: float) -> None:
        self._facts, self._step_seconds, self._seconds = facts, max(step_seconds, 1e-9), seconds
        self._cost = f"a step takes {duration(step_seconds)}, with its share of resets"

    @property
    def is_slow(self) -> bool:
        return self._step_seconds >= _IDLE_LEARNER

    def steps(self, num_envs: int) -> int:
        """The most that the budget can hold."""
        return math.ceil(self._seconds * min(self._facts.parallel, num_envs) / self._step_seconds)

    def algorithm(self) -> Choice:
        group = self._facts.groups[0]
        if self._seconds / self.steps(self._facts.fixed_num_envs or OnPolicyAlgorithm.default_num_envs) < _SLOW_STEP:
            return Choice("ppo", f"{self._cost}, so many steps and cheap updates learn the most")
        space, leaves = group.action.space, group.obs.leaves
        is_small = group.obs.dense == leaves and sum(math.prod(leaf.shape) for leaf in leaves) <= _MOST_NUMBERS
        is_bounded = isinstance(space, spaces.Box) and bool(np.all(space.high / 2 - space.low / 2 < 5e8))
        if group.multi_agent or not is_small or not (is_bounded or isinstance(space, spaces.Discrete)):
            return Choice("ppo", f"{self._cost}, but no off-policy learner suits these spaces")
        return Choice("sac" if is_bounded else "dqn", f"{self._cost}, so it pays to learn from each one many times")

    def num_envs(self, algorithm: Any) -> Choice | None:
        """None where the algorithm's own default fits."""
        usual, parallel = algorithm.default_num_envs, min(self._facts.parallel, OnPolicyAlgorithm.default_num_envs)
        if usual < parallel:
            return (
                Choice(parallel, f"{self._cost}, so each core gets one") if self._step_seconds >= _SLOW_STEP else None
            )
        length = self._facts.episodes.length if self._facts.episodes else 0
        for_each = max(_LEAST_ROUNDS * _USEFUL_ROLLOUT, _EPISODES_FOR_EACH_ENV * length)
        count = max(int(self.steps(usual) / for_each) // parallel, 1) * parallel
        return Choice(count, f"{self._cost}, so more envs would each get too few steps") if count < usual else None

    def limits(self, defaults: Mapping[str, Choice], algorithm: Any, num_envs: int) -> Iterator[tuple[str, Choice]]:
        """A shorter round and a shorter warm-up, where the algorithm's `defaults` would not fit."""
        steps = self.steps(num_envs)
        rollout = max(steps // _LEAST_ROUNDS // num_envs, _LEAST_ROLLOUT)
        has_fixed_updates = getattr(algorithm, "updates", None)  # Shorter rounds would then multiply the updates.
        if "rollout_steps" in defaults and rollout < defaults["rollout_steps"].value and not has_fixed_updates:
            yield "rollout_steps", Choice(rollout, f"{self._cost}, and the budget should hold {_LEAST_ROUNDS} rounds")
        warm_up = max(int(_SHARE_TO_WARM_UP * steps), _LEAST_WARM_UP)
        if "warmup_steps" in defaults and warm_up < defaults["warmup_steps"].value:
            yield "warmup_steps", Choice(warm_up, f"{self._cost}, and the warm-up should take a tenth of the budget")
