"""Runs an off-policy algorithm: fills a replay, draws a round's minibatches, and steps each network on each."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.data.group import MASK, REWARD, TERMINATED
from canter.data.layout import Dense
from canter.data.ragged import Array, Field
from canter.errors import UsageError, require_choice, require_count
from canter.learn.algorithm import settings_at, with_settings
from canter.learn.compiled import State
from canter.learn.critic_inputs import CriticInputs
from canter.learn.device import free_device_memory
from canter.learn.experience import Experience
from canter.learn.hindsight import DESIRED, Hindsight
from canter.learn.jax_ops import Lines
from canter.learn.learner import Report, TrainState, as_vector, require_room_for_minibatch, scheduled, split_loss
from canter.learn.networks import Actor, Coefficient, Critics
from canter.learn.off_policy import OffPolicyAlgorithm, Trainable, Transitions
from canter.learn.optimizer import SOUND, Optimizer, Step, all_finite
from canter.learn.replay import Replay
from canter.machine import require_memory
from canter.nets.distributions import EXPLORATION
from canter.nets.model import LAST_BIAS, Model
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing
from canter.nets.readers import split_statistics

_CHUNK_BYTES = 1 << 25
_MOST_UPDATES_PER_CHUNK = 256
_BYTES_PER_SET = 1024  # A guess, used only to size chunks.
_TARGET = "target"
"""In a state, the flat parameters of all target networks, end to end."""


class Job(NamedTuple):
    """U minibatches of B transitions, of n steps at most."""

    inputs: dict[str, Field]
    ends: Lines  # [2 * U, B]: where the transitions start, then where they end.
    between: Lines  # [U, B * (n - 1)] if a loss reads them, and otherwise [U, 0].
    rows: dict[str, Tensor]  # [U, ...]: actions, rewards, discounts and noise.
    statistics: Tensor  # [1, n]
    settings: dict[str, Tensor]
    copies: dict[str, Tensor]  # For each network with a target_interval, whether to copy it to its target first.


def n_step_return(rewards: Tensor, steps: Tensor, terminated: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The discounted sum `[K]` of `rewards` `[K, n]`, and the discount `[K]` on the value of where they end.

    That is gamma to the power of the `steps` really taken. A time limit keeps it; termination makes it 0.
    """
    return rewards @ gamma ** np.arange(rewards.shape[1]), np.where(terminated, 0.0, gamma**steps)


