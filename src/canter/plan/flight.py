"""One worker's part of the pilot: random play on its first env. This runs in the worker."""

import hashlib
import itertools
import pickle
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import spaces

from canter.collect.batch_builder import BatchBuilder
from canter.collect.rollout_loop import Acting, ActorSpec, RolloutLoop
from canter.data.batch import Batch, Episode
from canter.data.group import RANDOM_POLICY, TURN, Group
from canter.data.layout import Leaf
from canter.data.ragged import Array
from canter.data.trajectory import join_steps
from canter.datasets.steps import Steps, from_batches
from canter.envs.base_action import base_action
from canter.machine import one_blas_thread
from canter.workers.worker import Worker

_FIRST_STEPS, _STEPS_AT_ONCE, _MOST_BYTES_KEPT, _MOST_STEPS_KEPT = 2, 128, 1 << 24, 4096
_DEEPEST_BRANCH, _LONG_STEPS = 4, 2000


class Orders(NamedTuple):
    """How long to play.

    Attributes:
        seeds: Of the pilot's own episodes, of its actions, and of the episode with which training then begins.
        least_steps: The steps to take before it stops, if there is time for them.
        episodes: The episodes after which it may stop.
        is_game: Whether to play games that repeat and branch from one another, to see what the players can see.
        follows_rule: Whether to take the base policy's actions, and not random ones.
        indexed: The name of a set that the action may index.
    """

    seeds: tuple[int, int, int]
    least_steps: int
    most_steps: int
    episodes: int
    seconds: float
    is_game: bool
    follows_rule: bool
    indexed: str | None


class Move(NamedTuple):
    """One move of a game by turns. `position` and `reply` are digests of what its player and then the other saw."""

    seed: int
    position: bytes
    action: bytes
    reply: bytes


class Flight(NamedTuple):
    """What one worker saw.

    Attributes:
        rewards: Of the steps that ended no episode.
        steps: The first steps, whole, if the env has one agent.
        moves: None if two agents ever moved at once.
        step_seconds: The time of one step of the env, without resets.
        time_limit: That of the env's `TimeLimit`, if it has one.
        fails_past_set: Whether the env raised an error for an action past the end of the indexed set.
    """

    episodes: list[Episode]
    rewards: Array
    steps: Steps | None
    moves: list[Move] | None
    steps_taken: int
    step_seconds: float
    reset_seconds: float
    time_limit: int | None
    fails_past_set: bool


def fly(worker: Worker, orders: Orders) -> Flight:
    """Plays, and then resets the env for training."""
    with one_blas_thread():  # As in training, so that a step costs what it will then.
        flight = _Flyer(worker, orders).fly()
    worker.env_batch.reset({0: (orders.seeds[2], None)})
    return flight


