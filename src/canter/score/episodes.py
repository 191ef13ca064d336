"""Playing the episodes of an evaluation. This runs in a worker."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from canter.collect.batch_builder import BatchBuilder
from canter.collect.episodes import EpisodeTracker, Names
from canter.collect.rollout_loop import ActorSpec, RolloutLoop
from canter.collect.weights import WeightUpdate
from canter.data.batch import Episode
from canter.data.constraints import Constraint
from canter.data.group import INFO, Agent, Group
from canter.data.ragged import Array, arrays_of
from canter.data.trajectory import Trajectory
from canter.envs.env_batch import EnvBatch
from canter.envs.global_random import seeded_globals
from canter.errors import ContractError
from canter.nets.model import Model
from canter.score.movement import Movement, Movements
from canter.score.tally import Tally, with_totals
from canter.score.trace import Piece, Recorder
from canter.workers.worker import Worker

_STEPS_AT_ONCE = 256


class Rules(NamedTuple):
    """How to play. `watch` is given the first env before each step."""

    spec: ActorSpec
    names: Names
    max_steps: int
    traced: bool
    measures: Sequence[Constraint]
    watch: Callable[[Any], None] | None


class Played(NamedTuple):
    """One episode, with each agent's last info and, if it was traced, its steps.

    `start` has its first observations, and `movement` is that of its continuous actions.
    """

    seed: int
    start: list[Array]
    episode: Episode
    has_ended: bool
    infos: dict[Agent, Any]
    rows: list[Piece]
    movement: Movement


Cast = tuple[Rules, Sequence[WeightUpdate]]
"""The players of some episodes: how they play, and their weights."""
Wave = tuple[int, dict[int, int]]
"""The number of a cast, and a seed for some of a worker's envs. Each of those plays one episode."""


def play(worker: Worker, casts: Sequence[Cast], waves: Sequence[Wave]) -> list[list[Played]]:
    """The episodes of each wave."""
    played = []
    for cast, wave in waves:
        # An env may first draw on a global generator late in its episode. A caller gets its own states back afterwards.
        with seeded_globals(min(wave.values()), borrowed=False), worker.env_batch.last_episode():
            played.append(list(_play_wave(worker.env_batch, *casts[cast], wave)))
    return played


def _play_wave(envs: EnvBatch, rules: Rules, updates: Sequence[WeightUpdate], wave: dict[int, int]) -> Iterator[Played]:
    places, groups = range(len(envs.indices)), [buffers.group for buffers in envs.group_buffers]
    envs.reset({at: (wave.get(at), None) for at in places})
    starts = {at: _first_observations(envs, at) for at in wave}
    loop = RolloutLoop(envs, rules.spec._replace(entropy=tuple(wave.values())))
    loop.set_weights(updates)
    builder = BatchBuilder(groups, [places], rules.names) if rules.traced or rules.measures else None
    tracker = builder.episodes if builder else EpisodeTracker(groups, len(places), rules.names)
    waiting, steps = dict(wave), 0
    tallies = [Tally(rules.measures, len(places) * len(group.agents)) for group in groups]
    infos: list[dict[Agent, Any]] = [{} for _ in places]
    rows: list[list[Piece]] = [[] for _ in places]
    recorders = [Recorder(group, len(places), envs.config.info_keys) if rules.traced else None for group in groups]
    movements = Movements(groups[0], len(places))
    while waiting and steps < rules.max_steps:
        if rules.watch:
            rules.watch(envs.envs[0])
        # It stops at any reset, so these steps all belong to the episodes that were open before them.
        resets, most = envs.timer.resets, 1 if rules.watch else min(_STEPS_AT_ONCE, rules.max_steps - steps)
        trajectories = loop.run(most, stop=lambda resets=resets: envs.timer.resets > resets)  # type: ignore[misc]
        batches = builder.build(trajectories) if builder else []
        for batch, tally, recorder in zip(batches, tallies, recorders, strict=False):
            if rules.measures:
                tally.add(batch)
            for env, piece in recorder.pieces(batch, waiting) if recorder else ():
                rows[env].append(piece)
        for model, group, trajectory in zip(rules.spec.acting, groups, trajectories, strict=True):
            read = [leaf.name for leaf in model.obs.leaves] if isinstance(model, Model) else []
            if bad := trajectory.first_not_finite(read):
                raise ContractError(
                    f"An env gave a NaN or infinite {bad[2]} at step {steps + bad[0]:,} of an evaluation."
                )
            for env, agent, info in _final_infos(group, trajectory):
                infos[env] = infos[env] | {agent: with_totals(info, rules.measures)}
        movements.add(trajectories[0])
        steps += trajectories[0].steps
        for episode in batches[0].episodes if batches else tracker.add(trajectories, places):
            if (env := episode.env) in waiting:
                yield Played(waiting.pop(env), starts[env], episode, True, infos[env], rows[env], movements.of(env))
    for episode in tracker.cut(places):
        if (env := episode.env) in waiting:
            latest = {
                agent: (buffers.inputs[INFO][column] or {}) | tally.totals(column)
                for buffers, tally in zip(envs.group_buffers, tallies, strict=True)
                for column, agent in enumerate(buffers.group.agents, env * len(buffers.group.agents))
                if INFO in buffers.inputs
            }
            yield Played(waiting[env], starts[env], episode, False, latest | infos[env], rows[env], movements.of(env))


def _first_observations(envs: EnvBatch, at: int) -> list[Array]:
    """Those of the agents that act first in an env. The cells of the others are stale."""
    arrays = list[Array]()
    for buffers in envs.group_buffers:
        columns = buffers.group.columns(range(at, at + 1))
        for leaf in buffers.group.obs.leaves:
            arrays += arrays_of(leaf.pack(buffers.inputs[leaf.name][columns][buffers.ready()[columns]]))
    return arrays


def _final_infos(group: Group, trajectory: Trajectory) -> Iterator[tuple[int, Agent, Any]]:
    if INFO in trajectory.finals:
        for column, info in zip(trajectory.done.nonzero()[1].tolist(), trajectory.finals[INFO], strict=True):
            env, place = divmod(column, len(group.agents))
            yield env, group.agents[place], info
