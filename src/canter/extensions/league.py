"""Self-play: a bounded pool of past selves, who meets whom, and how strong the present policy is."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from canter.data.group import RANDOM_POLICY, Agent
from canter.score.evaluation import Evaluation
from canter.score.evaluator import Evaluator
from canter.score.objective import GameObjective, Objective, Recent, Score, from_both_seats
from canter.score.players import Players
from canter.score.rating import points, rating_against
from canter.store.run import Purpose, Run
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.progress import Progress
from canter.train.referee import Referee
from canter.train.runner import Runner

_POOL, _RIVALS = 8, 3
_SHARE_AGAINST_PAST, _MOST_BETWEEN_SNAPSHOTS, _GAMES_REMEMBERED = 0.25, 0.1, 200
_LEAST_GAMES, _MOST_GAMES = 40, 500


class League(Feature):
    """Past selves are frozen policies of the run.

    Attributes:
        rating: That of the last policy that was rated.
        highest: The highest rating so far.
    """

    name = "league"

    def __init__(self, runner: Runner, referee: Referee) -> None:
        self._run, self._policies, self._clock = runner.run, runner.policies, runner.clock
        self._pool: dict[str, dict[str, Any]] = {}
        self._opponent: str | None = None
        self._share, self.rating, self.highest = 0.0, math.nan, -math.inf
        if self._run.game == "imperfect" and all(model.head.is_stochastic for model in self._policies.models):
            self._policies.always_sample()

    def state(self) -> Mapping[str, Any]:
        known = {"rating": self.rating, "highest": self.highest}
        return {"pool": self.pool} | {name: value for name, value in known.items() if math.isfinite(value)}

    def restore(self, state: Any) -> None:
        self._pool = {
            name: {
                "steps": int(one["steps"]),
                "rating": one["rating"] and float(one["rating"]),
                "points": float(one["points"]),
            }
            for name, one in state["pool"].items()
        }
        if not self._run.eval_lineup:  # With a lineup nothing is rated, so a stored rating would go stale.
            self.rating, self.highest = float(state.get("rating", math.nan)), float(state.get("highest", -math.inf))

    def objective(self) -> Objective:
        return GameObjective(self._run) if self._run.eval_lineup else _ByRating(self._run, self)

    @property
    def pool(self) -> dict[str, dict[str, Any]]:
        """By name: each past self's `steps`, any `rating`, and the present policy's recent `points` against it."""
        frozen = set(self._policies.group_of) - self._policies.learners
        for past in [past for past in self._pool if not frozen.issuperset(self.seats(past).values())]:
            del self._pool[past]  # The user has removed it, or lets it learn.
        return self._pool

    def seats(self, past: str) -> dict[Agent, str]:
        """The past self's policy for each agent."""
        lineup = self._policies.default_lineup
        return {
            agent: past if len(set(lineup.values())) == 1 or past == RANDOM_POLICY else f"{past}-{name}"
            for agent, name in lineup.items()
        }

    def start(self, control: Control) -> None:
        control.set_matchmaker(self._lineup)

    def before_round(self, control: Control) -> None:
        """Draws the round's past self, by (1 - the chance of beating it)² (Vinyals et al., 2019).

        One serves all the envs, so that a worker runs two networks and not nine.
        """
        pool = self.pool
        weights = np.array([(1 - one["points"]) ** 2 + 1e-4 for one in pool.values()])
        rng = np.random.default_rng(self._run.seeds(Purpose.MATCHMAKING, 2, control.steps))
        self._opponent = list(pool)[rng.choice(len(pool), p=weights / weights.sum())] if pool else None
        # A mixed policy would lean from the equilibrium to exploit its past selves, so in the end it meets only itself.
        self._share = _SHARE_AGAINST_PAST * (1 - control.share if self._run.game == "imperfect" else 1)

    def _lineup(self, agents: Sequence[Agent], rng: np.random.Generator) -> Mapping[Agent, str]:
        lot, seat = rng.random(), agents[int(rng.integers(2))]
        return {seat: self.seats(self._opponent)[seat]} if self._opponent and lot < self._share else {}

    def after_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.rating:
            self.rating, self.highest = evaluation.rating.value, max(self.highest, evaluation.rating.value)

    def after_round(self, progress: Progress) -> Mapping[str, float]:
        """Counts the games against past selves. The present policy joins them if it has just been rated, or is due."""
        pool = self.pool
        for past, record in pool.items():
            names = set(self.seats(past).values())
            games = [game for game in progress.episodes if sum(name in names for name in game.policies.values()) == 1]
            if games:
                weight = min(len(games) / _GAMES_REMEMBERED, 1)
                record["points"] += weight * (float(points(games, names).mean()) - record["points"])
        is_rated = bool(progress.evaluation and progress.evaluation.rating)
        since = 1 - max((one["steps"] for one in pool.values()), default=0) / progress.steps
        if is_rated or since * self._clock.progress >= _MOST_BETWEEN_SNAPSHOTS:
            self._add(f"past-{progress.steps}", self.rating if is_rated else None)
        return {"rating": self.rating}

    def _add(self, past: str, rating: float | None) -> None:
        """In a full pool, the one that is easiest to beat makes way, unless evaluations need it."""
        policies, pool = self._policies, self.pool
        if len(pool) >= _POOL:
            spare = [one for one in pool if set(self._run.eval_lineup.values()).isdisjoint(self.seats(one).values())]
            for name in set(self.seats(max(spare, key=lambda one: pool[one]["points"])).values()):
                policies.remove(name)
        for agent, name in self.seats(past).items():
            if name not in policies:
                policies.add(name, copy_of=policies.default_lineup[agent], frozen=True)
        self.pool[past] = {"steps": self._clock.steps, "rating": rating, "points": 0.5}


