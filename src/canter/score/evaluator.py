"""`Evaluator`: the one way that policies are played and scored."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from gymnasium import spaces

from canter.collect.fixed_players import FixedPlayer, as_weights
from canter.collect.reuse import Reusable
from canter.collect.rollout_loop import ActorSpec
from canter.collect.sampler import prepare_for
from canter.collect.weights import Lineup, PolicySet
from canter.data.group import RANDOM_POLICY, Agent, Group
from canter.envs.global_random import restoring_globals
from canter.errors import ContractError, UsageError, require_count, whole
from canter.nets.model import Model
from canter.nets.network import Network
from canter.policy import Policy
from canter.score.episodes import Played, Rules, play
from canter.score.evaluation import Evaluation, counted_agents
from canter.score.infos import KeyWatch, as_number, finite_mean
from canter.score.trace import trace_file, write_trace
from canter.score.verdicts import Outcome
from canter.store.checkpoint import Checkpoint, PathLike
from canter.store.policies import read_model, read_player
from canter.store.run import Purpose, Run
from canter.workers.pool import WorkerPool

MAX_STEPS = 100_000
_BASELINE = "the baseline"


class Players(NamedTuple):
    """Those who can play in a run.

    Attributes:
        named: Gives a policy or a script by its name.
        default_lineup: The name of each agent's own policy, by the agent as text.
        learners: The names of those that learn.
        models: Of each group of agents.
        deterministic: Whether they take their likeliest actions, unless told otherwise.
    """

    named: Callable[[str], FixedPlayer]
    default_lineup: Mapping[str, str]
    learners: Collection[str]
    models: Sequence[Model]
    deterministic: bool

    @classmethod
    def stored(cls, checkpoint: Checkpoint, lineup: Lineup) -> "Players":
        """The default ones and those of `lineup`, read now. On Windows, a file that stays open cannot be replaced."""
        with checkpoint.reading():
            groups = checkpoint.header["groups"]
            default_lineup = {
                agent: name for one in groups for agent, name in zip(one["agents"], one["table"], strict=True)
            }
            models = [read_model(checkpoint, number, None) for number in range(len(groups))]
            names = {name for name in {**default_lineup, **lineup}.values() if name not in (None, RANDOM_POLICY)}
            policies = {name: read_player(checkpoint, name, models.__getitem__) for name in names}
            learners = [entry["name"] for entry in checkpoint.header["policies"] if entry["frozen_at"] is None]
        return cls(policies.__getitem__, default_lineup, learners, models, checkpoint.header["deterministic"])

    def replaced_by(self, baseline: FixedPlayer) -> "Players":
        """The same, with the baseline in the seats of those that learn."""
        seats = self.learners or set(self.default_lineup.values())
        return self._replace(
            named=lambda name: baseline if name in seats else self.named(name),
            deterministic=baseline.deterministic if isinstance(baseline, Policy) else True,
        )


class Evaluator:
    """Plays episodes on a run's held-out env, or else on copies of its training env.

    Episode `k` always starts from the same seed and is always played out, so short ones are not favoured.

    Args:
        make_room: Closes the training envs, for a simulator that turns out to open only once.
    """

    def __init__(
        self, run: Run, workers: int, reusable: Reusable | None = None, make_room: Callable[[], None] = lambda: None
    ) -> None:
        self.run, self._workers, self._reusable, self._make_room = run, workers, reusable or Reusable(), make_room
        self._pool: WorkerPool | None = None
        self._takes_turns, self._different_envs = False, 1
        self.key_watch = KeyWatch(run.info_keys)

    def score(
        self,
        players: Players,
        episodes: int,
        *,
        deterministic: bool | None = None,
        max_steps: int = MAX_STEPS,
        lineup: Lineup | None = None,
        trace: PathLike | None = None,
        watch: Callable[[Any], None] | None = None,
        purpose: Purpose = Purpose.EVALUATION,
        baseline: FixedPlayer | None = None,
        rival: Lineup | None = None,
    ) -> Evaluation:
        """As `Trainer.evaluate`. `watch` is given the first env before each step, and `purpose` picks the episodes.

        A `rival` has a player for each of two agents, and takes their seats in turn. In a league with no lineup, that
        is by default the baseline, or else random play.
        """
        lineup = self.run.eval_lineup if lineup is None else lineup
        if self.run.self_play and not (lineup or rival):
            rival, named = dict.fromkeys(players.default_lineup, _BASELINE if baseline else None), players.named
            players = players._replace(named=lambda name: baseline if baseline and name == _BASELINE else named(name))
        lineups = [{agent: name} for agent, name in reversed(list(rival.items()))] if rival else [lineup]
        require_count("episodes", episodes := whole(episodes))
        require_count("max_steps", max_steps := whole(max_steps))
        play = partial(self._play, episodes=episodes, lineups=lineups, max_steps=max_steps, purpose=purpose)
        played, seated = play(
            players if deterministic is None else players._replace(deterministic=deterministic),
            trace=trace,
            watch=watch,
        )
        opponents = seated - set(players.learners)
        if baseline is None:
            return self._evaluation(played, opponents)
        theirs = (
            self._evaluation(played, seated - {_BASELINE})
            if rival
            else self._evaluation(play(players.replaced_by(baseline))[0], opponents)
        )
        return dataclasses.replace(self._evaluation(played, opponents), baseline=theirs)

    def _play(
        self,
        players: Players,
        *,
        episodes: int,
        lineups: Sequence[Lineup],
        max_steps: int,
        purpose: Purpose,
        trace: PathLike | None = None,
        watch: Callable[[Any], None] | None = None,
    ) -> tuple[list[Played], set[str]]:
        """The lineups take the episodes in turn. Gives those, and the names of all who played."""
        by_seed, seated = dict[int, Played](), set[str]()
        with self._open() as pool:
            groups = pool.layout.groups
            file = None if trace is None else trace_file(trace, groups)
            # Each of a list of envs plays as many episodes as the others.
            seeds = self.run.seeds(purpose, episodes + -episodes % self._different_envs)
            for at, lineup in enumerate(lineups[: len(seeds)]):
                chosen = _lineup(groups, players, lineup)
                acting, weights = _fitted(pool, players, chosen)
                spec = ActorSpec(acting, (), players.deterministic)
                rules = Rules(spec, weights.names, max_steps, file is not None, self.run.limits, watch)
                prepare_for(pool, acting)
                by_seed |= {one.seed: one for one in _play_all(pool, rules, weights, seeds[at :: len(lineups)])}
                seated.update(filter(None, chosen.values()))
        played = [
            by_seed[seed]._replace(episode=by_seed[seed].episode._replace(env=k % pool.num_envs))
            for k, seed in enumerate(seeds)
        ]
        if file:
            write_trace(file, [one.rows for one in played])
        self.key_watch.add(info for one in played for info in one.infos.values() if info is not None)
        return played, seated

    def _evaluation(self, played: Sequence[Played], opponents: Collection[str]) -> Evaluation:
        infos = [[one.infos.get(agent) or {} for agent in counted_agents(one.episode, opponents)] for one in played]
        info = {key: [_value(key, of_agents) for of_agents in infos] for key in self.run.measures}
        outcomes = {limit.text: Outcome.of(limit, info[limit.measure]) for limit in self.run.limits}
        unfinished = sum(not one.has_ended for one in played)
        return Evaluation([one.episode for one in played], unfinished, info, opponents, outcomes)

    def alone(self, baseline: FixedPlayer) -> Players:
        """Players for which no run is needed: the baseline in every seat."""
        with self._open() as pool:
            groups = pool.layout.groups
        lineup = {str(agent): "baseline" for group in groups for agent in group.agents}
        models = [_stand_in(group) for group in groups]
        return Players(lambda name: baseline, lineup, ["baseline"], models, True).replaced_by(baseline)

    def require_fit(self, players: Players, lineup: Lineup) -> None:
        """Raises unless those players could play here."""
        with self._open() as pool:
            _fitted(pool, players, _lineup(pool.layout.groups, players, lineup))

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            self._reusable.release(pool)

    @contextlib.contextmanager
    def _open(self) -> Iterator[WorkerPool]:
        # In this process, the training envs and the user's own code draw on the same global generators.
        with restoring_globals() if self._workers == 0 else contextlib.nullcontext():
            if self._pool is None or self._pool.closed:
                self._pool = self._new_pool()
            try:
                yield self._pool
            finally:
                if self._takes_turns:
                    self.close()

    def _new_pool(self) -> WorkerPool:
        """If the envs will not open beside the training envs or one another, they get one try by themselves."""
        run, made = self.run, self.run.eval_factories()
        if self._takes_turns:
            self._make_room()
        if all(factory is made[0] for factory in made):  # One to a worker, so no env waits for another's episode.
            made = made[:1] if self._takes_turns else made[:1] * max(self._workers, 1)
        else:
            self._different_envs = len(made)
        options: dict[str, Any] = {"workers": self._workers, "masks": run.masks, "info_keys": run.keys_to_keep}
        if self._workers:
            options |= {"timeout": run.timeout, "restarts": run.restarts}
        try:
            return self._reusable.pool(made, partial(run.seeds, Purpose.EVALUATION, steps=1), **options)
        except Exception as error:
            if self._takes_turns or isinstance(error, UsageError | ContractError):
                raise
        self._takes_turns = True
        try:
            return self._new_pool()
        except Exception:
            self._takes_turns = False
            raise


def _stand_in(group: Group) -> Model:
    """Players act beside a model's policies, so there must be one. It never runs, and reads as little as it can."""
    keys = [
        leaf.path[0] for leaf in group.obs.dense if isinstance(group.obs.space, spaces.Dict) and len(leaf.path) == 1
    ]
    return Model(group.obs.space, group.action.space, Network(hidden=()), obs_keys=keys[:1] or None)