class _Flyer:
    def __init__(self, worker: Worker, orders: Orders) -> None:
        self._orders, self._start = orders, perf_counter()
        self._envs = worker.env_batch.first_alone(orders.seeds[0])
        self._reset_seconds, self._resets = perf_counter() - self._start, 1
        self._groups = [buffers.group for buffers in self._envs.group_buffers]
        self._width = len(self._envs.indices)
        self._episodes, self._rewards, self._kept = list[Episode](), list[Array](), list[Batch]()
        self._count, self._step_seconds = 0, list[float]()
        self._moves: list[Move] | None = []
        leaves = [leaf for leaf in self._groups[0].obs.leaves if leaf.name == orders.indexed]
        self._picker = Picker(self._groups[0], leaves[0], orders.seeds[1]) if leaves else None

    def fly(self) -> Flight:
        reset_before, resets_before = self._envs.env_seconds()[1], self._envs.timer.resets
        if self._orders.is_game:
            self._play_games()
        else:
            self._play_on()
        reset_seconds = self._reset_seconds + self._envs.env_seconds()[1] - reset_before
        return Flight(
            self._episodes,
            np.concatenate([np.zeros(0), *self._rewards]),
            from_batches(self._kept) if self._kept else None,
            self._moves,
            self._count,
            # The first steps may import, compile or fill a cache.
            float(np.median(self._step_seconds[1:] or self._step_seconds)),
            reset_seconds / (self._resets + self._envs.timer.resets - resets_before),
            getattr(getattr(self._envs.envs[0], "spec", None), "max_episode_steps", None),
            bool(self._picker and self._picker.stays_within),
        )

    def _is_late(self) -> bool:
        return perf_counter() - self._start > self._orders.seconds

    def _is_done(self) -> bool:
        orders, episodes = self._orders, self._episodes
        if not self._count:
            return False
        is_varied = len({one.length for one in episodes}) > 1 and not all(one.truncated for one in episodes)
        decided = [one for one in episodes if len(set(one.returns.values())) > 1]
        if orders.is_game:
            has_episodes = len(decided) >= orders.episodes or len(episodes) >= 16 * orders.episodes
        else:
            # Long episodes that are all terminated at the same step leave nothing more to find out.
            are_timed = len(episodes) > 1 and self._count >= _LONG_STEPS and not any(one.truncated for one in episodes)
            has_episodes = is_varied or are_timed or len(episodes) >= orders.episodes
        has_time = (perf_counter() - self._start) * orders.least_steps / self._count < orders.seconds
        has_steps = self._count >= orders.least_steps or not has_time
        return self._is_late() or self._count >= orders.most_steps or (has_episodes and has_steps)

    def _builder(self) -> BatchBuilder:
        return BatchBuilder(self._groups, [range(self._width)], [[RANDOM_POLICY] for _ in self._groups])

    def _loop(self, *entropy: int) -> RolloutLoop:
        acting: list[Acting] = [base_action if self._orders.follows_rule else self._picker] * len(self._groups)
        return RolloutLoop(self._envs, ActorSpec(acting, (self._orders.seeds[1], *entropy)))

    def _reset(self, seed: int) -> None:
        began = perf_counter()
        self._envs.reset({0: (seed, None)})
        self._reset_seconds, self._resets = self._reset_seconds + perf_counter() - began, self._resets + 1

    def _run(self, loop: RolloutLoop, steps: int, to_the_end: bool = False) -> list[Any]:
        """At most that many steps, which are counted and timed. With `to_the_end`, none after an episode's end."""
        before, timer = self._envs.env_seconds()[0], self._envs.timer
        resets = timer.resets
        trajectories = loop.run(steps, lambda: self._is_late() or (to_the_end and timer.resets > resets))
        self._count += (taken := trajectories[0].steps * self._width)
        self._step_seconds.append((self._envs.env_seconds()[0] - before) / taken)
        return trajectories

    def _note(self, batches: Sequence[Batch]) -> None:
        self._episodes += batches[0].episodes
        self._rewards += [batch.reward[batch.active & ~batch.trajectory.done] for batch in batches]

    def _play_on(self) -> None:
        loop, builder, steps, group = self._loop(), self._builder(), _FIRST_STEPS, self._groups[0]
        most_kept = 0 if group.multi_agent else min(_MOST_STEPS_KEPT, _MOST_BYTES_KEPT // group.row_bytes)
        while not self._is_done():
            try:
                trajectories = self._run(loop, min(steps, -((self._count - self._orders.most_steps) // self._width)))
            except Exception:
                if not (self._picker and self._picker.learn_from_error()):
                    raise
                self._reset(self._orders.seeds[0])
                loop, builder = self._loop(), self._builder()
                continue
            self._note(batches := builder.build(trajectories))
            self._kept += batches[:1] if self._count <= most_kept else []
            steps = min(2 * steps, _STEPS_AT_ONCE)

    def _play_games(self) -> None:
        """Games come in threes. The second repeats the first's moves from another seed, and the third branches."""
        for number in itertools.count():
            if self._is_done():
                return
            first, kind = number - number % 3, number % 3
            self._reset(seed := self._orders.seeds[0] // 2 + first + (kind == 1))
            pieces = list(self._game(first, first // 3 % _DEEPEST_BRANCH if kind == 2 else None))
            batches = self._builder().build([join_steps(parts) for parts in zip(*pieces, strict=True)])
            self._note(batches)
            moves = _moves(batches[0], seed)
            self._moves = None if moves is None or self._moves is None else self._moves + moves

    def _game(self, number: int, branch_at: int | None) -> Iterator[list[Any]]:
        resets, loop = self._envs.timer.resets, self._loop(number)
        if branch_at:
            yield self._run(loop, branch_at, to_the_end=True)
        loop = loop if branch_at is None else self._loop(number, 1)
        is_first = not branch_at
        while self._envs.timer.resets == resets and (is_first or not self._is_done()):
            is_first = False
            yield self._run(loop, _STEPS_AT_ONCE, to_the_end=True)


class Picker:
    """Takes random actions, half of them within a set, until the env has failed on one past the set's end."""

    def __init__(self, group: Group, leaf: Leaf, seed: int, stays_within: bool = False) -> None:
        self._space = cast("spaces.Discrete[Any]", group.action.space)
        self._leaf, self._rng = leaf, np.random.default_rng(seed)
        self.stays_within, self._was_past_end = stays_within, False

    def __call__(self, obs: Any) -> Array:
        lengths = np.clip(self._leaf.pick(obs).lengths, 1, self._space.n)
        is_within = self.stays_within | (self._rng.random(len(lengths)) < 0.5)
        index = self._rng.integers(np.where(is_within, lengths, self._space.n))
        self._was_past_end = bool((index >= lengths).any())
        return index + self._space.start  # type: ignore[no-any-return]

    def learn_from_error(self) -> bool:
        """Returns whether an action past the end may have caused the env's error."""
        self.stays_within |= self._was_past_end
        was_past_end, self._was_past_end = self._was_past_end, False
        return was_past_end


def _moves(batch: Batch, seed: int) -> list[Move] | None:
    """The moves of one game that the other player answered. None unless the players take turns, in the same spaces."""
    trajectory, group = batch.trajectory, batch.group
    if TURN not in trajectory.outputs:
        return None
    step, column = batch.active.nonzero()
    order = np.argsort(turn := trajectory.outputs[TURN][step, column], kind="stable")
    if (np.diff(turn[order]) == 0).any():
        return None
    places = list(zip(step[order].tolist(), column[order].tolist(), strict=True))
    seen = [_digest([trajectory.inputs[leaf.name][at] for leaf in group.obs.leaves]) for at in places]
    return [
        Move(
            seed, seen[at], _digest([trajectory.outputs[one.name][place] for one in group.action.leaves]), seen[at + 1]
        )
        for at, (place, following) in enumerate(itertools.pairwise(places))
        if place[1] != following[1]
    ]


def _digest(fields: Sequence[Any]) -> bytes:
    parts = [one.tobytes() if hasattr(one, "tobytes") else pickle.dumps(one) for one in fields]
    return hashlib.blake2b(b"".join(parts), digest_size=8).digest()
