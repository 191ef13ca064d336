"""What a score is: which agents count, and the outcome of playing whole episodes."""

import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from canter.data.batch import Episode
from canter.data.constraints import Constraint
from canter.data.group import RANDOM_POLICY, Agent
from canter.data.infos import as_number
from canter.data.outcomes import Outcome
from canter.score.infos import mean_of_all
from canter.score.movement import Movement
from canter.score.rating import Rating
from canter.score.verdicts import Difference, standard_error
from canter.store.folder import info_title

_ROUNDING = 1e-6


def counted_agents(episode: Episode, opponents: Collection[str]) -> list[Agent]:
    """Those whose policies learn, and so are not `opponents`. If none does, those who did not play at random."""
    players = [agent for agent, name in episode.policies.items() if name != RANDOM_POLICY]
    return [agent for agent in players if episode.policies[agent] not in opponents] or players or list(episode.returns)


def mean_return(episode: Episode, opponents: Collection[str] = ()) -> float:
    returns = [episode.returns[agent] for agent in counted_agents(episode, opponents)]
    total = sum(returns)  # In a zero-sum game this must be exactly 0, or rounding would decide which policy is best.
    return 0.0 if abs(total) < _ROUNDING * sum(map(abs, returns)) else total / max(len(returns), 1)


def is_far_below(returns: Sequence[float], others: Sequence[float]) -> bool:
    """Whether their mean is lower by more than noise can explain, and by a good part of its size."""
    if len(others) < 2:
        return False
    ours, theirs = statistics.fmean(returns), statistics.fmean(others)
    # A few returns that happen to agree may still come from as wide a spread as the others.
    least_error = standard_error(others) * math.sqrt(len(others) / len(returns))
    error = max(standard_error(returns), least_error) if len(returns) > 1 else least_error
    return theirs - ours > max(3 * math.hypot(error, standard_error(others)), 0.2 * max(abs(ours), abs(theirs)))


def returns_by_policy(episodes: Iterable[Episode]) -> dict[str, list[float]]:
    returns: dict[str, list[float]] = {}
    for episode in episodes:
        for agent, value in episode.returns.items():
            returns.setdefault(episode.policies[agent], []).append(value)
    return returns


@dataclass(frozen=True)
class Evaluation:
    """The outcome of playing whole episodes.

    Attributes:
        episodes: In the order of their seeds.
        unfinished: How many of them were stopped at `max_steps`. They count with what they had earned by then.
        info: For each of `info_keys`, its value at the end of each episode, or NaN. With several agents, their mean.
        opponents: The players that do not learn. `returns` and `info` leave them out, as they do random play.
        constraints: The `Outcome` of each, by its text.
        baseline: The run's baseline on the same seeds, if it has one.
        versus_baseline: The difference from the baseline in the return, or in `best_by` if that is set: its `mean`, the
            `low` and `high` of its 95% interval, and a `verdict`.
        rating: In a league's own evaluations, the policy's `value` on Elo's scale, and its standard `error`.
        is_unfinished: For each episode, whether it was stopped at `max_steps`.
        movement: How a single agent's continuous actions changed from step to step, for the finding `chatter`.
    """

    episodes: list[Episode]
    unfinished: int
    info: dict[str, list[Any]] = field(default_factory=dict)
    opponents: Collection[str] = ()
    constraints: dict[str, Outcome] = field(default_factory=dict)
    baseline: "Evaluation | None" = None
    versus_baseline: Difference | None = None
    rating: Rating | None = None
    is_unfinished: Sequence[bool] = ()
    movement: Movement | None = None

    def verdicts(self) -> dict[str, str]:
        """In words, how it stands to the baseline and to each constraint."""
        said = {text: str(outcome) for text, outcome in self.constraints.items()}
        if self.baseline is None or self.versus_baseline is None:
            return said
        said = {text: f"{ours}. For the baseline: {self.baseline.constraints[text]}" for text, ours in said.items()}
        verdict = f"{self.versus_baseline}. The baseline returns {self.baseline.mean:.5g}"
        for key in self.info_keys:
            if not math.isnan(theirs := self.baseline.score(key)):
                verdict += f", with {info_title(key)} {theirs:.5g}"
        if not self.versus_baseline.is_paired:
            verdict += ". A seed does not repeat an episode of this env, so the two played different episodes"
        played = [(one.length, *one.policies.values(), *one.returns.values()) for one in self.episodes]
        lineups = len({tuple(one.policies.values()) for one in self.episodes})
        if len(played) > 2 and len(set(played)) == lineups >= len(set(self.baseline.returns)):
            verdict += ". The episodes went alike, so if nothing is random, this rests on one start"
        return {"Against the baseline": verdict} | said

    @property
    def info_keys(self) -> list[str]:
        """The keys of `info`, without those that a constraint's outcome already reports."""
        limited = {Constraint.parse(text).measure for text in self.constraints}
        return [key for key in self.info if key not in limited]

    def scores(self, key: str | None = None) -> list[float]:
        """Each episode's number for one of `info_keys`, or else its return."""
        return self.returns if key is None else list(map(as_number, self.info[key]))

    @property
    def returns(self) -> list[float]:
        """Of each episode. With several agents, the mean of those whose policies learn."""
        return [mean_return(episode, self.opponents) for episode in self.episodes]

    @property
    def mean(self) -> float:
        """Of `returns`."""
        return statistics.fmean(self.returns)

    def score(self, key: str | None = None) -> float:
        """The mean of one of `info_keys`, or else of the returns. It is NaN if some episode has no number for the key.

        A flag that an episode lacks counts as False.
        """
        return self.mean if key is None else mean_of_all(self.info[key])

    @property
    def by_policy(self) -> dict[str, float]:
        """The mean return of each policy's agents. Those who played at random come under `"random"`."""
        return {name: statistics.fmean(returns) for name, returns in returns_by_policy(self.episodes).items()}

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.episodes)}, unfinished={self.unfinished})"
