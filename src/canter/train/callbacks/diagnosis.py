"""What is checked in each round of a run: that its numbers are finite, how it learns, and what slows it."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from canter.data.batch import Batch
from canter.data.timings import Timings
from canter.diagnose.findings import Finding
from canter.diagnose.learning_checks import LearningMonitor
from canter.diagnose.monitor import Monitor
from canter.errors import ContractError
from canter.learn.population import Metrics
from canter.nets.model import LAST_LAYER
from canter.score.evaluation import Evaluation
from canter.store.run import Run
from canter.train.clock import Clock, Scores, mean_over_policies
from canter.train.policies import PolicyMap

log = logging.getLogger("canter")


class RunDiagnosis:
    """Feeds the monitors of `diagnose` from a run.

    Attributes:
        monitor: Of speed. It must be attached to the pool.
    """

    def __init__(self, run: Run, policies: PolicyMap, clock: Clock, scores: Scores) -> None:
        self._policies, self._clock, self._scores, self._envs = policies, clock, scores, run.num_envs or 1
        self._round_steps, self.monitor = self._envs * run.algorithm.rollout_steps, Monitor()
        is_new = not (clock.steps or run.start_from)
        self._learning = LearningMonitor(policies.models, run.algorithm.gamma, clips_rewards=run.atari, is_new=is_new)
        self._compiles_before = self._compiles()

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

    def after_round(
        self, batches: list[Batch], metrics: Mapping[str, Metrics], evaluation: Evaluation | None, timings: Timings
    ) -> list[Finding]:
        """The findings that are new, which are logged too."""
        findings = self.monitor.only_new(self._check_learning(batches, metrics, evaluation))
        findings += self.monitor.after_round(batches, timings, self._compiles() - self._compiles_before)
        for finding in findings:
            log.warning("%s", finding)
        return findings

    def _compiles(self) -> int:
        return sum(population.compiled.compiles for population in self._policies.populations)

    def _check_learning(
        self, batches: list[Batch], metrics: Mapping[str, Metrics], evaluation: Evaluation | None
    ) -> Iterator[Finding]:
        policies, returns, means = self._policies, self._scores.returns, mean_over_policies(metrics)
        if self._learning.add_round(batches, self._round_steps, means, returns) and metrics:
            name = next(iter(metrics))
            population, state = policies.populations[policies.group_of[name]], policies.state(name)
            weights = population.actor_params(state)[LAST_LAYER].ravel()
            scale = population.normalizer.reward_scale(state.moments)
            yield from self._learning.check(batches, means, returns, weights, scale)
        if evaluation:
            yield from self._learning.check_evaluation(evaluation.returns, returns)
