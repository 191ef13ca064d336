"""Hindsight experience replay (Andrychowicz et al., 2017), with goals from later in the same episode."""

from collections.abc import Callable
from typing import Any

import numpy as np

from canter.data.group import REWARD, TERMINATED
from canter.data.layout import Layout
from canter.data.ragged import Array
from canter.data.spaces import same_form
from canter.envs import attributes
from canter.errors import UsageError, warn
from canter.learn.sources.buffer import Drawn, ReplayBuffer
from canter.learn.sources.experience import RETURNS, Experience

ACHIEVED, DESIRED = "obs['achieved_goal']", "obs['desired_goal']"

GoalFunction = Callable[[Array, Array], Array]
"""From achieved and desired goals `[K, ...]` to `[K]`."""


class Hindsight:
    """Gives drawn transitions other goals.

    Args:
        env: One that is never stepped, for its `compute_reward` and any `compute_terminated`.
        ratio: Relabelled transitions for each that keeps its goal.

    Attributes:
        leaves: The two goals.
    """

    def __init__(self, env: Any, obs: Layout, ratio: int) -> None:
        by_name = {leaf.name: leaf for leaf in obs.dense}
        example = np.zeros(by_name[ACHIEVED].shape, by_name[ACHIEVED].dtype) if ACHIEVED in by_name else np.zeros(1)
        reward, terminated = _method(env, "compute_reward", example), _method(env, "compute_terminated", example)
        missing = [f"no array {name}" for name in (ACHIEVED, DESIRED) if name not in by_name]
        if reward is None:
            missing.append("no method compute_reward(achieved_goal, desired_goal, info)")
        if missing:
            raise UsageError(
                f"her needs a goal env, as Gymnasium-Robotics has them. This one has {', and '.join(missing)}."
            )
        self.leaves = achieved, desired = by_name[ACHIEVED], by_name[DESIRED]
        if achieved.shape != desired.shape or not (
            same_form(achieved.space, desired.space) or desired.dtype.kind == "f"
        ):
            raise UsageError(f"her needs goals of one form, not {achieved.space} achieved and {desired.space} desired.")
        self._reward = _on_batches(reward, example, np.float64)
        self._terminated = _on_batches(terminated, example, bool) if terminated else None
        self._share, self._has_warned = ratio / (ratio + 1), False

    def relabelled(self, drawn: Drawn, replay: ReplayBuffer, rng: np.random.Generator) -> Drawn:
        """Each step of a transition is paid anew, and it ends at the first that terminates under its new goal."""
        count = len(drawn.valid)
        chosen = np.flatnonzero(rng.random(count) < self._share)
        if not len(chosen):
            return drawn
        goals = replay.following(ACHIEVED, replay.later(rng, drawn.slots[chosen, 0]))
        is_real = drawn.valid[chosen]
        slots, step_goals = drawn.slots[chosen][is_real], goals.repeat(is_real.sum(1), 0)
        achieved, has_ended = replay.following(ACHIEVED, slots), drawn.columns[TERMINATED][chosen][is_real]
        if self._terminated:  # An end that the old goal does not explain, such as a fall, stays an end.
            if (ended := has_ended.nonzero()[0]).size:
                has_ended[ended] = ~self._terminated(achieved[ended], replay.following(DESIRED, slots[ended]))
            has_ended |= self._terminated(achieved, step_goals)
        rewards, ends = np.zeros(is_real.shape, np.float32), np.zeros(is_real.shape, bool)
        rewards[is_real], ends[is_real] = self._reward(achieved, step_goals), has_ended
        drawn.columns[REWARD][chosen], drawn.columns[TERMINATED][chosen] = rewards, ends
        drawn.valid[chosen] = is_real & (ends.cumsum(1) == ends)
        desired = drawn.inputs[DESIRED]
        desired[chosen] = desired[count + chosen] = goals
        on_the_way = desired[2 * count :].reshape(count, len(desired) // count - 2, *goals.shape[1:])
        on_the_way[chosen] = goals[:, None]
        return drawn

    def as_successes(self, experience: Experience) -> Experience:
        """The same steps as if each had reached its goal.

        The normaliser takes these in too. Real goals may be all alike, and real successes too rare to set a scale by.
        """
        inputs, rows = experience.inputs, experience.rows
        achieved = inputs[ACHIEVED][experience.next]
        is_same = np.isclose(self._reward(achieved, inputs[DESIRED][:rows]), experience.outputs[REWARD], 1e-3, 1e-5)
        if is_same.mean() < 0.9 and not self._has_warned:
            self._has_warned = True
            warn(
                "compute_reward does not give the rewards that step gives, so her would learn from two tasks at once. "
                "Look for a wrapper that changes rewards, or for a use of info, which compute_reward gets empty."
            )
        successes = {RETURNS: self._reward(achieved, achieved)} if RETURNS in experience.outputs else {}
        return experience._replace(inputs=inputs | {DESIRED: inputs[ACHIEVED]}, outputs=experience.outputs | successes)


def _method(env: Any, name: str, goal: Array) -> Any:
    """None if the env lacks it, or has only the stub that it inherits from Gymnasium-Robotics' `GoalEnv`."""
    try:
        method = attributes.get(env, name)
    except AttributeError:
        return None
    try:
        method(goal, goal, {})
    except NotImplementedError:
        return None
    except Exception:  # It may take only batches. `_on_batches` finds that out, and reports any real fault.
        pass
    return method


def _on_batches(function: Callable[..., Any], example: Array, dtype: Any) -> GoalFunction:
    """The function on whole batches if it gives a result for each row of one, and otherwise on each row.

    Gymnasium-Robotics' `compute_terminated` gives one flag, however many rows it is given.
    """

    def on_batch(achieved: Array, desired: Array) -> Array:
        return np.asarray(function(achieved, desired, np.full(len(achieved), {})), dtype)

    def on_each(achieved: Array, desired: Array) -> Array:
        return np.array([function(*pair, {}) for pair in zip(achieved, desired, strict=True)], dtype).reshape(-1)

    goals = np.stack([example] * (example.size + 1))  # So that no axis of a goal can pass for the rows.
    try:
        return on_batch if on_batch(goals, goals).shape == (len(goals),) else on_each
    except (ValueError, TypeError, IndexError, AttributeError):
        pass
    try:
        on_each(goals[:1], goals[:1])
    except Exception as error:
        error.add_note(f"Raised by {getattr(function, '__name__', function)}, which her calls with an empty info.")
        raise
    return on_each
