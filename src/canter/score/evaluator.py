"""`Evaluator`: the one way that policies are played and scored."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from canter.collect.fixed_players import FixedPlayer
from canter.collect.reuse import Reusable
from canter.collect.rollout_loop import ActorSpec
from canter.collect.sampler import prepare_for
from canter.collect.weights import Lineup, PolicySet
from canter.data.batch import Episode
from canter.data.infos import as_number
from canter.data.ragged import are_close
from canter.envs.base_action import plain_column
from canter.envs.global_random import restoring_globals
from canter.errors import ContractError, UsageError, require_count, whole
from canter.score.episodes import Played, Rules, play
from canter.score.evaluation import Evaluation, counted_agents
from canter.score.infos import KeyWatch, mean_of_all
from canter.score.movement import Movement
from canter.score.players import Players, fitted, seated, stand_in
from canter.score.trace import trace_file, write_trace
from canter.score.verdicts import Difference
from canter.store.checkpoint import PathLike
from canter.store.run import Purpose, Run
from canter.workers.pool import WorkerPool

MAX_STEPS = 100_000


class _Cast(NamedTuple):
    """The players in one lineup, ready to be sent to the workers."""

    lineup: Lineup
    rules: Rules
    weights: PolicySet


class Evaluator:
    """Plays episodes on a run's held-out env, or else on copies of its training env.

    Episode `k` always starts from the same seed and is always played out, so short ones are not favoured.

    Args:
        make_room: Closes the training envs, for a simulator that turns out to open only once.
        configure: Is given the pool before each evaluation, to set attributes of its envs.

    Attributes:
        steps_played: In all its evaluations so far.
        episodes_played: The same for episodes.
    """

    def __init__(
        self,
        run: Run,
        workers: int,
        reusable: Reusable | None = None,
        make_room: Callable[[], None] | None = None,
        configure: Callable[[WorkerPool], None] | None = None,
    ) -> None:
        self.run, self._workers, self._reusable = run, workers, reusable or Reusable()
        self._make_room, self._configure = make_room, configure
        self._pool: WorkerPool | None = None
        self._takes_turns, self._different_envs = False, 1
        self.key_watch = KeyWatch(run.info_keys)
        self.steps_played = self.episodes_played = 0

    def score(
        self,
        players: Players,
        episodes: int,
        *,
        lineups: Sequence[Lineup] = ({},),
        deterministic: bool | None = None,
        max_steps: int = MAX_STEPS,
        trace: PathLike | None = None,
        watch: Callable[[Any], None] | None = None,
        purpose: Purpose = Purpose.EVALUATION,
        baseline: FixedPlayer | None = None,
        versus: str | None = None,
        extend: Callable[[Evaluation, float], int] | None = None,
        is_optional: bool = False,
    ) -> Evaluation:
        """Plays episodes, as `Trainer.evaluate` describes.

        Args:
            lineups: They take the episodes in turn.
            watch: Is given the first env before each step.
            purpose: Picks the seeds.
            baseline: Plays the same episodes, in the seats of the players that learn.
            versus: The name of a player in the lineups, to compare with in place of a baseline.
            extend: Is given the evaluation so far and the seconds of an episode, and returns the episodes wanted.
            is_optional: Whether to fail, and not close the training envs, if the env cannot be opened beside them.
        """
        require_count("episodes", count := whole(episodes))
        require_count("max_steps", max_steps := whole(max_steps))
        players = players if deterministic is None else players._replace(deterministic=deterministic)
        with self._open(is_optional) as pool:
            file = None if trace is None else trace_file(trace)
            cast = partial(self._cast, pool, max_steps=max_steps)
            casts = [cast(players, lineup, is_traced=file is not None, watch=watch) for lineup in lineups]
            casts += [cast(players.replaced_by(baseline), lineups[0])] if baseline else []
            names = {name for one in casts for name in one.lineup.values() if name}
            ours, theirs = list[Played](), list[Played]()
            while count > len(ours):
                # Each of a list of envs plays as many episodes as the others.
                seeds, began = self.run.seeds(purpose, count + -count % self._different_envs), perf_counter()
                new, new_of_baseline = self._play(pool, casts, len(lineups), seeds, len(ours), players.learners)
                ours, theirs = ours + new, theirs + new_of_baseline
                evaluation = self._evaluation(ours, names - set(players.learners))
                count = extend(evaluation, (perf_counter() - began) / len(new)) if extend else 0
            is_paired = not theirs or self._seeds_repeat(pool, casts[0], ours, theirs)
        if file:
            heading: Any = (
                str if self.run.base_policy is None else partial(plain_column, pool.layout.groups[0].obs.space)
            )
            write_trace(file, [one.rows for one in ours], heading)
        if baseline is None and versus is None:
            return evaluation
        other = self._evaluation(theirs, evaluation.opponents) if theirs else self._evaluation(ours, names - {versus})
        key = None if versus else self.run.best_by  # Where the two meet, it is their games that count.
        minimize = self.run.minimize and key is not None
        scores = evaluation.scores(key), other.scores(key)
        difference = Difference.between(*scores, key or "return", minimize=minimize, is_paired=is_paired)
        return dataclasses.replace(evaluation, baseline=other, versus_baseline=difference)

    def _cast(
        self,
        pool: WorkerPool,
        players: Players,
        lineup: Lineup,
        *,
        max_steps: int,
        is_traced: bool = False,
        watch: Callable[[Any], None] | None = None,
    ) -> _Cast:
        chosen = seated(pool.layout.groups, players, lineup)
        acting, weights = fitted(pool, players, chosen)
        prepare_for(pool, acting)
        spec = ActorSpec(acting, (), players.deterministic)
        return _Cast(
            chosen, Rules(spec, weights.names, max_steps, is_traced, self.run.required_measures, watch), weights
        )

    def _play(
        self,
        pool: WorkerPool,
        casts: Sequence[_Cast],
        lineups: int,
        seeds: Sequence[int],
        first: int,
        learners: Collection[str],
    ) -> tuple[list[Played], list[Played]]:
        """The episodes from number `first` on: the policy's, and those of the baseline if a further cast is its.

        The first `lineups` casts take the episodes in turn. The policy and the baseline play each wave in a random
        order, so that an env that ignores its seed, and drifts from episode to episode, favours neither.
        """
        rng, turns = np.random.default_rng(seeds[first]), list[tuple[int, list[int]]]()
        for lineup in range(lineups):
            numbers = [number for number in range(first, len(seeds)) if number % lineups == lineup]
            for at in range(0, len(numbers), pool.num_envs):
                sides = rng.permutation([lineup, *range(lineups, len(casts))]).tolist()
                turns += [(cast, numbers[at : at + pool.num_envs]) for cast in sides]
        played = _play_all(pool, casts, [(cast, [seeds[number] for number in wave]) for cast, wave in turns])
        self.steps_played += sum(one.episode.length for one in played)
        self.episodes_played += len(played)
        found: tuple[dict[int, Played], dict[int, Played]] = {}, {}
        for (cast, number), one in zip(
            ((cast, number) for cast, wave in turns for number in wave), played, strict=True
        ):
            one = one._replace(episode=one.episode._replace(env=number % pool.num_envs))
            found[cast >= lineups][number] = _with_seats(one, casts[cast].lineup, learners)
        self.key_watch.add((agent, info) for one in played for agent, info in one.infos.items() if info is not None)
        return [found[0][number] for number in sorted(found[0])], [found[1][number] for number in sorted(found[1])]

    def _seeds_repeat(self, pool: WorkerPool, cast: _Cast, ours: Sequence[Played], theirs: Sequence[Played]) -> bool:
        """Whether each pair of episodes started alike, and the policy's first wave goes the same way a second time."""
        if not all(are_close(one.start, other.start) for one, other in zip(ours, theirs, strict=True)):
            return False
        cast, before = cast._replace(rules=cast.rules._replace(traced=False, watch=None)), ours[: pool.num_envs]
        again = _play_all(pool, [cast], [(0, [one.seed for one in before])])
        return all(_went_alike(one.episode, other.episode) for one, other in zip(before, again, strict=True))

    def _evaluation(self, played: Sequence[Played], opponents: Collection[str]) -> Evaluation:
        run, is_unfinished = self.run, [not one.has_ended for one in played]
        infos = [
            [(agent, one.infos.get(agent) or {}) for agent in counted_agents(one.episode, opponents)] for one in played
        ]
        info = {key: [_over_agents(self.key_watch.values(key, pairs)) for pairs in infos] for key in run.measures}
        if run.best_by and all(as_number(value) in (0, 1) for value in info[run.best_by]):
            # An episode that never finished is no success.
            pairs = zip(info[run.best_by], is_unfinished, strict=True)
            info[run.best_by] = [float(run.minimize) if is_cut else value for value, is_cut in pairs]
        episodes, movement = [one.episode for one in played], Movement.total([one.movement for one in played])
        return Evaluation(episodes, sum(is_unfinished), info, opponents, is_unfinished=is_unfinished, movement=movement)

    def alone(self, baseline: FixedPlayer) -> Players:
        """Players for which no run is needed: the baseline in every seat."""
        with self._open() as pool:
            groups = pool.layout.groups
        lineup = {str(agent): "baseline" for group in groups for agent in group.agents}
        models = [stand_in(group) for group in groups]
        return Players(lambda name: baseline, lineup, ["baseline"], models, getattr(baseline, "deterministic", True))

    def require_fit(self, players: Players, lineup: Lineup) -> None:
        """Raises unless those players could play here."""
        with self._open() as pool:
            fitted(pool, players, seated(pool.layout.groups, players, lineup))

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            self._reusable.release(pool)

    @contextlib.contextmanager
    def _open(self, is_optional: bool = False) -> Iterator[WorkerPool]:
        # In this process, the training envs and the user's own code draw on the same global generators.
        with restoring_globals() if self._workers == 0 else contextlib.nullcontext():
            if self._pool is None or self._pool.closed:
                self._pool = self._new_pool(is_optional)
            try:
                if self._configure:
                    self._configure(self._pool)
                yield self._pool
            finally:
                if self._takes_turns:
                    self.close()

    def _new_pool(self, is_optional: bool = False) -> WorkerPool:
        """If the envs will not open beside the training envs or one another, they get one try by themselves."""
        run, made = self.run, self.run.eval_factories()
        if self._takes_turns and self._make_room:
            self._make_room()
        if all(factory is made[0] for factory in made):  # One to a worker, so no env waits for another's episode.
            made = made[:1] if self._takes_turns else made[:1] * max(self._workers, 1)
        else:
            self._different_envs = len(made)
        options: dict[str, Any] = {"workers": self._workers, "masks": run.masks, "info_keys": run.keys_to_keep}
        options |= {"bypass_checks": run.bypass_checks, "number_keys": run.keys_of_each_step}
        if self._workers:
            options |= {"timeout": run.timeout, "restarts": run.restarts}
        try:
            return self._reusable.pool(made, partial(run.seeds, Purpose.EVALUATION, steps=1), **options)
        except Exception as error:
            if self._takes_turns or is_optional or isinstance(error, UsageError | ContractError):
                raise
        self._takes_turns = True
        try:
            return self._new_pool()
        except Exception:
            self._takes_turns = False
            raise


