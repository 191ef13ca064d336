"""Measuring policies on envs that training never touches. This does not import JAX."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from canter.collect.casting import Casting
from canter.collect.matches import play
from canter.collect.roster import RANDOM_POLICY, Roster
from canter.collect.setup import open_pool
from canter.data.batch import Episode
from canter.data.group import Agent
from canter.envs.build import Factory
from canter.errors import UsageError, require_count
from canter.nets.policy import Policy
from canter.train.settings import Purpose, Settings, derive_seeds

MAX_STEPS = 100_000


def mean_return(episode: Episode) -> float:
    """Over the agents that took part."""
    return sum(episode.returns.values()) / max(len(episode.returns), 1)


def returns_by_policy(episodes: Iterable[Episode]) -> dict[str, list[float]]:
    returns: dict[str, list[float]] = {}
    for episode in episodes:
        for agent, value in episode.returns.items():
            returns.setdefault(episode.policies[agent], []).append(value)
    return returns


@dataclass(frozen=True)
class Evaluation:
    """Attributes:
    episodes: In the order of their seeds.
    unfinished: How many of them were stopped at `max_steps`. They count with what they had earned by then.
    """

    episodes: list[Episode]
    unfinished: int

    @property
    def returns(self) -> list[float]:
        """Of each episode. With several agents, their mean."""
        return list(map(mean_return, self.episodes))

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def by_policy(self) -> dict[str, float]:
        """The mean return of each policy's agents. Those who played at random come under `"random"`."""
        return {name: statistics.fmean(returns) for name, returns in returns_by_policy(self.episodes).items()}

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.episodes)}, unfinished={self.unfinished})"


class Evaluator:
    """Episode `k` always starts from the same seed and is always played out, so short ones are not favoured."""

    def __init__(self, factories: Sequence[Factory], settings: Settings, workers: int) -> None:
        if all(factory is factories[0] for factory in factories):
            factories = [factories[0]] * max(workers, 1)  # One to a worker, so no env waits for another's episode.
        self._seed = settings.seed
        seeds = derive_seeds(self._seed, Purpose.EVALUATION, len(factories), steps=1)
        self.pool = open_pool(
            factories,
            seeds,
            workers=workers,
            masks=settings.masks,
            timeout=settings.timeout,
            restarts=settings.restarts,
        )

    @property
    def agents(self) -> list[Agent]:
        return [agent for group in self.pool.floor.groups for agent in group.agents]

    def run(
        self,
        policies: Mapping[str, Policy],
        lineup: Mapping[Agent, str | None],
        episodes: int,
        deterministic: bool,
        max_steps: int,
        watch: Callable[[Any], None] | None = None,
    ) -> Evaluation:
        require_count("episodes", episodes)
        require_count("max_steps", max_steps)
        pool = self.pool
        rosters = self._rosters(policies, lineup)
        casting = Casting([roster.model if roster else None for roster in rosters], (), deterministic)
        names = [roster.names if roster else [RANDOM_POLICY] for roster in rosters]
        seeds = derive_seeds(self._seed, Purpose.EVALUATION, episodes)
        waves = [
            pool.by_worker(dict(enumerate(seeds[k : k + pool.num_envs]))) for k in range(0, episodes, pool.num_envs)
        ]
        requests = {}
        for worker in waves[0]:
            news = [
                r and r.news(-1, g.columns(pool.spans[worker])) for r, g in zip(rosters, pool.floor.groups, strict=True)
            ]
            own = [wave[worker] for wave in waves if worker in wave]
            requests[worker] = (play, casting, news, names, own, max_steps, watch)
        played = {seed: (episode, ended) for reply in pool.ask(requests).values() for seed, episode, ended in reply}
        in_order = [played[seed][0]._replace(env=k % pool.num_envs) for k, seed in enumerate(seeds)]
        return Evaluation(in_order, sum(not played[seed][1] for seed in seeds))

    def _rosters(self, policies: Mapping[str, Policy], lineup: Mapping[Agent, str | None]) -> list[Roster | None]:
        if odd := set(lineup) ^ set(self.agents):
            raise UsageError(f"The lineup and the env's agents differ in {sorted(map(str, odd))}.")
        rosters: list[Roster | None] = []
        for group in self.pool.floor.groups:
            seats, roster = [lineup[agent] for agent in group.agents], None
            for name in dict.fromkeys(name for name in seats if name is not None):
                policy = policies[name]
                if roster is None or policy.model is not roster.model:
                    policy.model.require_fit(group, f"Policy {name!r}")
                roster = roster or Roster(policy.model, self.pool.num_envs * len(seats))
                roster.put(name, policy.model.packing.pack(policy.params))
            if roster:
                roster.seat(seats * self.pool.num_envs)
            rosters.append(roster)
        return rosters
