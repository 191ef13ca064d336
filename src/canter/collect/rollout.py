"""The rollout loop. It runs in a worker over its block, or in the caller over the whole pool."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from canter.collect.actor import Actor
from canter.data.group import REWARD, TERMINATED, TRUNCATED
from canter.data.ragged import Array
from canter.data.trace import Trace
from canter.envs.block import Actions


class Steppable(Protocol):
    """A `Block`, or a pool in `Lockstep`."""

    @property
    def seconds(self) -> float: ...

    def step(self, actions: Actions) -> bool: ...

    def env_seconds(self) -> tuple[float, float]: ...


class Rollout:
    """Steps `block` with an actor for each of its frames."""

    def __init__(self, block: Steppable, actors: Sequence[Actor]) -> None:
        self.actors, self._block = actors, block
        self._tapes = [Tape(actor) for actor in actors]
        self._seconds = 0.0
        self._reported = self._totals()

    def run(self, steps: int, stop: Callable[[], object] = bool) -> list[Trace]:
        """A trace for each group. After any step that the block flags, `stop()` may end the rollout early."""
        start = perf_counter()
        tapes, numbered, step = self._tapes, list(enumerate(self._tapes)), self._block.step
        actions: list[dict[str, Array]] = [{}] * len(tapes)
        for tape in tapes:
            tape.begin(steps)
        for t in range(steps):
            for group, tape in numbered:
                actions[group] = tape.act(t)
            flagged = step(actions)
            for tape in tapes:
                tape.record(t)
            if flagged and stop():
                break
        traces = [tape.finish(t + 1) for tape in tapes]
        self._seconds += perf_counter() - start
        return traces

    def take_timings(self) -> dict[str, float]:
        """The seconds in each phase since the last call."""
        before, self._reported = self._reported, self._totals()
        return {phase: seconds - before[phase] for phase, seconds in self._reported.items()}

    def _totals(self) -> dict[str, float]:
        env_step, env_reset = self._block.env_seconds()
        return {"env_step": env_step, "env_reset": env_reset, "acting": self._seconds - self._block.seconds}


class Tape:
    """Copies a frame, step by step, into arrays `[T, N, ...]`."""

    def __init__(self, actor: Actor) -> None:
        self._actor, self._frame = actor, (frame := actor.frame)
        self._current, self._final = frame.inputs | actor.inputs, frame.finals | actor.inputs
        self._no_finals = frame.pack({name: cells[:0].copy() for name, cells in self._final.items()})
        self._sources = list(map(_flat, self._current.values()))
        self._reward_now = frame.reward.data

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
        frame, size = self._frame, self._actor.columns
        self._rewards[t * size : (t + 1) * size] = self._reward_now
        if frame.ended:
            frame.ended.sort()
            self._terminated[t], self._truncated[t] = frame.terminated, frame.truncated
            self._finals.append([cells.take(frame.ended, 0) for cells in self._final.values()])
            for state in self._actor.inputs.values():
                state[frame.ended] = 0

    def finish(self, steps: int) -> Trace:
        for stored, now, size in self._copies:
            stored[steps * size : (steps + 1) * size] = now
        inputs, finals, outputs = self._inputs, self._no_finals, self._actor.finish()
        outputs[REWARD], outputs[TERMINATED], outputs[TRUNCATED] = self._reward, self._terminated, self._truncated
        if self._finals:
            joined = map(np.concatenate, zip(*self._finals, strict=True))
            finals = self._frame.pack(dict(zip(self._final, joined, strict=True)))
        if steps < len(self._reward):
            inputs = {name: stored[: steps + 1] for name, stored in inputs.items()}
            outputs = {name: stored[:steps] for name, stored in outputs.items()}
        return Trace(self._frame.pack(inputs), finals, outputs)


def _flat(array: Array) -> Any:
    """A flat view. Between two steps of an env NumPy's code has left the caches, and a memoryview's is far shorter."""
    return array.ravel().data if array.dtype.isnative and not array.dtype.hasobject else array.ravel()
