"""The run's own evaluations, which find its best policy. They play other episodes than any that are reported."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from canter.data.batch import Episode
from canter.score.evaluation import Evaluation, is_far_below
from canter.score.evaluator import MAX_STEPS
from canter.score.settling import Settling
from canter.store.run import Purpose, Run
from canter.train.clock import Clock, Scores, mean
from canter.train.league import League, plays_league
from canter.train.policies import PolicyMap

# They may take this many steps for each step of training. With one env to a worker, a step can take twice as long.
_SHARE, _SHARE_WITH_LIMITS, _LEAST_WITH_LIMITS = 0.05, 0.07, 3
_EPISODE_STEPS = 50  # Starting an episode takes as long as about this many steps.
_OPENING_ROUNDS = 2  # And starting the envs as long as about this many rounds.
_LEAST_EPISODES, _MOST_EPISODES, _MOST_EVALUATIONS = 5, 50, 10
_MOST_EPISODES_TO_JUDGE = 500  # With constraints, where any noise must be left as a margin, and for a rating.
_LEAST_GAMES = 40


class Plan(NamedTuple):
    """One evaluation. Only one that `eval_every` asks for can end the run."""

    episodes: int
    max_steps: int = MAX_STEPS
    is_periodic: bool = False


class Evaluations:
    """Without `eval_every`, they are taken as their allowance of steps permits. No clock steers that.

    Args:
        score: As `Evaluator.score`, of the present policies.
        fewest_episodes: Fewer would take as long.
    """

    def __init__(
        self,
        run: Run,
        clock: Clock,
        scores: Scores,
        policies: PolicyMap,
        score: Callable[..., Evaluation],
        fewest_episodes: int,
        league: League,
    ) -> None:
        self._league = league
        self._clock, self._scores, self._policies, self._score = clock, scores, policies, score
        # Constraints are aimed at by evaluations, so they get more, and shorter ones.
        self._share = _SHARE_WITH_LIMITS if run.constraints else _SHARE
        self._fewest = max(fewest_episodes, _LEAST_WITH_LIMITS if run.constraints else _LEAST_EPISODES)
        self._step_seconds: float | None = None

    def due(self, run: Run, round_steps: int, *, is_allowed: bool, is_last: bool) -> Plan | None:
        """After a round. `is_allowed` says whether it may take one that the user has not asked for."""
        clock = self._clock
        if clock.evaluated_at == clock.steps:
            return None
        if run.eval_every:
            is_periodic = clock.is_due(run.eval_every, round_steps)
            return Plan(run.episodes_to_score, is_periodic=is_periodic) if is_periodic or is_last else None
        if run.eval_every == 0 or not is_allowed or not self._scores.recent:
            return None
        each, allowance = self._episode_steps(), self._share * clock.steps - clock.eval_steps
        least, total = (
            max(run.eval_episodes or (_LEAST_GAMES if _is_rated(run) else 0), self._fewest) * each,
            clock.steps / (clock.progress(run) or 1.0),
        )
        if not clock.eval_steps:
            allowance -= _OPENING_ROUNDS * round_steps
        if is_last:  # The last weights are always a candidate beside any others, unless earlier calls are in debt.
            is_due = allowance >= (0 if clock.eval_steps else least)
        else:
            leaves_last = allowance + self._share * (total - clock.steps) >= 2 * least
            is_due = (
                allowance >= least and leaves_last and clock.steps - clock.evaluated_at >= total / _MOST_EVALUATIONS
            )
        return Plan(self._episodes(run, allowance), self._scores.longest_to_play) if is_due else None

    def seconds_of_last(self, run: Run, training_step_seconds: float) -> float:
        """About how long the evaluation of the last weights will take."""
        if not (run.eval_every or self._clock.eval_steps) or not self._scores.recent:
            return 0.0
        episodes = self._episodes(run, self._share * self._clock.steps - self._clock.eval_steps)
        return episodes * self._episode_steps() * (self._step_seconds or training_step_seconds)

    def _episodes(self, run: Run, allowance: float) -> int:
        if run.eval_every or run.eval_episodes:
            return run.episodes_to_score
        most = _MOST_EPISODES_TO_JUDGE if run.constraints or _is_rated(run) else _MOST_EPISODES
        return max(min(int(allowance / self._episode_steps()), most), self._fewest)

    def _episode_steps(self) -> float:
        return mean(length for _, length in self._scores.recent) + _EPISODE_STEPS

    def take(self, run: Run, plan: Plan, round_steps: int) -> Evaluation:
        clock, began, is_first = self._clock, perf_counter(), not self._clock.eval_steps
        rules: dict[str, Any] = {"max_steps": plan.max_steps, "purpose": Purpose.CHOOSING}
        if plan.is_periodic and run.stop_at is not None and run.constraints:
            rules["extend"] = self._settling_to_stop(run.stop_at)
        if _is_rated(run):
            evaluation, episodes = self._league.rate(plan.episodes, self._score, **rules)
        else:
            evaluation, episodes = self._likeliest_or_sampled(plan.episodes, rules)
        steps = sum(episode.length + _EPISODE_STEPS for episode in episodes)
        clock.evaluated_at = clock.steps
        clock.eval_steps += (
            steps * max(self._fewest, plan.episodes) // plan.episodes + is_first * _OPENING_ROUNDS * round_steps
        )
        self._step_seconds = None if is_first else (perf_counter() - began) / steps
        return evaluation

    def _settling_to_stop(self, stop_at: float) -> Callable[[Evaluation, float], int]:
        """An evaluation that would end the run plays on until it has shown whether the constraints are kept."""
        steps = self._clock.steps - self._clock.evaluated_at
        affordable = steps / self._episode_steps() if self._scores.recent else 0
        settling = Settling(episodes=max(int(affordable), _MOST_EPISODES_TO_JUDGE))
        return lambda evaluation, seconds: settling(evaluation, seconds) if evaluation.mean >= stop_at else 0

    def _likeliest_or_sampled(self, episodes: int, rules: dict[str, Any]) -> tuple[Evaluation, list[Episode]]:
        """With the likeliest actions or, if those get stuck and sampling does better, with sampled ones."""
        played = [likeliest := self._score(episodes, deterministic=not self._policies.is_mixed, **rules)]
        is_stuck = self._is_stuck(likeliest)
        can_sample = any(model.head.is_stochastic and model.head.choices for model in self._policies.models)
        if (
            can_sample
            and not self._policies.is_mixed
            and (is_stuck or is_far_below(likeliest.returns, self._scores.returns))
        ):
            played.append(self._score(episodes, deterministic=False, **rules))
        is_better = played[-1].mean > likeliest.mean and (
            is_stuck or is_far_below(likeliest.returns, played[-1].returns)
        )
        self._policies.deterministic = not (is_better or self._policies.is_mixed)
        return played[-1] if is_better else likeliest, [episode for one in played for episode in one.episodes]

    def _is_stuck(self, evaluation: Evaluation) -> bool:
        """Whether some episode has run out of time with a poor return, where those of training end far sooner."""
        length = mean(length for _, length in self._scores.recent)
        return not math.isnan(length) and any(
            episode.truncated and episode.length > 2 * length and value < mean(self._scores.returns)
            for episode, value in zip(evaluation.episodes, evaluation.returns, strict=True)
        )


def _is_rated(run: Run) -> bool:
    """A lineup of the user's decides the best policy, also in a league."""
    return plays_league(run) and not run.eval_lineup
