"""The extension that evaluates a run as it trains, finds its best policy, and stops it early if asked to."""

import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from canter.score.evaluation import Evaluation, is_far_below
from canter.score.objective import Objective, Score, Standing
from canter.score.settling import Settling
from canter.train.allowance import Allowance, Due
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.history import mean
from canter.train.interrupts import uninterrupted
from canter.train.progress import Progress, Stop
from canter.train.referee import Referee
from canter.train.runner import Runner


class Evaluating(Feature):
    """Each evaluation starts from the same seeds, so that every candidate plays the same episodes.

    Attributes:
        stopped_by: `stop_at` or `patience`, if one of them ended the run's last round.
    """

    name = "evaluation"

    def __init__(self, runner: Runner, referee: Referee, objective: Objective) -> None:
        self._runner, self._run, self._best = runner, runner.run, runner.best
        self._referee, self._objective, self._allowance = referee, objective, Allowance(runner, objective)
        self._since_best, self._changes_seen = 0, runner.resources.changes.version
        self._highest: Standing | None = None
        self._step_seconds: float | None = None
        self.stopped_by: Stop | None = None

    def state(self) -> Mapping[str, Any]:
        return {
            "evaluated_at": self._allowance.evaluated_at,
            "steps_spent": self._allowance.spent,
            "since_best": self._since_best,
            "stopped_by": self.stopped_by,
            "stop_rule": [self._run.stop_at, self._run.patience],
        }

    def restore(self, state: Any) -> None:
        self._allowance.restore(state["evaluated_at"], state["steps_spent"])
        self._since_best = int(state["since_best"])
        if self._best.is_chosen and state["stop_rule"] == [self._run.stop_at, self._run.patience]:
            self.stopped_by = state["stopped_by"] if state["stopped_by"] in ("stop_at", "patience") else None

    def start(self, control: Control) -> None:
        self._control, self._is_first_round = control, True
        if self._run.eval_every:
            self._run.eval_factories()  # An env that has not been passed again is refused now.

    def before_round(self, control: Control) -> None:
        runner, is_first_round, self._is_first_round = self._runner, self._is_first_round, False
        if is_first_round and runner.clock.rounds and runner.clock.is_due(self._run.eval_every, runner.round_steps):
            self._evaluate(is_last=False)  # An earlier call's last evaluation may have been cut short.

    def after_round(self, progress: Progress) -> None:
        self.stopped_by = None
        self._evaluate(is_last=self._control.is_last)

    def finish(self, control: Control, error: BaseException | None) -> None:
        if error is None and control.steps > control.countdown.first_steps:
            self._evaluate(is_last=True)
            self._runner.resources.evaluator.key_watch.warn()

    def seconds_to_finish(self, control: Control, step_seconds: float) -> float:
        if not (self._run.eval_every or self._best.candidate) or not len(self._runner.history):
            return 0.0
        steps = self._allowance.episodes() * self._allowance.episode_steps
        is_due = self._allowance.due(is_last=True, has_unscored_candidate=self._is_unscored) or self._allowance.spent
        return steps * (1 + self._is_unscored) * (self._step_seconds or step_seconds) if is_due else 0.0

    @property
    def _is_unscored(self) -> bool:
        return self._best.candidate is not None and self._best.candidate.score is None

    def _evaluate(self, is_last: bool) -> None:
        """Takes an evaluation, if one is due."""
        runner, referee = self._runner, self._referee
        can_compare = self._objective.can_compare(runner.policies.learners, runner.resources.groups[0].multi_agent)
        is_possible = referee.is_allowed and (can_compare or bool(self._run.eval_every))
        seen, self._changes_seen = self._changes_seen, runner.resources.changes.version
        if not (is_possible and referee.has_same_task) or (seen != self._changes_seen and not self._run.eval_every):
            self._best.unchoose()
        has_candidate = self._is_unscored and (self._best.is_chosen or not self._allowance.spent)
        if not is_possible or not (due := self._allowance.due(is_last=is_last, has_unscored_candidate=has_candidate)):
            return
        if not referee.has_same_task:
            referee.warn_of_other_task()
            return
        began, before, is_first = perf_counter(), referee.steps_played, not self._allowance.spent
        if evaluation := self._evaluate_present(due):
            self._control.note_evaluation(evaluation)
            for extension in runner.extensions:
                extension.after_evaluation(evaluation)
            self._compare(self._objective.score(evaluation, runner.history.by_measure()), due)
        if not referee.is_allowed:
            self._best.unchoose()
        self._allowance.charge(steps := referee.steps_played - before, due.episodes)
        self._step_seconds = None if is_first else (perf_counter() - began) / max(steps, 1)
        runner.resources.require_open(runner.clock.steps)  # The training envs may have made room for it.
        if evaluation and due.is_periodic:
            self._stop_if_done(evaluation)

    def _evaluate_present(self, due: Due) -> Evaluation | None:
        """Plays the likeliest actions and, if those get stuck or do far worse than training, sampled ones too."""
        policies, history = self._runner.policies, self._runner.history
        rules: dict[str, Any] = {"max_steps": due.max_steps}
        if due.is_periodic and self._run.stop_at is not None and self._run.required_measures:
            rules["extend"] = self._settling_to_stop(self._run.stop_at)

        def play(**more: Any) -> Evaluation | None:
            return self._referee.play(policies.players(), due.episodes, self._objective, **rules, **more)

        if policies.must_sample or not self._objective.may_sample:
            return play()
        if (likeliest := play(deterministic=True)) is None:
            return None
        is_stuck = self._is_stuck(likeliest)
        can_sample = any(model.head.is_stochastic and model.head.choices for model in policies.models)
        is_suspect = is_stuck or is_far_below(likeliest.returns, history.returns)
        sampled = (play(deterministic=False) if can_sample and is_suspect else None) or likeliest
        is_better = sampled.mean > likeliest.mean and (is_stuck or is_far_below(likeliest.returns, sampled.returns))
        policies.set_deterministic(not is_better)
        return sampled if is_better else likeliest

    def _is_stuck(self, evaluation: Evaluation) -> bool:
        """Whether some episode has run out of time with a poor return, where those of training end far sooner."""
        length, usual = self._runner.history.mean_length, mean(self._runner.history.returns)
        return any(
            episode.truncated and episode.length > 2 * length and value < usual
            for episode, value in zip(evaluation.episodes, evaluation.returns, strict=True)
        )

    def _settling_to_stop(self, stop_at: float) -> Callable[[Evaluation, float], int]:
        """An evaluation that would end the run plays on until its verdicts are settled."""
        steps = self._runner.clock.steps - self._allowance.evaluated_at
        affordable = steps / self._allowance.episode_steps if len(self._runner.history) else 0
        settling = Settling(episodes=max(int(affordable), self._objective.most_episodes))
        return lambda evaluation, seconds: settling(evaluation, seconds) if evaluation.mean >= stop_at else 0

    def _compare(self, new: Score, due: Due) -> None:
        """Makes the present policy the best if it beats the candidate."""
        if math.isnan(new.standing.value):
            return
        best, objective, self._since_best = self._best, self._objective, self._since_best + due.is_periodic
        old, is_stored = best.candidate and best.candidate.score, best.is_chosen and self._is_unscored
        if best.candidate and (old is None or objective.needs_more_episodes(new, old)):
            players, episodes = best.players(best.candidate), len(new.values)
            again = self._referee.play(players, episodes, objective, max_steps=due.max_steps)
            self._highest = self._highest if old else None
            old = objective.score(again, {})._replace(training=old.training if old else ()) if again else None
        if old is None or math.isnan(old.standing.value):
            wins, highest = True, None
        else:  # A stored best is what the user already has, so a mere tie does not replace it.
            wins = objective.is_better(new, old) and not (is_stored and new.standing == old.standing)
            highest = max(self._highest or old.standing, old.standing)
        with uninterrupted():
            if wins and (highest is None or new.standing > highest):
                highest, self._since_best = new.standing, 0
            self._highest = highest
            if wins:
                best.choose_present(new)
            elif old:
                best.choose_candidate(old)

    def _stop_if_done(self, evaluation: Evaluation) -> None:
        run = self._run
        is_within = all(outcome.holds for outcome in evaluation.constraints.values())
        if run.stop_at is not None and evaluation.mean >= run.stop_at and is_within:
            self.stopped_by = "stop_at"
        elif run.patience and self._since_best >= run.patience:
            self.stopped_by = "patience"
        if self.stopped_by:
            self._control.stop(self.stopped_by)
