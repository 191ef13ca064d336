"""Measuring policies on envs that training never touches. This does not import JAX."""

import contextlib
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from canter.collect.outsiders import Outsider, as_weights
from canter.collect.rollout_loop import ActorSpec
from canter.collect.sampler import open_pool
from canter.collect.weights import Lineup, PolicySet
from canter.data.batch import Episode
from canter.data.group import RANDOM_POLICY, Agent
from canter.envs.build import Factory
from canter.envs.global_random import restoring_globals
from canter.errors import UsageError, require_count, whole
from canter.nets.model import Model
from canter.nets.policy import Policy
from canter.store.checkpoint import PathLike
from canter.train.episodes import Played, Rules, play
from canter.train.infos import KeyWatch, as_number, finite_mean
from canter.train.settings import Purpose, Settings, derive_seeds
from canter.train.trace import trace_file, write_trace
from canter.workers.pool import WorkerPool

MAX_STEPS = 100_000
_ROUNDING = 1e-6


def _counted(episode: Episode, opponents: Collection[str]) -> list[Agent]:
    """The agents that took part. Those who played at random or as `opponents` count only if all did."""
    chosen = [agent for agent, name in episode.policies.items() if name != RANDOM_POLICY and name not in opponents]
    return chosen or list(episode.returns)


def mean_return(episode: Episode, opponents: Collection[str] = ()) -> float:
    returns = [episode.returns[agent] for agent in _counted(episode, opponents)]
    total = sum(returns)  # In a zero-sum game this must be exactly 0, or rounding would decide which policy is best.
    return 0.0 if abs(total) < _ROUNDING * sum(map(abs, returns)) else total / max(len(returns), 1)


def returns_by_policy(episodes: Iterable[Episode]) -> dict[str, list[float]]:
    returns: dict[str, list[float]] = {}
    for episode in episodes:
        for agent, value in episode.returns.items():
            returns.setdefault(episode.policies[agent], []).append(value)
    return returns


@dataclass(frozen=True)
class Evaluation:
    """The outcome of playing whole episodes.

    Attributes:
        episodes: In the order of their seeds.
        unfinished: How many of them were stopped at `max_steps`. They count with what they had earned by then.
        info: For each of `info_keys`, its value at the end of each episode, or NaN. With several agents, their mean.
        opponents: The policies that `returns` and `info` leave out, as they do random play.
    """

    episodes: list[Episode]
    unfinished: int
    info: dict[str, list[Any]] = field(default_factory=dict)
    opponents: Collection[str] = ()

    @property
    def returns(self) -> list[float]:
        """Of each episode. With several agents, the mean of those who did not play at random."""
        return [mean_return(episode, self.opponents) for episode in self.episodes]

    @property
    def mean(self) -> float:
        """Of `returns`."""
        return statistics.fmean(self.returns)

    def score(self, key: str | None = None) -> float:
        """The mean of one of `info_keys`, over the episodes that have a number for it, or else of the returns."""
        return self.mean if key is None else finite_mean(self.info[key])

    @property
    def by_policy(self) -> dict[str, float]:
        """The mean return of each policy's agents. Those who played at random come under `"random"`."""
        return {name: statistics.fmean(returns) for name, returns in returns_by_policy(self.episodes).items()}

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.episodes)}, unfinished={self.unfinished})"


