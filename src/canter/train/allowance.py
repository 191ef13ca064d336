"""When a run evaluates itself, and on how many episodes. No clock steers this, so a run repeats."""

from typing import NamedTuple

from canter.score.evaluator import MAX_STEPS
from canter.score.objective import Objective
from canter.train.referee import EPISODE_STEPS
from canter.train.runner import Runner

_OPENING_ROUNDS = 2  # Starting an evaluation's envs takes as long as about this many rounds.
_MOST_EVALUATIONS, _SHARE_FOR_CANDIDATE = 10, 0.25
_EVALUATIONS_WITHOUT_STEPS, _MOST_STEPS = 4, 10_000


class Due(NamedTuple):
    """One evaluation. Only a periodic one, which `eval_every` asks for, can end the run."""

    episodes: int
    max_steps: int = MAX_STEPS
    is_periodic: bool = False


class Allowance:
    """Without `eval_every`, evaluations may take a small share of the steps that training has taken.

    Attributes:
        evaluated_at: The run's step count at its last evaluation.
        spent: What its evaluations have cost, in steps.
    """

    def __init__(self, runner: Runner, objective: Objective) -> None:
        self._runner, self._run, self._clock, self._objective = runner, runner.run, runner.clock, objective
        envs = runner.resources.envs
        self._width = envs.fewest_episodes() if envs else runner.resources.workers
        self.evaluated_at = self.spent = 0

    def restore(self, evaluated_at: int, spent: int) -> None:
        self.evaluated_at, self.spent = int(evaluated_at), int(spent)

    def due(self, *, is_last: bool, has_unscored_candidate: bool) -> Due | None:
        """The evaluation to take after this round, if any."""
        run, clock, history = self._run, self._clock, self._runner.history
        if self.evaluated_at == clock.steps:
            return None
        if run.eval_every:
            is_periodic = clock.is_due(run.eval_every, self._runner.round_steps)
            return Due(run.episodes_to_score, is_periodic=is_periodic) if is_periodic or is_last else None
        if self._runner.resources.envs is None:  # There are no env steps to weigh the cost against.
            share = (1 - self.evaluated_at / clock.steps) * clock.progress
            return (
                Due(run.episodes_to_score, _MOST_STEPS) if is_last or share >= 1 / _EVALUATIONS_WITHOUT_STEPS else None
            )
        if not len(history):
            return None
        left, least = self._left(), max(run.eval_episodes or 0, self._fewest) * self.episode_steps
        total = clock.steps / (clock.progress or 1.0)
        if is_last:  # The last weights are always a candidate beside any others, unless earlier calls are in debt.
            is_due = left >= (0 if self.spent else least)
            is_due |= has_unscored_candidate and 2 * least <= _SHARE_FOR_CANDIDATE * clock.steps + max(left, 0)
        else:
            least = max(least, 0 if run.eval_episodes else self._objective.least_midway * self.episode_steps)
            leaves_last = left + self._objective.share * (total - clock.steps) >= 2 * least
            is_due = left >= least and leaves_last and clock.steps - self.evaluated_at >= total / _MOST_EVALUATIONS
        return Due(self.episodes(), history.longest_to_play) if is_due else None

    @property
    def _fewest(self) -> int:
        return max(self._width, self._objective.least_episodes)

    def _left(self) -> float:
        opening = 0 if self.spent else _OPENING_ROUNDS * self._runner.round_steps
        return self._objective.share * self._clock.steps - self.spent - opening

    @property
    def episode_steps(self) -> float:
        """What one episode costs. It is NaN until an episode of training has ended."""
        return self._runner.history.mean_length + EPISODE_STEPS

    def episodes(self) -> int:
        """The number that an evaluation would now play."""
        if self._run.eval_every or self._run.eval_episodes:
            return self._run.episodes_to_score
        return max(min(int(self._left() / self.episode_steps), self._objective.most_episodes), self._fewest)

    def charge(self, steps: int, episodes: int) -> None:
        """Counts an evaluation. Fewer episodes than there are envs take as long as one for each."""
        opening = 0 if self.spent else _OPENING_ROUNDS * self._runner.round_steps
        self.spent += steps * max(self._width, episodes) // episodes + opening
        self.evaluated_at = self._clock.steps
