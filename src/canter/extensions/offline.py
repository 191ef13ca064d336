"""Offline RL: the demonstrations are the policy's replay buffer, and the run takes no env steps."""

import math
import statistics
from collections.abc import Mapping

from canter.data.group import REWARD
from canter.datasets.dataset import Dataset
from canter.datasets.held_out import HeldOut
from canter.diagnose.findings import Finding
from canter.errors import UsageError
from canter.extensions.demonstrations import MOST_STEPS, Demonstrations
from canter.learn.sources.recorded import Recorded
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.progress import Progress
from canter.train.referee import Referee
from canter.train.runner import Runner


class Offline(Feature):
    """Gives the policies their data, and measures them on episodes that it holds out."""

    name = "offline"

    def __init__(self, runner: Runner, referee: Referee) -> None:
        self._runner, self._policies, self._demonstrations = runner, runner.policies, Demonstrations(runner)
        self._data: tuple[HeldOut, Recorded] | None = None
        self._error = math.nan
        if self._demonstrations.dataset and runner.run.algorithm.needs_rewards:
            _require_rewards(self._demonstrations.dataset, type(runner.run.algorithm).__name__)

    def before_round(self, control: Control) -> None:
        policies, population = self._policies, self._policies.populations[0]
        if self._data is None:
            self._demonstrations.get(MOST_STEPS, control.countdown.seconds_left())
            held_out, steps = self._demonstrations.split()
            source = Recorded(population.algorithm, population.model, population.leaves, population.device, steps)
            self._data = held_out, source
        names = [
            name for name in policies.group_of if name in policies.learners and policies.state(name).source is None
        ]
        with self._runner.timings.measure("learning"), policies.all_or_nothing(names):
            for name in names:
                if not policies.state(name).transitions:
                    self._demonstrations.start_statistics(name)
                population.change(name, source=self._data[1])

    def after_round(self, progress: Progress) -> Mapping[str, float]:
        assert self._data is not None
        self._error = self._data[0].error(self._policies[next(iter(self._policies.group_of))])
        return {"held_out_error": self._error}

    def finish(self, control: Control, error: BaseException | None) -> None:
        dataset = self._demonstrations.dataset
        if error is None and not self._runner.run.has_env and dataset and not math.isnan(self._error):
            control.conclude(outlook := _unknown_return(dataset, self._error))
            if folder := self._runner.resources.folder:
                folder.conclude(outlook, control.steps)


def _require_rewards(dataset: Dataset, algorithm: str) -> None:
    if REWARD not in dataset.steps.outputs:
        raise UsageError(f"{algorithm} needs rewards, and the log has no such column. BC needs none.")
    if not dataset.steps.outputs[REWARD].any():
        lost = " Its rewards are all in rows that do not terminate and have no next observation: add next_obs columns."
        raise UsageError(
            f"{algorithm} needs rewards, and that of every step in the log is 0.{lost if any(dataset.returns) else ''}"
        )


def _unknown_return(dataset: Dataset, error: float) -> Finding:
    logged = f" The log's own mean return is {statistics.fmean(dataset.returns):.5g}." if dataset.returns else ""
    return Finding(
        "return_unknown",
        f"On held-out episodes, the policy's actions differ from the log's by {error:.1%}.{logged} With no env, the "
        "policy's return cannot be known: small errors add up in states that the log does not show, and a better "
        "policy differs from the log on purpose.",
        "Evaluate it in a simulator or a guarded trial before you rely on it.",
    )
