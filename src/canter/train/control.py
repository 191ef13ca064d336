"""`Control`: what an extension can see of a run and do to it, during one call of `train`."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from canter.data.batch import Batch
from canter.datasets.dataset import Dataset, sole_group
from canter.diagnose.findings import Finding
from canter.learn.sources.recorded import minibatch_source
from canter.learn.sources.source import Source
from canter.policy import Policy
from canter.score.evaluation import Evaluation
from canter.store.run import Run
from canter.train.budget import Countdown
from canter.train.progress import Stop
from canter.train.runner import Runner

log = logging.getLogger("canter")


class Control:
    """An extension's handle on the run. It is good until that call of `train` returns.

    Attributes:
        batches: The last round's transitions, as a `Batch` for each group of agents.
        is_last: Whether that round was planned as the call's last.
        stopped_by: What has ended the call early, if anything has.
        countdown: The call's `budget`, the run's `first_steps` in it, and the seconds `elapsed()`.
    """

    def __init__(self, runner: Runner, countdown: Countdown) -> None:
        self._runner, self.countdown, self._first_timings = runner, countdown, runner.all_timings()
        self.batches: list[Batch] = []
        self.is_last = False
        self.stopped_by: Stop | None = None
        self._findings: list[Finding] = []
        self._evaluation: Evaluation | None = None
        self._outlook: Finding | None = None

    @property
    def settings(self) -> Run:
        """Every setting of the run."""
        return self._runner.settings

    @property
    def steps(self) -> int:
        """The env steps of the whole run."""
        return self._runner.clock.steps

    @property
    def share(self) -> float:
        """How far the run's schedules have come, from 0 to 1."""
        return self._runner.clock.progress

    @property
    def policies(self) -> Mapping[str, Policy]:
        """A copy of each policy as it now is, by name."""
        return self._runner.policies

    def seconds_by_phase(self) -> dict[str, float]:
        """Where this call's time has gone so far."""
        return self._runner.all_timings().since(self._first_timings).seconds

    def set_attr(self, name: str, value: Any) -> None:
        """As `Trainer.set_attr`."""
        self._runner.resources.open_envs(self.steps).set_attr(name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """As `Trainer.call`."""
        return self._runner.resources.open_envs(self.steps).call(name, args, kwargs)

    def set_matchmaker(self, matchmaker: Callable[..., Any] | None) -> None:
        """Has `matchmaker(agents, rng)` choose each env's lineup from the next round on. None restores the default."""
        self._runner.rollouts.set_matchmaker(matchmaker)

    def add_policy(self, name: str, **options: Any) -> None:
        """As `Trainer.add_policy`."""
        self._runner.policies.add_player(name, **options)

    def remove_policy(self, name: str) -> None:
        """Removes a policy or a script. It finishes the episodes that it has open, and learns no more."""
        self._runner.policies.remove(name)

    def source_of(self, dataset: Dataset) -> Source:
        """Makes a source of minibatches for a `LossTerm`. They are `Transitions`, as an off-policy loss gets them."""
        population, group = self._runner.policies.populations[0], sole_group(self._runner.resources.groups)
        needed = [leaf.name for leaf in population.model.obs.leaves]
        steps = Dataset.for_group(dataset, group, needed).steps
        return minibatch_source(population.model, population.leaves, population.device, steps)

    def stop(self, cause: Stop = "extension") -> None:
        """Ends this call of `train` before the next round."""
        self.stopped_by = self.stopped_by or cause

    def report(self, finding: Finding, *, is_stored: bool = True) -> None:
        """Logs a finding as a warning, and adds it to the summary and to the run's folder."""
        log.warning("%s", finding)
        self._findings.append(finding)
        if is_stored and (folder := self._runner.resources.folder):
            folder.add_finding(finding, self.steps)

    def note_evaluation(self, evaluation: Evaluation) -> None:
        """Puts one of the run's own evaluations into this round's `Progress`."""
        self._evaluation = evaluation

    def conclude(self, outlook: Finding | None) -> None:
        """Sets the summary's `outlook`, unless an earlier extension has."""
        self._outlook = self._outlook or outlook
