"""The rollout loop: act, step, record. It runs in a worker over its envs, or in the caller over the whole pool."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from canter.collect.actors import Actor, CallableActor, RandomActor
from canter.collect.policy_actor import Binder, PolicyActor, bind_numpy
from canter.collect.weights import WeightUpdate
from canter.data.group import REWARD, TERMINATED, TRUNCATED
from canter.data.ragged import Array
from canter.data.trajectory import Trajectory
from canter.envs.batch import Actions
from canter.envs.buffers import StepBuffers
from canter.nets.model import Model

Acting = Model | Callable[..., Any] | None
"""What acts for a group: policies of this model, this function, or random actions."""


class ActorSpec(NamedTuple):
    """How to make each group's actor, in a form that can be sent to a worker."""

    acting: Sequence[Acting]
    entropy: tuple[int, ...]
    """Seeds all their draws."""
    deterministic: bool = False
    binder: Binder = bind_numpy

    def build(self, group: int, buffers: StepBuffers) -> Actor:
        acting, entropy = self.acting[group], (*self.entropy, group)
        if isinstance(acting, Model):
            return PolicyActor(buffers, acting, entropy, self.deterministic, self.binder)
        return RandomActor(buffers, entropy) if acting is None else CallableActor(buffers, acting)


class Envs(Protocol):
    """An `EnvBatch`, or a pool in `Lockstep`."""

    group_buffers: list[StepBuffers]

    @property
    def seconds(self) -> float: ...

    def step(self, actions: Actions) -> None: ...

    def env_seconds(self) -> tuple[float, float]: ...


class RolloutLoop:
    """Steps `envs`, with an actor for each group of agents."""

    def __init__(self, envs: Envs, spec: ActorSpec) -> None:
        self._envs, self.actors = envs, [spec.build(*pair) for pair in enumerate(envs.group_buffers)]
        self._rollout_buffers = [RolloutBuffer(actor) for actor in self.actors]
        self._seconds = 0.0
        self._reported = self._totals()

    def set_weights(self, updates: Sequence[WeightUpdate]) -> None:
        for actor, update in zip(self.actors, updates, strict=False):
            if isinstance(actor, PolicyActor):
                actor.set_weights(update)

    def run(self, steps: int, stop: Callable[[], object] = bool) -> list[Trajectory]:
        """A trajectory for each group, of that many steps or up to the first after which `stop()` is true."""
        start = perf_counter()
        buffers, numbered, step = self._rollout_buffers, list(enumerate(self._rollout_buffers)), self._envs.step
        actions: list[dict[str, Array]] = [{}] * len(buffers)
        for buffer in buffers:
            buffer.begin(steps)
        for t in range(steps):
            for group, buffer in numbered:
                actions[group] = buffer.act(t)
            step(actions)
            for buffer in buffers:
                buffer.record(t)
            if stop():
                break
        trajectories = [buffer.finish(t + 1) for buffer in buffers]
        self._seconds += perf_counter() - start
        return trajectories

    def take_timings(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""
        before, self._reported = self._reported, self._totals()
        return {phase: seconds - before[phase] for phase, seconds in self._reported.items()}

    def _totals(self) -> dict[str, float]:
        env_step, env_reset = self._envs.env_seconds()
        return {"env_step": env_step, "env_reset": env_reset, "acting": self._seconds - self._envs.seconds}


class RolloutBuffer:
    """Copies one group's step buffers, step by step, into arrays `[T, N, ...]`."""

    def __init__(self, actor: Actor) -> None:
        self._actor, self._buffers = actor, (buffers := actor.buffers)
        self._current, self._final = buffers.inputs | actor.inputs, buffers.finals | actor.inputs
        self._no_finals = buffers.pack({name: cells[:0].copy() for name, cells in self._final.items()})
        self._sources = list(map(_flat, self._current.values()))
        self._reward_now = buffers.reward.data

    def begin(self, steps: int) -> None:
        self._inputs = {name: np.empty((steps + 1, *now.shape), now.dtype) for name, now in self._current.items()}
        self._copies = [(_flat(stored), now, len(now)) for stored, now in zip(self._inputs.values(), self._sources)]  # noqa: B905
        shape = (steps, self._actor.columns)
        self._reward, self._terminated, self._truncated = np.empty(shape), np.zeros(shape, bool), np.zeros(shape, bool)
        self._rewards = self._reward.ravel().data
        self._finals: list[list[Array]] = []
        self._actor.begin(steps)

    def act(self, t: int) -> dict[str, Array]:
        for stored, now, size in self._copies:
            stored[t * size : (t + 1) * size] = now
        return self._actor.act(t)

    def record(self, t: int) -> None:
        buffers, size = self._buffers, self._actor.columns
        self._rewards[t * size : (t + 1) * size] = self._reward_now
        if buffers.ended:
            buffers.ended.sort()
            self._terminated[t], self._truncated[t] = buffers.terminated, buffers.truncated
            self._finals.append([cells.take(buffers.ended, 0) for cells in self._final.values()])
            for state in self._actor.inputs.values():
                state[buffers.ended] = 0

    def finish(self, steps: int) -> Trajectory:
        for stored, now, size in self._copies:
            stored[steps * size : (steps + 1) * size] = now
        inputs, finals, outputs = self._inputs, self._no_finals, self._actor.finish()
        outputs[REWARD], outputs[TERMINATED], outputs[TRUNCATED] = self._reward, self._terminated, self._truncated
        if self._finals:
            joined = map(np.concatenate, zip(*self._finals, strict=True))
            finals = self._buffers.pack(dict(zip(self._final, joined, strict=True)))
        if steps < len(self._reward):
            inputs = {name: stored[: steps + 1] for name, stored in inputs.items()}
            outputs = {name: stored[:steps] for name, stored in outputs.items()}
        return Trajectory(self._buffers.pack(inputs), finals, outputs)


def _flat(array: Array) -> Any:
    """A flat view. A memoryview copies faster than NumPy, whose code an env's step pushes out of the caches."""
    return array.ravel().data if array.dtype.isnative and not array.dtype.hasobject else array.ravel()
