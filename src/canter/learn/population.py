"""Policies of one model, each learning from its own agents, all through one compiled update."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.group import MASK, MEMORY, STATE, Group
from canter.data.layout import Space
from canter.data.ragged import Array
from canter.data.timings import Timings
from canter.learn.algorithm import Algorithm, traced_settings, with_settings
from canter.learn.compiled import Compiled
from canter.learn.critic_inputs import CriticInputs
from canter.learn.experience import divide
from canter.learn.hindsight import Hindsight
from canter.learn.learner import Learner, Report, TrainState
from canter.learn.normalizer import Moments, Normalizer
from canter.learn.off_policy import OffPolicyAlgorithm
from canter.learn.off_policy_learner import OffPolicyLearner
from canter.learn.on_policy import OnPolicyAlgorithm
from canter.learn.on_policy_learner import OnPolicyLearner
from canter.learn.optimizer import BAD_GRADIENT, SOUND
from canter.nets.model import Model

_JOBS_AT_ONCE = 64

Metrics = dict[str, float]


class Population:
    """The policies of one group of agents, and the learner that updates them.

    Attributes:
        states: Each policy, by name.
        compiled: The update that they share.
        fields: Those of the observation that they learn from.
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
        critic_fields: Space | None = None,
        hindsight: Hindsight | None = None,
    ) -> None:
        self.model, self._seed, self._hindsight = model, seed, hindsight
        self._critic = critic = CriticInputs(model, critic_fields, group.state_space)
        columns = num_envs * len(group.agents)
        self.learner: Learner
        if isinstance(algorithm, OnPolicyAlgorithm):
            self.learner = OnPolicyLearner(algorithm, model, columns, critic)
        else:
            assert isinstance(algorithm, OffPolicyAlgorithm)
            self.learner = OffPolicyLearner(algorithm, model, group.mask_source is not None, device, critic, hindsight)
        work = model.multiplications * algorithm.minibatch_size if model.features.is_work_known else math.inf
        self.compiled = Compiled(self.learner.update, device, timings, work=work)
        untraced = with_settings(algorithm, dict.fromkeys(traced_settings(algorithm, 0.0)))
        spaces = model.observation_space, model.action.space, critic_fields, group.state_space
        self.recipe = type(algorithm), vars(untraced), model.network, model.options, spaces, columns, device
        self.recipe += (bool(group.mask_source), list(traced_settings(algorithm, 0.0)))
        self.states: dict[str, TrainState] = {}
        leaves = *model.obs.leaves, *critic.leaves, *(hindsight.leaves if hindsight else ())
        self.fields = list(dict.fromkeys(leaf.name for leaf in leaves))
        self._inputs = {*self.fields, MASK, MEMORY, STATE}
        by_return = isinstance(algorithm, OnPolicyAlgorithm)
        self.normalizer = Normalizer(model, algorithm.gamma, columns, by_return=by_return, clip_rewards=clip_rewards)

    def add(self, name: str, copy_of: str | None = None) -> None:
        """A copy shares its source's arrays, which no update changes in place. It starts with an empty replay."""
        # The name seeds it, so a policy is the same whatever others there are and in whatever order they came.
        digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
        rng = np.random.default_rng([self._seed, int.from_bytes(digest)])
        if copy_of is None:
            self.states[name] = self.learner.init(rng)
        else:
            self.states[name] = dataclasses.replace(self.states[copy_of], rng=rng, frozen_at=None, replay=None)

    def weights(self, name: str, progress: float) -> Array:
        """A copy of what the policy acts with, packed as the model packs it."""
        state = self.states[name]
        progress = progress if state.frozen_at is None else state.frozen_at
        return self.model.packing.pack(self.learner.acting_params(state, progress) | state.statistics)  # type: ignore[no-any-return]

    def require_room(self) -> None:
        self.learner.require_room([state for state in self.states.values() if not state.frozen])

    def learn(self, batch: Batch, ids: Mapping[str, int], progress: float) -> dict[str, Metrics]:
        """Updates each policy that acted in `batch` and is not frozen. Returns their metrics: none in a warm-up."""
        queues, updated_moments = {}, {}
        names = {ids[name]: name for name, state in self.states.items() if name in ids and not state.frozen}
        for policy_id, experience in divide(batch, self._inputs, names, self.normalizer.more_outputs(batch)):
            state, experience = self.states[name := names[policy_id]], self._critic.with_states(experience)
            updated = self.normalizer.updated(state.moments, experience, self._critic)
            if self._hindsight:
                updated = self.normalizer.updated(updated, self._hindsight.as_successes(experience), self._critic)
            updated_moments[name] = updated
            if not self.learner.needs_acting_statistics(state):
                self._set_moments(state, updated)
            state.transitions += experience.rows
            scale_rewards = partial(self.normalizer.scaled_rewards, updated)
            queues[name] = self.learner.jobs(state, experience, scale_rewards, progress)
        reports = self._run(queues)
        for name, updated in updated_moments.items():
            self._set_moments(self.states[name], updated)
        return {name: self._metrics(own) for name, own in reports.items()}

    def _run(self, queues: dict[str, Any]) -> dict[str, list[Report]]:
        reports: dict[str, list[Report]] = {name: [] for name in queues}
        while queues:
            # The next job of each of some policies, so that few jobs are in memory at a time.
            taken = {name: next(queues[name], None) for name in list(queues)[:_JOBS_AT_ONCE]}
            jobs = {name: job for name, job in taken.items() if job is not None}
            for name in taken.keys() - jobs.keys():
                del queues[name]
            results = self.compiled([self.states[name].arrays for name in jobs], list(jobs.values()))
            for name, (arrays, report) in zip(jobs, results, strict=True):
                self._require_finite(name, report)
                self.states[name].arrays = arrays
                reports[name].append(report)
        return reports

    def _set_moments(self, state: TrainState, moments: Moments) -> None:
        if moments is not state.moments:
            state.moments, state.statistics = moments, self.normalizer.statistics(moments, state.statistics)

    def _require_finite(self, name: str, report: Report) -> None:
        if report.is_finite:
            return
        cause = "Lower learning_rate, or set normalize=True if observations or rewards are very large."
        for loss, fault in zip(self.learner.optimizers, report.faults, strict=True):
            if fault == BAD_GRADIENT:
                cause = (
                    f"{loss} was finite, but its gradient was not. Look for a square root, logarithm or division at 0, "
                    "also in the branch that a `where` does not take."
                )
            elif fault != SOUND:
                cause = f"{loss} was NaN or infinite. {cause}"
        raise FloatingPointError(
            f"An update made the parameters of policy {name!r} NaN or infinite, and was not applied. {cause}"
        )

    def _metrics(self, reports: list[Report]) -> Metrics:
        if not reports:
            return {}
        updates = [int(report.updates) for report in reports]
        table = np.array([report.metrics for report in reports], np.float64)
        means = table[0]
        if len(table) > 1:  # A network that learns only on some steps may sit out a short call, and has NaN for it.
            means = np.ma.filled(np.ma.average(np.ma.array(table, mask=np.isnan(table)), 0, updates), np.nan)
        return dict(zip(self.learner.metrics, means.tolist(), strict=True)) | {"updates": float(sum(updates))}
