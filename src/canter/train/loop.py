"""One call of `train`: the loop that samples, learns, and then evaluates, logs and saves as they fall due."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from time import perf_counter

from canter.data.batch import Batch, episodes_of
from canter.diagnose.findings import Finding
from canter.errors import UsageError
from canter.learn.interface.algorithm import settings_at
from canter.learn.population import Guidance, Metrics
from canter.score.evaluation import Evaluation
from canter.score.verdicts import standard_error
from canter.train.budget import Budget
from canter.train.callbacks.confirmation import confirm, limit_finding, seconds_to_confirm
from canter.train.clock import mean, mean_over_policies
from canter.train.interrupts import exiting_on_sigterm, uninterrupted
from canter.train.offline import unknown_return
from canter.train.parts import Parts
from canter.train.progress import Progress, Stop, Summary

log = logging.getLogger("canter")


class Loop:
    """Trains for that many more steps or seconds, or until `goes_on(progress)` is false."""

    def __init__(
        self, parts: Parts, steps: int | None, seconds: float | None, goes_on: Callable[[Progress], bool]
    ) -> None:
        self._parts, self._goes_on, self._findings = parts, goes_on, list[Finding]()
        self._before, self._start = dataclasses.replace(parts.clock), perf_counter()
        self._budget = Budget(parts.clock.steps, None if steps is None else parts.clock.steps + steps, seconds)
        self._metrics: dict[str, float] = {}
        self._seconds, self._timings = seconds, parts.envs.timings()
        parts.envs.require_open(parts.clock.steps)
        parts.teaching.require_given()
        if parts.run.eval_every:
            parts.run.eval_factories()  # One that has not been passed again is refused now.
        self._settle_totals(steps, seconds)

    def _settle_totals(self, steps: int | None, seconds: float | None) -> None:
        """The first call's budget is the run's, where it has none."""
        parts, run, clock = self._parts, self._parts.run, self._parts.clock
        if not (run.total_steps or run.total_time):
            run = dataclasses.replace(
                run, total_steps=steps and clock.steps + steps, total_time=seconds and clock.seconds + seconds
            )
        if run.algorithm.learning_rate and settings_at(run.algorithm, 1.0).get("learning_rate") == 0:
            last_start = clock.steps + ((steps or 1) - 1) // parts.round_steps * parts.round_steps
            if dataclasses.replace(clock, steps=last_start).progress(run) == 1:
                name = "total_time" if run.total_time else "total_steps"
                more = f"{steps:,} more" if steps else "any more"
                raise UsageError(
                    f"The learning rate anneals to zero at {name}={getattr(run, name):,}, and this run is at "
                    f"{clock.steps:,} steps, so it cannot take {more}. Set a higher {name}, in Trainer or in load."
                )
        parts.set_run(run)

    def train(self) -> Summary:
        parts, clock, timings = self._parts, self._parts.clock, self._timings
        with exiting_on_sigterm(), self._writing():
            stopped_by = self._rounds()
        parts.evaluator.key_watch.warn()
        outlook = self._conclude()
        return Summary(
            steps=clock.steps - self._before.steps,
            agent_steps=clock.agent_steps - self._before.agent_steps,
            seconds=perf_counter() - self._start,
            mean_return=mean(parts.scores.returns),
            time_shares=parts.envs.timings().since(timings).shares,
            findings=self._findings,
            info=parts.scores.mean_info(parts.run.measures),
            constraints=parts.checkpoints.outcomes(parts.run, best=True),
            metrics=self._metrics,
            stopped_by=stopped_by,
            choices=parts.choices(),
            best_steps=parts.checkpoints.best_steps,
            outlook=outlook,
        )

    def _conclude(self) -> Finding | None:
        """The run's outlook. A limit that is not kept, or a return that cannot be known, is stored for the report."""
        parts, run = self._parts, self._parts.run
        if conclusion := limit_finding(parts.checkpoints.outcomes(run, best=True)):
            log.warning("%s", conclusion)
            self._findings.append(conclusion)
        elif not run.has_env:
            conclusion = unknown_return(parts.teaching.dataset, self._metrics.get("held_out_error", math.nan))
        if parts.folder and (run.constraints or not run.has_env):
            parts.folder.conclude(conclusion, parts.clock.steps)
        return conclusion or parts.diagnosis.outlook(run)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Holds the run's folder, if it has one, and leaves a checkpoint in it however the block ends."""
        parts = self._parts
        with contextlib.ExitStack() as stack:
            if parts.folder:
                stack.enter_context(parts.folder.holding(parts.record["run_id"], parts.lineage))
            parts.choose_for_budget(self._budget.seconds_left())
            if parts.folder:
                parts.folder.begin(parts.record, parts.clock.steps)
            parts.checkpoints.begin(parts.record)
            stack.enter_context(parts.log.writing(parts.record, parts.clock.steps))
            try:
                yield
            except BaseException as error:
                try:
                    parts.save()
                except OSError as second:
                    error.add_note(f"The run could not be saved: {second}")
                raise
            parts.save()
            self._confirm()

    def _confirm(self) -> None:
        """Checks the constraints on fresh episodes, if this call has brought a new best policy."""
        parts, steps = self._parts, self._parts.clock.steps - self._before.steps
        if not (parts.can_confirm and parts.checkpoints.best_steps > self._before.steps):
            return
        spent = parts.envs.timings().since(self._timings).seconds
        step_seconds = (spent["env_step"] + spent["env_reset"] + spent["acting"]) / steps
        seconds = seconds_to_confirm(parts.run, self._seconds, perf_counter() - self._start)
        if outcomes := confirm(parts.run, parts.scores, partial(parts.score, best=True), seconds, step_seconds):
            parts.checkpoints.note_confirmed(outcomes)

    def _rounds(self) -> Stop | None:
        """Says what stopped them early."""
        parts, clock, scores = self._parts, self._parts.clock, self._parts.scores
        # Its last evaluation may have been cut short.
        if clock.rounds and clock.is_due(parts.run.eval_every, parts.round_steps):
            self._evaluate(is_last=False)
            if clock.evaluated_at > self._before.evaluated_at and scores.stopped_by:
                return scores.stopped_by
        first = before = parts.envs.timings()
        began, left, reserve = self._start, 2, 0.0
        has_taught = parts.teach(self._budget.seconds_left())
        while left > 1:
            parts.league.before_round(parts.run)
            size = parts.round_steps
            left = self._budget.rounds_left(clock.steps, size, reserve)
            batches, metrics = parts.envs.round(self._learn, parts.diagnosis.not_finite, clock.steps, left == 1)
            evaluation = self._evaluate(is_last=left == 1)
            with parts.timings.measure("logging"):
                now, timings = perf_counter(), parts.envs.timings()
                in_round, seconds = timings.since(before), now - began
                clock.seconds += seconds
                parts.policies.progress = clock.progress(parts.run)
                if not has_taught:
                    usual = max(seconds - in_round.seconds["compiling"] - in_round.seconds["evaluating"], 1e-6)
                    self._budget.note_round(usual)
                    reserve = parts.evaluations.seconds_of_last(parts.run, usual / size)
                    reserve += seconds_to_confirm(parts.run, self._seconds, 0.0) if parts.can_confirm else 0.0
                is_end = left == 1 and parts.policies.progress > 0.9
                self._metrics = mean_over_policies(metrics) | parts.more_metrics()
                progress = Progress(
                    steps=clock.steps,
                    target_steps=clock.steps + (left - 1) * size,
                    seconds_left=self._budget.seconds_left(),
                    rounds=clock.rounds,
                    seconds=clock.seconds,
                    steps_per_second=size / seconds,
                    episodes=episodes_of(batches),
                    mean_return=mean(scores.returns),
                    return_error=standard_error(scores.returns),
                    mean_length=mean(length for _, length in scores.recent),
                    info=scores.mean_info(parts.run.measures),
                    constraints=scores.outcomes(parts.run),
                    metrics=self._metrics,
                    by_policy=parts.policies.with_returns(metrics, episodes_of(batches)),
                    time_shares=timings.since(first).shares,
                    evaluation=evaluation,
                    findings=parts.diagnosis.after_round(parts.run, batches, metrics, evaluation, in_round, is_end),
                )
                self._findings += progress.findings
                began, before = now, timings
                parts.league.after_round(parts.run, episodes_of(batches))
                parts.choose_from_round(batches)
                has_taught = parts.teach(self._budget.seconds_left())  # It may have a new network.
                if clock.is_due(parts.run.checkpoint_every, size):
                    parts.save()
                elif self._budget.is_save_due(*parts.checkpoints.unsaved(), size):
                    parts.checkpoints.save_unranked()
                with parts.log.recording(progress, clock, in_round, len(parts.policies) > 1):
                    goes_on = self._goes_on(progress)
            if not goes_on:
                self._evaluate(is_last=True)
                return "callback"
            if scores.stopped_by:
                return scores.stopped_by
        return None

    def _learn(self, batches: list[Batch], ids: Sequence[Mapping[str, int]]) -> dict[str, Metrics]:
        """All that a round changes of the stored state."""
        parts, policies, clock, scores = self._parts, self._parts.policies, self._parts.clock, self._parts.scores
        with uninterrupted(), parts.timings.measure("learning"):
            parts.limits.add_costs(batches)
            metrics = policies.learn(batches, ids, Guidance(parts.limits.pay, parts.teaching.weight))
            clock.tick(parts.round_steps, batches)
            clock.rounds += 1
            parts.lineage[parts.name], scores.stopped_by = clock.steps, None
            policies.progress = clock.progress(parts.run)
            parts.diagnosis.add_returns(scores.add_episodes(episodes_of(batches), policies.learners))
            parts.evaluator.key_watch.add(infos := list(policies.final_infos(batches, ids)))
            for key in parts.run.measures:
                scores.add_info(key, parts.evaluator.key_watch.values(key, infos))
            parts.limits.after_round(len(infos), policies.progress)
            parts.teaching.after_round(mean_over_policies(metrics).get("updates", 0), policies.progress)
        return metrics

    def _evaluate(self, is_last: bool) -> Evaluation | None:
        """One of the run's own evaluations, if one is due."""
        parts, run = self._parts, self._parts.run
        if (
            plan := parts.evaluations.due(run, parts.round_steps, is_allowed=parts.can_evaluate, is_last=is_last)
        ) is None:
            return None
        evaluation = parts.evaluations.take(run, plan, parts.round_steps)
        with parts.timings.measure("logging"):
            parts.limits.after_evaluation(evaluation)
            parts.checkpoints.after_evaluation(run, evaluation, plan.is_periodic)
        return evaluation
