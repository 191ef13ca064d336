"""Policies of one model, each learning from its own agents, all through one compiled update."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.batch import Batch
from canter.data.group import LOG_PROB, MASK, MEMORY, REWARD, SAMPLE, STATE, TERM, TERMINATED, TRUNCATED, Group
from canter.data.layout import Dense, Space
from canter.data.ragged import Array
from canter.data.timings import Timings
from canter.datasets.steps import Steps
from canter.errors import UsageError
from canter.learn.backend.compiled import Compiled
from canter.learn.interface.algorithm import algorithm_at, with_settings
from canter.learn.interface.batches import Windows
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.recipe import Recipe
from canter.learn.sources.experience import RETURNS, Experience, divide
from canter.learn.sources.hindsight import Hindsight
from canter.learn.sources.recorded import as_experience
from canter.learn.sources.replay import Replay, transition_bytes
from canter.learn.sources.rollouts import Rollouts
from canter.learn.sources.source import RewardShaping, Source
from canter.learn.sources.turns import alternating
from canter.learn.terms import LossTerm, Terms
from canter.learn.train_state import TrainState
from canter.learn.update.averaging import AVERAGE
from canter.learn.update.critic_inputs import CriticInputs
from canter.learn.update.job import ExtraLoss, Job, Metrics, Report, mean_metrics, require_finite
from canter.learn.update.learner import STEPS, Learner
from canter.learn.update.normalizer import Moments, Normalizer
from canter.machine import require_memory
from canter.nets.actions.exploring import EXPLORATION
from canter.nets.model import LAST_BIAS, LAST_LAYER, Model
from canter.nets.ops import Params

_JOBS_AT_ONCE, _ROWS_AT_ONCE = 64, 30_000
_NO_TERMS = Terms()


class Population:
    """The policies of one group of agents, and the learner that updates them.

    Args:
        alternates: Whether the two agents take turns, and each move is valued by the position that it leaves.
        is_paired: Whether groups of envs play the same episodes.
        share: `share(recipe, make)` may give the learner of an earlier population that had an equal recipe.

    Attributes:
        states: Each policy, by name.
        compiled: The update that the policies share.
        leaves: The fields of the observation that they learn from, and any mask.
        fields: The names of those fields.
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
        alternates: bool = False,
        is_paired: bool = False,
        share: Callable[[Recipe, Callable[[], Any]], Any] = lambda recipe, make: make(),
    ) -> None:
        self.model, self.algorithm, self.device, self._seed, self._timings = model, algorithm, devices[0], seed, timings
        self._hindsight, self._alternates, self._is_paired = hindsight, alternates, is_paired
        self._columns, self._is_on_policy = num_envs * len(group.agents), isinstance(algorithm, OnPolicyAlgorithm)
        self._warmup_steps = 0 if self._is_on_policy else algorithm.warmup_steps
        self._critic = CriticInputs(model, critic_fields, group.state_space)
        leaves = *model.features.layout.leaves, *self._critic.leaves, *(hindsight.leaves if hindsight else ())
        read = {leaf.name: leaf for leaf in leaves}
        self.fields, self.leaves = list(read), list(read.values())
        if group.mask_source:
            self.leaves.append(Dense(MASK, (), spaces.Box(0, 1, (model.head.choices,), bool)))
        self._require_trainable()
        recipe = Recipe.of(algorithm, model, group, critic_fields, self._columns, devices, is_paired)

        def make() -> tuple[Learner, Compiled]:
            rows = algorithm.rollout_steps * self._columns
            learner = Learner(algorithm, model, self._critic, recipe.traced, self._made_up_windows(), rows)
            return learner, Compiled(learner.update, devices, learner.work)

        self.learner: Learner
        self.compiled: Compiled
        self.learner, self.compiled = share(recipe, make)
        self.normalizer = Normalizer(
            model, algorithm.gamma, self._columns, by_return=self._is_on_policy, clip_rewards=clip_rewards
        )
        self.states: dict[str, TrainState] = {}

    def _require_trainable(self) -> None:
        model, algorithm, rows = self.model, self.algorithm, self.algorithm.minibatch_size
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

    def new_source(self) -> Source:
        if self._is_on_policy:
            return Rollouts(self.algorithm, self.model, self._columns, self._is_paired)
        return Replay(self.algorithm, self.model, self.leaves, self.device, self._hindsight)

    def _made_up_windows(self) -> Windows:
        """One minibatch of zeros, from a source that has room for no more."""
        model, rows = self.model, 2
        inputs = {leaf.name: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves}
        inputs |= model.features.made_up_inputs(rows) | self._critic.made_up_inputs()
        inputs |= {MEMORY: np.zeros((rows, model.memory_size), np.float32), STATE: np.zeros(rows, np.int32)}
        outputs = {name: np.zeros(1, bool) for name in (TERMINATED, TRUNCATED)}
        outputs |= {REWARD: np.zeros(1), LOG_PROB: np.zeros(1), SAMPLE: np.zeros((1, model.head.width), np.float32)}
        least = with_settings(algorithm_at(self.algorithm, 0.0), {"epochs": 1, "updates": 1, "buffer_size": 1})
        source = self.new_source() if self._is_on_policy else Replay(least, model, self.leaves, self.device)
        source.add(Experience(inputs, np.ones(1, np.int64), outputs, np.zeros(1, np.int64), np.zeros(1, bool)))
        return next(source.draw(np.random.default_rng(0), least, RewardShaping(), {"between"}))

    def require_room(self) -> None:
        """Refuses replays that could not all fit once full. What they hold already is not among the free memory."""
        if self._is_on_policy:
            return
        learning = [state.source for state in self.states.values() if not state.frozen]
        size, each = self.algorithm.buffer_size, transition_bytes(self.leaves, self.model)
        unfilled = sum(size - len(source.buffer) if isinstance(source, Replay) else size for source in learning)
        policies = f" for each of {len(learning)} policies" if len(learning) > 1 else ""
        detail = f" ({size:,} transitions of {each:,} bytes{policies})"
        require_memory(max(unfilled, 0) * each, "Replay", "Lower buffer_size.", detail)

    def add(self, name: str, copy_of: str | None = None) -> None:
        """A copy shares its source's arrays, which no update changes in place. It starts with an empty replay."""
        # The name seeds it, so a policy is the same whatever others there are and in whatever order they came.
        digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
        rng = np.random.default_rng([self._seed, int.from_bytes(digest)])
        if copy_of is None:
            self.states[name] = TrainState(*self.learner.init(rng), rng)
        else:
            self.states[name] = dataclasses.replace(self.states[copy_of], rng=rng, frozen_at=None, source=None)

    def put(self, name: str, state: TrainState) -> None:
        self.states[name] = state

    def change(self, name: str, **fields: Any) -> TrainState:
        """Replaces those fields of a policy's state, and returns the new state."""
        state = self.states[name] = dataclasses.replace(self.states[name], **fields)
        return state

    def remove(self, name: str) -> None:
        del self.states[name]

    def actor_params(self, state: TrainState) -> Params:
        return self.learner.optimizers[self.learner.actor].host_params(state.arrays)

    def set_actor_params(self, name: str, params: Params) -> None:
        self.change(name, arrays=self.learner.with_actor(self.states[name].arrays, params))

    def has_learnt(self, name: str) -> bool:
        """Whether the policy has taken a gradient step."""
        return bool(self.states[name].arrays[STEPS])

    def weights(self, name: str, progress: float, *, in_training: bool = False) -> Array:
        """Packs a copy of what the policy acts with. Outside training, that is the average if there is one."""
        state = self.states[name]
        params = self.actor_params(state) | state.statistics
        if AVERAGE in state.arrays and not in_training:
            params |= self.learner.optimizers[self.learner.actor].packing.unpack(np.asarray(state.arrays[AVERAGE]))
        if EXPLORATION in self.model.packing.shapes:
            progress = progress if state.frozen_at is None else state.frozen_at
            # A longer run has less progress to show, but must not send a trained policy back to random play.
            is_warm = state.explored is not None or state.transitions >= self._warmup_steps
            progress = max(progress, state.explored or 0.0)
            amount = algorithm_at(self.algorithm, progress).exploration(progress)
            params[EXPLORATION] = self.model.head.distributions[0].exploration(amount, is_warm)
        return self.model.packing.pack(params)  # type: ignore[no-any-return]

    def fit_statistics(self, name: str, steps: Steps, weight: int) -> None:
        """Gives a policy the statistics of steps that it did not take. They count as much as `weight` steps would."""
        state, rows = self.states[name], len(steps.is_last)
        moments, has_rewards = state.moments, REWARD in steps.outputs and not self._is_on_policy
        critic = CriticInputs(self.model) if self._is_on_policy else self._critic
        for start in range(0, rows, _ROWS_AT_ONCE):
            experience = as_experience(steps.take(np.arange(start, min(start + _ROWS_AT_ONCE, rows))), self.model)
            if has_rewards and self.normalizer.scales_rewards:
                experience.outputs[RETURNS] = experience.outputs[REWARD]
            moments = self.normalizer.updated(moments, experience, critic)
        if not state.moments:
            moments = {key: moment * [[weight / rows], [1], [1]] for key, moment in moments.items()}
        self._set_moments(name, moments)

    def fill_replay(self, name: str, steps: Steps) -> None:
        """Starts a policy's replay with steps that it did not take."""
        (source := self.new_source()).add(self.normalizer.clipped(as_experience(steps, self.model)))
        source.note_gap()
        self.change(name, source=source)

    def warm_up_on(self, name: str, steps: Steps) -> None:
        """Has steps of random play stand for the first steps of a new policy's warm-up.

        Its first round is still random, since the checks on learning compare later returns with those.
        """
        self.fit_statistics(name, steps, rows := len(steps.is_last))
        self.fill_replay(name, steps)
        scale = self.normalizer.reward_scale(self.change(name, transitions=min(rows, self._warmup_steps - 1)).moments)
        self._start_values(name, scale * steps.outputs[REWARD], steps.outputs[TERMINATED])

    def rehearse(self, progress: float) -> dict[str, Metrics]:
        """Takes `rollout_steps` gradient steps from each learning policy's source, with no new experience."""
        now = with_settings(algorithm_at(self.algorithm, progress), {"updates": self.algorithm.rollout_steps})

        def jobs(state: TrainState) -> Iterator[Job]:
            assert state.source is not None
            shaping = RewardShaping(self.normalizer.reward_scale(state.moments))
            for windows in state.source.draw(state.rng, now, shaping, self.learner.reads):
                yield self.learner.job(windows, state.statistics, now, {}, state.rng)

        return self._run({name: jobs(state) for name, state in self.states.items() if not state.frozen})

    def learn(
        self, batch: Batch, ids: Mapping[str, int], progress: float, terms: Terms = _NO_TERMS
    ) -> dict[str, Metrics]:
        """Updates each policy that acted in `batch` and is not frozen. Returns their metrics: none in a warm-up."""
        queues, new_moments = {}, {}
        names = {ids[name]: name for name, state in self.states.items() if name in ids and not state.frozen}
        inputs = {*self.fields, MASK, MEMORY, STATE}
        weights = {TERM + name: np.atleast_1d(term.weight) for name, term in terms.rewards.items()}
        scale = math.prod(term.scale for term in terms.rewards.values())
        for policy_id, experience in divide(batch, inputs, names, self.normalizer.more_outputs(batch)):
            state, experience = self.states[name := names[policy_id]], self._stacked(experience)
            experience = self._critic.with_states(alternating(experience) if self._alternates else experience)
            moments = self.normalizer.updated(state.moments, experience, self._critic)
            if self._hindsight:
                moments = self.normalizer.updated(moments, self._hindsight.as_successes(experience), self._critic)
            new_moments[name] = moments
            # A policy gradient must see observations as acting did, unless the policy has ignored them so far.
            if not (self._is_on_policy and self.actor_params(state)[LAST_LAYER].any()):
                self._set_moments(name, moments)
            self.change(name, transitions=state.transitions + experience.rows)
            shaping = RewardShaping(scale * self.normalizer.reward_scale(moments), weights)
            queues[name] = self._jobs(name, experience, shaping, list(terms.losses.values()), progress)
        metrics = self._run(queues)
        for name, moments in new_moments.items():
            self._set_moments(name, moments)
        return metrics

    def _stacked(self, experience: Experience) -> Experience:
        """With the frames that acting saw, so that all that follows takes them for the observation."""
        if not self.model.frames.size:
            return experience
        inputs, _ = self.model.frames.stack(np, experience.inputs, experience.inputs[MEMORY])
        if not self.model.lstms:
            del inputs[MEMORY]
        return experience._replace(inputs=inputs)

    def _jobs(
        self, name: str, experience: Experience, shaping: RewardShaping, losses: Sequence[LossTerm], progress: float
    ) -> Iterator[Job]:
        """Adds a round's experience to the policy's source, and draws the data for each call of the update."""
        if (source := self.states[name].source) is None:
            self.change(name, source=(source := self.new_source()))
            self._start_values(name, shaping.of(experience.outputs), experience.outputs[TERMINATED])
        source.add(experience)
        if (state := self.states[name]).transitions < self._warmup_steps and not self.has_learnt(name):
            return
        self.change(name, explored=max(progress, state.explored or 0.0))
        intervals = {name: spec.target_interval for name, spec in self.learner.specs.items() if spec.target_interval}
        copies = {name: state.transitions % interval < experience.rows for name, interval in intervals.items()}
        now = algorithm_at(self.algorithm, progress)
        for windows in source.draw(state.rng, now, shaping, self.learner.reads):
            extras = [
                ExtraLoss(one.loss, one.source.minibatches(state.rng, int(windows.number)), one.weight, one.rate)
                for one in losses
                if one.weight
            ]
            yield self.learner.job(windows, state.statistics, now, copies, state.rng, extras)
            copies = dict.fromkeys(copies, False)

    def _start_values(self, name: str, rewards: Array, terminated: Array) -> None:
        """Where a new greedy policy's first rewards are mostly costs, starts its Q-values a little below their sum.

        On centred inputs a ReLU network reaches a negative value by falling away from the centre. It would then think
        worst of the states that it has seen least, and not explore. Rising from below, it thinks best of them.
        """
        if self.algorithm.policy_kind != "greedy" or not self.model.normalize or self.model.network.pointer:
            return
        gamma = algorithm_at(self.algorithm, 0.0).gamma
        value = rewards.mean() / max(1 - gamma * (1 - terminated.mean()), 1 / len(rewards))
        if value < 0 and not (params := self.actor_params(self.states[name]))[LAST_BIAS].any():
            self.set_actor_params(name, params | {LAST_BIAS: np.full_like(params[LAST_BIAS], 1.25 * value)})

    def _run(self, queues: dict[str, Iterator[Job]]) -> dict[str, Metrics]:
        reports: dict[str, list[Report]] = {name: [] for name in queues}
        losses = list(map(self.learner.loss_name, self.learner.specs))
        while queues:
            # The next job of each of some policies, so that few jobs are in memory at a time.
            taken = {name: next(queues[name], None) for name in list(queues)[:_JOBS_AT_ONCE]}
            jobs = {name: job for name, job in taken.items() if job is not None}
            for name in taken.keys() - jobs.keys():
                del queues[name]
            results = self.compiled([self.states[name].arrays for name in jobs], list(jobs.values()), self._timings)
            for name, (arrays, report) in zip(jobs, results, strict=True):
                require_finite(report, name, losses)
                self.change(name, arrays=self.learner.refreshed(arrays, int(self.states[name].arrays[STEPS])))
                reports[name].append(report)
        return {name: mean_metrics(of_policy, self.learner.metrics) for name, of_policy in reports.items()}

    def _set_moments(self, name: str, moments: Moments) -> None:
        if moments is not (state := self.states[name]).moments:
            self.change(name, moments=moments, statistics=self.normalizer.statistics(moments, state.statistics))
