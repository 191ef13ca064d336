"""The choices that follow from what a step costs. Only a run with a budget of time makes them."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from canter.data.group import Group
from canter.diagnose.findings import duration
from canter.store.run import Choice, Run

# About what an off-policy update costs for each step. Beside a slower env, its thrift with steps comes cheap.
_SLOW_STEP = 7e-4
_MOST_NUMBERS = 1024
_LEAST_ROUNDS, _LEAST_ROLLOUT = 50, 4


def choose_algorithm(groups: Sequence[Group], step_seconds: float | None) -> Choice:
    """`step_seconds` is the time that passes for each step of all the workers together, or None if it is not timed."""
    if step_seconds is None:
        return Choice("ppo", "it learns the most in a second, unless the env is slow")
    cost, (group, *_) = f"a step takes {duration(step_seconds)}", groups
    if step_seconds < _SLOW_STEP:
        return Choice("ppo", f"{cost}, so many steps and cheap updates learn the most")
    space, leaves = group.action.space, group.obs.leaves
    is_small = group.obs.dense == leaves and sum(math.prod(leaf.shape) for leaf in leaves) <= _MOST_NUMBERS
    is_bounded = isinstance(space, spaces.Box) and bool(np.all(space.high / 2 - space.low / 2 < 5e8))
    if group.multi_agent or not is_small or not (is_bounded or isinstance(space, spaces.Discrete)):
        return Choice("ppo", f"{cost}, but no off-policy learner suits these spaces")
    return Choice("sac" if is_bounded else "dqn", f"{cost}, so it pays to learn from each one many times")


def shorter_round(run: Run, seconds: float, step_seconds: float) -> dict[str, Choice]:
    """A run can only end between rounds, and learns little in a few."""
    steps = max(int(seconds / _LEAST_ROUNDS / (step_seconds * (run.num_envs or 1))), _LEAST_ROLLOUT)
    if steps >= run.algorithm.rollout_steps or getattr(run.algorithm, "updates", None):
        return {}
    reason = f"a step takes {duration(step_seconds)}, and the budget should have room for {_LEAST_ROUNDS} rounds"
    return {"rollout_steps": Choice(steps, reason)}
