"""Chooses how a run explores: with correlated noise, and with a bonus for new observations while rewards are rare."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium import spaces

from canter.data.batch import Episode
from canter.data.choice import Choice
from canter.data.group import REWARD, Group
from canter.data.layout import Dense
from canter.data.ragged import Array
from canter.datasets.steps import Steps
from canter.plan import memory
from canter.store.run import Run

PINK_NOISE = Choice(1.0, "noise that is correlated in time reaches states that white noise does not")

_BONUS = 0.01
_LEAST_TO_FIT, _UNEXPLAINED = 100, 1e-9  # Any more than rounding leaves would be a reward to learn from.
_RARE_IN_EPISODES, _RARE_IN_STEPS, _MOST_DISTINCT = 0.4, 0.02, 0.8


def has_found_reward(episode: Episode, usual_reward: float) -> bool:
    """Whether the episode earned more than a step's usual reward gives, or ended what each step was costing."""
    usual = usual_reward * episode.length
    has_more = any(value > usual and not math.isclose(value, usual, rel_tol=1e-6) for value in episode.returns.values())
    return has_more or usual_reward > 0 or (usual_reward < 0 and not episode.truncated)


def are_rewards_rare(rewards: Array, episodes: Sequence[Episode]) -> bool:
    """Judges from random play. `rewards` are those of the steps that ended no episode."""
    if not len(rewards) or (usual := float(np.median(rewards))) > 0 or (rewards != usual).mean() > _RARE_IN_STEPS:
        return False
    if not episodes:
        return not (rewards > usual).any()
    return sum(has_found_reward(episode, usual) for episode in episodes) < _RARE_IN_EPISODES * len(episodes)


def is_reward_a_cost_of_acting(group: Group, steps: Steps | None) -> bool:
    """Whether the reward is just a cost on the size of a continuous action, so that a policy may stand still."""
    if steps is None or not isinstance(group.action.space, spaces.Box):
        return False
    rewards, actions = (steps.outputs[name][~steps.is_last] for name in (REWARD, group.action.leaves[0].name))
    sizes = abs(actions.reshape(len(actions), math.prod(group.action.space.shape)).astype(np.float64))
    costs = np.column_stack([np.ones(len(sizes)), sizes.sum(1), (sizes**2).sum(1)])
    if len(rewards) < _LEAST_TO_FIT or np.cov(rewards, costs[:, 1])[0, 1] >= 0:
        return False
    return bool((rewards - costs @ np.linalg.lstsq(costs, rewards)[0]).var() < _UNEXPLAINED * rewards.var())


def fingerprints(fields: Sequence[Array]) -> Array:
    """`[R]`: a number for each row of the fields `[R, ...]`. Equal rows, and in effect no others, get equal numbers."""
    rows = [np.ascontiguousarray(field).reshape(len(field), -1).view(np.uint8) for field in fields]
    return np.array(list(map(hash, map(bytes, np.concatenate(rows, 1)))), np.int64)


def choices(run: Run, group: Group, steps: Steps | None, has_rare_rewards: bool) -> Iterator[tuple[str, Choice]]:
    """Gives no choice for a setting that stays off. `steps` are those of the pilot."""
    has_guide = run.base_policy is not None or run.demonstrations is not None or getattr(run.algorithm, "her", None)
    if group.multi_agent or has_guide:
        return
    if run.noise_beta is None and is_reward_a_cost_of_acting(group, steps):
        yield "noise_beta", Choice(1.0, "random play finds only a cost of acting, and correlated noise goes further")
    if (
        run.novelty_bonus is None
        and has_rare_rewards
        and steps is not None
        and _do_observations_repeat(run, group, steps)
    ):
        yield "novelty_bonus", Choice(_BONUS, "random play seldom finds a reward, and sees the same observations again")


def _do_observations_repeat(run: Run, group: Group, steps: Steps) -> bool:
    fields = [steps.inputs[leaf.name] for leaf in memory.leaves_read(run, group) if isinstance(leaf, Dense)]
    return bool(fields) and 1 < len(np.unique(keys := fingerprints(fields))) < _MOST_DISTINCT * len(keys)
