"""The one learner: it steps each of an algorithm's networks on each minibatch, in one compiled loop."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from canter.errors import UsageError
from canter.learn.backend.compiled import State
from canter.learn.backend.deferred import jax, jnp
from canter.learn.backend.jax_ops import Lines
from canter.learn.backend.options import Work
from canter.learn.interface.algorithm import Algorithm, algorithm_at, with_settings
from canter.learn.interface.batches import Rows, Windows
from canter.learn.interface.off_policy import transitions
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.interface.trainable import Trainable
from canter.learn.update.averaging import AVERAGE, moved_average
from canter.learn.update.checks import checked_actor, checked_loss
from canter.learn.update.critic_inputs import CriticInputs
from canter.learn.update.job import ExtraLoss, Job, Report
from canter.learn.update.networks import BoundActor, build_network
from canter.learn.update.optimizer import SOUND, Optimizer, Step, all_finite
from canter.learn.update.padding import reduces_over_rows, require_rows, with_marked_rows, without_padding
from canter.machine import without_garbage_collection
from canter.nets.model import Model
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing
from canter.nets.readers.dense import split_statistics

TARGET, STEPS = "target", "gradient steps"
"""In a state, beside each optimiser's arrays: all the target networks end to end, and the count of gradient steps."""

_MOST_KEYS = 1 << 8  # For one loss in one step.


class _Traced(NamedTuple):
    metrics_of: dict[str, list[str]]
    metrics: list[str]
    reads: set[str]
    draws_numbers: bool
    jaxpr: Any


