"""Policies of one model, each learning from its own agents, all through one compiled update."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.batch import Batch
from canter.data.group import LOG_PROB, MASK, MEMORY, REWARD, SAMPLE, STATE, TERMINATED, TRUNCATED, Group
from canter.data.layout import Dense, Space
from canter.data.ragged import Array
from canter.data.timings import Timings
from canter.errors import UsageError
from canter.learn.backend.compiled import Compiled
from canter.learn.bc import BC
from canter.learn.interface.algorithm import algorithm_at, with_settings
from canter.learn.interface.batches import Windows
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.recipe import Recipe
from canter.learn.sources.demonstrations import Demonstrations, as_experience
from canter.learn.sources.experience import RETURNS, Experience, divide
from canter.learn.sources.hindsight import Hindsight
from canter.learn.sources.replay import Replay, transition_bytes
from canter.learn.sources.rollouts import Rollouts
from canter.learn.sources.source import Pay, Source
from canter.learn.sources.turns import alternating
from canter.learn.train_state import TrainState
from canter.learn.update.critic_inputs import CriticInputs
from canter.learn.update.job import Job, Lessons, Report
from canter.learn.update.learner import STEPS, Learner
from canter.learn.update.normalizer import Moments, Normalizer, steadied
from canter.learn.update.optimizer import BAD_GRADIENT, SOUND
from canter.logs.steps import Steps
from canter.machine import require_memory
from canter.nets.actions.exploring import EXPLORATION
from canter.nets.model import LAST_BIAS, LAST_LAYER, Model
from canter.nets.ops import Params

_JOBS_AT_ONCE, _ROWS_AT_ONCE = 64, 30_000
_LESSON = BC(minibatch_size=64)  # How minibatches to imitate are drawn.

Metrics = dict[str, float]


class Guidance(NamedTuple):
    """What steers a round's learning, beside the env's rewards: constraints, and the weight of any demonstrations."""

    pay: Pay = Pay()
    imitation: float = 0.0


_UNGUIDED = Guidance()


class Population:
    """The policies of one group of agents, and the learner that updates them.

    Attributes:
        states: Each policy, by name.
        compiled: The update that they share.
        recipe: Another population with an equal one could share that update too.
        fields: Those of the observation that they learn from.
    """

    def __init__(
        self,
        algorithm: Any,
        model: Model,
        group: Group,
        num_envs: int,
        *,
        seed: int,
        clip_rewards: bool,
        devices: Sequence[Any],
        timings: Timings,
        critic_fields: Space | None = None,
        hindsight: Hindsight | None = None,
        costs: int = 0,
        alternates: bool = False,
    ) -> None:
        self.model, self._algorithm, self._seed = model, algorithm, seed
        self._hindsight, self._device, self._costs = hindsight, devices[0], costs
        self._alternates = alternates
        self._demonstrations: Demonstrations | None = None
        self._columns, self._is_on_policy = num_envs * len(group.agents), isinstance(algorithm, OnPolicyAlgorithm)
        self._critic = CriticInputs(model, critic_fields, group.state_space)
        leaves = *model.features.layout.leaves, *self._critic.leaves, *(hindsight.leaves if hindsight else ())
        read = {leaf.name: leaf for leaf in leaves}
        self.fields, self._leaves = list(read), list(read.values())
        if group.mask_source:
            self._leaves.append(Dense(MASK, (), spaces.Box(0, 1, (model.head.choices,), bool)))
        self._require_trainable()
        self.recipe = recipe = Recipe.of(algorithm, model, group, critic_fields, self._columns, devices)
        rows = algorithm.rollout_steps * self._columns
        self.learner = Learner(algorithm, model, self._critic, recipe.traced, self._made_up_windows(), rows)
        self.compiled = Compiled(self.learner.update, devices, timings, self.learner.work)
        self.normalizer = Normalizer(
            model, algorithm.gamma, self._columns, by_return=self._is_on_policy, clip_rewards=clip_rewards
        )
        self.states: dict[str, TrainState] = {}

    def _require_trainable(self) -> None:
        model, algorithm, rows = self.model, self._algorithm, self._algorithm.minibatch_size
        if algorithm.policy_kind in ("squashed", "deterministic") and not model.head.distributions[0].bounded.all():
            raise UsageError(
                f"{type(algorithm).__name__} needs bounds on every action, and this env's are {model.action.space}. "
                "Set some, or use PPO."
            )
        if self._is_on_policy:
            rows = min(rows, algorithm.rollout_steps * self._columns)
        hidden = max(sum(model.network.hidden), sum(model.network.for_critic().hidden))
        widths = model.features.size + 8 * (model.network.memory or 0) + hidden
        # Each layer's input, output and gradient, in an actor and a critic.
        require_memory(24 * rows * widths, f"A minibatch of {rows:,}", "Lower minibatch_size, or the sizes in hidden.")

    def set_gamma(self, gamma: float) -> None:
        """For an algorithm whose update takes it as an argument."""
        self._algorithm = self.learner.algorithm = with_settings(self._algorithm, {"gamma": gamma})
        self.normalizer.gamma = gamma

    def new_source(self) -> Source:
        if self._is_on_policy:
            return Rollouts(self._algorithm, self.model, self._columns)
        return Replay(self._algorithm, self.model, self._leaves, self._device, self._hindsight, self._costs)

    def _made_up_windows(self) -> Windows:
        """One minibatch of zeros, from a source that has room for no more."""
        model, rows = self.model, 2
        inputs = {leaf.name: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self._leaves}
        inputs |= model.features.made_up_inputs(rows) | self._critic.made_up_inputs()
        inputs |= {MEMORY: np.zeros((rows, model.memory_size), np.float32), STATE: np.zeros(rows, np.int32)}
        outputs = {name: np.zeros(1, bool) for name in (TERMINATED, TRUNCATED)}
        outputs |= {REWARD: np.zeros(1), LOG_PROB: np.zeros(1), SAMPLE: np.zeros((1, model.head.width), np.float32)}
        least = with_settings(algorithm_at(self._algorithm, 0.0), {"epochs": 1, "updates": 1, "buffer_size": 1})
        source = self.new_source() if self._is_on_policy else Replay(least, model, self._leaves, self._device)
        source.add(Experience(inputs, np.ones(1, np.int64), outputs, np.zeros(1, np.int64), np.zeros(1, bool)))
        return next(source.draw(np.random.default_rng(0), least, Pay(), {"between"}))

    def require_room(self) -> None:
        """Refuses replays that could not all fit once full. What they hold already is not among the free memory."""
        if isinstance(self._algorithm, OnPolicyAlgorithm | OfflineAlgorithm):
            return
        learning = [state.source for state in self.states.values() if not state.frozen]
        size, each = self._algorithm.buffer_size, transition_bytes(self._leaves, self.model)
        unfilled = sum(size - len(source.buffer) if isinstance(source, Replay) else size for source in learning)
        policies = f" for each of {len(learning)} policies" if len(learning) > 1 else ""
        detail = f" ({size:,} transitions of {each:,} bytes{policies})"
        require_memory(unfilled * each, "Replay", "Lower buffer_size.", detail)

    def add(self, name: str, copy_of: str | None = None) -> None:
        """A copy shares its source's arrays, which no update changes in place. It starts with an empty replay."""
        # The name seeds it, so a policy is the same whatever others there are and in whatever order they came.
        digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
        rng = np.random.default_rng([self._seed, int.from_bytes(digest)])
        if copy_of is None:
            self.states[name] = TrainState(*self.learner.init(rng), rng)
        else:
            self.states[name] = dataclasses.replace(self.states[copy_of], rng=rng, frozen_at=None, source=None)

    def actor_params(self, state: TrainState) -> Params:
        return self.learner.optimizers[self.learner.actor].host_params(state.arrays)

    def weights(self, name: str, progress: float) -> Array:
        """A copy of what the policy acts with, packed as the model packs it."""
        state = self.states[name]
        params = self.actor_params(state) | state.statistics
        if EXPLORATION in self.model.packing.shapes:
            progress = progress if state.frozen_at is None else state.frozen_at
            # A longer run has less progress to show, but must not send a trained policy back to random play.
            is_warm = state.explored is not None or state.transitions >= self._algorithm._warm_up(progress)
            progress = max(progress, state.explored or 0.0)
            amount = algorithm_at(self._algorithm, progress).exploration(progress)
            params[EXPLORATION] = self.model.head.distributions[0].exploration(amount, is_warm)
        return self.model.packing.pack(params)  # type: ignore[no-any-return]

    def set_demonstrations(self, steps: Steps) -> None:
        """Those that an offline algorithm learns from, and that any other can be guided to imitate."""
        is_offline = isinstance(self._algorithm, OfflineAlgorithm)
        read = {MASK, *(leaf.name for leaf in self.model.obs.leaves)}
        leaves = [leaf for leaf in self._leaves if is_offline or leaf.name in read]
        self._demonstrations = Demonstrations(
            self._algorithm if is_offline else _LESSON, self.model, leaves, self._device, steps
        )

    def take_in(self, name: str, steps: Steps, sample: Array) -> None:
        """Gives a new policy the statistics of some recorded steps. The rows in `sample` start any replay.

        The statistics are of all the steps, since a field may be constant in any sample. They weigh only as much as
        the sample, so that they can still follow the policy's own steps.
        """
        state, rows = self.states[name], len(steps.is_last)
        moments, has_rewards = state.moments, REWARD in steps.outputs and not self._is_on_policy
        critic = CriticInputs(self.model) if self._is_on_policy else self._critic
        for start in range(0, rows, _ROWS_AT_ONCE):
            experience = as_experience(steps.take(np.arange(start, min(start + _ROWS_AT_ONCE, rows))), self.model)
            if has_rewards and self.model.normalize:
                experience.outputs[RETURNS] = experience.outputs[REWARD]
            moments = self.normalizer.updated(moments, experience, critic)
        if not state.moments:
            moments = {key: moment * [[len(sample) / rows], [1], [1]] for key, moment in moments.items()}
        # A clone counts on its statistics, which a random warm-up would move before the clone could follow.
        self._set_moments(state, moments if self._is_on_policy else steadied(moments))
        if has_rewards and not (self._costs or isinstance(self._algorithm, OfflineAlgorithm)):
            state.source = self.new_source()
            state.source.add(self.normalizer.clipped(as_experience(steps.take(sample), self.model)))
        # The warm-up stays: a critic that has seen only the teacher's states thinks well of all the others.
        state.transitions = 1

    def learn_offline(self, progress: float) -> dict[str, Metrics]:
        """A round of an offline algorithm, for each policy that is not frozen."""
        source = self._demonstrations
        assert source is not None
        now = with_settings(algorithm_at(self._algorithm, progress), {"updates": self._algorithm.rollout_steps})

        def jobs(state: TrainState) -> Iterator[Job]:
            for windows in source.draw(
                state.rng, now, Pay(self.normalizer.reward_scale(state.moments)), self.learner.reads
            ):
                yield self.learner.job(windows, state.statistics, progress, {}, state.rng)

        reports = self._run({name: jobs(state) for name, state in self.states.items() if not state.frozen})
        return {name: self._metrics(of_policy) for name, of_policy in reports.items()}

    def learn(
        self, batch: Batch, ids: Mapping[str, int], progress: float, guidance: Guidance = _UNGUIDED
    ) -> dict[str, Metrics]:
        """Updates each policy that acted in `batch` and is not frozen. Returns their metrics: none in a warm-up."""
        queues, new_moments = {}, {}
        names = {ids[name]: name for name, state in self.states.items() if name in ids and not state.frozen}
        inputs = {*self.fields, MASK, MEMORY, STATE}
        for policy_id, experience in divide(batch, inputs, names, self.normalizer.more_outputs(batch)):
            state, experience = self.states[name := names[policy_id]], self._stacked(experience)
            experience = self._critic.with_states(alternating(experience) if self._alternates else experience)
            moments = self.normalizer.updated(state.moments, experience, self._critic)
            if self._hindsight:
                moments = self.normalizer.updated(moments, self._hindsight.as_successes(experience), self._critic)
            new_moments[name] = moments
            # A policy gradient must see observations as acting did, unless the policy has ignored them so far.
            if not (self._is_on_policy and self.actor_params(state)[LAST_LAYER].any()):
                self._set_moments(state, moments)
            state.transitions += experience.rows
            pay = guidance.pay._replace(scale=guidance.pay.scale * self.normalizer.reward_scale(moments))
            queues[name] = self._jobs(state, experience, guidance._replace(pay=pay), progress)
        reports = self._run(queues)
        for name, moments in new_moments.items():
            self._set_moments(self.states[name], moments)
        return {name: self._metrics(of_policy) for name, of_policy in reports.items()}

    def _stacked(self, experience: Experience) -> Experience:
        """With the frames that acting saw, so that all that follows takes them for the observation."""
        if not self.model.frames.size:
            return experience
        inputs, _ = self.model.frames.stack(np, experience.inputs, experience.inputs[MEMORY])
        if not self.model.lstms:
            del inputs[MEMORY]
        return experience._replace(inputs=inputs)

    def _jobs(self, state: TrainState, experience: Experience, guidance: Guidance, progress: float) -> Iterator[Job]:
        """Adds a round's experience to the policy's source, and draws the data for each call of the update."""
        if state.source is None:
            state.source = self.new_source()
            self._start_values(state, guidance.pay.of(experience.outputs), experience.outputs[TERMINATED])
        state.source.add(experience)
        if state.transitions < self._algorithm._warm_up(progress) and not int(state.arrays[STEPS]):
            return
        state.explored = max(progress, state.explored or 0.0)
        intervals = {name: spec.target_interval for name, spec in self.learner.specs.items() if spec.target_interval}
        copies = {name: state.transitions % interval < experience.rows for name, interval in intervals.items()}
        for windows in state.source.draw(
            state.rng, algorithm_at(self._algorithm, progress), guidance.pay, self.learner.reads
        ):
            lessons = self._lessons(state.rng, int(windows.number), guidance.imitation)
            yield self.learner.job(windows, state.statistics, progress, copies, state.rng, lessons)
            copies = dict.fromkeys(copies, False)

    def _lessons(self, rng: np.random.Generator, count: int, weight: float) -> Lessons | None:
        if not (weight and self._demonstrations):
            return None
        return Lessons(
            next(self._demonstrations.draw(rng, with_settings(_LESSON, {"updates": count}), Pay(), ())), weight
        )

    def _start_values(self, state: TrainState, rewards: Array, terminated: Array) -> None:
        """Where a new greedy policy's first rewards are mostly costs, starts its Q-values a little below their sum.

        On centred inputs a ReLU network reaches a negative value by falling away from the centre. It would then think
        worst of the states that it has seen least, and not explore. Rising from below, it thinks best of them.
        """
        if self._algorithm.policy_kind != "greedy" or not self.model.normalize or self.model.network.pointer:
            return
        gamma = algorithm_at(self._algorithm, 0.0).gamma
        value = rewards.mean() / max(1 - gamma * (1 - terminated.mean()), 1 / len(rewards))
        if value < 0 and not (params := self.actor_params(state))[LAST_BIAS].any():
            params[LAST_BIAS] = np.full_like(params[LAST_BIAS], 1.25 * value)
            state.arrays = self.learner.with_actor(state.arrays, params)

    def _run(self, queues: dict[str, Iterator[Job]]) -> dict[str, list[Report]]:
        reports: dict[str, list[Report]] = {name: [] for name in queues}
        while queues:
            # The next job of each of some policies, so that few jobs are in memory at a time.
            taken = {name: next(queues[name], None) for name in list(queues)[:_JOBS_AT_ONCE]}
            jobs = {name: job for name, job in taken.items() if job is not None}
            for name in taken.keys() - jobs.keys():
                del queues[name]
            states = [self.states[name].arrays for name in jobs]
            results = self.compiled(states, list(jobs.values()))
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
        for loss, fault in zip(map(self.learner.loss_name, self.learner.specs), report.faults, strict=True):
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
