"""The rollout loop: act, step, record. It runs in a worker over its envs, or in the caller over the whole pool."""

import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from canter.collect.actors import Actor, CallableActor, Extras, RandomActor
from canter.collect.policy_actor import Binder, PolicyActor, bind_numpy
from canter.collect.weights import WeightUpdate
from canter.data.group import REWARD, TERMINATED, TRUNCATED
from canter.data.ragged import Array
from canter.data.trajectory import Trajectory
from canter.envs.buffers import StepBuffers
from canter.envs.env_batch import Actions
from canter.machine import one_blas_thread
from canter.nets.model import Model
from canter.steps import kernel, plain

_ACTING_MARK = (1, 1, 1)

Acting = Model | Callable[..., Any] | None
"""What acts for a group: policies of this model, this function, or random actions."""


class ActorSpec(NamedTuple):
    """How to make each group's actor, in a form that can be sent to a worker."""

    acting: Sequence[Acting]
    entropy: tuple[int, ...]
    """Seeds all their draws."""
    deterministic: bool = False
    binder: Binder = bind_numpy
    own_process: bool = False
    """Whether they act in a worker process, whose global random generators are not the user's."""
    noise_beta: float = 0.0
    """How strongly the noise on continuous actions is correlated in time. See `ColoredNoise`."""

    def build(self, group: int, buffers: StepBuffers) -> Actor:
        # NumPy pads short seeds with zeros. Without the mark, an env with the same seed would draw the same numbers.
        acting, entropy = self.acting[group], (*self.entropy, group, *_ACTING_MARK)
        if isinstance(acting, Model):
            return PolicyActor(buffers, acting, entropy, self.deterministic, self.binder, self.noise_beta)
        if acting is None:
            return RandomActor(buffers, entropy)
        return CallableActor(buffers, acting, entropy if self.own_process else None)


class Envs(Protocol):
    """An `EnvBatch`, or a pool in `Lockstep`."""

    group_buffers: list[StepBuffers]

    @property
    def seconds(self) -> float: ...

    def step(self, actions: Actions) -> None: ...

    def env_seconds(self) -> tuple[float, float]: ...


