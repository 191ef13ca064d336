"""The extension that checks, in each round, how a run learns and what slows it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from canter.data.batch import Batch
from canter.diagnose.findings import Finding
from canter.diagnose.forecast import Forecast, env_share, forecast
from canter.diagnose.learning_checks import LearningMonitor
from canter.diagnose.monitor import Monitor
from canter.diagnose.outlook import Curve
from canter.diagnose.quitting import QuitWatch
from canter.learn.interface.algorithm import algorithm_at
from canter.nets.model import LAST_LAYER
from canter.score.evaluation import Evaluation
from canter.store.folder import PROFILE, write_json
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.history import mean
from canter.train.progress import Progress
from canter.train.referee import Referee
from canter.train.runner import Runner
from canter.train.shortfalls import shortfalls

_LEAST_STEPS_TO_JUDGE, _NEAR_END = 20_000, 0.9
_FIRST_PROFILE, _MOST_SECONDS_BETWEEN_PROFILES = 4.0, 60.0


class Diagnosis(Feature):
    """Feeds the monitors of `diagnose` from a run. It stores nothing, since a resumed run may be on another machine."""

    name = "diagnosis"

    def __init__(self, runner: Runner, referee: Referee) -> None:
        self._runner, self._run, self._referee, self._policies = runner, runner.run, referee, runner.policies
        is_new = not (self._run.start_from or self._run.demonstrations is not None or runner.clock.rounds)
        self.monitor, self._generation, self._compiles_before = Monitor(), 0, self._compiles()
        self._watch_task(is_new)
        self.forecast: Forecast | None = None

    def _watch_task(self, is_new: bool) -> None:
        """Starts the checks on returns afresh. The returns at one level of a curriculum say nothing of another."""
        self._learning = LearningMonitor(self._policies.models, clips_rewards=self._run.atari, is_new=is_new)
        self._curve, self._quitting = Curve(is_new), QuitWatch()
        self._task: int | None = None

    def start(self, control: Control) -> None:
        self._control, self._timings = control, self._runner.all_timings()
        self.forecast, self._profile_at = None, _FIRST_PROFILE
        self._follow_envs()

    def _follow_envs(self) -> None:
        if (envs := self._runner.resources.envs) and envs.generation != self._generation:
            self._generation = envs.generation
            self.monitor.attach(envs.pool)

    def after_round(self, progress: Progress) -> None:
        if not (batches := self._control.batches):
            return
        self._follow_envs()
        if self._task not in (None, task := self._runner.resources.changes.version):
            self._watch_task(is_new=False)
        self._task = task
        self._curve.add(progress.steps, self._runner.history.new_returns)
        self._quitting.add(batches)
        before, self._timings = self._timings, self._runner.all_timings()
        findings = self.monitor.only_new(self._check_learning(batches, progress))
        compiles = self._compiles() - self._compiles_before
        for finding in findings + self.monitor.after_round(batches, self._timings.since(before), compiles):
            self._control.report(finding)
        if (elapsed := self._control.countdown.elapsed()) > self._profile_at:
            self._profile_at = elapsed + min(elapsed, _MOST_SECONDS_BETWEEN_PROFILES)
            self._take_profile()

    def _take_profile(self) -> None:
        """Reports what is new in the envs' profile, and writes that to the run's folder with the forecast."""
        control, runner, seconds = self._control, self._runner, self._control.seconds_by_phase()
        steps, wall = control.steps - control.countdown.first_steps, control.countdown.elapsed()
        overlaps, envs = runner.rollouts.overlaps, runner.resources.envs
        if envs and envs.is_open:
            self._follow_envs()
            for finding in self.monitor.look_at_profile(env_share(seconds, wall, overlaps)):
                control.report(finding)
        self.forecast = forecast(seconds, wall, steps, overlaps, self.monitor.core_wait)
        if folder := runner.resources.folder:
            profile = self.monitor.profile
            parts: dict[str, list[Any]] = {
                "lines": profile.lines,
                "functions": profile.functions,
                "wrappers": profile.wrappers,
            }
            stored = {name: list(map(dataclasses.asdict, part)) for name, part in parts.items()}
            write_json(folder.path / PROFILE, {"forecast": str(self.forecast), **stored})

    def finish(self, control: Control, error: BaseException | None) -> None:
        if error is not None or not control.batches:
            return
        self._take_profile()
        is_end = not control.stopped_by and control.share > _NEAR_END
        control.conclude(outlook := self._never_updated() or self._outlook())
        is_judged = control.steps >= _LEAST_STEPS_TO_JUDGE and outlook and outlook.kind in _FINDINGS
        if outlook and is_end and (is_judged or outlook.kind == "no_updates"):
            for finding in self.monitor.only_new([outlook]):
                control.report(finding)
        if is_end and control.steps >= _LEAST_STEPS_TO_JUDGE:
            for finding in self.monitor.only_new(list(shortfalls(self._runner, self._referee))):
                control.report(finding)
            self._runner.resources.require_open(control.steps)  # The training envs may have made room.

    def _never_updated(self) -> Finding | None:
        policies, warmup = self._policies, getattr(self._run.algorithm, "warmup_steps", 0)
        if not warmup or not policies.learners or any(map(policies.has_learnt, policies.learners)):
            return None
        most = max(policies.state(name).transitions for name in policies.learners)
        message = f"The run has made no update. Its warm-up takes {warmup:,} steps, and it has had {most:,}."
        return Finding("no_updates", message, "Give it a larger budget, or lower warmup_steps.")

    def _outlook(self) -> Finding | None:
        """None where returns say nothing of how good the policy is, as in self-play or with constraints."""
        run, policies = self._run, self._policies
        is_zero_sum = policies.groups[0].multi_agent and not any(self._runner.history.returns)
        if is_zero_sum or run.self_play or run.matchmaker or run.constraints or len(policies.learners) != 1:
            return None
        gamma = algorithm_at(run.algorithm, self._runner.clock.progress).gamma
        return self._quitting.finding(gamma) or self._curve.outlook()

    def _compiles(self) -> int:
        return sum(population.compiled.compiles for population in self._policies.populations)

    def _check_learning(self, batches: list[Batch], progress: Progress) -> Iterator[Finding]:
        policies, returns, algorithm = self._policies, self._runner.history.returns, self._run.algorithm
        own = {*policies.populations[0].learner.metrics, "updates"}
        metrics: Mapping[str, float] = {name: value for name, value in progress.metrics.items() if name in own}
        name = next((name for name in progress.by_policy if name in policies.learners), None)
        if self._learning.add_round(batches, self._runner.round_steps, metrics, returns) and name:
            population, state = policies.populations[policies.group_of[name]], policies.state(name)
            weights = population.actor_params(state)[LAST_LAYER].ravel()
            scale, share = population.normalizer.reward_scale(state.moments), self._runner.clock.progress
            now = {"gamma": algorithm_at(algorithm, 0.0).gamma, "progress": share}
            now["learning_rate"] = algorithm_at(algorithm, share).learning_rate
            yield from self._learning.check(batches, metrics, returns, weights, scale, **now)
        if progress.evaluation and self._learning.is_below_training(progress.evaluation.returns, returns):
            yield from self._explain_gap(progress.evaluation)

    def _explain_gap(self, evaluation: Evaluation) -> Iterator[Finding]:
        """Plays one more evaluation, to measure why the last ones were far below training."""
        run, policies, history = self._run, self._policies, self._runner.history

        def play(**rules: Any) -> Evaluation | None:
            episodes = len(evaluation.episodes)
            played = self._referee.play(policies.players(), episodes, max_steps=history.longest_to_play, **rules)
            self._runner.resources.require_open(self._runner.clock.steps)
            self._follow_envs()
            return played

        if run.eval_lineup or (run.eval_every and (run.eval_env is not None or run.eval_env_kwargs)):
            lineup = policies.lineup(policies.named(run.eval_lineup))
            agents = [agent for agent in lineup if lineup[agent] in policies.learners]
            if at_random := play(lineup={**lineup, **dict.fromkeys(agents)}):
                chance = mean(mean(one.returns.get(agent, 0.0) for agent in agents) for one in at_random.episodes)
                yield from self._learning.gain_is_lost(evaluation.mean, chance, history.returns)
        elif policies.deterministic and (sampled := play(deterministic=False)):
            yield from self._learning.needs_sampling(evaluation.returns, sampled.returns, history.returns)


_FINDINGS = "stalled", "declined", "ends_episodes_early"
