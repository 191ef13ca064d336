"""What a trainer opens once and keeps, whatever its plan turns out to be: envs, evaluators and the run's folder."""

import contextlib
import dataclasses
import uuid
from collections.abc import Sequence

from canter.collect.reuse import reusable
from canter.data.group import Group
from canter.data.timings import Timings
from canter.datasets.dataset import Dataset, groups_of
from canter.errors import UsageError
from canter.learn.interface.offline import OfflineAlgorithm
from canter.machine import usable_cores
from canter.score.evaluator import Evaluator
from canter.store.checkpoint import Checkpoint
from canter.store.folder import RunFolder
from canter.store.recall import Origin
from canter.store.run import Run
from canter.train.env_changes import EnvChanges
from canter.train.envs import TrainingEnvs


class Resources:
    """Opens the envs. If that fails, it leaves nothing open.

    Attributes:
        envs: None in an offline run, which trains on no env.
        is_resumed: Whether the run carries on from a checkpoint.
        changes: What the user has done to the training envs.
        evaluator: Plays the held-out env, or else the training env as the user made it.
        lineage: That of the run's origin, and how far this trainer has come.
    """

    def __init__(self, run: Run, origin: Origin, stored: Checkpoint | None) -> None:
        self.origin, self.lineage, self._name = origin, dict(origin.lineage), uuid.uuid4().hex
        self.timings, self.reusable, self.is_closed = Timings(), reusable(), False
        self.is_resumed = stored is not None
        self._run, self._closing = run, contextlib.ExitStack()
        self.folder = None if run.out is None else RunFolder(run.out)
        if self.folder:
            self.folder.require_free(origin.run_id, self.lineage)
        self.changes = EnvChanges.recall(stored, run) if stored else EnvChanges()
        self.envs: TrainingEnvs | None = None
        self.groups: Sequence[Group]
        if not isinstance(run.algorithm, OfflineAlgorithm):
            self.envs = TrainingEnvs(run, stored.steps if stored else 0, self.changes, self.reusable)
            self._closing.callback(self.envs.close)
            self.groups = self.envs.groups
        elif run.env is None and isinstance(run.demonstrations, Dataset):
            self.groups = [run.demonstrations.group]
        else:
            self.groups = groups_of(run.factories()[0], run.masks)
        self.evaluator = self._closing.enter_context(contextlib.closing(self.new_evaluator(run)))
        self._on_training_env: Evaluator | None = None

    @property
    def workers(self) -> int:
        """The number of worker processes, or 0 if the envs are in this process."""
        if self.envs:
            return self.envs.workers
        return self._run.workers if isinstance(self._run.workers, int) else usable_cores()

    @property
    def local_workers(self) -> int:
        """The number of workers for evaluating or recording, which happen on this machine."""
        return self.workers if self.envs is None or self.envs.is_local else 1

    def new_evaluator(self, run: Run, *, is_changed: bool = False) -> Evaluator:
        configure = self.changes.apply if is_changed else None
        return Evaluator(run, self.local_workers, self.reusable, self.envs.release if self.envs else None, configure)

    def evaluator_of_training_env(self) -> Evaluator:
        """Plays copies of the training envs as they now are, with what `set_attr` has set."""
        run = self._run
        if not (run.eval_env is not None or run.eval_env_kwargs or self.changes.version):
            return self.evaluator
        if self._on_training_env is None:
            evaluator = self.new_evaluator(dataclasses.replace(run, eval_env=None, eval_env_kwargs={}), is_changed=True)
            self._on_training_env = self._closing.enter_context(contextlib.closing(evaluator))
        return self._on_training_env

    def require_open(self, steps: int) -> None:
        """Opens the training envs again if a worker has been lost, or if they have made room for an evaluation."""
        if self.is_closed:
            raise UsageError("This trainer has been closed.")
        if self.envs:
            self.envs.require_open(steps)

    def open_envs(self, steps: int) -> TrainingEnvs:
        self.require_open(steps)
        if self.envs is None:
            raise UsageError("A run on logs alone has no training envs.")
        return self.envs

    def note_steps(self, steps: int) -> None:
        self.lineage[self._name] = steps

    def close(self) -> None:
        self.is_closed = True
        self._closing.close()
