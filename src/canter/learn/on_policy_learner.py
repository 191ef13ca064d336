"""Runs an on-policy algorithm. Values, targets, all epochs and all minibatches are one compiled call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.data.group import LOG_PROB, REWARD, SAMPLE, STATE, TERMINATED
from canter.data.ragged import Array, Field
from canter.errors import UsageError
from canter.learn.algorithm import with_settings
from canter.learn.compiled import State
from canter.learn.critic_inputs import CriticInputs
from canter.learn.experience import Experience
from canter.learn.jax_ops import JAX, Lines
from canter.learn.learner import Report, TrainState, as_vector, require_room_for_minibatch, scheduled, split_loss
from canter.learn.networks import ActorCritic
from canter.learn.on_policy import Minibatch, OnPolicyAlgorithm, Rollout
from canter.learn.optimizer import SOUND, Optimizer, all_finite
from canter.machine import require_memory
from canter.nets.model import LAST_LAYER, Model
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing
from canter.nets.readers import split_statistics

_ROWS_PER_SWEEP = 128


class Job(NamedTuple):
    """A round's R rows."""

    inputs: dict[str, Field]  # [R + B, ...]
    states: dict[str, Tensor]  # [S, ...]: the distinct states of the env, for a central critic
    rows: dict[str, Tensor]  # [R, ...]: rewards, samples and so on
    statistics: Tensor  # [1, n]
    settings: dict[str, Tensor]
    sweeps: Lines  # All of `inputs`, in order.
    minibatches: Lines  # [M, L, S]: S sequences of L rows each.

    def take(self, lines: Lines, line: Tensor) -> dict[str, Field]:
        inputs = lines.take(self.inputs, line)
        return inputs | {name: JAX.take(field, inputs[STATE]) for name, field in self.states.items()}


