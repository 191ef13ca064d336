"""Agents that share their spaces, and the names under which their arrays are kept."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from gymnasium import spaces

from canter.data.layout import Dense, Layout, Leaf, Space
from canter.data.ragged import Array
from canter.errors import ContractError

Agent: TypeAlias = Hashable
MaskSource: TypeAlias = Literal["observation", "info", "method"]

SOLE_AGENT = "agent"
"""The agent of a Gymnasium env."""
DEFAULT_POLICY, RANDOM_POLICY = "default", "random"
MASK_KEY = "action_mask"
BASE_KEY = "base_action"  # In a run with `base_policy`, the field of the observation that holds the rule's action.

# What an agent has in hand when it acts, beside the leaves of its observation.
MASK, MEMORY, INFO, STATUS, STATE = "mask", "memory", "info", "status", "env_state"
NUMBER = "number/"  # The start of the name of each info key that is kept as a float. It is NaN where there is none.
# A batched env's autoreset mode adds one more: the coming step only resets; the true final observation was not given.
RESETTING, IS_STAND_IN = "resetting", "is_stand_in"
# What a step leaves behind, beside the leaves of its action.
REWARD, TERMINATED, TRUNCATED, POLICY = "reward", "terminated", "truncated", "policy"
TERM = "terms/"  # The start of the name of each term that an extension adds to the reward.
TURN = "turn"  # With two agents: a count of env steps, which skips one between episodes.
SIGN = "sign"  # In self-play by turns: -1 where the next observation is the other player's.
PAIR = "pair"  # With paired episodes: a number above 0, shared by the rows at the same step of the same episode.
EXTRA = "extras/"
LOG_PROB, SAMPLE = EXTRA + "log_prob", EXTRA + "sample"

_ROUNDING = 1e-5


class Group:
    """The agents of an env that have the same spaces. Column `c` is agent `c % A` of env `c // A`.

    Attributes:
        mask_source: Where the env puts its action mask, if it has one.
        multi_agent: Whether the env is PettingZoo's, in which an agent may sit out a step.
        flag: `RESETTING` or `IS_STAND_IN`, if the env needs one.
        state_space: Of the whole env's state, if that is recorded. Unless it `has_own_state`, that is all observations.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        agents: Sequence[Agent] = (SOLE_AGENT,),
        *,
        multi_agent: bool = False,
        mask_source: MaskSource | None = None,
        flag: str | None = None,
        state_space: Space | None = None,
        has_own_state: bool = False,
    ) -> None:
        self.obs = Layout(observation_space, "obs")
        self.action = Layout(action_space, "action")
        self.agents = tuple(agents)
        self.multi_agent, self.mask_source, self.flag = multi_agent, mask_source, flag
        self.state_space, self.has_own_state = state_space, has_own_state

    @property
    def row_bytes(self) -> int:
        """Roughly what one step of one agent takes to record, without the elements of any sets."""
        return 32 + sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in (*self.obs.leaves, *self.action.leaves))

    @property
    def has_choices(self) -> bool:
        """Whether some part of the action is discrete."""
        return any(choice_counts(leaf) is not None for leaf in self.action.leaves)

    def replace(self, **changes: Any) -> "Group":
        """The same agents, with other values for some of the constructor's keywords."""
        names = ("multi_agent", "mask_source", "flag", "state_space", "has_own_state")
        keywords = {name: getattr(self, name) for name in names} | changes
        return Group(self.obs.space, self.action.space, self.agents, **keywords)

    def without_state(self) -> "Group":
        """The same agents, with no state of the whole env."""
        return self.replace(state_space=None, has_own_state=False)

    def columns(self, envs: range) -> slice:
        return slice(envs.start * len(self.agents), envs.stop * len(self.agents))


def choice_counts(leaf: Leaf) -> Array | None:
    """How many values each part of a discrete leaf can take, flat; None for any other leaf."""
    space = leaf.space
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.astype(np.int64).ravel()
    if isinstance(space, spaces.MultiBinary):
        return np.full(np.prod(leaf.shape), 2)
    return None


def bounds(leaf: Leaf) -> tuple[Array, Array]:
    """The least and the greatest value of each part of a dense leaf."""
    if (counts := choice_counts(leaf)) is None:
        return leaf.space.low, leaf.space.high
    low = np.asarray(getattr(leaf.space, "start", 0))
    return low, low + counts.reshape(leaf.shape) - 1


def fitter(leaf: Dense) -> Callable[[Array], Array]:
    """Keeps actions inside their space: a `Box` is clipped, and a choice that does not exist is refused."""
    (low, high), is_box = bounds(leaf), isinstance(leaf.space, spaces.Box)

    def fit(actions: Array) -> Array:
        fitted: Array = np.minimum(np.maximum(actions, low), high)
        wrong = np.isnan(actions) if is_box else fitted != actions
        if 1 in wrong.tobytes():
            raise ContractError(f"{leaf.name}: {actions[wrong][0]} is not in {leaf.space}")
        return fitted

    return fit


def is_outside(values: Array, low: Array, high: Array) -> Array:
    """Whether each value is past its bounds. A float that was scaled to them may pass them by a rounding error."""
    if values.dtype.kind != "f":
        return (values < low) | (values > high)
    slack = _ROUNDING * np.maximum(*(np.nan_to_num(abs(bound), posinf=0) for bound in (low, high)))
    with np.errstate(over="ignore"):
        return (values < low - slack) | (values > high + slack)  # type: ignore[no-any-return]


def mask_size(action: Layout) -> int | None:
    """The length of an action mask: an entry per choice, leaf after leaf. None if some action is not a choice."""
    counts = [choice_counts(leaf) for leaf in action.leaves]
    return None if any(count is None for count in counts) else int(np.concatenate(counts).sum())  # type: ignore[arg-type]


def flat_mask(mask: Any, action_space: Any = None) -> Array:
    """A mask as `Space.sample` takes it (nested, an array per choice) or as sb3-contrib does (flat), made flat."""
    if isinstance(mask, dict) and isinstance(action_space, spaces.Dict):
        return np.concatenate([flat_mask(mask[key], part) for key, part in action_space.spaces.items()])
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        parts = action_space.spaces if isinstance(action_space, spaces.Tuple) else [None] * len(mask)
        return np.concatenate([flat_mask(*pair) for pair in zip(mask, parts, strict=True)])
    return np.asarray(mask).ravel() != 0  # type: ignore[no-any-return]
