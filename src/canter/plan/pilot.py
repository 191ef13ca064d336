"""The pilot: a little random play, which measures what the plan needs to know about an env. It needs no JAX."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from canter.data.group import Group
from canter.datasets.steps import Steps, joined
from canter.learn.interface.facts import Episodes
from canter.plan import common_mode, correction, exploration, games, memory, sets, start, trim
from canter.plan.flight import Flight, Orders, fly
from canter.plan.probe import Brief, Probed, probe
from canter.store.run import Purpose, Run
from canter.workers.pool import WorkerPool

_SHARE_OF_STEPS, _SHARE_OF_TIME, _SHARE_FOR_TRIALS, _LEAST_REWARDED = 0.05, 0.1, 0.05, 0.1
_SHARE_FOR_TRIM = 0.1
_USUAL_STEPS, _MOST_STEPS, _LEAST_IN_GAME = 2048, 16_384, 4096
_MOST_FLIGHTS, _EPISODES, _GAMES = 4, 8, 48


class Budget(NamedTuple):
    """The env steps and the seconds that a run has. Either or both may be unknown."""

    steps: int | None = None
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class EnvFacts:
    """What is known of a run's env. The fields that have defaults come from the pilot."""

    groups: Sequence[Group]
    fixed_num_envs: int | None
    """The number of envs, if the user or a batched env has settled it."""
    parallel: int
    """How many envs can step at the same time."""
    step_seconds: float | None = None
    """The time of one env's step, with its share of resets. Only a budget of time may be steered by it."""
    episodes: Episodes | None = None
    has_rare_rewards: bool = False
    need_of_past: memory.Need | None = None
    is_past_measured: bool = False
    indexed_set: str | None = None
    """The field of which the action picks one item."""
    game: games.Game | None = None
    probed: Probed = dataclasses.field(default_factory=Probed)
    trimming: trim.Trimming | None = None
    steps: Steps | None = None
    """The pilot's first steps, for a replay buffer."""


class Questions(NamedTuple):
    """What the pilot must find out, because the user has not settled it."""

    episodes: bool
    pace: bool
    past: bool
    pointer: bool
    game: bool
    correction: bool
    common_mode: bool
    trials: bool

    @classmethod
    def of(cls, run: Run, facts: EnvFacts, budget: Budget) -> "Questions":
        algorithm, network, group = run.algorithm, run.network, facts.groups[0]

        def is_unset(*names: str) -> bool:
            return algorithm is None or any(getattr(algorithm, name, 0) is None for name in names)

        # With gamma set, trials alone are worth a pilot only for continuous actions, and frames then rules it out.
        is_worth_it = memory.is_unset(network) and not group.has_choices
        allows_pilot = run.base_policy is not None or is_unset("gamma") or is_worth_it
        has_trials = start.may_pair(run) or start.may_start(run, group) or trim.may_search(run, group)
        return cls(
            episodes=is_unset("gamma", "n_steps"),
            pace=bool(budget.seconds) and (facts.fixed_num_envs is None or is_unset("rollout_steps", "warmup_steps")),
            past=memory.is_unset(network) and not memory.obstacle(run, group),
            pointer=sets.candidate(run, group) is not None,
            game=games.is_undecided(run, facts.groups),
            correction=correction.is_unset(run, group),
            common_mode=common_mode.is_unset(run, group) and not group.multi_agent and allows_pilot,
            trials=has_trials and not group.multi_agent and allows_pilot,
        )


