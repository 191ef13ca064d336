"""Findings about a trained controller: what simpler ones achieve, how little actions matter, and chatter."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from canter.data.ragged import Array
from canter.diagnose.findings import Finding

_MUCH_LUCK, _LITTLE_SHARE = 0.7, 0.05
# White noise reverses in two steps of three.
_LEAST_STEPS, _MOST_REVERSALS, _LARGE_CHANGE = 100, 0.75, 0.05


def actions_explain_little(luck: float, share: float, is_paired: bool) -> Iterator[Finding]:
    """`luck` and `share` are those of the pilot's `Effects`."""
    if luck > _MUCH_LUCK and share < _LITTLE_SHARE:
        part = "less than 1%" if share < 0.01 else f"about {share:.0%}"
        advice = "Returns on different seeds say little of a policy, so compare it with a baseline on the same seeds."
        yield Finding(
            "actions_explain_little",
            f"In the pilot, actions accounted for {part} of the variance of returns. The seed decided the rest.",
            advice if is_paired else f"{advice} PPO can cancel that luck in training, with pair_episodes=True.",
        )


def below_constant(action: Array, ours: Sequence[float], theirs: Sequence[float]) -> Finding:
    numbers = np.ravel(action)
    shown = f"{numbers[0]:.4g}" if np.ptp(numbers) == 0 else f"[{', '.join(f'{one:.4g}' for one in numbers)}]"
    return Finding(
        "below_constant",
        f"The best policy returns {np.mean(ours):.5g}, and always taking the action {shown} returns "
        f"{np.mean(theirs):.5g}, over {len(theirs)} episodes.",
        "Give that action as base_policy, so that the run starts from it and never hands over a worse policy.",
    )


def chatter(space: Any, steps: Array, change: Array, reversals: Array) -> Iterator[Finding]:
    """From the `Movement` of an evaluation with the likeliest actions."""
    if not len(steps) or steps[0] < _LEAST_STEPS:
        return
    width = (space.high.astype(float) - space.low).ravel()
    size, share = change / steps / np.where(width > 0, width, np.inf), reversals / steps
    if (is_chatter := (share > _MOST_REVERSALS) & (size > _LARGE_CHANGE)).any():
        at = int((size * is_chatter).argmax())
        yield Finding(
            "chatter",
            f"action[{at}] reverses direction in {share[at]:.0%} of the best policy's steps, and moves by "
            f"{size[at]:.0%} of its range in each, on average.",
            "If that wears an actuator, show the last action in the observation and subtract a cost for its change.",
        )
