"""A run's demonstrations: reading or recording them, cloning them, and letting go of them as the policy improves."""

import logging
import math
import os
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.collect.fixed_players import FixedPlayer, as_player, names_code
from canter.data.group import REWARD
from canter.data.timings import Timings
from canter.errors import UsageError
from canter.learn.backend.device import find_devices
from canter.learn.cloning import clone
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.population import Population
from canter.logs.dataset import Dataset, sole_group
from canter.logs.held_out import HeldOut
from canter.logs.recording import record
from canter.logs.steps import Steps
from canter.policy import Policy
from canter.score.verdicts import standard_error
from canter.store.checkpoint import SUFFIX, checkpoint_file
from canter.store.env_record import MissingEnv
from canter.store.run import Purpose, Run
from canter.train.clock import Scores
from canter.train.policies import PolicyMap

log = logging.getLogger("canter")

_LEAST_STEPS, _MOST_STEPS, _SHARE_TO_RECORD = 2_000, 16_000, 0.2
_ROWS_TAKEN_IN, _MOST_HELD_OUT = 30_000, 5_000
_MOST_ERROR_LEFT = 0.9  # Of an untrained policy's, on held-out episodes.
_FIRST_WEIGHT, _LAST_WEIGHT = 2.0, 0.003
_UPDATES_TO_WEAN, _UPDATES_ONCE_AHEAD, _WEANED_BY = 10_000, 1_500, 0.5


def is_teacher(source: Any) -> bool:
    """Whether demonstrations are a player, who has yet to play, and not a log."""
    if isinstance(source, str | os.PathLike):
        file = checkpoint_file(source)
        return names_code(source) or str(source).endswith(".py") or (file.suffix == SUFFIX and file.is_file())
    return isinstance(source, Policy) or callable(source)


def _require_rewards(dataset: Dataset, algorithm: str) -> None:
    if REWARD not in dataset.steps.outputs:
        raise UsageError(f"{algorithm} needs rewards, and the log has no such column. BC needs none.")
    if not dataset.steps.outputs[REWARD].any():
        lost = " Its rewards are all in rows that do not terminate and have no next observation: add next_obs columns."
        raise UsageError(
            f"{algorithm} needs rewards, and that of every step in the log is 0.{lost if any(dataset.returns) else ''}"
        )


class Teaching:
    """With no demonstrations, it does nothing. A log is read at once, and a teacher plays when training starts."""

    def __init__(self, run: Run, policies: PolicyMap, scores: Scores, timings: Timings) -> None:
        self._scores, self._timings, self._is_offline = scores, timings, isinstance(run.algorithm, OfflineAlgorithm)
        self._teacher: FixedPlayer | None = None
        self.dataset: Dataset | None = None
        self._held_out: HeldOut | None = None
        self._taught: Population | None = None
        if is_teacher(run.demonstrations):
            sole_group(policies.groups)
            MissingEnv.refuse(run.env)
            self._teacher = as_player("demonstrations", run.demonstrations)
        elif run.demonstrations is not None:
            # An on-policy critic does not learn from them, so they can lack what only it reads.
            population, is_on_policy = policies.populations[0], isinstance(run.algorithm, OnPolicyAlgorithm)
            needed = [leaf.name for leaf in population.model.obs.leaves] if is_on_policy else population.fields
            self.dataset = Dataset.for_group(run.demonstrations, sole_group(policies.groups), needed, run.columns)
            if self._is_offline and run.algorithm.needs_rewards:
                _require_rewards(self.dataset, type(run.algorithm).__name__)
        self._is_given = run.demonstrations is not None
        if self._is_given and not self._is_offline and scores.weaned is None:
            scores.weaned = 0.0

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

    def record(
        self, run: Run, policies: PolicyMap, workers: int, seconds: float | None, attributes: Mapping[str, Any]
    ) -> None:
        """`seconds` is what is left of any budget of time, and `attributes` are set in the envs."""
        assert self._teacher is not None
        steps = _MOST_STEPS if self._is_offline else int(_SHARE_TO_RECORD * (run.total_steps or 1e9))
        with self._timings.measure("recording"):
            batches = record(
                self._teacher,
                run,
                policies.models[0],
                workers,
                min(max(steps, _LEAST_STEPS), _MOST_STEPS),
                math.inf if seconds is None else _SHARE_TO_RECORD * seconds,
                attributes,
            )
        self.dataset = Dataset.for_group(batches, policies.groups[0])

    def prepare(self, run: Run, policies: PolicyMap) -> bool:
        """Gives new networks the demonstrations, and clones those that have learnt nothing. Says if there were any."""
        population, dataset = policies.populations[0], self.dataset
        if dataset is None or population is self._taught:
            return False
        new = [name for name in policies.group_of if name in policies.learners and not policies.state(name).transitions]
        if self._scores.weaned == 1 and not new:
            return False
        if self._taught is None:
            log.info("Learning from %s", dataset)
        rng, steps = np.random.default_rng(run.seeds(Purpose.TEACHING, 1, 2)), dataset.steps
        with self._timings.measure("learning"):
            if self._is_offline or len(dataset) >= _LEAST_STEPS:
                self._held_out, steps = HeldOut.split(dataset, min(math.ceil(len(dataset) / 10), _MOST_HELD_OUT), rng)
            population.set_demonstrations(steps if self._is_offline else dataset.steps)
            has_replay = isinstance(run.algorithm, OffPolicyAlgorithm) and not self._is_offline
            room = min(_ROWS_TAKEN_IN, math.ceil(run.algorithm.buffer_size / 4)) if has_replay else _ROWS_TAKEN_IN
            for name in new:
                population.take_in(name, dataset.steps, dataset.split(room, rng)[0])
            if new and not (self._is_offline or run.start_from):
                self._scores.weaned = 0.0 if self._clone(run, policies, new, steps) else 1.0
        policies.note_changed(new)
        self._taught = population
        return True

    def _clone(self, run: Run, policies: PolicyMap, names: list[str], steps: Steps) -> bool:
        """Says whether there was anything to copy. Imitating noise would only hold a policy back."""
        untaught, policy = {name: policies.state(name).arrays for name in names}, policies[names[0]]
        clone(policies.populations[0], names, steps, policies.groups[0], find_devices(run.device), self._timings)
        if self._held_out and self._held_out.error(policies[names[0]]) > _MOST_ERROR_LEFT * self._held_out.error(
            policy
        ):
            log.info(
                "The demonstrations' actions cannot be told from what the policy observes, so it does not copy them."
            )
            for name, arrays in untaught.items():
                policies.state(name).arrays = arrays
            return False
        return True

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
            return {"held_out_error": self._held_out.error(policies[name]) if self._held_out else math.nan}
        return {"imitation_weight": self.weight} if self._is_given else {}
