"""What an algorithm is told about a run, so that it can choose its default hyperparameters."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from canter.data.choice import Choice

_SHORTEST_HORIZON, _USUAL_HORIZON, _LONGEST_HORIZON = 10, 100, 1000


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
    game: Literal["perfect", "imperfect"] | None
    """In self-play with discrete actions, whether the game is one of perfect information."""
    has_board: bool
    """Whether the observation has a small grid, such as a game's board."""

    def gamma(self, longest_horizon: int) -> Choice:
        """The discount factor that suits the episodes. Its horizon, 1 / (1 - gamma), is at most that many steps."""
        if self.game:
            return _for_horizon(_USUAL_HORIZON, "a game is decided at its end")
        if (episodes := self.episodes) is None:
            return _for_horizon(_USUAL_HORIZON, "too few episodes have ended to go by")
        length, lasting = episodes.length, f"episodes last about {episodes.length:,.0f} steps"
        if episodes.ending == "terminated":
            return _for_horizon(_USUAL_HORIZON, f"{lasting} and can end early")
        if episodes.ending == "timed":
            lasting = f"every episode is terminated at step {length:,.0f}, which is taken for a time limit,"
        if episodes.rewarded > 0.5:
            # Fitted, not derived: short tasks learn best on a small part of an episode, and a gait can need all of it.
            horizon = min(max(length**2 / _LONGEST_HORIZON, _SHORTEST_HORIZON), longest_horizon)
            return _for_horizon(horizon, f"{lasting} and most steps are rewarded")
        if not episodes.rewarded and episodes.returns_differ and length > _USUAL_HORIZON:
            return _for_horizon(min(length, _LONGEST_HORIZON), f"{lasting} and only the last step is rewarded")
        return _for_horizon(_USUAL_HORIZON, f"{lasting} and the reward seldom changes")


def _for_horizon(horizon: float, cause: str) -> Choice:
    return Choice(round(1 - 1 / horizon, 4), f"{cause}, so it looks {horizon:.0f} steps ahead")
