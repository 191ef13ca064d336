"""A run's demonstrations: reading or recording them, cloning them, and letting go of them as the policy improves."""

import logging
import math
import os
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.collect.fixed_players import FixedPlayer, as_player, names_code
from canter.data.group import REWARD, Group
from canter.data.timings import Timings
from canter.errors import UsageError
from canter.learn.backend.device import find_device
from canter.learn.cloning import clone
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.population import Population
from canter.logs.dataset import Dataset, sole_group
from canter.logs.held_out import HeldOut
from canter.logs.recording import record
from canter.policy import Policy
from canter.score.verdicts import standard_error
from canter.store.checkpoint import SUFFIX, checkpoint_file
from canter.store.run import Purpose, Run
from canter.train.clock import Scores
from canter.train.policies import PolicyMap

log = logging.getLogger("canter")

_LEAST_STEPS, _MOST_STEPS, _SHARE_TO_RECORD = 2_000, 16_000, 0.2
_ROWS_TAKEN_IN, _MOST_HELD_OUT = 30_000, 5_000
_FIRST_WEIGHT, _LAST_WEIGHT = 2.0, 0.003
_UPDATES_TO_WEAN, _UPDATES_ONCE_AHEAD, _WEANED_BY = 10_000, 1_500, 0.5


def is_teacher(source: Any) -> bool:
    """Whether demonstrations are a player, who has yet to play, and not a log."""
    if isinstance(source, str | os.PathLike):
        file = checkpoint_file(source)
        return names_code(source) or str(source).endswith(".py") or (file.suffix == SUFFIX and file.is_file())
    return isinstance(source, Policy) or callable(source)


class Teaching:
    """With no demonstrations, it does nothing. A log is read at once, and a teacher plays when training starts.

    Attributes:
        held_out: For an offline algorithm, once it has begun, the episodes that it does not learn from.
    """

    def __init__(self, run: Run, groups: Sequence[Group], scores: Scores, timings: Timings) -> None:
        self._scores, self._timings, self._is_offline = scores, timings, isinstance(run.algorithm, OfflineAlgorithm)
        self._teacher: FixedPlayer | None = None
        self.dataset: Dataset | None = None
        self.held_out: HeldOut | None = None
        self._taught: Population | None = None
        if is_teacher(run.demonstrations):
            sole_group(groups), run.factories()
            self._teacher = as_player("demonstrations", run.demonstrations)
        elif run.demonstrations is not None:
            self.dataset = Dataset.for_group(run.demonstrations, sole_group(groups))
            if self._is_offline and run.algorithm.needs_rewards and REWARD not in self.dataset.steps.outputs:
                raise UsageError(
                    f"{type(run.algorithm).__name__} needs rewards, and the log has no such column. BC needs none."
                )
        self._is_given = run.demonstrations is not None

    @property
    def weight(self) -> float:
        """Of imitation, in the actor's loss."""
        weaned = self._scores.weaned
        return 0.0 if weaned is None or weaned >= 1 else _FIRST_WEIGHT * (_LAST_WEIGHT / _FIRST_WEIGHT) ** weaned

    @property
    def must_record(self) -> bool:
        return self._teacher is not None and self.dataset is None and self._scores.weaned != 1

    def require_given(self) -> None:
        if not self._is_given and (self._is_offline or self.weight):
            raise UsageError("This run learns from demonstrations, which are not stored. Pass them (--demonstrations).")

    def record(self, run: Run, policies: PolicyMap, workers: int, seconds: float | None) -> None:
        """`seconds` is what is left of any budget of time."""
        assert self._teacher is not None
        steps = _MOST_STEPS if self._is_offline else int(_SHARE_TO_RECORD * (run.total_steps or 1e9))
        with self._timings.measure("evaluating"):
            batches = record(
                self._teacher,
                run,
                policies.models[0],
                workers,
                min(max(steps, _LEAST_STEPS), _MOST_STEPS),
                seconds and _SHARE_TO_RECORD * seconds,
            )
        self.dataset = Dataset.for_group(batches, policies.groups[0])

    def prepare(self, run: Run, policies: PolicyMap) -> None:
        """Before each round. New networks get the demonstrations, and those that have learnt nothing are cloned."""
        population, dataset = policies.populations[0], self.dataset
        if dataset is None or population is self._taught or self._scores.weaned == 1:
            return
        rng = np.random.default_rng(run.seeds(Purpose.TEACHING, 1, 2))
        steps, is_first = dataset.steps, self._taught is None
        new = [name for name in policies.group_of if name in policies.learners and not policies.state(name).transitions]
        with self._timings.measure("learning"):
            if self._is_offline:
                self.held_out, steps = HeldOut.split(dataset, min(math.ceil(len(dataset) / 10), _MOST_HELD_OUT), rng)
            population.set_demonstrations(steps)
            room = min(
                _ROWS_TAKEN_IN, math.inf if self._is_offline else getattr(run.algorithm, "buffer_size", math.inf) / 4
            )
            for name in new:
                population.take_in(name, dataset.steps.take(dataset.split(math.ceil(room), rng)[0]))
            if new and not self._is_offline:
                clone(population, new, steps, policies.groups[0], find_device(run.device), self._timings)
        if not self._is_offline and (new or self._scores.weaned is None):
            self._scores.weaned = 0.0
        policies.note_changed(new)
        self._taught = population
        if is_first:
            log.info("Learning from %s.", dataset)

    def after_round(self, updates: float, progress: float) -> None:
        """The weight falls as the critic learns, and soon once the policy is clearly ahead of its teacher."""
        if not (self.weight and self.dataset):
            return
        ours, theirs = self._scores.returns, self.dataset.returns
        noise = math.hypot(standard_error(ours), standard_error(theirs))
        is_ahead = math.isfinite(noise) and statistics.fmean(ours) - statistics.fmean(theirs) > 2 * noise
        weaned = (self._scores.weaned or 0.0) + updates / (_UPDATES_ONCE_AHEAD if is_ahead else _UPDATES_TO_WEAN)
        self._scores.weaned = min(max(weaned, progress / _WEANED_BY), 1.0)

    def metrics(self, policies: PolicyMap) -> dict[str, float]:
        if self._is_offline:
            name = next(iter(policies.group_of))
            return {"held_out_error": self.held_out.error(policies[name]) if self.held_out else math.nan}
        return {"imitation_weight": self.weight} if self._is_given else {}
