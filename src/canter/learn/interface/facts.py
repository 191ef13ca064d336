"""What an algorithm is told about a run, so that it can choose its default hyperparameters."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from canter.data.choice import Choice

_SHORTEST_HORIZON, _USUAL_HORIZON, _LONGEST_HORIZON = 10, 100, 1000
_LONGEST_PLAIN_VECTOR = 32
_TIMES_DELAY, _SHORTEST_WITH_CRASHES, _LEAST_LENGTH_TO_SHORTEN = 3, 25, 60


class Episodes(NamedTuple):
    """How an env's episodes go under random play.

    Attributes:
        length: Their mean number of steps.
        ending: `"truncated"` if they all end at a time limit. `"timed"` if they all report `terminated` at the same
            step, which is a time limit too. Otherwise `"terminated"`.
        rewarded: The share of steps, before an episode's last, whose reward is not the usual one.
        returns_differ: Whether the episodes' returns are not all the same.
    """

    length: float
    ending: Literal["truncated", "timed", "terminated"]
    rewarded: float
    returns_differ: bool


class Effects(NamedTuple):
    """What actions do, from pairs of episodes that have the same seed and, at first, different actions.

    Attributes:
        luck: The correlation of the two episodes' rewards, step by step, while their actions differ.
        share_of_return: The part of the variance of returns that is due to the actions.
        delay: The most steps after which an action was seen to change the reward.
        reach: The steps after which the two episodes are alike again, or None if they did not become so.
        half_life: If the gap between their rewards changes smoothly, the steps in which its autocorrelation halves.
    """

    luck: float
    share_of_return: float
    delay: int
    reach: int | None
    half_life: int | None


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What canter knows of a run before it builds it. `Algorithm.defaults` chooses from these."""

    num_envs: int
    """The number of envs that step in each round."""
    steps: int | None
    """The env steps that the run's budget is expected to hold, or None if it has no budget yet."""
    continuous_actions: int
    """The number of continuous dimensions in an action."""
    observation_bytes: float
    """The size of an observation, with any stacked frames. It is infinite for sets and graphs."""
    is_multi_agent: bool
    """Whether the env is a PettingZoo env."""
    has_constraints: bool
    """Whether the run has constraints."""
    has_module: bool
    """Whether the network's encoder is a PyTorch or Flax module."""
    episodes: Episodes | None
    """What the pilot saw of episodes, or None if it saw too little or did not run."""
    effects: Effects | None = None
    """What the pilot's trials saw of the actions' effects, or None if there were too few."""
    is_slow: bool = False
    """Whether a step takes 0.5 ms or more, so that learning is idle. Only a budget of time can find that."""
    is_paired: bool = False
    """Whether groups of envs play the same episodes, as they do where luck is most of the reward."""
    game: Literal["perfect", "imperfect"] | None
    """In self-play with discrete actions, whether the game is one of perfect information."""
    has_board: bool
    """Whether the observation has a small grid, such as a game's board."""
    has_guide: bool = False
    """Whether the policy starts from a rule, demonstrations, another run or a `start_action`."""
    has_dense_rewards: bool = False
    """Whether the reward changes on most steps, and by more than a cost of acting."""
    has_rare_rewards: bool = False
    """Whether random play seldom gets more than a steady cost, a cost of acting, or nothing."""
    vector_size: int | None = None
    """The numbers that the network reads, if it is just dense layers of up to 128 units. Otherwise None."""

    @property
    def is_plain(self) -> bool:
        """Whether one agent learns from scratch, from a short vector, on a quick env and with no constraints.

        The boldest defaults were measured on such runs. On longer observations they did worse than the usual ones.
        """
        others = self.is_multi_agent, self.has_constraints, self.has_guide, self.is_slow, self.is_paired
        return self.vector_size is not None and self.vector_size <= _LONGEST_PLAIN_VECTOR and not any(others)

    @property
    def can_terminate(self) -> bool:
        """Whether the pilot saw an episode end before a time limit."""
        return self.episodes is not None and self.episodes.ending == "terminated"

    def gamma(self, longest_horizon: int, to_ending: int | None = None) -> Choice:
        """The discount factor that suits the env. Its horizon, 1 / (1 - gamma), is at most that many steps.

        Only an episode that pays nothing before its last step can get a longer one. If episodes can terminate and the
        pilot gives no cause for another horizon, it is `to_ending`, where that is given.
        """
        horizon: float
        if self.game:
            horizon, cause = _USUAL_HORIZON, "a game is decided at its end"
        else:
            horizon, cause = _by_length(self.episodes, longest_horizon)
        if (
            self.effects
            and not self.game
            and (found := _by_effects(self.effects, self.episodes, longest_horizon, horizon))
        ):
            horizon, cause = found
        elif to_ending and self.can_terminate:
            horizon, cause = to_ending, f"{cause}, and the way to their ending is rewarded"
        return Choice(round(1 - 1 / horizon, 4), f"{cause}, so it looks {horizon:.0f} steps ahead")


def _by_length(episodes: Episodes | None, longest: int) -> tuple[float, str]:
    """The horizon and its cause, for lack of any evidence of how far an action's effect reaches."""
    if episodes is None:
        return _USUAL_HORIZON, "too few episodes have ended to go by"
    length, lasting = episodes.length, f"episodes last about {episodes.length:,.0f} steps"
    if episodes.ending == "terminated":
        return _USUAL_HORIZON, f"{lasting} and can end early"
    if episodes.ending == "timed":
        lasting = f"every episode is terminated at step {length:,.0f}, which is taken for a time limit,"
    if episodes.rewarded > 0.5:
        # Fitted, not derived: short tasks learn best on a small part of an episode, and a gait can need all of it.
        horizon = min(max(length**2 / _LONGEST_HORIZON, _SHORTEST_HORIZON), longest)
        return horizon, f"{lasting} and most steps are rewarded"
    if not episodes.rewarded and episodes.returns_differ and length > _USUAL_HORIZON:
        return min(length, _LONGEST_HORIZON), f"{lasting} and only the last step is rewarded"
    return _USUAL_HORIZON, f"{lasting} and the reward seldom changes"


def _by_effects(effects: Effects, episodes: Episodes | None, longest: int, usual: float) -> tuple[float, str] | None:
    """None where the trials give no cause to depart from the `usual` horizon."""
    found: tuple[float, str] | None = None
    can_end = episodes is not None and episodes.ending == "terminated"
    if effects.reach is not None:
        found = max(effects.reach, _SHORTEST_HORIZON), f"an action's effect has faded after {effects.reach} steps"
    elif effects.half_life and episodes and can_end and episodes.length >= _LEAST_LENGTH_TO_SHORTEN:
        # Such a reward measures the state, and already says most of what that is worth. Survival is not the task.
        horizon = min(max(effects.half_life, _SHORTEST_WITH_CRASHES), usual)
        found = horizon, f"the reward changes smoothly, over about {effects.half_life} steps"
    late = min(_TIMES_DELAY * effects.delay, episodes.length if episodes and not can_end else longest)
    if late > (found[0] if found else usual):
        found = late, f"an action still changes the reward {effects.delay} steps later"
    return found and (min(found[0], longest), found[1])
