"""`Objective`: how a policy is evaluated, and what it means for one policy to be better than another.

The best policy of a run, `tune` and `--seeds` all decide by it.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from canter.collect.fixed_players import FixedPlayer
from canter.collect.weights import Lineup
from canter.data.infos import as_number
from canter.data.outcomes import Outcome, shortfall
from canter.score.evaluation import Evaluation
from canter.score.evaluator import Evaluator
from canter.score.players import Players
from canter.score.settling import Settling
from canter.score.verdicts import standard_error
from canter.store.run import Run

_EPISODES, _EPISODES_FOR_VERDICT, _SECONDS_TO_SETTLE = 20, 50, 5.0
_CONFIDENCE, _ERRORS_IN_TRAINING = 0.95, 3.0
_BASELINE = "the baseline"

Recent = Mapping[str | None, Sequence[float]]
"""The numbers of training's last episodes, for each measure. Their returns are under None."""


class Standing(NamedTuple):
    """Ranks policies, greatest first. Keeping the constraints, or coming nearer to that, outranks any score.

    Attributes:
        nearness: 0 within every limit by a margin for noise, and otherwise the negated distance past them.
        shown: The negated number of constraints that are not shown to be kept.
        value: The mean score, negated if a lower one is the better.
    """

    nearness: float
    shown: int
    value: float


class Score(NamedTuple):
    """An evaluation as a candidate for the best. `values` has each episode's score, and `training` the recent ones."""

    standing: Standing
    values: Sequence[float]
    training: Sequence[float]
    evaluation: Evaluation


class Objective:
    """Judges by the mean return, or by the mean of the info key `best_by`, within any constraints.

    Attributes:
        share: The steps that the run's own evaluations may take, for each step of training.
        least_episodes: The fewest in one of those evaluations.
        least_midway: The fewest in one before the run's end. Where that many are too dear, the last gets them all.
        most_episodes: The most that are worth playing in one of them.
        may_sample: Whether the run may find that sampled actions do better than the likeliest.
    """

    may_sample = True

    def __init__(self, run: Run) -> None:
        self.run, self.sign = run, -1 if run.minimize else 1
        # A run aims at its constraints by its evaluations, and any noise in those must be left as a margin.
        self.share, self.least_episodes, self.most_episodes = (0.07, 3, 500) if run.constraints else (0.05, 5, 50)
        self.least_midway = self.least_episodes
        if run.base_policy is not None:  # A correction gains little, and it takes more episodes to show that.
            self.share, self.least_midway = 0.07, _EPISODES

    def can_compare(self, learners: Collection[str], is_multi_agent: bool) -> bool:
        """Whether a higher score means a better policy. It does not where the opponents learn or change."""
        has_fixed_opponents = self.run.matchmaker is None and (not is_multi_agent or bool(self.run.eval_lineup))
        return self.run.best_by is not None or (has_fixed_opponents and len(learners) == 1)

    def evaluate(
        self,
        evaluator: Evaluator,
        players: Players,
        episodes: int | None,
        *,
        lineup: Lineup | None = None,
        baseline: FixedPlayer | None = None,
        extend: Callable[[Evaluation, float], int] | None = None,
        **rules: Any,
    ) -> Evaluation:
        """As `Trainer.evaluate`. `extend` is as a `Settling`, and the other `rules` are those of `Evaluator.score`."""
        if episodes is None:
            episodes = _EPISODES_FOR_VERDICT if baseline or self.run.constraints else _EPISODES
            extend = None if rules.get("trace") else Settling(seconds=_SECONDS_TO_SETTLE)
        if extend:
            rules["extend"] = lambda evaluation, seconds: extend(self._judged(evaluation), seconds)
        lineup = self.run.eval_lineup if lineup is None else lineup
        return self._judged(self._play(evaluator, players, episodes, lineup, baseline, rules))

    def _play(
        self,
        evaluator: Evaluator,
        players: Players,
        episodes: int,
        lineup: Lineup,
        baseline: FixedPlayer | None,
        rules: Mapping[str, Any],
    ) -> Evaluation:
        return evaluator.score(players, episodes, lineups=[lineup], baseline=baseline, **rules)

    def _judged(self, evaluation: Evaluation) -> Evaluation:
        outcomes = {
            limit.text: Outcome.of(
                limit, list(map(as_number, evaluation.info[limit.measure])), evaluation.is_unfinished
            )
            for limit in self.run.limits
        }
        baseline = evaluation.baseline and self._judged(evaluation.baseline)
        return dataclasses.replace(evaluation, constraints=outcomes, baseline=baseline)

    def standing(self, value: float, distance: float, unshown: int) -> Standing:
        """For a mean score, how far the policy is past its limits, and how many are not shown to be kept."""
        return Standing(-distance, -unshown, self.sign * value)

    def score(self, evaluation: Evaluation, recent: Recent) -> Score:
        """`recent` is empty for any policy but the one that is now training."""
        distance, unshown = shortfall(self.run.limits, self._pooled_outcomes(evaluation, recent))
        standing = self.standing(evaluation.score(self.run.best_by), distance, unshown)
        values, training = evaluation.scores(self.run.best_by), recent.get(self.run.best_by, ())
        return Score(standing, [self.sign * one for one in values], [self.sign * one for one in training], evaluation)

    def _pooled_outcomes(self, evaluation: Evaluation, recent: Recent) -> dict[str, Outcome]:
        """Where an evaluation is too short to settle a rate, luck would pick the best. So training's join it."""
        outcomes = dict(evaluation.constraints)
        for limit in self.run.limits:
            if outcomes[limit.text].is_rate and outcomes[limit.text].verdict == "not shown":
                pooled = Outcome.of(limit, [*evaluation.scores(limit.measure), *recent.get(limit.measure, ())])
                if limit.excess(pooled.value) > limit.excess(outcomes[limit.text].value):
                    outcomes[limit.text] = pooled._replace(holds=False, verdict="not shown", episodes_needed=None)
        return outcomes

    def is_better(self, new: Score, old: Score) -> bool:
        """Whether the new policy wins by more than luck, on the episodes that both have played.

        It does if a paired t-test says so, or if it did at least as well in every episode. A smaller lead counts only
        if the episodes of training, which are other and more, have clearly improved too.
        """
        from scipy.special import stdtrit  # Workers import this package, and have no need of SciPy.

        if new.standing[:-1] != old.standing[:-1]:
            return new.standing > old.standing
        gains, lead = _gains(new, old), _lead(new, old)
        if min(gains) >= 0 and (max(gains) > 0 or new.standing >= old.standing):
            return True
        if len(gains) > 1 and lead > stdtrit(len(gains) - 1, _CONFIDENCE):
            return True
        noise = _ERRORS_IN_TRAINING * math.hypot(standard_error(new.training), standard_error(old.training))
        return lead > 0 and noise < math.inf and statistics.fmean(new.training) - statistics.fmean(old.training) > noise

    def needs_more_episodes(self, new: Score, old: Score) -> bool:
        """Whether the old policy should play the further episodes that the new one has, to settle which is better."""
        is_open = new.standing[:-1] == old.standing[:-1] and not self.is_better(new, old) and _lead(new, old) > -1
        return is_open and len(old.values) < len(new.values)


