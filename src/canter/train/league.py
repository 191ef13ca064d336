"""Self-play: a bounded pool of past selves, who meets whom, and how strong the present policy is."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from canter.data.batch import Episode
from canter.data.group import RANDOM_POLICY, Agent
from canter.score.evaluation import Evaluation
from canter.score.rating import points, rating_against
from canter.store.run import Purpose, Run
from canter.train.clock import Clock, Scores
from canter.train.policies import PolicyMap

_POOL, _RIVALS = 8, 3
_SHARE_AGAINST_PAST, _MOST_BETWEEN_SNAPSHOTS, _GAMES_REMEMBERED = 0.25, 0.1, 200


class League:
    """Does nothing unless the run plays one. Past selves are frozen policies, and the rest is kept in `scores`."""

    def __init__(self, policies: PolicyMap, clock: Clock, scores: Scores) -> None:
        self._policies, self._clock, self._scores = policies, clock, scores
        self._opponent: str | None = None
        self._share, self._rated_at = 0.0, -1

    @property
    def _pool(self) -> dict[str, dict[str, Any]]:
        """By name: each past self's `steps`, any `rating`, and the present policy's recent `points` against it."""
        pool = self._scores.past_selves
        frozen = set(self._policies.group_of) - self._policies.learners
        for past in [past for past in pool if not frozen.issuperset(self._seats(past).values())]:
            del pool[past]  # The user has removed it, or lets it learn.
        return pool

    def _seats(self, past: str) -> dict[Agent, str]:
        """Its policy for each agent."""
        lineup = self._policies.default_lineup
        return {
            agent: past if len(set(lineup.values())) == 1 or past == RANDOM_POLICY else f"{past}-{name}"
            for agent, name in lineup.items()
        }

    def note_game(self, run: Run) -> None:
        """Whenever the run may have become a league."""
        if run.eval_lineup or not plays_league(run):
            self._scores.rating = None  # Any is of earlier weights.
        if run.game == "hidden" and all(model.head.is_stochastic for model in self._policies.models):
            self._policies.is_mixed, self._policies.deterministic = True, False

    def before_round(self, run: Run) -> None:
        """Draws the round's past self, by (1 - the chance of beating it)² (Vinyals et al., 2019).

        One serves all the envs, so that a worker runs two networks and not nine.
        """
        if not plays_league(run):
            return
        self._policies.matchmaker, pool = self._lineup, self._pool
        weights = np.array([(1 - one["points"]) ** 2 + 1e-4 for one in pool.values()])
        rng = np.random.default_rng(run.seeds(Purpose.MATCHMAKING, 2, self._clock.steps))
        self._opponent = list(pool)[rng.choice(len(pool), p=weights / weights.sum())] if pool else None
        # A mixed policy would lean from the equilibrium to exploit its past selves, so in the end it meets only itself.
        self._share = _SHARE_AGAINST_PAST * (1 - self._policies.progress if run.game == "hidden" else 1)

    def _lineup(self, agents: Sequence[Agent], rng: np.random.Generator) -> Mapping[Agent, str]:
        lot, seat = rng.random(), agents[int(rng.integers(2))]
        return {seat: self._seats(self._opponent)[seat]} if self._opponent and lot < self._share else {}

    def after_round(self, run: Run, episodes: Sequence[Episode]) -> None:
        """Counts the games against past selves. The present policy joins them if it has just been rated, or is due."""
        if not plays_league(run):
            return
        pool, steps = self._pool, self._clock.steps
        for past, record in pool.items():
            names = set(self._seats(past).values())
            games = [game for game in episodes if sum(name in names for name in game.policies.values()) == 1]
            if games:
                weight = min(len(games) / _GAMES_REMEMBERED, 1)
                record["points"] += weight * (float(points(games, names).mean()) - record["points"])
        is_rated = self._rated_at == steps
        since = 1 - max((one["steps"] for one in pool.values()), default=0) / steps
        if is_rated or since * self._policies.progress >= _MOST_BETWEEN_SNAPSHOTS:
            self._add(run, f"past-{steps}", self._scores.rating if is_rated else None)

    def _add(self, run: Run, past: str, rating: float | None) -> None:
        """In a full pool, the one that is easiest to beat makes way, unless evaluations need it."""
        policies, pool = self._policies, self._pool
        if len(pool) >= _POOL:
            spare = [one for one in pool if set(run.eval_lineup.values()).isdisjoint(self._seats(one).values())]
            for name in set(self._seats(max(spare, key=lambda one: pool[one]["points"])).values()):
                policies.remove(name)
        for agent, name in self._seats(past).items():
            if name not in policies:
                policies.add(name, copy_of=policies.default_lineup[agent], frozen=True)
        self._pool[past] = {"steps": self._clock.steps, "rating": rating, "points": 0.5}
        policies.is_as_built = False

    def rate(self, episodes: int, score: Callable[..., Evaluation], **rules: Any) -> tuple[Evaluation, list[Episode]]:
        """Plays random moves and the strongest past selves, from both seats. Everyone samples, or games would repeat.

        Gives the games against random play with the rating, and all the games.
        """
        rated = sorted(((one["rating"], past) for past, one in self._pool.items() if one["rating"] is not None))
        rivals = [(0.0, RANDOM_POLICY), *rated[-_RIVALS:]]
        each = 2 * math.ceil(episodes / len(rivals) / 2)
        played = [score(each, rival=self._seats(past), deterministic=False, **rules) for _, past in rivals]
        games = [game for evaluation in played for game in evaluation.episodes]
        names = {name for _, past in rivals for name in self._seats(past).values()}
        rating = rating_against(
            np.repeat([rating for rating, _ in rivals], [len(one.episodes) for one in played]), points(games, names)
        )
        self._scores.rating, self._rated_at = rating.value, self._clock.steps
        return dataclasses.replace(played[0], rating=rating), games


def plays_league(run: Run) -> bool:
    return bool(run.self_play and run.matchmaker is None and run.game)