class RolloutLoop:
    """Steps `envs`, with an actor for each group of agents.

    Attributes:
        buffers: Of the rollout that is open, in which `t` of at most `capacity` steps have been taken.
    """

    def __init__(self, envs: Envs, spec: ActorSpec) -> None:
        self._envs, self.actors = envs, [spec.build(*pair) for pair in enumerate(envs.group_buffers)]
        self.buffers: list[RolloutBuffer] = []
        has_networks = any(isinstance(acting, Model) for acting in spec.acting)
        self._threads = one_blas_thread if has_networks and not spec.own_process else contextlib.nullcontext
        self._numbered: list[tuple[int, RolloutBuffer]] = []
        self._actions: list[dict[str, Array]] = []
        self.t = self.capacity = 0
        self._seconds = 0.0
        self._reported = self._totals()

    def set_weights(self, updates: Sequence[WeightUpdate]) -> None:
        """Not in the middle of a rollout: any that is open ends here."""
        for actor, update in zip(self.actors, updates, strict=False):
            self._close()
            actor.set_weights(update)

    def run(self, steps: int, stop: Callable[[], object] = bool) -> list[Trajectory]:
        """A trajectory for each group, of that many steps or up to the first after which `stop()` is true."""
        with self._threads():
            self.begin(steps)
            self.advance(steps, stop)
            return self.finish()

    def begin(self, steps: int) -> None:
        """Opens a rollout of at most that many steps."""
        start = perf_counter()
        self._close()
        self.buffers, self.t, self.capacity = [RolloutBuffer(actor, steps) for actor in self.actors], 0, steps
        self._numbered, self._actions = list(enumerate(self.buffers)), [{}] * len(self.buffers)
        self._seconds += perf_counter() - start

    def advance(self, steps: int, stop: Callable[[], object] = bool) -> None:
        start = perf_counter()
        buffers, numbered, actions, step = self.buffers, self._numbered, self._actions, self._envs.step
        for t in range(self.t, self.t + steps):
            for group, buffer in numbered:
                actions[group] = buffer.act(t)
            step(actions)
            for buffer in buffers:
                buffer.record(t)
            if stop():
                break
        self.t = t + 1
        self._seconds += perf_counter() - start

    def parts_of_step(self) -> tuple[Callable[[int], Any], Callable[[Any], None], Callable[[int], None]]:
        """What acts, steps and records for an env with one group. Whoever calls those then calls `count_steps`."""
        [buffer] = self.buffers
        return buffer.act, self._envs.step, buffer.record

    def count_steps(self, t: int, seconds: float) -> None:
        self.t = t
        self._seconds += seconds

    def finish(self) -> list[Trajectory]:
        start = perf_counter()
        trajectories = [buffer.finish(self.t) for buffer in self.buffers]
        self._close()
        self._seconds += perf_counter() - start
        return trajectories

    def _close(self) -> None:
        for actor in self.actors if self.t < self.capacity else ():
            actor.give_back(self.capacity - self.t)
        self.buffers, self._numbered, self.t, self.capacity = [], [], 0, 0

    def take_timings(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""
        before, self._reported = self._reported, self._totals()
        return {phase: seconds - before[phase] for phase, seconds in self._reported.items()}

    def _totals(self) -> dict[str, float]:
        env_step, env_reset = self._envs.env_seconds()
        return {"env_step": env_step, "env_reset": env_reset, "acting": self._seconds - self._envs.seconds}


class Recording:
    """The arrays of one rollout of one group. It holds nothing else, since a batch of one step may keep it alive."""

    def __init__(
        self, buffers: StepBuffers, inputs: dict[str, Array], outputs: dict[str, Array], extras: Extras
    ) -> None:
        self.group, self.envs = buffers.group, buffers.envs
        self.inputs, self.outputs, self._extras = inputs, outputs, extras
        self.finals: dict[int, list[Array]] = {}

    def steps(self, start: int, stop: int) -> Trajectory:
        """Views of those steps, with the cells of sets not yet packed."""
        ends = [self.finals[t] for t in self.finals if start <= t < stop] or [[a[0, :0] for a in self.inputs.values()]]
        finals = dict(zip(self.inputs, map(np.concatenate, zip(*ends, strict=True)), strict=True))
        inputs = {name: array[start : stop + 1] for name, array in self.inputs.items()}
        outputs = {name: array[start:stop] for name, array in self.outputs.items()}
        return Trajectory(inputs, finals, outputs | self._extras(slice(start, stop)))

    def row(self, t: int) -> Trajectory:
        return Trajectory(*({name: array.copy() for name, array in part.items()} for part in self.steps(t, t + 1)))


class RolloutBuffer:
    """Copies one group's step buffers, step by step, into a recording."""

    def __init__(self, actor: Actor, steps: int) -> None:
        self._buffers = buffers = actor.buffers
        self.act, self._states = actor.act, list(actor.inputs.values())
        current, self._final = buffers.inputs | actor.inputs, list((buffers.finals | actor.inputs).values())
        inputs = {name: np.empty((steps + 1, *now.shape), now.dtype) for name, now in current.items()}
        outputs, extras = actor.begin(steps)
        outputs[REWARD] = reward = np.empty((steps, actor.columns))
        outputs[TERMINATED], outputs[TRUNCATED] = self._terminated, self._truncated = np.zeros((2, *reward.shape), bool)
        self.recording = Recording(buffers, inputs, outputs, extras)
        for name, now in current.items():
            inputs[name][0] = now
        pairs = [(reward, buffers.reward), *((inputs[name][1:], now) for name, now in current.items())]
        self._copy = (plain if any(now.dtype.hasobject for now in current.values()) else kernel).recorder(pairs)

    def record(self, t: int) -> None:
        buffers = self._buffers
        if ended := buffers.ended:
            self._terminated[t], self._truncated[t] = buffers.terminated, buffers.truncated
            in_order = (buffers.terminated | buffers.truncated).nonzero()[0]
            self.recording.finals[t] = [cells.take(in_order, 0) for cells in self._final]
        for state in self._states:
            if ended or len(buffers.just_reset):
                state[ended] = state[buffers.just_reset] = 0
        self._copy(t)

    def finish(self, steps: int) -> Trajectory:
        inputs, finals, outputs = self.recording.steps(0, steps)
        return Trajectory(self._buffers.pack(inputs), self._buffers.pack(finals), outputs)