class Evaluator:
    """Plays episodes on envs of its own.

    Episode `k` always starts from the same seed and is always played out, so short ones are not favoured.
    """

    def __init__(
        self,
        factories: Sequence[Factory],
        settings: Settings,
        workers: int,
        opener: Callable[..., WorkerPool] = open_pool,
    ) -> None:
        are_copies = all(factory is factories[0] for factory in factories)
        if are_copies:
            factories = [factories[0]] * max(workers, 1)  # One to a worker, so no env waits for another's episode.
        self._seed, self._least_episodes = settings.seed, 1 if are_copies else len(factories)
        # In this process, the training envs and the user's own code draw on the same global generators.
        self._apart = restoring_globals if workers == 0 else contextlib.nullcontext
        seeds = partial(derive_seeds, self._seed, Purpose.EVALUATION, steps=1)
        supervision: dict[str, Any] = {"timeout": settings.timeout, "restarts": settings.restarts}
        with self._apart():
            self.pool = opener(
                factories, seeds, workers=workers, masks=settings.masks, info_keys=settings.info_keys, **supervision
            )
        self._info_keys, self.key_watch = settings.info_keys, KeyWatch(settings.info_keys)

    @property
    def agents(self) -> list[Agent]:
        return [agent for group in self.pool.layout.groups for agent in group.agents]

    def run(
        self,
        models: Sequence[Model],
        policies: Mapping[str, Outsider],
        lineup: Lineup,
        episodes: int,
        deterministic: bool,
        max_steps: int,
        watch: Callable[[Any], None] | None = None,
        trace: PathLike | None = None,
        opponents: Collection[str] = (),
    ) -> Evaluation:
        """Of a list of different envs, each plays at least one episode. `watch` is given the first env at each step."""
        require_count("episodes", episodes := whole(episodes))
        require_count("max_steps", max_steps := whole(max_steps))
        pool, (acting, chosen) = self.pool, self.fit(models, policies, lineup)
        file = None if trace is None else trace_file(trace, pool.layout.groups)
        rules = Rules(ActorSpec(acting, (), deterministic), chosen.names, max_steps, file is not None, watch)
        played: dict[int, Played] = {}
        seeds = derive_seeds(self._seed, Purpose.EVALUATION, max(episodes, self._least_episodes))
        waves = [
            pool.by_worker(dict(enumerate(seeds[k : k + pool.num_envs]))) for k in range(0, len(seeds), pool.num_envs)
        ]
        # A worker that is lost is asked the same again, so where that can happen it is asked for one wave at a time.
        for part in [[wave] for wave in waves] if pool.may_restart else [waves]:
            requests = {}
            for worker in part[0]:
                own, updates = [wave[worker] for wave in part if worker in wave], chosen.updates(-1, pool.spans[worker])
                requests[worker] = (play, rules, updates, own)
            with self._apart():
                played |= {own.seed: own for reply in pool.ask(requests).values() for own in reply}
        in_order = [played[seed] for seed in seeds]
        if file:
            write_trace(file, [own.rows for own in in_order])
        infos = [[own.infos.get(agent) or {} for agent in _counted(own.episode, opponents)] for own in in_order]
        self.key_watch.add(info for own in in_order for info in own.infos.values() if info is not None)
        return Evaluation(
            [own.episode._replace(env=k % pool.num_envs) for k, own in enumerate(in_order)],
            sum(not own.has_ended for own in in_order),
            {key: [_value(key, own) for own in infos] for key in self._info_keys},
            opponents,
        )

    def fit(
        self, models: Sequence[Model], policies: Mapping[str, Outsider], lineup: Lineup
    ) -> tuple[list[Model | None], PolicySet]:
        """Each group's model, of the run's `models`, and the lineup's weights. Raises unless they fit the envs."""
        if odd := set(lineup) ^ set(self.agents):
            raise UsageError(
                f"The policies and the env to evaluate on differ in their agents: {sorted(map(str, odd))}."
            )
        groups = self.pool.layout.groups
        acting: list[Model | None] = [None] * len(groups)
        weights: list[dict[str, Any]] = [{} for _ in groups]
        for at, group in enumerate(groups):
            for name in dict.fromkeys(name for agent in group.agents if (name := lineup[agent]) is not None):
                policy = policies[name]
                is_own = isinstance(policy, Policy) and any(policy.model is model for model in models)
                if acting[at] is None:
                    own = policy.model if isinstance(policy, Policy) and is_own else models[min(at, len(models) - 1)]
                    acting[at] = model = own.for_actions(group.action.space)
                    model.require_fit(group, f"Policy {name!r}", "the env to evaluate on")
                if isinstance(policy, Policy) and is_own:
                    weights[at][name] = policy.model.packing.pack(policy.params)
                else:
                    weights[at][name] = as_weights(name, policy)
        chosen = PolicySet(groups)
        chosen.set_weights(weights)
        chosen.set_lineups([lineup] * self.pool.num_envs)
        return acting, chosen


def _value(key: str, infos: Sequence[Mapping[str, Any]]) -> Any:
    """The mean over an episode's agents if it is a number, and otherwise the first agent's value as it is."""
    values = [info[key] for info in infos if key in info]
    return values[0] if values and all(math.isnan(as_number(value)) for value in values) else finite_mean(values)
