"""What is checked in each round of a run: that its numbers are finite, how it learns, and what slows it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from canter.data.batch import Batch
from canter.data.timings import Timings
from canter.diagnose.findings import Finding
from canter.diagnose.learning_checks import LearningMonitor
from canter.diagnose.monitor import Monitor
from canter.diagnose.outlook import Curve
from canter.diagnose.quitting import QuitWatch
from canter.errors import ContractError
from canter.learn.interface.algorithm import algorithm_at
from canter.learn.population import Metrics
from canter.nets.model import LAST_LAYER
from canter.score.evaluation import Evaluation
from canter.store.run import Purpose, Run
from canter.train.clock import Clock, Scores, mean, mean_over_policies
from canter.train.policies import PolicyMap

log = logging.getLogger("canter")

_LEAST_STEPS_TO_JUDGE = 20_000


class RunDiagnosis:
    """Feeds the monitors of `diagnose` from a run. That of speed must be attached to the pool."""

    def __init__(
        self,
        run: Run,
        policies: PolicyMap,
        clock: Clock,
        scores: Scores,
        monitor: Monitor,
        score: Callable[..., Evaluation],
    ) -> None:
        self._score, self._quitting = score, QuitWatch()
        self._policies, self._clock, self._scores, self._envs = policies, clock, scores, run.num_envs or 1
        self._round_steps, self._monitor = self._envs * run.algorithm.rollout_steps, monitor
        is_new = not (
            run.start_from
            or run.demonstrations is not None
            or any(policies.state(name).transitions for name in policies.group_of)
        )
        self._learning = LearningMonitor(policies.models, clips_rewards=run.atari, is_new=is_new)
        self._curve, self._compiles_before = Curve(is_new), self._compiles()

    def not_finite(self, batches: Sequence[Batch]) -> ContractError | None:
        for batch, population in zip(batches, self._policies.populations, strict=True):
            if bad := batch.trajectory.first_not_finite(population.fields):
                step, column, name = bad
                who, when = f"env {batch.env[column]}", f"its step {self._clock.steps // self._envs + step:,}"
                if batch.group.multi_agent:
                    who, when = f"{who}, agent {batch.agent[column]!r}", f"about {when}"
                return ContractError(
                    f"{who} gave a NaN or infinite {name} at {when}. Training has stopped, "
                    "and nothing was learnt from that round. Look for a division by zero in the env."
                )
        return None

    def add_returns(self, returns: Sequence[float]) -> None:
        self._curve.add(self._clock.steps, returns)

    def outlook(self, run: Run) -> Finding | None:
        """None where returns say nothing of how good the policy is, as in self-play or with constraints."""
        is_self_play = self._policies.groups[0].multi_agent and not any(self._scores.returns)
        if is_self_play or run.self_play or run.matchmaker or run.constraints or len(self._policies.learners) != 1:
            return None
        return (
            self._quitting.finding(algorithm_at(run.algorithm, self._policies.progress).gamma) or self._curve.outlook()
        )

    def after_round(
        self,
        run: Run,
        batches: list[Batch],
        metrics: Mapping[str, Metrics],
        evaluation: Evaluation | None,
        timings: Timings,
        is_end: bool,
    ) -> list[Finding]:
        """The findings that are new, which are logged too. `is_end` says whether the run's budget is spent."""
        if not batches:
            return []
        self._quitting.add(batches)
        findings = self._monitor.only_new(self._check_learning(run, batches, metrics, evaluation))
        outlook = self.outlook(run) if is_end and self._clock.steps >= _LEAST_STEPS_TO_JUDGE else None
        if outlook and outlook.kind in ("stalled", "declined", "ends_episodes_early"):
            findings += self._monitor.only_new([outlook])
        findings += self._monitor.after_round(batches, timings, self._compiles() - self._compiles_before)
        for finding in findings:
            log.warning("%s", finding)
        return findings

    def _compiles(self) -> int:
        return sum(population.compiled.compiles for population in self._policies.populations)

    def _check_learning(
        self, run: Run, batches: list[Batch], metrics: Mapping[str, Metrics], evaluation: Evaluation | None
    ) -> Iterator[Finding]:
        policies, returns, means = self._policies, self._scores.returns, mean_over_policies(metrics)
        if self._learning.add_round(batches, self._round_steps, means, returns) and metrics:
            name = next(iter(metrics))
            population, state = policies.populations[policies.group_of[name]], policies.state(name)
            weights = population.actor_params(state)[LAST_LAYER].ravel()
            scale = population.normalizer.reward_scale(state.moments)
            now = {"gamma": algorithm_at(run.algorithm, 0.0).gamma, "progress": policies.progress}
            now["learning_rate"] = algorithm_at(run.algorithm, policies.progress).learning_rate
            yield from self._learning.check(batches, means, returns, weights, scale, **now)
        if evaluation and self._learning.is_below_training(evaluation.returns, returns):
            yield from self._explain_gap(run, evaluation)

    def _explain_gap(self, run: Run, evaluation: Evaluation) -> Iterator[Finding]:
        """Plays one more evaluation, to measure why the last ones were far below training."""
        rules: dict[str, Any] = {"max_steps": self._scores.longest_to_play, "purpose": Purpose.CHOOSING}
        play, returns = partial(self._score, len(evaluation.episodes), **rules), self._scores.returns
        if run.eval_env is not None or run.eval_env_kwargs or run.eval_lineup:
            policies = self._policies
            lineup = policies.lineup(policies.named(run.eval_lineup))
            at_random = {agent: None if name in policies.learners else name for agent, name in lineup.items()}
            episodes = play(lineup=at_random).episodes
            agents = [agent for agent in lineup if lineup[agent] in policies.learners]
            chance = mean(mean(episode.returns.get(agent, 0.0) for agent in agents) for episode in episodes)
            yield from self._learning.gain_is_lost(evaluation.mean, chance, returns)
        elif self._policies.deterministic:
            yield from self._learning.needs_sampling(evaluation.returns, play(deterministic=False).returns, returns)