class OnPolicyLearner:
    """Implements `Learner`. `columns` is the most that any one policy can fill."""

    def __init__(self, algorithm: OnPolicyAlgorithm, model: Model, columns: int, critic: CriticInputs) -> None:
        self._algorithm, self._head, self._name = algorithm, model.head, type(algorithm).__name__
        self._features, self._critic, self._normalized = model.features, critic, model.normalize
        rows = min(algorithm.minibatch_size, algorithm.rollout_steps * columns)
        require_room_for_minibatch(model, rows)
        order_bytes = 32 * algorithm.epochs * algorithm.rollout_steps * columns
        require_memory(order_bytes, "The order of a round's minibatches", "Lower epochs or rollout_steps.")
        self._length = min(rows, algorithm.rollout_steps, algorithm.sequence_length or rows) if model.memory_size else 1
        self._width = rows // self._length
        self._networks = ActorCritic(model, critic)
        example, statistics = split_statistics(self._networks.init(np.random.default_rng(0)))
        self._optimizer, self._statistics = Optimizer("params", example, epsilon=1e-5), Packing(statistics)
        self.optimizers = {f"{self._name}.loss": self._optimizer}
        jax.eval_shape(self._find_metrics, example, np.zeros(self._length * self._width), scheduled(algorithm, 0.0))

    def _find_metrics(self, params: Params, x: Tensor, settings: Mapping[str, Tensor]) -> None:
        """Traces the algorithm on made-up rows, which also shows most mistakes before any time is spent."""
        algorithm, flags = with_settings(self._algorithm, settings), x > 0
        numbers: dict[str, Any] = dict.fromkeys(("value", "old_log_prob", "_weight"), x) | {
            "normalized": self._normalized
        }
        rollout = Rollout(reward=x, terminated=flags, linked=flags, next_value=x, _log_prob=lambda: x, **numbers)
        targets, summary = self._targets(algorithm, rollout)
        batch = Minibatch(log_prob=x, entropy=x, targets=targets, params=params, **numbers)
        self._loss_metrics = list(split_loss(algorithm.loss(batch), f"{self._name}.loss", len(x), batch.mean)[1])
        self.metrics = [*self._loss_metrics, *summary]

    def init(self, rng: np.random.Generator) -> TrainState:
        params, statistics = split_statistics(self._networks.init(rng))
        if statistics:  # The first policy then ignores its observations, so it does not matter how they were scaled.
            params[LAST_LAYER] = np.zeros_like(params[LAST_LAYER])
        return TrainState(self._optimizer.init(params), statistics, rng)

    def acting_params(self, state: TrainState, progress: float) -> Params:
        return self._optimizer.host_params(state.arrays)

    def needs_acting_statistics(self, state: TrainState) -> bool:
        return bool(self._optimizer.host_params(state.arrays)[LAST_LAYER].any())

    def new_replay(self, stored: Any = None) -> None:
        return None

    def require_room(self, learning: Sequence[TrainState]) -> None:
        """Nothing is kept between rounds."""

    def jobs(
        self, state: TrainState, experience: Experience, scale_rewards: Callable[[Array], Array], progress: float
    ) -> Iterator[Job]:
        inputs, outputs = self._features.shifted(state.statistics, experience.inputs), experience.outputs
        inputs = self._critic.shifted(state.statistics, inputs)
        states = {name: inputs.pop(name) for name in self._critic.state_names}
        rows = {name: outputs[name] for name in (TERMINATED, SAMPLE, LOG_PROB)}
        rows |= {REWARD: scale_rewards(outputs[REWARD]), "next": experience.next, "linked": experience.linked}
        sweeps = _in_order(int(experience.next.max()) + 1, _ROWS_PER_SWEEP)
        minibatches = shuffled(state.rng, experience.rows, self._length, self._width, self._algorithm.epochs)
        statistics, settings = self._statistics.pack(state.statistics)[None], scheduled(self._algorithm, progress)
        yield Job(inputs, states, rows, statistics, settings, Lines.of(inputs, sweeps), Lines.of(inputs, minibatches))

    def update(self, arrays: State, job: Job) -> tuple[State, Report]:
        algorithm, head = with_settings(self._algorithm, job.settings), self._head
        statistics = self._statistics.unpack(job.statistics[0])
        targets, summary = self._targets(algorithm, self._rollout(self._optimizer.params(arrays) | statistics, job))
        starts = jnp.concatenate([jnp.ones(1), ~job.rows["linked"][:-1]])
        # One table, so that a minibatch takes one gather.
        table = jnp.column_stack([starts, job.rows[LOG_PROB], *targets.values(), job.rows[SAMPLE]])

        def loss(line: Tensor, params: Params) -> tuple[Tensor, dict[str, Tensor]]:
            real, rows = job.minibatches.places[line] >= 0, table[job.minibatches.rows(line)]
            start, old_log_prob, *columns = rows[:, : 2 + len(targets)].T
            inputs, constant = job.take(job.minibatches, line), head.constant(jnp, params)
            out, value = self._networks(params | statistics, inputs, (start.reshape(real.shape) > 0) | ~real)
            batch = Minibatch(
                log_prob=head.log_prob(jnp, out, constant, rows[:, 2 + len(targets) :]),
                entropy=head.entropy(jnp, out, constant),
                value=value,
                old_log_prob=old_log_prob,
                targets={name: own.astype(targets[name].dtype) for name, own in zip(targets, columns, strict=True)},
                params=params,
                normalized=self._normalized,
                _weight=real.ravel() / real.sum(),
            )
            return split_loss(algorithm.loss(batch), f"{self._name}.loss", len(value), batch.mean)

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            line, stop, before, totals, fault = carry
            rate, max_norm = algorithm.learning_rate, algorithm.max_grad_norm
            after, metrics, new_fault = self._optimizer.step(partial(loss, line), before, rate, max_norm)
            if (wish := algorithm.should_stop(metrics)) is not False:
                stop = wish & (line > 0)
                after = jax.tree.map(partial(jnp.where, stop), before, after)
            totals += as_vector(metrics, self._loss_metrics)
            return line + 1, stop, after, totals, jnp.where(fault == SOUND, new_fault, fault)

        lines, stopped, arrays, totals, fault = jax.lax.while_loop(
            lambda carry: (carry[0] < job.minibatches.number) & ~carry[1],
            step,
            (0, False, arrays, jnp.zeros(len(self._loss_metrics)), SOUND),
        )
        metrics = jnp.concatenate([totals / lines, as_vector(summary, list(summary))])
        return arrays, Report(metrics, lines - stopped, jnp.atleast_1d(fault), all_finite([self._optimizer], arrays))

    def _rollout(self, params: Params, job: Job) -> Rollout:
        rows, head = job.rows, self._head
        places = jnp.arange(len(rows["next"]))
        real = rows["next"] > 0

        def sweep(measure: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
            """`measure(out, value, rows)` for all `inputs`, a few at a time so that images need little memory."""

            def one(line: Tensor, results: Tensor) -> Tensor:
                starts = jnp.ones((1, _ROWS_PER_SWEEP), bool)
                out, value = self._networks(params, job.take(job.sweeps, line), starts)
                return results.at[line].set(measure(out, value, job.sweeps.rows(line)))

            return jax.lax.fori_loop(0, job.sweeps.number, one, jnp.zeros(job.sweeps.places.shape)).ravel()

        def log_prob(out: Tensor, value: Tensor, at: Tensor) -> Tensor:
            return head.log_prob(jnp, out, head.constant(jnp, params), jnp.take(rows[SAMPLE], at, 0, mode="clip"))

        values = sweep(lambda out, value, at: value)
        return Rollout(
            reward=rows[REWARD],
            terminated=rows[TERMINATED],
            linked=rows["linked"],
            value=jnp.take(values, places, mode="clip"),
            next_value=values[rows["next"]],
            old_log_prob=rows[LOG_PROB],
            _log_prob=lambda: jnp.take(sweep(log_prob), places, mode="clip"),
            normalized=self._normalized,
            _weight=real / real.sum(),
        )

    def _targets(self, algorithm: OnPolicyAlgorithm, rollout: Rollout) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What `targets` returns, checked: the arrays, and the scalars."""
        targets = algorithm.targets(rollout)
        if not isinstance(targets, Mapping):
            raise UsageError(f"{self._name}.targets must return a dict of arrays, not a {type(targets).__name__}.")
        for name, target in targets.items():
            if jnp.shape(target) not in ((), rollout.reward.shape):
                raise UsageError(
                    f"{self._name}.targets must give {name!r} as one number a row, not {jnp.shape(target)}."
                )
        scalars = {name: jnp.float32(target) for name, target in targets.items() if not jnp.ndim(target)}
        return {name: target for name, target in targets.items() if name not in scalars}, scalars


def _in_order(rows: int, size: int) -> Array:
    """`[ceil(rows / size), size]`: every row once, and -1 to fill the last line."""
    index = np.arange(-(-rows // size) * size, dtype=np.int32).reshape(-1, size)
    return np.where(index < rows, index, -1)


def shuffled(rng: np.random.Generator, rows: int, length: int, width: int, epochs: int) -> Array:
    """Minibatches `[M, length, width]` of row numbers. Each epoch holds every row once.

    Rows stay together in sequences of `length`. They are dealt round, so minibatches are about equally full. Empty
    places repeat the minibatch's own rows, as complements, so that a loss is sound on them too.
    """
    sequences = np.concatenate([_in_order(rows, length), np.full((1, length), -1, np.int32)])
    count = len(sequences) - 1
    per_epoch = -(-count // width)
    dealt = np.full((epochs, width * per_epoch), count)
    dealt[:, :count] = rng.permuted(np.broadcast_to(np.arange(count), (epochs, count)), axis=1)
    index: Array = sequences[dealt.reshape(epochs, width, per_epoch)].transpose(0, 2, 3, 1).reshape(-1, length * width)
    if (empty := index < 0).any():
        filled = (~empty).sum(1)
        line, _ = empty.nonzero()
        repeated = (filled.cumsum() - filled)[line] + empty.cumsum(1)[empty] % filled[line]
        index[empty] = ~index[~empty][repeated]
    return index.reshape(-1, length, width)