def pilot(pool: WorkerPool, run: Run, facts: EnvFacts, budget: Budget, first_seeds: Sequence[int]) -> EnvFacts:
    """Has the first env of a few workers play, and resets each with its entry of `first_seeds`.

    Without a budget of time no clock steers it, so a run repeats.
    """
    questions, group = Questions.of(run, facts, budget), facts.groups[0]
    count = min(len(pool.spans), _MOST_FLIGHTS)
    most = min(max(_SHARE_OF_STEPS * (budget.steps or math.inf), memory.LEAST_STEPS), _MOST_STEPS)
    needs_steps = questions.past or questions.pointer or questions.correction or questions.common_mode
    least = min(_USUAL_STEPS, most) if needs_steps else 0
    indexed = sets.candidate(run, group)
    seeds = run.seeds(Purpose.PILOT, 2 * count)
    orders = [
        Orders(
            seeds=(seeds[2 * worker], seeds[2 * worker + 1], first_seeds[pool.spans[worker].start]),
            least_steps=math.ceil(least / count),
            most_steps=math.ceil(max(most, _LEAST_IN_GAME * questions.game) / count),
            episodes=math.ceil((_GAMES if questions.game else _EPISODES) / count),
            seconds=_SHARE_OF_TIME * (budget.seconds or math.inf),
            is_game=questions.game,
            follows_rule=run.base_policy is not None and not group.has_choices,
            indexed=indexed.name if indexed and not group.mask_source else None,
        )
        for worker in range(count)
    ]
    pool.send_all(requests := {worker: (fly, one) for worker, one in enumerate(orders)})
    flights: list[Flight] = list(pool.receive_all(requests).values())
    facts = _measured(facts, run, questions, flights)
    # A few trials cannot show what moves a reward that seldom changes.
    has_signal = _rewarded(flights) > _LEAST_REWARDED or run.base_policy is not None
    if group.multi_agent or pool.is_batched or not (has_signal and (questions.trials or questions.episodes)):
        return facts
    brief = _brief(run, facts, budget, (seeds[0], first_seeds[0]))
    facts = dataclasses.replace(facts, probed=pool.ask({0: (probe, brief)})[0])
    if not (trim.may_search(run, group) and facts.probed.seeds_decide and facts.episodes):
        return facts
    steps, seconds = (_SHARE_FOR_TRIM * (limit or math.inf) for limit in budget)
    search = trim.Search(pool, [one.seeds[-1] for one in orders], facts.episodes.length, steps, seconds)
    scale = np.broadcast_to(np.asarray(brief.correction, float), math.prod(group.action.space.shape or ()))
    return dataclasses.replace(facts, trimming=search.best(scale, seeds[1] // 2, facts.step_seconds or 0.0))


def _brief(run: Run, facts: EnvFacts, budget: Budget, seeds: tuple[int, int]) -> Brief:
    group, scale = facts.groups[0], run.correction_scale
    if correction.is_unset(run, group):
        scale = correction.scale(group, facts.steps).value
    pointer = facts.indexed_set or (run.network and run.network.pointer)
    return Brief(
        seeds=seeds,
        length=facts.episodes.length if facts.episodes else _MOST_STEPS,
        steps=_SHARE_FOR_TRIALS * (budget.steps or math.inf),
        seconds=_SHARE_FOR_TRIALS * (budget.seconds or math.inf),
        has_rule=run.base_policy is not None,
        correction=None if scale is None or group.has_choices else np.array(scale),
        may_start=start.may_start(run, group),
        may_pair=start.may_pair(run) or trim.may_search(run, group),
        indexed=next((one.name for one in group.obs.leaves if pointer and one.field_name == pointer), None),
    )


def _measured(facts: EnvFacts, run: Run, questions: Questions, flights: Sequence[Flight]) -> EnvFacts:
    group, episodes = facts.groups[0], _episodes(flights)
    kept = [flight.steps for flight in flights if flight.steps is not None]
    steps = joined(kept) if kept else None
    steps = steps if steps is not None and steps.is_finite() else None  # Training reports a NaN, with its place.
    length = episodes.length if episodes else max(flight.steps_taken for flight in flights)
    step_seconds = statistics.fmean(one.step_seconds + one.reset_seconds / length for one in flights)
    rewards, ended = np.concatenate([one.rewards for one in flights]), [end for one in flights for end in one.episodes]
    facts = dataclasses.replace(facts, has_rare_rewards=exploration.are_rewards_rare(rewards, ended))
    facts = dataclasses.replace(facts, step_seconds=step_seconds, episodes=episodes, steps=steps)
    if questions.past and steps is not None and len(steps.is_last) >= memory.LEAST_STEPS * 3 // 4:
        need = memory.need_of_past(steps, memory.leaves_read(run, group), group.action.leaves)
        facts = dataclasses.replace(facts, need_of_past=need, is_past_measured=True)
    if steps is not None and (leaf := sets.candidate(run, group)):
        is_indexed = sets.is_indexed(steps, leaf, group, any(flight.fails_past_set for flight in flights))
        facts = dataclasses.replace(facts, indexed_set=leaf.field_name if is_indexed else None)
    return dataclasses.replace(facts, game=games.game_in(flights)) if questions.game else facts


def _rewarded(flights: Sequence[Flight]) -> float:
    rewards = np.concatenate([flight.rewards for flight in flights])
    return float((rewards != np.median(rewards)).mean()) if len(rewards) else 0.0


def _episodes(flights: Sequence[Flight]) -> Episodes | None:
    """Long episodes may not have ended, and the env's time limit then stands for their length."""
    ended = [episode for flight in flights for episode in flight.episodes]
    rewarded = _rewarded(flights)
    if not ended:
        return Episodes(limit, "truncated", rewarded, False) if (limit := flights[0].time_limit) else None
    lengths = [episode.length for episode in ended]
    returns_differ = len({value for episode in ended for value in episode.returns.values()}) > 1
    episodes = Episodes(statistics.fmean(lengths), "terminated", rewarded, returns_differ)
    if all(episode.truncated for episode in ended):
        return episodes._replace(ending="truncated")
    # A few short episodes may have the same length by chance.
    is_timed = len(set(lengths)) == 1 and len(lengths) >= (2 if lengths[0] >= 100 else 4)
    return episodes._replace(ending="timed") if is_timed else episodes
