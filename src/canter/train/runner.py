"""`Runner`: a run that has been built from its plan, and can take rounds."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from canter.data.batch import Batch
from canter.data.group import TERM
from canter.data.timings import Timings
from canter.errors import UsageError, warn
from canter.learn.terms import RewardTerm, Terms
from canter.learn.update.job import Metrics
from canter.plan.plan import Plan
from canter.store.checkpoint import Checkpoint, Snapshot, to_plain
from canter.store.header import Record
from canter.store.run import Run
from canter.store.sections import packed
from canter.train import state
from canter.train.best import Best
from canter.train.build import build_policies, describe
from canter.train.clock import Clock
from canter.train.history import RecentEpisodes
from canter.train.interrupts import uninterrupted
from canter.train.policies import PolicyMap
from canter.train.resources import Resources
from canter.train.rollouts import EnvRollouts, Rollouts

T = TypeVar("T")


class Runner:
    """Holds the policies and what feeds them. It is never changed to fit another plan: that gets another runner.

    Args:
        source: The checkpoint that the run resumes or starts from, or the runner of an earlier plan.

    Attributes:
        run: The plan's settings. Its totals are the user's, and `settings` has those that hold.
        extensions: Everything that happens beside sampling and learning, in the order in which it does.
        unclaimed: The stored state of any extension that this runner lacks. It is stored again as it is.
    """

    def __init__(self, plan: Plan, resources: Resources, source: "Checkpoint | Runner | None") -> None:
        self.plan, self.run, self.resources, self.timings = plan, plan.run, resources, resources.timings
        run, earlier = plan.run, source if isinstance(source, Runner) else None
        checkpoint = source if isinstance(source, Checkpoint) else None
        stored = checkpoint if resources.is_resumed else None
        self.clock: Clock = earlier.clock if earlier else Clock.of(run, stored)
        self.round_steps = int((run.num_envs or 1) * run.algorithm.rollout_steps)
        self.policies: PolicyMap = build_policies(
            run, resources, self.clock, earlier.policies if earlier else checkpoint
        )
        self.history = RecentEpisodes(run, resources.groups, resources.evaluator.key_watch)
        self.best = Best(self.policies, self.clock, self.history, partial(self.snapshot, with_replay=False))
        self._record = describe(plan, resources)
        if stored:
            self.history.recall(stored)
            self.best.recall(stored, self.record)
        elif earlier:
            self.history.restore(earlier.history.counters())
            self.best.take_over(earlier.best)
        envs = resources.envs
        self.rollouts = EnvRollouts(envs, run, self.policies, self.clock) if envs else Rollouts()
        self.extensions: Sequence[Any] = ()
        self.unclaimed: Mapping[str, Any] = {}

    def install(self, extensions: Sequence[Any], unclaimed: Mapping[str, Any]) -> None:
        self.extensions, self.unclaimed = extensions, unclaimed

    def extension(self, kind: type[T]) -> T:
        return next(one for one in self.extensions if isinstance(one, kind))

    @property
    def settings(self) -> Run:
        """The run, with the totals over which its schedules now run."""
        span = self.clock.span
        if span[:2] == (self.run.total_steps, self.run.total_time):
            return self.run
        return dataclasses.replace(self.run, total_steps=span.total_steps, total_time=span.total_time)

    @property
    def record(self) -> Record:
        """The run as `run.json` has it."""
        return {**self._record, "total_steps": self.clock.span.total_steps, "total_time": self.clock.span.total_time}

    def all_timings(self) -> Timings:
        timings = self.rollouts.timings()
        timings.add(self.timings.seconds)
        return timings

    @contextlib.contextmanager
    def holding_folder(self) -> Iterator[None]:
        """Keeps other trainers out of the run's folder, if it has one."""
        resources = self.resources
        lock = resources.folder and resources.folder.holding(resources.origin.run_id, resources.lineage)
        with lock or contextlib.nullcontext():
            yield

    def take_round(self, is_last: bool) -> tuple[list[Batch], dict[str, Metrics]]:
        """Samples and learns. Returns the batches, and the metrics of each policy that had something to learn from."""
        return self.rollouts.take(self._learn, is_last)

    def _learn(self, batches: list[Batch], ids: Sequence[Mapping[str, int]]) -> dict[str, Metrics]:
        with uninterrupted(), self.timings.measure("learning"):
            self.history.tally(batches)
            for name, term in self.terms("reward_terms").items():
                for batch in batches:
                    batch.trajectory.outputs[TERM + name] = _values_of(name, term, batch)
            # The weights are read again, since an extension may have adjusted them to the new values.
            metrics = self.policies.learn(batches, ids, Terms(self.terms("reward_terms"), self.terms("loss_terms")))
            self.clock.tick(self.round_steps, batches)
            self.resources.note_steps(self.clock.steps)
            self.history.add(batches, list(self.policies.final_infos(batches, ids)), self.policies.learners)
        return metrics

    def terms(self, method: str) -> dict[str, Any]:
        """What all the extensions return from `reward_terms` or from `loss_terms`."""
        terms: dict[str, Any] = {}
        for extension in self.extensions:
            if not isinstance(own := getattr(extension, method)(), Mapping):
                raise UsageError(f"{extension.name}.{method} must return a dict of terms by name, not {own!r}.")
            terms |= {f"{extension.name}/{name}": term for name, term in own.items()}
        return terms

    def snapshot(self, *, with_replay: bool = True) -> Snapshot:
        """All that `load` needs. Without the replay buffer, nothing in it changes as the run goes on."""
        players, tensors = state.describe(self.policies, with_replay)
        sections = {name: packed(section, tensors, name) for name, section in self.unclaimed.items()}
        for extension in self.extensions:
            section = extension.state()
            try:
                sections |= {extension.name: packed(section, tensors, f"{extension.name}.state()")} if section else {}
            except UsageError as error:  # The rest of the run must still be saved.
                warn(f"{error} It has been left out of the checkpoint.")
        header = {
            **self.record,
            **players,
            "lineage": self.resources.lineage,
            "counters": self.clock.counters() | self.history.counters(),
            "attributes": self.resources.changes.stored(),
            "extensions": sections,
            "outcomes": {text: one.stored() for text, one in self.best.outcomes(self.clock.steps).items()},
            "has_matchmaker": self.run.matchmaker is not None,
            "is_best": None,
        }
        return Snapshot(to_plain(header), tensors)


def _values_of(name: str, term: RewardTerm, batch: Batch) -> Any:
    """`[T, N, K]`."""
    values, shape = np.asarray(term.values(batch), np.float64), (*batch.reward.shape, *np.shape(term.weight))
    if values.shape != shape or not np.isfinite(values[batch.active]).all():
        came = "NaN or infinity" if values.shape == shape else f"the shape {values.shape}"
        raise UsageError(f"The reward term {name!r} must give finite numbers of shape {shape}, and it gave {came}.")
    return values.reshape(*batch.reward.shape, -1)
