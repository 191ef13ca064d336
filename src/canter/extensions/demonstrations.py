"""A run's demonstrations, read from a log or recorded from a teacher. Imitation and offline runs both start here."""

import logging
import math
from collections.abc import Collection
from functools import partial

import numpy as np

from canter.collect.fixed_players import FixedPlayer, as_player, names_player
from canter.data.ragged import Array
from canter.datasets.dataset import Dataset, sole_group
from canter.datasets.held_out import HeldOut
from canter.datasets.recording import record
from canter.datasets.steps import Steps
from canter.errors import ContractError, UsageError
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.update.normalizer import steadied
from canter.store.env_record import MissingEnv
from canter.store.run import Purpose
from canter.train.runner import Runner

log = logging.getLogger("canter")

LEAST_STEPS, MOST_STEPS, SHARE_TO_RECORD = 2_000, 16_000, 0.2
MOST_ROWS_SAMPLED = 30_000
TRANSITIONS_AT_START = 1
_MOST_HELD_OUT = 5_000


class Demonstrations:
    """A log is read at once, so that its faults show before training. A teacher plays when `get` is first called.

    Attributes:
        dataset: None until a teacher has played.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, run, self._group = runner, runner.run, sole_group(runner.resources.groups)
        self._rng = np.random.default_rng(run.seeds(Purpose.TEACHING, 1, 2))
        self._teacher: FixedPlayer | None = None
        self.dataset: Dataset | None = None
        if names_player(run.demonstrations):
            MissingEnv.refuse(run.env)
            self._teacher = as_player("demonstrations", run.demonstrations)
            return
        # An on-policy critic does not learn from them, so they can lack what only it reads.
        population, is_on_policy = runner.policies.populations[0], isinstance(run.algorithm, OnPolicyAlgorithm)
        needed: Collection[str] = (
            [one.name for one in population.model.obs.leaves] if is_on_policy else population.fields
        )
        read = partial(Dataset.for_group, run.demonstrations, self._group, needed, run.columns)
        # The source is kept beside the dataset, so that no other object can take its id.
        key = "dataset", id(run.demonstrations), needed, run.columns, run.masks
        self.dataset = runner.resources.reusable.shared(key, lambda: (read(), run.demonstrations))[0]

    def get(self, steps: int, seconds_left: float | None) -> Dataset:
        """The dataset. A teacher plays that many steps, or for a share of the seconds that are left."""
        if self.dataset is None:
            try:
                self.dataset = self._record(steps, seconds_left)
            except Exception as error:
                resources = self._runner.resources
                if (
                    isinstance(error, UsageError | ContractError)
                    or not resources.envs
                    or resources.changes.unrepeatable
                ):
                    raise
                resources.envs.release()  # It may be a simulator that opens only once.
                self.dataset = self._record(steps, seconds_left)
        log.info("Learning from %s", self.dataset)
        return self.dataset

    def _record(self, steps: int, seconds_left: float | None) -> Dataset:
        assert self._teacher is not None
        runner, resources = self._runner, self._runner.resources
        seconds = math.inf if seconds_left is None else SHARE_TO_RECORD * seconds_left
        with runner.timings.measure("recording"):
            model, workers = runner.policies.models[0], resources.local_workers
            batches = record(self._teacher, runner.run, model, workers, steps, seconds, resources.changes.apply)
        return Dataset.for_group(batches, self._group)

    def split(self) -> tuple[HeldOut, Steps]:
        """A tenth of the episodes to hold out, and the rest."""
        assert self.dataset is not None
        return HeldOut.split(self.dataset, min(math.ceil(len(self.dataset) / 10), _MOST_HELD_OUT), self._rng)

    def start_statistics(self, name: str, rows: int = MOST_ROWS_SAMPLED) -> Array:
        """Gives a new policy the dataset's statistics. Returns a sample of about that many rows.

        The statistics are of all the steps, since a field may be constant in any sample. They weigh only as much as
        the sample, so that they can still follow the policy's own steps.
        """
        assert self.dataset is not None
        population, sample = self._runner.policies.populations[0], self.dataset.split(rows, self._rng)[0]
        population.fit_statistics(name, self.dataset.steps, len(sample))
        moments = population.states[name].moments
        # A clone counts on its statistics, which an off-policy warm-up would move before the clone could follow.
        is_on_policy = isinstance(self._runner.run.algorithm, OnPolicyAlgorithm)
        # One transition marks it as started. The warm-up stays, or a critic would think well of all unseen states.
        moments = moments if is_on_policy else steadied(moments)
        population.change(name, transitions=TRANSITIONS_AT_START, moments=moments)
        return sample
