"""An episodic exploration bonus: while rewards are rare, an observation that is new in its episode pays a little."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.ragged import Array
from canter.learn.terms import RewardTerm
from canter.plan.exploration import fingerprints, has_found_reward
from canter.train.extension import Feature
from canter.train.progress import Progress
from canter.train.referee import Referee
from canter.train.runner import Runner

_ENOUGH = 0.5  # The bonus is gone once this share of episodes finds a reward.
_EPISODES_TO_AVERAGE, _STEPS_TO_AVERAGE = 32, 4096
_MOST_REMEMBERED = 10_000  # For each env, so that an endless episode takes bounded memory.


class Novelty(Feature):
    """The bonus is less its running mean, so that it pays neither to prolong an episode nor to end it.

    Its unit is the largest reward that has been found, so the env's own units do not matter.
    """

    name = "novelty"

    def __init__(self, runner: Runner, referee: Referee) -> None:
        self._size, self._clock = runner.run.novelty_bonus or 0.0, runner.clock
        pairs = zip(runner.resources.groups, runner.policies.models, strict=True)
        self._leaves = {group.agents: model.obs.dense for group, model in pairs}
        self._seen: dict[tuple[Any, int], set[int]] = {}
        self._usual_reward: float | None = None
        self._mean: float | None = None
        self._found = self._largest = 0.0

    def state(self) -> Mapping[str, Any]:
        return {"usual_reward": self._usual_reward, "mean": self._mean, "found": self._found, "largest": self._largest}

    def restore(self, state: Any) -> None:
        self._usual_reward, self._mean = state["usual_reward"], state["mean"]
        self._found, self._largest = float(state["found"]), float(state["largest"])

    @property
    def weight(self) -> float:
        """Once any reward has been found, it also falls over the budget, so that the last policy is free of it."""
        left = 1 - self._clock.progress if self._found else 1.0
        unit = self._largest or 1.0
        return self._size * unit * left * max(1 - self._found / _ENOUGH, 0.0)

    def reward_terms(self) -> Mapping[str, RewardTerm]:
        return {"bonus": RewardTerm(self._bonuses, self.weight)}

    def after_round(self, progress: Progress) -> Mapping[str, float]:
        return {"novelty_bonus": self.weight}

    def _bonuses(self, batch: Batch) -> Array:
        """`[T, N]`."""
        if not batch.active.any():
            return np.zeros(batch.reward.shape)
        self._note_rewards(batch)
        if not self.weight:
            self._seen.clear()
            return np.zeros(batch.reward.shape)
        is_new = self._are_new(batch)
        share, rate = float(is_new[batch.active].mean()), min(int(batch.active.sum()) / _STEPS_TO_AVERAGE, 1.0)
        self._mean = share if self._mean is None else self._mean + rate * (share - self._mean)
        return is_new - self._mean

    def _note_rewards(self, batch: Batch) -> None:
        rewards = batch.reward[batch.active]
        if self._usual_reward is None:
            self._usual_reward = float(np.median(rewards))
        self._largest = max(self._largest, float(abs(rewards).max()))
        for episode in batch.episodes:
            self._found += (has_found_reward(episode, self._usual_reward) - self._found) / _EPISODES_TO_AVERAGE

    def _are_new(self, batch: Batch) -> Array:
        """`[T, N]`: whether each step leads to an observation that its episode has not had before."""
        trajectory, agents, (_, columns) = batch.trajectory, batch.group.agents, batch.reward.shape
        is_new = np.zeros(batch.reward.shape, bool)
        if not (leaves := self._leaves[agents]):
            return is_new
        keys = fingerprints([trajectory.table(leaf.name) for leaf in leaves])
        before, after = keys[: is_new.size].reshape(is_new.shape).T.tolist(), keys[trajectory.next_index()].T.tolist()
        starts = np.concatenate([~batch.continues[None], trajectory.done[:-1]]).T.tolist()
        for column, length in zip(range(columns), batch.active.sum(0).tolist(), strict=True):
            seen = self._seen.setdefault((agents, column), set())
            for step in range(length):
                if starts[column][step] or len(seen) >= _MOST_REMEMBERED:
                    seen.clear()
                seen.add(before[column][step])
                is_new[step, column] = after[column][step] not in seen
        return is_new