def _lineup(groups: Sequence[Group], players: Players, chosen: Lineup) -> dict[Agent, str | None]:
    """The name of each agent's player, or None for random play."""
    agents = {str(agent): agent for group in groups for agent in group.agents}
    if odd := agents.keys() ^ players.default_lineup.keys():
        raise UsageError(f"The policies and the env to evaluate on differ in their agents: {sorted(odd)}.")
    names = {**players.default_lineup, **{str(agent): name for agent, name in chosen.items()}}
    for agent in names.keys() - agents.keys():
        raise UsageError(f"The env has no agent {agent!r}. Its agents are {list(agents)[:8]}.")
    return {agents[agent]: None if name == RANDOM_POLICY else name for agent, name in names.items()}


def _fitted(pool: WorkerPool, players: Players, lineup: Lineup) -> tuple[list[Model | None], PolicySet]:
    """What acts for each group of the pool's agents, and the lineup's weights. Raises unless they fit the envs."""
    acting: list[Model | None] = []
    weights: list[dict[str, Any]] = []
    for at, group in enumerate(pool.layout.groups):
        names = dict.fromkeys(name for agent in group.agents if (name := lineup[agent]) is not None)
        named = {name: players.named(name) for name in names}
        models = [one.model for one in named.values() if isinstance(one, Policy) and one.model in players.models]
        model = models[0] if models else players.models[min(at, len(players.models) - 1)]
        weights.append({})
        for name, player in named.items():
            if isinstance(player, Policy):
                player.require_fit(group, f"Policy {name!r}", "the env to evaluate on")
            if isinstance(player, Policy) and player.model is model:
                weights[at][name] = model.packing.pack(player.params)
            else:
                weights[at][name] = as_weights(name, player)
        acting.append(model.for_actions(group.action.space) if named else None)
    chosen = PolicySet(pool.layout.groups)
    chosen.set_weights(weights)
    chosen.set_lineups([lineup] * pool.num_envs)
    return acting, chosen


def _play_all(pool: WorkerPool, rules: Rules, weights: PolicySet, seeds: Sequence[int]) -> list[Played]:
    """An episode for each seed, in their order. In each wave, every env plays one."""
    size, played = pool.num_envs, dict[int, Played]()
    waves = [pool.by_worker(dict(enumerate(seeds[first : first + size]))) for first in range(0, len(seeds), size)]
    # A worker that is lost is asked the same again, so where that can happen it is asked for one wave at a time.
    for part in [[wave] for wave in waves] if pool.may_restart else [waves]:
        requests = {
            worker: (play, rules, weights.updates(-1, pool.spans[worker]), [w[worker] for w in part if worker in w])
            for worker in part[0]
        }
        played |= {play.seed: play for reply in pool.ask(requests).values() for play in reply}
    return [played[seed] for seed in seeds]


def _value(key: str, infos: Sequence[Mapping[str, Any]]) -> Any:
    """The mean over an episode's agents if it is a number, and otherwise the first agent's value as it is."""
    values = [info[key] for info in infos if key in info]
    return values[0] if values and all(math.isnan(as_number(value)) for value in values) else finite_mean(values)
