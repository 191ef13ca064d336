"""The choices that follow from the pilot's trials: where a new policy starts, and whether episodes are paired."""

from collections.abc import Iterator

from gymnasium import spaces

from canter.data.choice import Choice
from canter.data.group import Group
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.plan.probe import Probed
from canter.store.run import Run


def _may_be_on_policy(run: Run) -> bool:
    return run.algorithm is None or isinstance(run.algorithm, OnPolicyAlgorithm)


def may_pair(run: Run) -> bool:
    return run.pair_episodes is None and _may_be_on_policy(run)


def shapes_own_noise(run: Run, group: Group) -> bool:
    has_guide = run.base_policy is not None or run.demonstrations is not None or run.start_from is not None
    return isinstance(group.action.space, spaces.Box) and _may_be_on_policy(run) and not has_guide


def may_start(run: Run, group: Group) -> bool:
    return run.start_action is None and shapes_own_noise(run, group)


def choices(run: Run, group: Group, probed: Probed) -> Iterator[tuple[str, Choice]]:
    """It gives none for a setting that stays off, unless a base policy would lead one to expect it."""
    if may_start(run, group) and probed.constant and probed.constant.is_start:
        action = [float(f"{number:.6g}") for number in probed.constant.action.ravel()]
        reason = "that constant action clearly beats random play, and is a small part of the range"
        yield "start_action", Choice(action[:1] if len(set(action)) == 1 else action, reason)
    if may_pair(run) and probed.seeds_decide:
        yield (
            "pair_episodes",
            Choice(True, "a seed repeats an episode, so envs can share their luck and it cancels out"),
        )
    elif may_pair(run) and run.base_policy is not None:
        yield "pair_episodes", Choice(False, "the pilot has not shown that a seed decides an episode")
