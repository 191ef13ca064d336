"""Notices a policy that ends its episodes on purpose, because the penalty for that costs less than going on."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from canter.data.batch import Batch
from canter.diagnose.findings import Finding

_EPISODES, _LEAST_EPISODES, _LEAST_SHARE, _MOST_LENGTH = 200, 16, 0.8, 0.6


class QuitWatch:
    """Follows how a run's last episodes have ended, and how long its episodes once were."""

    def __init__(self) -> None:
        self._last_rewards = deque[float](maxlen=_EPISODES)  # NaN for an episode that was truncated.
        self._lengths = deque[int](maxlen=_EPISODES)
        self._longest, self._step_reward = 0.0, 0.0

    def add(self, batches: Sequence[Batch]) -> None:
        batch = batches[0]
        if batch.group.multi_agent:  # There an agent's end may be another's doing.
            return
        done = batch.trajectory.done
        self._last_rewards.extend(np.where(batch.terminated[done], batch.reward[done], np.nan)[-_EPISODES:].tolist())
        self._lengths.extend(episode.length for episode in batch.episodes[-_EPISODES:])
        if (goes_on := batch.active & ~done).any():
            self._step_reward = float(batch.reward[goes_on].mean())
        if len(self._lengths) >= _LEAST_EPISODES:
            self._longest = max(self._longest, sum(self._lengths) / len(self._lengths))

    def finding(self, gamma: float) -> Finding | None:
        if len(self._lengths) < _LEAST_EPISODES or self._step_reward >= 0:
            return None
        last, length = np.array(self._last_rewards), sum(self._lengths) / len(self._lengths)
        penalties = last[last < self._step_reward]
        if len(penalties) < _LEAST_SHARE * len(last) or length > _MOST_LENGTH * self._longest:
            return None
        penalty, cost = -float(penalties.mean()), -self._step_reward
        if penalty * (1 - gamma) > cost:  # Going on would be the cheaper, so the policy fails and does not quit.
            return None
        return Finding(
            "ends_episodes_early",
            f"{len(penalties) / len(last):.0%} of the last episodes terminate with a penalty of about {penalty:.3g}. "
            f"They last {length:.3g} steps, where they once lasted {self._longest:.3g}. Each other step costs "
            f"{cost:.3g}, so ending an episode is cheaper than {penalty / cost:.0f} more such steps.",
            f"Add more than {cost:.3g} to the reward of every step, or raise that penalty, so that going on pays.",
        )