class GameObjective(Objective):
    """In self-play, a policy meets the baseline or random play, from both seats, unless there is a lineup."""

    def _play(
        self,
        evaluator: Evaluator,
        players: Players,
        episodes: int,
        lineup: Lineup,
        baseline: FixedPlayer | None,
        rules: Mapping[str, Any],
    ) -> Evaluation:
        if lineup:
            return super()._play(evaluator, players, episodes, lineup, baseline, rules)
        named, rival = players.named, _BASELINE if baseline else None
        players = players._replace(
            named=lambda name: baseline if baseline and name == _BASELINE else named(name), baselines=[_BASELINE]
        )
        lineups = from_both_seats(dict.fromkeys(players.default_lineup, rival))
        return evaluator.score(players, episodes, lineups=lineups, versus=rival, **rules)


def objective_for(run: Run) -> Objective:
    return GameObjective(run) if run.self_play else Objective(run)


def from_both_seats(rival: Lineup) -> list[Lineup]:
    """Two lineups, from a rival's player for each of two agents. The policy has the first seat in the first."""
    return [{agent: name} for agent, name in reversed(list(rival.items()))]


def _gains(new: Score, old: Score) -> list[float]:
    return [ours - theirs for ours, theirs in zip(new.values, old.values, strict=False)]


def _lead(new: Score, old: Score) -> float:
    """The mean gain in the episodes that both have played, in standard errors."""
    mean, error = statistics.fmean(gains := _gains(new, old)), standard_error(gains)
    return mean / error if 0 < error < math.inf else mean and math.copysign(math.inf, mean)