def _play_all(pool: WorkerPool, casts: Sequence[_Cast], turns: Sequence[tuple[int, Sequence[int]]]) -> list[Played]:
    """Each turn gives a cast's number, and a seed for each of the first envs. Gives the episodes in that order."""
    waves = [(cast, pool.by_worker(dict(enumerate(seeds)))) for cast, seeds in turns]
    by_turn: list[dict[int, Played]] = [{} for _ in turns]
    numbers = list(range(len(turns)))
    # A worker that is lost is asked the same again, so where that can happen it is asked for one wave at a time.
    for part in [[number] for number in numbers] if pool.may_restart else [numbers]:
        own = {worker: [at for at in part if worker in waves[at][1]] for worker in range(len(pool.spans))}
        requests = {
            worker: (
                play,
                [(cast.rules, cast.weights.updates(-1, pool.spans[worker])) for cast in casts],
                [(waves[at][0], waves[at][1][worker]) for at in own[worker]],
            )
            for worker in own
            if own[worker]
        }
        for worker, reply in pool.ask(requests).items():
            for at, played in zip(own[worker], reply, strict=True):
                by_turn[at] |= {one.seed: one for one in played}
    return [found[seed] for (_, seeds), found in zip(turns, by_turn, strict=True) for seed in seeds]


def _went_alike(one: Episode, again: Episode) -> bool:
    returns = np.array([(one.returns.get(agent, math.nan), value) for agent, value in again.returns.items()]).T
    return one.length == again.length and are_close(list(returns[:1]), list(returns[1:]))


def _with_seats(played: Played, lineup: Lineup, learners: Collection[str]) -> Played:
    """A game may end before a learner has moved. It still counts, with a return of 0."""
    episode = played.episode
    if not any(name in learners for name in episode.policies.values()):
        absent = {agent: name for agent, name in lineup.items() if name is not None and name in learners}
        episode = episode._replace(
            returns=episode.returns | dict.fromkeys(absent, 0.0), policies=episode.policies | absent
        )
    return played._replace(episode=episode)


def _over_agents(values: Sequence[Any]) -> Any:
    """The mean over an episode's agents if it is a number, and otherwise the first agent's value as it is."""
    return values[0] if values and all(math.isnan(as_number(value)) for value in values) else mean_of_all(values)