class Learner:
    """Runs an algorithm for one model. It keeps no policy: their arrays pass through `update`.

    Args:
        traced: The settings that are arguments of the update.
        example: Made-up experience, on which the losses are traced now.
        rows: The number of transitions in a round in which the policy plays every column at every step.

    Attributes:
        actor: The name of the network that acts.
        optimizers: Of each network, by its name.
        metrics: The names of the numbers in a report.
        reads: The names of the lines of observations that the algorithm reads.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: Model,
        critic: CriticInputs,
        traced: Sequence[str],
        example: Windows,
        rows: int,
    ) -> None:
        self.algorithm, self._model, self._critic, self._traced = algorithm, model, critic, traced
        self.specs = specs = algorithm_at(algorithm, 0.0).networks()
        self.actor = checked_actor(specs, algorithm, critic)
        # The actor comes first, so that its first weights do not depend on the others.
        self._networks = {name: build_network(name, specs[name], model, critic) for name in (self.actor, *specs)}
        params, statistics = self._new_params(np.random.default_rng(0))
        is_on_policy = isinstance(algorithm, OnPolicyAlgorithm)
        options: dict[str, Any] = {"epsilon": 1e-5 if is_on_policy else 1e-8, "precondition": algorithm.precondition}
        self.optimizers = {
            name: Optimizer(name if len(specs) > 1 else "params", params[name], spec.optimizer, **options)
            for name, spec in specs.items()
        }
        targeted = {name: np.empty(self.optimizers[name].packing.size) for name in specs if specs[name].has_target}
        self._targets, self._statistics = Packing(targeted), Packing(statistics)
        self._draws_numbers, self._exact_rows = False, 0
        found, state, now = None, self._state(params), algorithm_at(algorithm, 0.0)
        if is_on_policy:
            with contextlib.suppress(Exception):  # The trace below raises the error again, with the run's real shapes.
                found = self._trace(state, self.job(with_marked_rows(example), statistics, now, {}, None))
        found = found or self._trace(state, self.job(example, statistics, now, {}, None))
        self._metrics_of, self.metrics, self.reads, self._draws_numbers, jaxpr = found
        self._exact_rows = rows if is_on_policy and reduces_over_rows(jaxpr) else 0

    @property
    def work(self) -> Work:
        model, rows = self._model, self.algorithm.minibatch_size
        has_modules = any(spec.heads or not isinstance(spec.kind, str) for spec in self.specs.values())
        multiplications = model.multiplications * rows if model.features.is_work_known else math.inf
        return Work(multiplications, len(self.specs), model.is_plain and not has_modules)

    def _trace(self, arrays: State, job: Job) -> _Traced:
        """Finds what the losses log, read and draw. That also shows most mistakes before any time is spent."""
        metrics_of: dict[str, list[str]] = {}
        summarised, reads, draws = list[str](), set[str](), list[Tensor]()

        def keys() -> Iterator[Tensor]:
            draws.append(key := jax.random.key(0))
            yield from itertools.repeat(key)

        def run_losses(arrays: State, job: Job) -> None:
            read: dict[str, Lines] = _Noting(job.windows.lines)
            algorithm, statistics = (
                with_settings(self.algorithm, job.settings),
                self._statistics.unpack(job.statistics[0]),
            )
            shared, windows = (
                Rows(normalized=self._model.normalize, random_keys=keys()),
                job.windows._replace(lines=read),
            )
            minibatch, summary = algorithm.read_minibatches(self._nets(arrays, statistics), windows, shared)
            batch = dataclasses.replace(minibatch(0), random_keys=shared.random_keys)
            for name, spec in algorithm.networks().items():
                _, metrics = self._loss(name, spec, arrays, statistics, batch, self.optimizers[name].params(arrays))
                metrics_of[name] = list(metrics)
                batch.metrics.update(metrics)
            summarised.extend(summary)
            reads.update(read)

        with without_garbage_collection():
            jaxpr = jax.make_jaxpr(run_losses)(arrays, job).jaxpr
        return _Traced(metrics_of, [*itertools.chain(*metrics_of.values()), *summarised], reads, bool(draws), jaxpr)

    def init(self, rng: np.random.Generator) -> tuple[State, Params]:
        """The arrays of a new policy, and its statistics."""
        params, statistics = self._new_params(rng)
        return self._state(params), statistics

    def _new_params(self, rng: np.random.Generator) -> tuple[dict[str, Params], Params]:
        """Each network's parameters, and the statistics that they share."""
        parts = {name: split_statistics(network.init(rng)) for name, network in self._networks.items()}
        statistics = {key: array for _, found in parts.values() for key, array in found.items()} | parts[self.actor][1]
        return {name: params for name, (params, _) in parts.items()}, statistics

    def _state(self, params: Mapping[str, Params]) -> State:
        arrays = {key: array for name, one in self.optimizers.items() for key, array in one.init(params[name]).items()}
        if flat := [arrays[self.optimizers[name].name] for name in self._targets.shapes]:
            # One target shares its network's array, which matters with a thousand policies.
            arrays[TARGET] = flat[0] if len(flat) == 1 else np.concatenate(flat)
        if self.algorithm.average_weights:
            arrays[AVERAGE] = arrays[self.optimizers[self.actor].name]
        return arrays | {STEPS: np.zeros((), np.int32)}

    def weights(self, arrays: State) -> State:
        """Those of a state's arrays that are the networks and their targets."""
        names = {TARGET, *(optimizer.name for optimizer in self.optimizers.values())}
        return {name: array for name, array in arrays.items() if name in names}

    def adopted(self, arrays: State) -> State:
        """Fits the state of an earlier plan, which may have differed in its preconditioner and its average."""
        own = self._state({name: optimizer.host_params(arrays) for name, optimizer in self.optimizers.items()})
        return {name: arrays.get(name, array) for name, array in own.items()}

    def with_actor(self, arrays: State, params: Params) -> State:
        """The state with other parameters for its actor, and for any target of that."""
        optimizer = self.optimizers[self.actor]
        arrays = arrays | dict.fromkeys(arrays.keys() & {optimizer.name, AVERAGE}, optimizer.packing.pack(params))
        if self.specs[self.actor].has_target:
            targets = self._targets.unpack(np.asarray(arrays[TARGET])) | {self.actor: arrays[optimizer.name]}
            arrays[TARGET] = self._targets.pack(targets)
        return arrays

    def refreshed(self, arrays: State, earlier_steps: int) -> State:
        """Follows a call of `update` that began at that count of gradient steps."""
        for optimizer in self.optimizers.values():
            arrays = optimizer.refreshed(arrays, earlier_steps, int(arrays[STEPS]))
        return arrays

    def job(
        self,
        windows: Windows,
        statistics: Params,
        algorithm: Algorithm,
        copies: Mapping[str, bool],
        rng: np.random.Generator | None,
        extra_losses: Sequence[ExtraLoss] = (),
    ) -> Job:
        """Readies a source's windows for `update`, on the host. `algorithm` has its schedules where they now are."""
        if self._exact_rows:
            require_rows(windows, self._exact_rows, type(algorithm).__name__)
        return Job(
            self._readied(windows, statistics, self._critic),
            self._statistics.pack(statistics)[None],
            {name: np.float32(getattr(algorithm, name)) for name in self._traced},
            {name: np.bool_(is_due) for name, is_due in copies.items()},
            tuple(rng.integers(1 << 32, size=2, dtype=np.uint32)) if rng and self._draws_numbers else (),
            [self._readied_loss(one, statistics) for one in extra_losses],
        )

    def _readied_loss(self, extra: ExtraLoss, statistics: Params) -> ExtraLoss:
        """As a `Partial`, the function is part of the job's structure, and so of what is compiled."""
        windows = self._readied(extra.windows, statistics, CriticInputs(self._model))
        loss = jax.tree_util.Partial(extra.loss)  # type: ignore[no-untyped-call]
        return ExtraLoss(loss, windows, np.float32(extra.weight), np.float32(extra.rate))

    def _readied(self, windows: Windows, statistics: Params, critic: CriticInputs) -> Windows:
        inputs = critic.shifted(statistics, self._model.features.shifted(statistics, windows.inputs))
        states = {name: inputs.pop(name) for name in critic.state_names}
        lines = {name: Lines.of(inputs, places) for name, places in windows.lines.items()}
        return windows._replace(inputs=inputs, lines=lines, states=states)

    def update(self, arrays: State, job: Job) -> tuple[State, Report]:
        """A pure JAX function. It ignores zeros added along the first axis of any array in `job`."""
        algorithm, statistics = with_settings(self.algorithm, job.settings), self._statistics.unpack(job.statistics[0])
        specs = algorithm.networks()
        arrays = self._with_targets(arrays, job.copies, lambda is_due, new, old: jnp.where(is_due, new, old))
        shared = Rows(normalized=self._model.normalize, random_keys=_keys(job.seed, 0))
        read = algorithm.read_minibatches
        read = without_padding(read, self._exact_rows) if self._exact_rows else read
        minibatch, summary = read(self._nets(arrays, statistics), job.windows, shared)
        taus = {name: spec.tau for name, spec in specs.items() if spec.tau is not None}
        every = math.lcm(*(spec.every for spec in specs.values()))

        def step(carry: _Loop) -> _Loop:
            number, _, before, totals, times, faults = carry
            batch, arrays = minibatch(number), before | {STEPS: before[STEPS] + 1}
            for at, (name, spec) in enumerate(specs.items()):
                is_due = spec.every == 1 or arrays[STEPS] % spec.every == 0
                keys = partial(_keys, job.seed, 1 + number * len(specs) + at)
                extras = job.extra_losses if name == self.actor else ()
                more = partial(self._extra_loss, extras, number, statistics)
                if extras:
                    rate = algorithm.learning_rate if spec.learning_rate is None else spec.learning_rate
                    spec = dataclasses.replace(spec, learning_rate=rate * math.prod(one.rate for one in extras))
                arrays, metrics, fault = self._step(
                    algorithm, name, spec, is_due, arrays, statistics, batch, keys, more
                )
                totals = totals | {name: totals[name] + _as_vector(metrics, self._metrics_of[name])}
                times = times | {name: times[name] + is_due}
                faults = faults.at[at].set(jnp.where((faults == SOUND).all(), fault, faults[at]))
            move = partial(self._with_targets, arrays, taus, lambda tau, new, old: old + tau * (new - old))
            arrays = _when(every == 1 or arrays[STEPS] % every == 0, move, arrays) if taus else arrays
            is_stopped = algorithm.should_stop(batch.metrics)
            if is_stopped is not False:
                is_stopped &= number > 0
                arrays = jax.tree.map(partial(jnp.where, is_stopped), before, arrays)
            return _Loop(number + 1, is_stopped, arrays, totals, times, faults)

        totals = {name: jnp.zeros(len(names)) for name, names in self._metrics_of.items()}
        start = _Loop(0, False, arrays, totals, dict.fromkeys(specs, 0), jnp.full(len(specs), SOUND))
        end = jax.lax.while_loop(lambda loop: (loop.number < job.windows.number) & ~loop.is_stopped, step, start)
        means = [end.totals[name] / end.times[name] for name in specs]
        metrics = jnp.concatenate([*means, _as_vector(summary, list(summary))])
        is_finite = all_finite(self.optimizers.values(), end.arrays)
        averaged = moved_average(end.arrays, self.optimizers[self.actor].name, arrays[STEPS], end.arrays[STEPS])
        return end.arrays | averaged, Report(metrics, end.number - end.is_stopped, end.faults, is_finite)

    def _step(
        self,
        algorithm: Algorithm,
        name: str,
        spec: Trainable,
        is_due: Tensor,
        arrays: State,
        statistics: Params,
        batch: Rows,
        keys: Callable[[], Iterator[Tensor]],
        more_loss: Callable[[Params], Tensor],
    ) -> Step:
        """One network's gradient step, if it is due. Either way, its loss's metrics join the batch."""
        optimizer = self.optimizers[name]
        rate = algorithm.learning_rate if spec.learning_rate is None else spec.learning_rate

        def loss(params: Params) -> tuple[Tensor, dict[str, Tensor]]:
            own, metrics = self._loss(
                name, spec, arrays, statistics, dataclasses.replace(batch, random_keys=keys()), params
            )
            return own + more_loss(params), metrics

        skipped = Step(arrays, dict.fromkeys(self._metrics_of[name], np.float32(0)), SOUND)
        step: Step = _when(is_due, partial(optimizer.step, loss, arrays, rate, spec.max_grad_norm), skipped)
        # If no later loss reads those of a step that it sits out, XLA does not work them out.
        batch.metrics.update(step.metrics if is_due is True else loss(optimizer.params(arrays))[1])
        return step

    def _extra_loss(self, extras: Sequence[ExtraLoss], number: Tensor, statistics: Params, params: Params) -> Tensor:
        total, actor = 0.0, BoundActor(self._model, params | statistics)
        for loss, windows, weight, _ in extras:
            total += weight * loss(actor, transitions(windows, self._model.normalize, number % windows.number))
        return total

    def _nets(self, arrays: State, statistics: Params, changed: Mapping[str, Params] = {}) -> Any:
        """The networks by name, as a loss is given them."""
        online = {name: optimizer.params(arrays) for name, optimizer in self.optimizers.items()} | dict(changed)
        flat = self._targets.unpack(arrays[TARGET]) if TARGET in arrays else {}
        targets = {name: self.optimizers[name].packing.unpack(vector) for name, vector in flat.items()}
        own, target = (
            {name: self._networks[name].bind(params | statistics) for name, params in each.items()}
            for each in (online, targets)
        )
        return SimpleNamespace(**own | {"target": SimpleNamespace(**target)})

    def _loss(
        self, name: str, spec: Trainable, arrays: State, statistics: Params, batch: Rows, params: Params
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of network `name` as a function of its `params`, with its metrics."""
        result = spec.loss(self._nets(arrays, statistics, {name: params}), batch)
        return checked_loss(result, self.loss_name(name), batch)

    def _with_targets(self, arrays: State, amounts: Mapping[str, Tensor], mix: Callable[..., Tensor]) -> State:
        """The state with `mix(amount, network, target)` for the target of each network that has an amount."""
        if not amounts:
            return arrays
        targets = self._targets.unpack(arrays[TARGET])
        for name, amount in amounts.items():
            targets[name] = mix(amount, arrays[self.optimizers[name].name], targets[name])
        return arrays | {TARGET: self._targets.pack(targets, jnp)}

    def loss_name(self, name: str) -> str:
        algorithm = type(self.algorithm).__name__
        return f"{algorithm}.loss" if self.specs[name].kind == "actor_critic" else f"{algorithm}'s loss for {name!r}"


class _Loop(NamedTuple):
    """What one gradient step hands to the next."""

    number: Tensor
    is_stopped: Tensor
    arrays: State
    totals: dict[str, Tensor]  # Of each network's metrics.
    times: dict[str, Tensor]  # That each has learnt.
    faults: Tensor


class _Noting(dict[str, Any]):
    """Holds those entries of another dict that have been asked for."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries

    def __missing__(self, key: str) -> Any:
        return self.setdefault(key, self._entries[key])


def _keys(seed: Sequence[Tensor], place: Tensor) -> Iterator[Tensor]:
    """Keys that no other place in the update has. Threefry's streams are independent for any two keys that differ."""
    for count in range(_MOST_KEYS):
        offset = jnp.asarray(place * _MOST_KEYS + count, np.uint32)
        yield jax.random.wrap_key_data(jnp.stack([seed[0], seed[1] + offset]), impl="threefry2x32")
    raise UsageError(f"A loss can draw {_MOST_KEYS} times in one step. Draw larger arrays, or split a key.")


def _when(condition: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    return compute() if condition is True else jax.lax.cond(condition, compute, lambda: otherwise)


def _as_vector(metrics: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    return jnp.stack([metrics[name] for name in names]) if names else jnp.zeros(0)
