"""Measuring policies on envs that training never touches. This does not import JAX."""

import contextlib
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from canter.collect.episodes import EpisodeTracker, Names
from canter.collect.rollout_loop import ActorSpec, RolloutLoop
from canter.collect.sampler import open_pool
from canter.collect.weights import Lineup, PolicySet, WeightUpdate
from canter.data.batch import Episode
from canter.data.group import RANDOM_POLICY, Agent
from canter.envs.build import Factory
from canter.envs.global_random import restoring_globals
from canter.errors import ContractError, UsageError, require_count, whole
from canter.nets.model import Model
from canter.nets.policy import Policy
from canter.train.settings import Purpose, Settings, derive_seeds
from canter.workers.worker import Worker

MAX_STEPS = 100_000
_STEPS_AT_ONCE = 256
_ROUNDING = 1e-6


def mean_return(episode: Episode) -> float:
    """Over the agents that took part. Those who played at random count only if all did."""
    chosen = [value for agent, value in episode.returns.items() if episode.policies[agent] != RANDOM_POLICY]
    returns = chosen or list(episode.returns.values())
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
    """

    episodes: list[Episode]
    unfinished: int

    @property
    def returns(self) -> list[float]:
        """Of each episode. With several agents, the mean of those who did not play at random."""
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
    """Plays episodes on envs of its own.

    Episode `k` always starts from the same seed and is always played out, so short ones are not favoured.
    """

    def __init__(self, factories: Sequence[Factory], settings: Settings, workers: int) -> None:
        are_copies = all(factory is factories[0] for factory in factories)
        if are_copies:
            factories = [factories[0]] * max(workers, 1)  # One to a worker, so no env waits for another's episode.
        self._seed, self._least_episodes = settings.seed, 1 if are_copies else len(factories)
        # In this process, the training envs and the user's own code draw on the same global generators.
        self._apart = restoring_globals if workers == 0 else contextlib.nullcontext
        seeds = partial(derive_seeds, self._seed, Purpose.EVALUATION, steps=1)
        supervision: dict[str, Any] = {"timeout": settings.timeout, "restarts": settings.restarts}
        with self._apart():
            self.pool = open_pool(factories, seeds, workers=workers, masks=settings.masks, **supervision)

    @property
    def agents(self) -> list[Agent]:
        return [agent for group in self.pool.layout.groups for agent in group.agents]

    def run(
        self,
        policies: Mapping[str, Policy],
        lineup: Lineup,
        episodes: int,
        deterministic: bool,
        max_steps: int,
        watch: Callable[[Any], None] | None = None,
    ) -> Evaluation:
        """Of a list of different envs, each plays at least one episode. `watch` is given the first env at each step."""
        require_count("episodes", episodes := whole(episodes))
        require_count("max_steps", max_steps := whole(max_steps))
        pool, (models, chosen) = self.pool, self.fit(policies, lineup)
        spec = ActorSpec(models, (), deterministic)
        played: dict[int, Any] = {}
        seeds = derive_seeds(self._seed, Purpose.EVALUATION, max(episodes, self._least_episodes))
        waves = [
            pool.by_worker(dict(enumerate(seeds[k : k + pool.num_envs]))) for k in range(0, len(seeds), pool.num_envs)
        ]
        # A worker that is lost is asked the same again, so where that can happen it is asked for one wave at a time.
        for part in [[wave] for wave in waves] if pool.may_restart else [waves]:
            requests = {}
            for worker in part[0]:
                own, updates = [wave[worker] for wave in part if worker in wave], chosen.updates(-1, pool.spans[worker])
                requests[worker] = (_play, spec, updates, chosen.names, own, max_steps, watch)
            with self._apart():
                played |= {seed: rest for reply in pool.ask(requests).values() for seed, *rest in reply}
        in_order = [played[seed][0]._replace(env=k % pool.num_envs) for k, seed in enumerate(seeds)]
        return Evaluation(in_order, sum(not played[seed][1] for seed in seeds))

    def fit(self, policies: Mapping[str, Policy], lineup: Lineup) -> tuple[list[Model | None], PolicySet]:
        """Each group's model, and the lineup's weights. Raises if they are not for these envs."""
        if odd := set(lineup) ^ set(self.agents):
            raise UsageError(
                f"The policies and the env to evaluate on differ in their agents: {sorted(map(str, odd))}."
            )
        groups = self.pool.layout.groups
        models: list[Model | None] = [None] * len(groups)
        weights: list[dict[str, Any]] = [{} for _ in groups]
        for at, group in enumerate(groups):
            for name in dict.fromkeys(name for agent in group.agents if (name := lineup[agent]) is not None):
                policy = policies[name]
                if models[at] is None:
                    models[at] = model = policy.model.for_actions(group.action.space)
                    model.require_fit(group, f"Policy {name!r}", "the env to evaluate on")
                weights[at][name] = policy.model.packing.pack(policy.params)
        chosen = PolicySet(groups)
        chosen.set_weights(weights)
        chosen.set_lineups([lineup] * self.pool.num_envs)
        return models, chosen


def _play(
    worker: Worker,
    spec: ActorSpec,
    updates: Sequence[WeightUpdate],
    names: Names,
    waves: Sequence[dict[int, int]],
    max_steps: int,
    watch: Callable[[Any], None] | None,
) -> list[tuple[int, Episode, bool]]:
    """Runs in a worker. A wave gives a seed for some of its envs, and each of those plays one episode.

    Returns each episode's seed, itself, and whether it ended.
    """
    envs, played = worker.env_batch, []
    places, groups = range(len(envs.indices)), [buffers.group for buffers in envs.group_buffers]
    for wave in waves:
        envs.reset({at: (wave.get(at), None) for at in places})
        loop = RolloutLoop(envs, spec._replace(entropy=tuple(wave.values())))
        loop.set_weights(updates)
        tracker, waiting, steps = EpisodeTracker(groups, len(places), names), dict(wave), 0
        while waiting and steps < max_steps:
            if watch:
                watch(envs.envs[0])
            resets, most = envs.timer.resets, 1 if watch else min(_STEPS_AT_ONCE, max_steps - steps)
            trajectories = loop.run(most, stop=lambda resets=resets: envs.timer.resets > resets)  # type: ignore[misc]
            for model, trajectory in zip(spec.acting, trajectories, strict=True):
                read = [leaf.name for leaf in model.obs.leaves] if isinstance(model, Model) else []
                if bad := trajectory.first_not_finite(read):
                    raise ContractError(
                        f"An env gave a NaN or infinite {bad[2]} at step {steps + bad[0]:,} of an evaluation."
                    )
            steps += trajectories[0].steps
            played += [(waiting.pop(e.env), e, True) for e in tracker.add(trajectories, places) if e.env in waiting]
        played += [(waiting[e.env], e, False) for e in tracker.cut(places) if e.env in waiting]
    return played
