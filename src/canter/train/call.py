"""The bookkeeping of one call of `train`: its time, each round's `Progress`, and its `Summary`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from canter.data.batch import episodes_of
from canter.data.choice import Choice
from canter.data.infos import as_number
from canter.data.timings import Timings
from canter.errors import UsageError
from canter.score.verdicts import standard_error
from canter.train.budget import Countdown
from canter.train.control import Control
from canter.train.diagnosis import Diagnosis
from canter.train.extension import Feature
from canter.train.history import mean, mean_over_policies
from canter.train.progress import Progress, Summary
from canter.train.runner import Runner

_SAMPLES = Choice(False, "the likeliest actions get stuck, and sampled ones score better")


class Call(Control):
    """The loop's side of a `Control`. `before` is the run's timings when the call began."""

    def __init__(self, runner: Runner, countdown: Countdown, before: Timings) -> None:
        super().__init__(runner, countdown)
        self._first_timings, self._first_agent_steps = before, runner.clock.agent_steps
        self._counted = self._seconds_after_round = self._reserve = 0.0
        self._metrics: dict[str, float] = {}
        self._findings_before_round = 0

    @property
    def goes_on(self) -> bool:
        seconds = self.countdown.seconds_left()
        is_out_of_time = bool(self._reserve or self._counted) and seconds is not None and seconds <= self._reserve
        return not (self.is_last or self.stopped_by or is_out_of_time)

    def _count_seconds(self) -> float:
        """Adds the time since the last count to the run's clock, and returns it."""
        before, self._counted = self._counted, self.countdown.elapsed()
        self._runner.clock.add_seconds(self._counted - before)
        return self._counted - before

    def take_round(self) -> Progress:
        runner, clock, history = self._runner, self._runner.clock, self._runner.history
        self._round_start = self.countdown.elapsed(), runner.all_timings()
        left = self.countdown.rounds_left(clock.steps, runner.round_steps, self._reserve)
        self.is_last, self._evaluation, self._findings_before_round = left == 1, None, len(self._findings)
        self.batches, metrics = runner.take_round(self.is_last)
        with runner.timings.measure("logging"):
            self._count_seconds()
            seconds, returns = self._counted - self._round_start[0] + self._seconds_after_round, history.returns
            self._metrics = mean_over_policies(metrics)
            return Progress(
                steps=clock.steps,
                target_steps=clock.steps + (left - 1) * runner.round_steps,
                seconds_left=self.countdown.seconds_left(),
                rounds=clock.rounds,
                seconds=clock.seconds,
                steps_per_second=runner.round_steps / seconds,
                episodes=episodes_of(self.batches),
                mean_return=mean(returns),
                return_error=standard_error(returns),
                mean_length=history.mean_length,
                info=history.mean_info(),
                constraints=history.outcomes(),
                metrics=self._metrics,
                by_policy=runner.policies.with_returns(metrics, episodes_of(self.batches)),
                time_shares=Timings(self.seconds_by_phase()).shares,
                evaluation=None,
                findings=[],
            )

    def amended(self, progress: Progress, name: str, metrics: Mapping[str, Any] | None) -> Progress:
        """The round's progress with what the extension of that name has returned, evaluated or found."""
        if not isinstance(metrics, Mapping | None):
            raise UsageError(f"{name}.after_round must return None or a dict of numbers, not {metrics!r}.")
        for key in (metrics or {}).keys() & progress.metrics.keys():
            raise UsageError(f"{name} logs {key!r}, and so does the algorithm or another extension.")
        findings = self._findings[self._findings_before_round :]
        if not metrics and self._evaluation is progress.evaluation and len(findings) == len(progress.findings):
            return progress
        self._metrics = progress.metrics | {key: as_number(value) for key, value in (metrics or {}).items()}
        return dataclasses.replace(progress, metrics=self._metrics, evaluation=self._evaluation, findings=findings)

    def end_round(self) -> None:
        """Notes how long a round takes, and how much time the extensions will need at the end of the call."""
        self._seconds_after_round, (start, timings) = self._count_seconds(), self._round_start
        spent = self._runner.all_timings().since(timings).seconds
        usual = max(self._counted - start - spent["compiling"] - spent["evaluating"], 1e-6)
        self.countdown.note_round(usual)
        if self.countdown.budget.seconds:
            features = (one for one in self._runner.extensions if isinstance(one, Feature))
            self._reserve = sum(one.seconds_to_finish(self, usual / self._runner.round_steps) for one in features)

    def summary(self) -> Summary:
        runner, best, diagnosis = self._runner, self._runner.best, self._runner.extension(Diagnosis)
        samples = not (best.players(best.chosen).deterministic or runner.policies.must_sample)
        return Summary(
            steps=runner.clock.steps - self.countdown.first_steps,
            agent_steps=runner.clock.agent_steps - self._first_agent_steps,
            seconds=self.countdown.elapsed(),
            mean_return=mean(runner.history.returns),
            time_shares=Timings(self.seconds_by_phase()).shares,
            forecast=diagnosis.forecast,
            profile=diagnosis.monitor.profile.lines,
            functions=diagnosis.monitor.profile.functions,
            wrappers=diagnosis.monitor.profile.wrappers,
            findings=self._findings,
            info=runner.history.mean_info(),
            constraints=best.outcomes(best.steps),
            metrics=self._metrics,
            stopped_by=self.stopped_by,
            choices={**runner.plan.choices, **({"deterministic": _SAMPLES} if samples else {})},
            best_steps=best.steps,
            outlook=self._outlook,
        )