class _ByRating(GameObjective):
    """Judges by a rating on Elo's scale, unless the run has `best_by`."""

    may_sample = False

    def __init__(self, run: Run, league: League) -> None:
        super().__init__(run)
        self._league, self.least_episodes, self.most_episodes = league, _LEAST_GAMES, _MOST_GAMES

    def can_compare(self, learners: Collection[str], is_multi_agent: bool) -> bool:
        return True

    def evaluate(self, evaluator: Evaluator, players: Players, episodes: int | None, **rules: Any) -> Evaluation:
        """Plays random moves and the strongest past selves, from both seats. Everyone samples, or games would repeat.

        Returns the games against random play, with the rating.
        """
        assert episodes is not None
        league, rules = self._league, rules | {"deterministic": False}
        rated = sorted(((one["rating"], past) for past, one in league.pool.items() if one["rating"] is not None))
        rivals, each = rated[-_RIVALS:], 2 * math.ceil(episodes / (1 + len(rated[-_RIVALS:])) / 2)
        played = [super().evaluate(evaluator, players, each, **rules)]
        rules = {name: rule for name, rule in rules.items() if name not in ("lineup", "extend")}
        played += [
            evaluator.score(players, each, lineups=from_both_seats(league.seats(past)), **rules) for _, past in rivals
        ]
        games = [game for evaluation in played for game in evaluation.episodes]
        names = {RANDOM_POLICY, *(name for _, past in rivals for name in league.seats(past).values())}
        theirs = np.repeat([0.0, *(rating for rating, _ in rivals)], [len(one.episodes) for one in played])
        return dataclasses.replace(played[0], rating=rating_against(theirs, points(games, names)))

    def score(self, evaluation: Evaluation, recent: Recent) -> Score:
        score = super().score(evaluation, recent)
        if self.run.best_by or evaluation.rating is None:
            return score
        return score._replace(standing=score.standing._replace(value=evaluation.rating.value))

    def is_better(self, new: Score, old: Score) -> bool:
        """The latest policy within one standard error of the highest rating is the best.

        With imperfect information the latest always is, since a mixed policy that exploits weak players is rated above
        one that cannot be exploited.
        """
        if self.run.best_by or new.evaluation.rating is None or new.standing[:-1] != old.standing[:-1]:
            return super().is_better(new, old)
        value, error = new.evaluation.rating
        return self.run.game == "imperfect" or value + error >= max(self._league.highest, old.standing.value)

    def needs_more_episodes(self, new: Score, old: Score) -> bool:
        return False