class OffPolicyLearner:
    """Implements `Learner`."""

    def __init__(
        self,
        algorithm: OffPolicyAlgorithm,
        model: Model,
        masked: bool,
        device: Any,
        critic: CriticInputs,
        hindsight: Hindsight | None,
    ) -> None:
        self._device, self._critic, self._hindsight = device, critic, hindsight
        self._algorithm, self._model, self._name = algorithm, model, type(algorithm).__name__
        size, self._is_discrete = algorithm.minibatch_size, algorithm.policy_kind == "greedy"
        if not (self._is_discrete or model.head.distributions[0].bounded.all()):
            raise UsageError(
                f"{self._name} needs bounds on every action, and this env's are {model.action.space}. "
                "Set some, or use PPO."
            )
        mask = [Dense(MASK, (), spaces.Box(0, 1, (model.head.choices,), bool))] * masked
        leaves = [*model.obs.leaves, *mask, *critic.leaves, *(hindsight.leaves if hindsight else ())]
        self._leaves = list({leaf.name: leaf for leaf in leaves}.values())
        dense = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves)
        self._transition_bytes = dense + 4 * model.head.width + 13
        require_room_for_minibatch(model, size)
        require_memory(32 * size * algorithm.n_steps, "The rewards of a minibatch", "Lower n_steps.")
        self._build(self._checked(self._at(0.0).networks()))
        self._find_needs()
        drawn = (2 + self._passed) * (dense + _BYTES_PER_SET * sum(leaf.dtype == object for leaf in self._leaves))
        self._chunk = max(1, min(_CHUNK_BYTES // ((drawn + 4 * algorithm.n_steps) * size), _MOST_UPDATES_PER_CHUNK))

    def _checked(self, specs: Any) -> dict[str, Trainable]:
        if not (isinstance(specs, dict) and all(isinstance(spec, Trainable) for spec in specs.values())):
            raise UsageError(f"{self._name}.networks must return a dict of canter.Trainable, not {specs!r}.")
        for name, spec in specs.items():
            require_choice(
                f"The kind of {name!r}", spec.kind, ("actor", "coefficient", *["critics"] * (not self._is_discrete))
            )
            require_count(f"The count of {name!r}", spec.count)
            require_count(f"The every of {name!r}", spec.every)
        if [spec.kind for spec in specs.values()].count("actor") != 1 or _TARGET in specs:
            raise UsageError(f"{self._name}.networks must have just one actor, and nothing called {_TARGET!r}.")
        if next(iter(specs.values())).every != 1:
            raise UsageError(f"The first of {self._name}.networks must learn on every step, since it counts them.")
        return specs

    def _build(self, specs: dict[str, Trainable]) -> None:
        self._specs, self._actor = specs, next(name for name, spec in specs.items() if spec.kind == "actor")
        self._networks: dict[str, Actor | Critics | Coefficient] = {self._actor: Actor(self._model)}
        for name, spec in specs.items():
            if spec.kind != "actor":
                self._networks[name] = (
                    Critics(self._model, spec.count, self._critic) if spec.kind == "critics" else Coefficient(name)
                )
        if self._critic.size and not any(spec.kind == "critics" for spec in specs.values()):
            raise UsageError(f"critic_keys names fields for a critic, and {self._name} has none beside its actor.")
        examples, statistics = self._new_params(np.random.default_rng(0))
        self._optimizers = {name: Optimizer(name if len(specs) > 1 else "params", examples[name]) for name in specs}
        self.optimizers = {self._loss_name(name): optimizer for name, optimizer in self._optimizers.items()}
        targeted = {name: np.empty(self._optimizers[name].packing.size) for name in specs if specs[name].has_target}
        self._targets, self._statistics = Packing(targeted), Packing(statistics)
        self._example = self._train_state(examples, statistics, np.random.default_rng(0))

    def _find_needs(self) -> None:
        """Traces the losses on made-up rows, to learn what they log and read. That shows most mistakes too."""
        size, passed = self._algorithm.minibatch_size, self._algorithm.n_steps - 1
        self._noises = self._passed = 0
        self._metrics_of: dict[str, list[str]] = {}

        def normal(shape: tuple[int, ...]) -> Tensor:
            self._noises += math.prod(shape)
            return jnp.zeros(shape)

        def trace(arrays: State, statistics: Params, table: dict[str, Field], settings: Params) -> None:
            def obs(rows: int) -> dict[str, Field]:
                return Lines(jnp.zeros((1, rows), int), 1, itertools.repeat(range(rows))).take(table, 0)

            def between() -> tuple[dict[str, Field], Tensor]:
                self._passed = passed
                return obs(size * passed), jnp.zeros((size, passed))

            action = jnp.zeros(size, int) if self._is_discrete else jnp.zeros((size, self._model.head.width))
            same: dict[str, Any] = {"obs": obs(size), "next_obs": obs(size), "normalized": self._model.normalize}
            same |= dict.fromkeys(("reward", "discount"), jnp.zeros(size))
            batch = Transitions(action=action, normal=normal, metrics={}, _between=between, **same)
            for name, spec in with_settings(self._algorithm, settings).networks().items():
                _, metrics = self._loss(name, spec, arrays, statistics, batch, self._optimizers[name].params(arrays))
                self._metrics_of[name] = list(metrics)
                batch.metrics.update(metrics)

        example = self._example
        table = self._shifted(example.statistics, self._model.features.made_up_inputs() | self._critic.made_up_inputs())
        jax.eval_shape(trace, example.arrays, example.statistics, table, scheduled(self._algorithm, 0.0))
        self.metrics = [metric for own in self._metrics_of.values() for metric in own]
        del self._example

    def _shifted(self, statistics: Params, inputs: dict[str, Field]) -> dict[str, Field]:
        return self._critic.shifted(statistics, self._model.features.shifted(statistics, inputs))

    def _new_params(self, rng: np.random.Generator) -> tuple[dict[str, Params], Params]:
        """Each network's parameters, and the statistics that they share."""
        parts = {name: split_statistics(network.init(rng)) for name, network in self._networks.items()}
        statistics = {key: array for _, own in parts.values() for key, array in own.items()} | parts[self._actor][1]
        return {name: params for name, (params, _) in parts.items()}, statistics

    def _train_state(self, params: Mapping[str, Params], statistics: Params, rng: np.random.Generator) -> TrainState:
        arrays = {key: array for name, own in self._optimizers.items() for key, array in own.init(params[name]).items()}
        flat = [arrays[self._optimizers[name].name] for name in self._targets.shapes]
        # One target shares its network's array, which matters with a thousand policies.
        target = flat[0] if len(flat) == 1 else np.concatenate([np.zeros(0, np.float32), *flat])
        return TrainState(arrays | {_TARGET: target}, statistics, rng)

    def init(self, rng: np.random.Generator) -> TrainState:
        return self._train_state(*self._new_params(rng), rng)

    def acting_params(self, state: TrainState, progress: float) -> Params:
        # A longer run has less progress to show, but must not send a trained policy back to random play.
        is_warm = state.explored is not None or self._is_warm(state, progress)
        [distribution], progress = self._model.head.distributions, max(progress, state.explored or 0.0)
        exploration = distribution.exploration(self._at(progress).exploration(progress), is_warm)
        return self._optimizers[self._actor].host_params(state.arrays) | {EXPLORATION: exploration}

    def _is_warm(self, state: TrainState, progress: float) -> bool:
        """A long run can afford a long warm-up, without which it often settles on the first gait that it finds."""
        steps = self._algorithm.warmup_steps
        return state.transitions >= ((1_000 if progress >= 0.01 else 10_000) if steps is None else steps)

    def _at(self, progress: float) -> Any:
        return with_settings(self._algorithm, settings_at(self._algorithm, progress))

    def needs_acting_statistics(self, state: TrainState) -> bool:
        return False

    def new_replay(self, stored: Any = None) -> Replay:
        replay = Replay(self._leaves, self._model.head.width, self._algorithm.buffer_size)
        if stored is not None:
            replay.restore(stored)
        if replay.capacity * self._transition_bytes < free_device_memory(self._device) / 2:
            # The host must shift a field that is wider than JAX's floats, and pack sets.
            plain = [leaf.name for leaf in self._model.obs.leaves if np.can_cast(leaf.dtype, np.float32)]
            replay.copy_to(self._device, [name for name in plain if not (self._hindsight and name == DESIRED)])
        return replay

    def require_room(self, learning: Sequence[TrainState]) -> None:
        """Refuses replays that could not all fit once full. What they hold already is not among the free memory."""
        size, each = self._algorithm.buffer_size, self._transition_bytes
        policies = f" for each of {len(learning)} policies" * (len(learning) > 1)
        unfilled = sum(size - len(state.replay or ()) for state in learning)
        require_memory(
            unfilled * each, "Replay", "Lower buffer_size.", f" ({size:,} transitions of {each:,} bytes{policies})"
        )

    def jobs(
        self, state: TrainState, experience: Experience, scale_rewards: Callable[[Array], Array], progress: float
    ) -> Iterator[Job]:
        algorithm, size = self._at(progress), self._algorithm.minibatch_size
        if state.replay is None:
            state.replay = self.new_replay()
            if self._is_discrete and self._model.normalize and self._model.network.pointer is None:
                self._start_values(state, scale_rewards(experience.outputs[REWARD]), experience.outputs[TERMINATED])
        state.replay.add(experience)
        intervals = {name: spec.target_interval for name, spec in self._specs.items() if spec.target_interval}
        is_due = {name: state.transitions % interval < experience.rows for name, interval in intervals.items()}
        if not (self._is_warm(state, progress) or self._optimizers[self._actor].steps_taken(state.arrays)):
            return
        state.explored = max(progress, state.explored or 0.0)
        updates = algorithm.updates or math.ceil(experience.rows / 2)
        for first in range(0, updates, self._chunk):
            count = min(self._chunk, updates - first)
            drawn = state.replay.draw(state.rng, count * size, algorithm.n_steps, between=self._passed > 0)
            if self._hindsight:
                drawn = self._hindsight.relabelled(drawn, state.replay, state.rng)
            if MASK in drawn.inputs:  # At a time limit an env may offer no action, though the episode has a future.
                drawn.inputs[MASK][~drawn.inputs[MASK].any(-1)] = True
            reward, discount = n_step_return(
                scale_rewards(drawn.rewards), drawn.steps, drawn.terminated, algorithm.gamma
            )
            ahead = np.arange(1, 1 + self._passed)
            rows = {
                "action": drawn.sample[:, 0].astype(np.int32) if self._is_discrete else drawn.sample,
                "reward": reward,
                "discount": discount,
                "between": algorithm.gamma**ahead * (ahead < drawn.steps[:, None]),
            }
            rows = {name: array.reshape(count, size, *array.shape[1:]) for name, array in rows.items()}
            rows["noise"] = state.rng.standard_normal((count, self._noises), np.float32)
            ends, between = np.split(np.arange((2 + self._passed) * count * size, dtype=np.int32), [2 * count * size])
            lines = Lines.of(drawn.inputs, ends.reshape(-1, size)), Lines.of(drawn.inputs, between.reshape(count, -1))
            statistics = self._statistics.pack(state.statistics)[None]
            yield Job(
                self._shifted(state.statistics, drawn.inputs),
                *lines,
                rows,
                statistics,
                scheduled(self._algorithm, progress),
                {name: np.bool_(own and not first) for name, own in is_due.items()},
            )

    def _start_values(self, state: TrainState, rewards: Array, terminated: Array) -> None:
        """Where a new policy's first rewards are mostly costs, starts its Q-values a little below their sum.

        On centred inputs a ReLU network reaches a negative value by falling away from the centre. It would then think
        worst of the states that it has seen least, and not explore. Rising from below, it thinks best of them.
        """
        value = rewards.mean() / max(1 - self._algorithm.gamma * (1 - terminated.mean()), 1 / len(rewards))
        optimizer = self._optimizers[self._actor]
        if value < 0 and not (params := optimizer.host_params(state.arrays))[LAST_BIAS].any():
            flat = optimizer.packing.pack(params | {LAST_BIAS: np.full_like(params[LAST_BIAS], 1.25 * value)})
            target = self._targets.pack(self._targets.unpack(np.asarray(state.arrays[_TARGET])) | {self._actor: flat})
            state.arrays = state.arrays | {optimizer.name: flat, _TARGET: target}

    def _copied_targets(self, arrays: State, copies: Mapping[str, Tensor]) -> Tensor:
        targets = self._targets.unpack(arrays[_TARGET])
        for name, is_due in copies.items():
            targets[name] = jnp.where(is_due, arrays[self._optimizers[name].name], targets[name])
        return self._targets.pack(targets, jnp)

    def update(self, arrays: State, job: Job) -> tuple[State, Report]:
        algorithm, statistics = with_settings(self._algorithm, job.settings), self._statistics.unpack(job.statistics[0])
        specs, count = algorithm.networks(), job.between.number
        counter = next(iter(self._optimizers.values()))
        arrays = arrays | {_TARGET: self._copied_targets(arrays, job.copies)}

        def step(number: Tensor, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            arrays, totals, times, faults = carry
            batch, steps = self._minibatch(job, number), counter.steps_taken(arrays) + 1
            for at, (name, spec) in enumerate(specs.items()):
                rate = algorithm.learning_rate if spec.learning_rate is None else spec.learning_rate
                loss = partial(self._loss, name, spec, arrays, statistics, batch)
                learn = partial(self._optimizers[name].step, loss, arrays, rate, spec.max_grad_norm)
                skipped = Step(arrays, dict.fromkeys(self._metrics_of[name], np.float32(0)), SOUND)
                is_due = spec.every == 1 or steps % spec.every == 0
                if spec.every > 1:  # Later losses may read its metrics on any step. If none does, XLA drops this.
                    again = dataclasses.replace(batch, normal=copy.copy(batch.normal))
                    params = self._optimizers[name].params(arrays)
                    logged = self._loss(name, spec, arrays, statistics, again, params)[1]
                arrays, metrics, fault = _when(is_due, learn, skipped)
                batch.metrics.update(logged if spec.every > 1 else metrics)
                totals = totals | {name: totals[name] + as_vector(metrics, self._metrics_of[name])}
                times = times | {name: times[name] + is_due}
                faults = faults.at[at].set(jnp.where((faults == SOUND).all(), fault, faults[at]))
            every = math.lcm(*(spec.every for spec in specs.values()))
            moved = _when(
                every == 1 or steps % every == 0, partial(self._moved_targets, arrays, specs), arrays[_TARGET]
            )
            return arrays | {_TARGET: moved}, totals, times, faults

        totals = {name: jnp.zeros(len(own)) for name, own in self._metrics_of.items()}
        start = arrays, totals, dict.fromkeys(specs, 0), jnp.full(len(specs), SOUND)
        arrays, totals, times, faults = jax.lax.fori_loop(0, count, step, start)
        metrics = jnp.concatenate([totals[name] / times[name] for name in specs])
        return arrays, Report(metrics, count, faults, all_finite(self._optimizers.values(), arrays))

    def _minibatch(self, job: Job, number: Tensor) -> Transitions:
        rows = {name: array[number] for name, array in job.rows.items()}
        # Taken now, since a network that learns only on some steps is traced apart from the others.
        between = job.between.take(job.inputs, number), rows["between"]
        return Transitions(
            obs=job.ends.take(job.inputs, number),
            action=rows["action"],
            reward=rows["reward"],
            discount=rows["discount"],
            next_obs=job.ends.take(job.inputs, job.between.number + number),
            normal=_Noise(rows["noise"]),
            metrics={},
            normalized=self._model.normalize,
            _between=lambda: between,
        )

    def _loss(
        self, name: str, spec: Trainable, arrays: State, statistics: Params, batch: Transitions, params: Params
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of network `name`, as a function of its `params`."""
        online = {other: optimizer.params(arrays) for other, optimizer in self._optimizers.items()} | {name: params}
        flat = self._targets.unpack(arrays[_TARGET])
        target = {other: self._optimizers[other].packing.unpack(own) for other, own in flat.items()}
        nets, nets.target = (
            SimpleNamespace(**{other: self._networks[other].bind(own | statistics) for other, own in each.items()})
            for each in (online, target)
        )
        return split_loss(spec.loss(nets, batch), self._loss_name(name), len(batch.reward))

    def _moved_targets(self, arrays: State, specs: Mapping[str, Trainable]) -> Tensor:
        targets = self._targets.unpack(arrays[_TARGET])
        for name in targets:
            if (tau := specs[name].tau) is not None:
                targets[name] += tau * (arrays[self._optimizers[name].name] - targets[name])
        return self._targets.pack(targets, jnp)

    def _loss_name(self, name: str) -> str:
        return f"{self._name}'s loss for {name!r}"


@dataclasses.dataclass
class _Noise:
    """Hands out each of a gradient step's normal numbers once."""

    numbers: Tensor

    def __call__(self, shape: tuple[int, ...]) -> Tensor:
        drawn, self.numbers = jnp.split(self.numbers, [math.prod(shape)])
        return drawn.reshape(shape)


def _when(condition: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    return compute() if condition is True else jax.lax.cond(condition, compute, lambda: otherwise)
