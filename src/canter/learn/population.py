"""Policies of one model, each learning from its own agents, all through one compiled update."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.group import MASK, MEMORY, REWARD, Group
from canter.data.ragged import Array
from canter.data.timings import Timings
from canter.learn import moments
from canter.learn.algorithm import RETURNS, Algorithm, Member
from canter.learn.compiled import Compiled
from canter.learn.experience import Experience, divide
from canter.nets.model import Model

_JOBS_AT_ONCE = 64


class Population:
    """Attributes:
    members: Each policy, by name.
    compiled: The update that they share.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: Model,
        group: Group,
        num_envs: int,
        *,
        seed: int,
        clip_rewards: bool,
        device: Any,
        timings: Timings,
    ) -> None:
        self.model, self._gamma, self._seed, self._clip_rewards = model, algorithm.gamma, seed, clip_rewards
        columns = num_envs * len(group.agents)
        self.learner = algorithm.learner(model, columns, group.mask_source is not None)
        self.compiled = Compiled(
            self.learner.update, device, timings, work=model.multiplications * algorithm.minibatch_size
        )
        self.members: dict[str, Member] = {}
        self._inputs = {leaf.name for leaf in model.obs.leaves} | {MASK, MEMORY}
        self._discounted = np.zeros(columns)

    def add(self, name: str, copy_of: str | None = None) -> None:
        """A copy shares its source's arrays, which no update changes in place. It starts with an empty replay."""
        # The name seeds it, so a policy is the same whatever others there are and in whatever order they came.
        rng = np.random.default_rng(
            [self._seed, int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())]
        )
        if copy_of is None:
            member = Member(*self.learner.init(rng), rng)
        else:
            source = self.members[copy_of]
            statistics, seen = dict(source.statistics), dict(source.moments)
            member = Member(source.state, statistics, rng, seen, source.transitions)
        self.members[name] = member

    def flat_params(self, name: str, progress: float) -> Array:
        """What the policy acts with, packed as the model packs it."""
        member = self.members[name]
        progress = progress if member.frozen_at is None else member.frozen_at
        return self.model.packing.pack(self.learner.acting_params(member, progress) | member.statistics)  # type: ignore[no-any-return]

    def learn(self, batch: Batch, numbers: Mapping[str, int], progress: float) -> dict[str, dict[str, float]]:
        """Updates each policy that acted in `batch` and is not frozen. Returns their metrics: none in a warm-up."""
        names = {number: name for name, number in numbers.items() if not self.members[name].frozen}
        more = {REWARD: np.clip(batch.reward, -1, 1)} if self._clip_rewards else {}
        if self.model.options["normalize"] and not self._clip_rewards:
            more[RETURNS] = moments.discounted_sums(batch, self._gamma, self._discounted)
        reports: dict[str, list[Array]] = {}
        queues = {}
        for number, experience in divide(batch, self._inputs, names, more):
            member = self.members[names[number]]
            self._observe(member, experience)
            queues[names[number]], reports[names[number]] = self.learner.jobs(member, experience, progress), []
        while queues:
            # A wave takes the next job of each of some policies, so that few jobs are in memory at a time.
            wave = {name: next(queues[name], None) for name in list(queues)[:_JOBS_AT_ONCE]}
            jobs = {name: job for name, job in wave.items() if job is not None}
            for name in wave.keys() - jobs.keys():
                del queues[name]
            results = self.compiled([self.members[name].state for name in jobs], list(jobs.values()))
            for name, (state, metrics) in zip(jobs, results, strict=True):
                self._require_finite(name, state)
                self.members[name].state = state
                reports[name].append(metrics)
        return {name: self._named(own) for name, own in reports.items()}

    def _observe(self, member: Member, experience: Experience) -> None:
        member.transitions += experience.rows
        observed = {name: field[: experience.rows] for name, field in experience.inputs.items()}
        for key, rows in self.model.features.samples(observed):
            if len(rows):
                member.moments[key] = own = moments.updated(member.moments.get(key), rows)
                member.statistics[f"{key}/mean"] = own[1].astype(np.float32)
                member.statistics[f"{key}/scale"] = moments.inverse_deviation(own).astype(np.float32)
        if RETURNS in experience.outputs:
            member.moments[RETURNS] = moments.updated(member.moments.get(RETURNS), experience.outputs[RETURNS][:, None])

    def _require_finite(self, name: str, state: Mapping[str, Array]) -> None:
        if not all(np.isfinite(state[trained.name]).all() for trained in self.learner.trained):
            raise FloatingPointError(
                f"An update made the parameters of policy {name!r} NaN or infinite, and was not applied. "
                "Lower learning_rate, or set normalize=True if observations or rewards are very large."
            )

    def _named(self, reports: list[Array]) -> dict[str, float]:
        """The last of the metrics counts updates, and weighs the others."""
        if not reports:
            return {}
        table = np.array(reports, np.float64)
        means = table[0] if len(table) == 1 else np.average(table, 0, table[:, -1])
        return dict(zip(self.learner.metrics, [*means[:-1].tolist(), float(table[:, -1].sum())], strict=True))
