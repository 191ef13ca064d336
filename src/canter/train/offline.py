"""What stands in for the training envs, and for their evaluations and outlook, in a run on logs alone."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from canter.collect.reuse import reusable
from canter.collect.sampler import Place
from canter.data.batch import Batch
from canter.data.group import Group
from canter.data.timings import Timings
from canter.diagnose.findings import Finding
from canter.errors import UsageError
from canter.logs.dataset import Dataset, groups_of
from canter.machine import usable_cores
from canter.store.policies import read_model
from canter.store.run import Run
from canter.train.callbacks.evaluations import Evaluations, Plan
from canter.train.teaching import is_teacher

_EVALUATIONS, _MOST_STEPS = 4, 10_000


def with_dataset(run: Run) -> Run:
    """Where there is no env to give the spaces, the demonstrations must, so they are read now."""
    name = type(run.algorithm).__name__
    if run.demonstrations is None:
        raise UsageError(
            f"{name} learns from demonstrations, which a stored run does not hold. Pass them (--demonstrations)."
        )
    for setting in ("constraints", "matchmaker", "overlap", "critic_keys"):
        if getattr(run, setting):
            raise UsageError(f"{name} learns from logs alone, so it cannot go with {setting}.")
    if run.env is not None or is_teacher(run.demonstrations):
        return run
    spaces: Any = None
    if (checkpoint := run._history.checkpoint) and not isinstance(run.demonstrations, Dataset):
        model = read_model(checkpoint, 0, run.network.encoder if run.network else None)
        spaces = model.observation_space, model.action.space
    elif run.eval_env is not None:
        spaces = run.eval_factories()[0]
    return dataclasses.replace(run, demonstrations=Dataset.read(run.demonstrations, spaces, columns=run.columns))


class NoEnvs:
    """Has the interface of `TrainingEnvs`. A round samples nothing, and its steps are gradient steps."""

    num_envs, goal_env, is_altered, is_local = 1, None, False, True
    place: Place = "workers"

    def __init__(self, run: Run, timings: Timings) -> None:
        self._timings, self.reusable, self.is_closed = timings, reusable(), False
        self.attributes: dict[str, Any] = {}
        self.workers = run.workers if isinstance(run.workers, int) else usable_cores()
        if run.env is None and isinstance(run.demonstrations, Dataset):
            self.groups: Sequence[Group] = [run.demonstrations.group]
        else:
            self.groups = groups_of(run.factories()[0], run.masks)

    def round(self, learn: Callable[..., Any], *_: Any) -> tuple[list[Batch], Any]:
        return [], learn([], [])

    def require_open(self, steps: int) -> None:
        if self.is_closed:
            raise UsageError("This trainer has been closed.")

    def call(self, *_: Any) -> NoReturn:
        raise UsageError("A run on logs alone has no training envs.")

    set_attr = call

    def attach(self, *_: Any) -> None:
        """There is nothing to act in, or to release."""

    release = start_actors = attach

    def fewest_episodes(self) -> int:
        return self.workers

    def timings(self) -> Timings:
        return Timings(dict(self._timings.seconds))

    def close(self) -> None:
        self.is_closed = True


class OfflineEvaluations(Evaluations):
    """A few, at even shares of the budget, since there are no steps of training to weigh their cost against."""

    def due(self, run: Run, round_steps: int, *, is_allowed: bool, is_last: bool) -> Plan | None:
        clock = self._clock
        if run.eval_every is not None or not is_allowed or clock.evaluated_at == clock.steps:
            return super().due(run, round_steps, is_allowed=False, is_last=is_last)
        share = (1 - clock.evaluated_at / clock.steps) * clock.progress(run)
        return Plan(run.episodes_to_score, _MOST_STEPS) if is_last or share >= 1 / _EVALUATIONS else None


def unknown_return(dataset: Dataset | None, error: float) -> Finding | None:
    """The outlook of a run that has no env."""
    if dataset is None or math.isnan(error):
        return None
    logged = f" The log's own mean return is {statistics.fmean(dataset.returns):.5g}." if dataset.returns else ""
    return Finding(
        "return_unknown",
        f"On held-out episodes, the policy's actions differ from the log's by {error:.1%}.{logged} With no env, the "
        "policy's return cannot be known: small errors add up in states that the log does not show, and a better "
        "policy differs from the log on purpose.",
        "Evaluate it in a simulator or a guarded trial before you rely on it.",
    )
