"""When a run saves itself, and which of its policies is the best."""

import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from canter.data.outcomes import Outcome
from canter.errors import warn
from canter.policy import Policy
from canter.score.evaluation import Evaluation
from canter.score.infos import as_number, mean_of_all
from canter.score.verdicts import standard_error
from canter.store.checkpoint import BEST, LATEST, SUFFIX, Checkpoint, amend_header
from canter.store.folder import RunFolder, read_header
from canter.store.policies import read_model, read_player
from canter.store.run import Run, same_scoring
from canter.train.clock import Clock, Scores, to_stored
from canter.train.interrupts import uninterrupted
from canter.train.policies import PolicyMap


class Best(NamedTuple):
    """The policies that learn, as they were at a step count, and the score for which they were chosen."""

    steps: int
    score: float
    policies: Mapping[str, Policy]


class Checkpoints:
    """Keeps the best policies and, if the run has a folder, the latest checkpoint and the best.

    Attributes:
        best: None while nothing ranks them, and so the present ones stand for the best.
    """

    def __init__(
        self,
        policies: PolicyMap,
        clock: Clock,
        scores: Scores,
        folder: RunFolder | None,
        save: Callable[[Path], object],
    ) -> None:
        self._policies, self._clock, self._scores = policies, clock, scores
        self._folder, self._save = folder, save
        self.best: Best | None = None
        self._saved_at, self._best_is_latest = (clock.steps, perf_counter()), False

    def recall(self, record: Mapping[str, Any]) -> None:
        """Takes the best from its own checkpoint, since a kill may have left the latest behind that."""
        if self._folder is None:
            if record["settings"]["constraints"]:  # Those figures must not be taken for the present policy's.
                self._scores.best_return = None
            return
        self.best = self._scores.best_return = None
        if (header := read_header(self._folder.path / BEST)) and same_scoring(header, record):
            counters, checkpoint = header["counters"], Checkpoint(self._folder.path / BEST)
            self._scores.best_return, self._scores.best_is_evaluated = (
                counters["best_return"],
                counters["best_is_evaluated"],
            )
            self._scores.best_outcomes = counters["best_outcomes"]
            if counters["best_return"] is not None:
                with checkpoint.reading():
                    self.best = Best(counters["steps"], counters["best_return"], self._stored_policies(checkpoint))

    def _stored_policies(self, checkpoint: Checkpoint) -> dict[str, Policy]:
        models = []
        for number, ours in enumerate(self._policies.models):
            theirs = read_model(checkpoint, number, ours.network.encoder)
            models.append(ours if ours.same_as(theirs) else theirs)
        names = [entry["name"] for entry in checkpoint.header["policies"] if entry["frozen_at"] is None]
        return {name: read_player(checkpoint, name, models.__getitem__) for name in names}

    def begin(self, record: Mapping[str, Any]) -> None:
        """At the start of each call of `train`, once the folder is held."""
        self._saved_at = self._clock.steps, perf_counter()
        if self._folder is None:
            return
        path = self._folder.path
        if (path / BEST).exists() and not ((best := read_header(path / BEST)) and same_scoring(best, record)):
            self._set_aside("The env or the way of scoring has changed")
        if read_header(path / LATEST).get("run_id") != record["run_id"]:  # So that a run killed outright can resume.
            self._write(LATEST)

    def _set_aside(self, cause: str) -> None:
        """Keeps a best checkpoint that later ones cannot be compared with."""
        self.best, self._scores.best_return, self._scores.best_is_evaluated = None, None, False
        if self._folder and (best := self._folder.path / BEST).exists():
            names = (best.with_name(f"best-earlier-{number}{SUFFIX}") for number in itertools.count(1))
            kept = best.rename(next(name for name in names if not name.exists()))
            warn(f"{cause}, so the best checkpoint so far is now {kept.name}.")

    def after_evaluation(self, run: Run, evaluation: Evaluation, is_periodic: bool) -> None:
        """Counts its score. Only a periodic evaluation can end the run."""
        scores, score, noise = self._scores, evaluation.score(run.best_by), 0.0
        if evaluation.rating and not run.best_by:
            # A mixed policy that exploits weak players has a higher rating than one that cannot be exploited.
            score, noise = evaluation.rating.value, math.inf if run.game == "hidden" else evaluation.rating.error
        if is_periodic and not math.isnan(score):
            scores.evaluations_since_best += 1
        has_fallen = not (run.constraints or evaluation.rating) and self._has_fallen(run, score)
        is_best = not has_fallen and scores.count_score(
            run, score, self._outcomes_to_rank(run, evaluation), is_evaluated=True, noise=noise
        )
        is_within = all(outcome.holds for outcome in evaluation.constraints.values())
        if is_periodic and run.stop_at is not None and evaluation.mean >= run.stop_at and is_within:
            scores.stopped_by = "stop_at"
        elif is_periodic and run.patience and scores.evaluations_since_best >= run.patience:
            scores.stopped_by = "patience"
        if is_best:
            self._keep(score)
            self._write(LATEST)

    def _outcomes_to_rank(self, run: Run, evaluation: Evaluation) -> dict[str, Outcome]:
        """Where an evaluation is too short to settle a rate, luck would pick the best. So training's join it."""
        outcomes = dict(evaluation.constraints)
        for limit in run.limits:
            if outcomes[limit.text].is_rate and outcomes[limit.text].verdict == "not shown":
                pooled = Outcome.of(limit, [*evaluation.scores(limit.measure), *self._scores.numbers(limit.measure)])
                if limit.excess(pooled.value) > limit.excess(outcomes[limit.text].value):
                    outcomes[limit.text] = pooled._replace(holds=False, verdict="not shown", episodes_needed=None)
        return outcomes

    def _has_fallen(self, run: Run, score: float) -> bool:
        """Whether a best that was never evaluated still stands, since both training and this score are below it."""
        if self.best is None or self._scores.best_is_evaluated:
            return False
        recent, sign = self._recent(run), -1 if run.minimize else 1
        fall = sign * (self.best.score - mean_of_all(recent))
        return sign * (self.best.score - score) > 0 and fall > 3 * standard_error(recent)

    def _recent(self, run: Run) -> list[float]:
        return (
            list(map(as_number, self._scores.recent_info.get(run.best_by, ()))) if run.best_by else self._scores.returns
        )

    def save(self, run: Run, *, can_rank: bool, can_evaluate: bool) -> None:
        """Writes the latest. Until the first evaluation, training's last episodes say whether it is the best too."""
        scores, is_ranked = self._scores, can_rank or run.best_by is not None
        self._best_is_latest = False
        if not run.eval_every:
            if scores.best_return is not None and not (can_evaluate if scores.best_is_evaluated else is_ranked):
                self._set_aside("The run can no longer be scored as it was")
            if not is_ranked and self._clock.steps and scores.best_return is None:
                self._best_is_latest = True
                self._write(BEST)
            elif scores.count_score(
                run, score := mean_of_all(self._recent(run)), scores.outcomes(run), is_evaluated=False
            ):
                self._keep(score)
        self._write(LATEST)

    @property
    def best_steps(self) -> int:
        return self.best.steps if self.best else self._clock.steps

    def outcomes(self, run: Run, *, best: bool) -> dict[str, Outcome]:
        """What is known of how the best policy, or else the present one, keeps the constraints."""
        steps = self.best_steps if best else self._clock.steps
        return self._scores.outcomes_at(run, steps, is_best=self.best is not None and steps == self.best.steps)

    def note_confirmed(self, outcomes: Mapping[str, Outcome]) -> None:
        """Records the best policy's outcomes on fresh episodes, also in its checkpoint, which may travel alone."""
        self._scores.confirmed = {"steps": self.best_steps, "outcomes": to_stored(outcomes)}
        if self._folder and (self._folder.path / BEST).exists():
            with uninterrupted():
                amend_header(self._folder.path / BEST, {"outcomes": to_stored(outcomes)})
        self._write(LATEST)

    def unsaved(self) -> tuple[int, float]:
        """The steps and the seconds since the latest checkpoint was written."""
        return self._clock.steps - self._saved_at[0], perf_counter() - self._saved_at[1]

    def save_unranked(self) -> None:
        """Writes the latest, and does not count it as a candidate for the best. A clock may therefore decide when."""
        if self._best_is_latest and self.best is None:
            self._write(BEST)
        self._write(LATEST)

    def _keep(self, score: float) -> None:
        with uninterrupted():
            self.best = Best(self._clock.steps, score, {name: self._policies[name] for name in self._policies.learners})
            self._write(BEST)

    def _write(self, name: str) -> None:
        if self._folder:
            with uninterrupted():
                self._save(self._folder.path / name)
        if name == LATEST:
            self._saved_at = self._clock.steps, perf_counter()
