"""`make_plan`: a pure function from the user's settings and the facts about the env to every setting of a run."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from canter.data.choice import Choice
from canter.data.group import Group
from canter.data.layout import Dense
from canter.learn.catalogue import ALGORITHMS
from canter.learn.interface.algorithm import replaced
from canter.learn.interface.facts import Facts
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.sac import SAC
from canter.nets.network import Network
from canter.nets.readers.boards import board_axis
from canter.nets.readers.features import is_flat, reader
from canter.nets.readers.module_encoder import ModuleEncoder
from canter.plan import common_mode, correction, exploration, games, memory, start
from canter.plan.pace import Pace
from canter.plan.pilot import Budget, EnvFacts
from canter.plan.probe import Probed
from canter.store.checkpoint import to_plain
from canter.store.run import STARTS, Run

_BOARD_FILTER, _WIDEST_SMALL_LAYER = 7, 128
_OFF: dict[str, Any] = {"pair_episodes": False, "common_mode": False, **dict.fromkeys(STARTS, ())}
_OFF |= {"noise_beta": 0.0, "novelty_bonus": 0.0}
_WITHOUT_PACE = Choice("ppo", "it learns the most in a second, unless the env is slow")


@dataclass(frozen=True)
class Plan:
    """A run with a value for each setting that canter chooses.

    Attributes:
        choices: The settings that canter has chosen. Their reasons are for people, and no code reads them.
        unset: While the plan is provisional, the names of the settings that the user has left to canter.
        probed: What the pilot's trials have shown, for the run's findings.
    """

    run: Run
    choices: Mapping[str, Choice]
    unset: Collection[str] = ()
    probed: Probed = field(default_factory=Probed)


def make_plan(run: Run, facts: EnvFacts, budget: Budget) -> Plan:
    """Whatever the user has set stands. Where the facts say nothing, a setting gets its safe default."""
    pace = Pace(facts, facts.step_seconds, budget.seconds) if budget.seconds and facts.step_seconds else None
    choices, algorithm = dict[str, Choice](), run.algorithm
    if algorithm is None:
        choices["algorithm"] = _algorithm(run, facts, pace)
        algorithm = ALGORITHMS[choices["algorithm"].value]()
    num_envs = facts.fixed_num_envs or algorithm.default_num_envs
    if pace and not facts.fixed_num_envs and (choice := pace.num_envs(algorithm)):
        choices["num_envs"], num_envs = choice, choice.value

    of_run = _game_choices(run, facts, algorithm)
    if correction.is_unset(run, facts.groups[0]):
        of_run["correction_scale"] = correction.scale(facts.groups[0], facts.steps)
    of_run |= facts.trimming.choices() if facts.trimming else {}
    decided = dataclasses.replace(run, algorithm=algorithm, num_envs=num_envs)
    of_run |= _on_policy_choices(decided, facts)
    of_run |= exploration.choices(decided, facts.groups[0], facts.steps, facts.has_rare_rewards)
    off = {name: value for name, value in _OFF.items() if getattr(run, name) is None}
    decided = dataclasses.replace(decided, **off | _values(of_run))
    of_network = dict(_network_choices(decided, facts))
    network = dataclasses.replace(run.network or algorithm.default_network, **_values(of_network)).settled()
    decided = dataclasses.replace(decided, network=network)

    steps = min(budget.steps or math.inf, pace.steps(num_envs) if pace else math.inf)
    known = _for_algorithm(decided, facts, None if steps == math.inf else int(steps), pace)
    if run.network is None:
        of_network |= algorithm.network_defaults(known)
        decided = dataclasses.replace(decided, network=dataclasses.replace(network, **_values(of_network)).settled())
    if run.noise_beta is None and isinstance(algorithm, SAC) and algorithm.is_bold(known):
        of_run = {"noise_beta": exploration.PINK_NOISE} | of_run
        decided = dataclasses.replace(decided, noise_beta=of_run["noise_beta"].value)
    defaults = algorithm.defaults(known)
    defaults = {name: choice for name, choice in defaults.items() if getattr(algorithm, name, 0) is None}
    defaults |= dict(pace.limits(defaults, algorithm, num_envs)) if pace else {}
    decided = dataclasses.replace(decided, algorithm=replaced(algorithm, _values(defaults)))
    every = choices | of_run | of_network | defaults
    return Plan(decided, {name: Choice(*to_plain(list(choice))) for name, choice in every.items()}, probed=facts.probed)


def _algorithm(run: Run, facts: EnvFacts, pace: Pace | None) -> Choice:
    if pace is None or run.critic_keys or run.base_policy is not None:
        return _WITHOUT_PACE
    if run.pair_episodes or run.start_action or run.common_mode or _on_policy_choices(run, facts):
        return Choice("ppo", "it can pair episodes, and explore as the pilot calls for")
    return pace.algorithm()


def _on_policy_choices(run: Run, facts: EnvFacts) -> dict[str, Choice]:
    group = facts.groups[0]
    return dict(start.choices(run, group, facts.probed)) | common_mode.choices(run, group, facts.steps)


def _values(choices: Mapping[str, Choice]) -> dict[str, Any]:
    return {name: choice.value for name, choice in choices.items()}


def _game_choices(run: Run, facts: EnvFacts, algorithm: Any) -> dict[str, Choice]:
    if not (games.is_undecided(run, facts.groups) and facts.game):
        return {}
    # Memory and costs follow one player's own moves.
    can_alternate = algorithm.can_alternate() and not run.constraints and not (run.network and run.network.memory)
    return dict(games.choices(run, facts.game, can_alternate))


def _has_board(facts: EnvFacts) -> bool:
    return any(board_axis(leaf) is not None for leaf in facts.groups[0].obs.dense)


def _network_choices(run: Run, facts: EnvFacts) -> Iterator[tuple[str, Choice]]:
    if memory.is_unset(run.network) and not isinstance(run.algorithm, OfflineAlgorithm):
        yield from memory.choices(run, facts.groups[0], facts.need_of_past, facts.is_past_measured)
    if facts.indexed_set and (run.network is None or run.network.pointer is None):
        yield "pointer", Choice(facts.indexed_set, "the action picks one item of that set")
    if run.network is None and run.self_play and run.game == "perfect":
        if has_board := _has_board(facts):
            yield "board_filter", Choice(_BOARD_FILTER, "a pattern means the same anywhere on a board")
        yield "hidden", Choice((128,) if has_board else (128, 128), "a game has many positions to tell apart")
        yield "activation", Choice("relu", "a game has many positions to tell apart")


def _for_algorithm(run: Run, facts: EnvFacts, steps: int | None, pace: Pace | None) -> Facts:
    assert run.network is not None
    groups = facts.groups
    boxes = [[leaf for leaf in group.action.leaves if isinstance(leaf.space, spaces.Box)] for group in groups]
    size = max(group.obs.nbytes for group in groups)
    is_dense = all(group.obs.dense == group.obs.leaves for group in groups)
    is_rewarded = facts.episodes is not None and facts.episodes.rewarded > 0.5
    has_only_costs = exploration.is_reward_a_cost_of_acting(groups[0], facts.steps)
    guides = run.base_policy, run.demonstrations, run.start_from
    return Facts(
        num_envs=run.num_envs or 1,
        steps=steps,
        continuous_actions=max(sum(math.prod(leaf.shape) for leaf in leaves) for leaves in boxes),
        observation_bytes=size * (run.network.frames or 1) if is_dense else math.inf,
        is_multi_agent=groups[0].multi_agent,
        has_constraints=bool(run.constraints),
        has_module=isinstance(run.network.encoder, ModuleEncoder),
        episodes=facts.episodes,
        is_slow=pace is not None and pace.is_slow,
        is_paired=bool(run.pair_episodes),
        effects=facts.probed.effects,
        game=run.game if run.self_play and all(group.has_choices for group in groups) else None,
        has_board=_has_board(facts),
        has_guide=bool(run.start_action) or any(one is not None for one in guides),
        has_dense_rewards=is_rewarded and not has_only_costs,
        has_rare_rewards=facts.has_rare_rewards or has_only_costs,
        vector_size=_vector_size(run, run.network, groups[0]),
    )


def _vector_size(run: Run, network: Network, group: Group) -> int | None:
    widest = max((*network.hidden, *network.for_critic().hidden, 0))
    if network.encoder is not None or network.memory or widest > _WIDEST_SMALL_LAYER:
        return None
    leaves = memory.leaves_read(run, group)
    if not all(isinstance(leaf, Dense) for leaf in leaves):
        return None
    readers = [reader(leaf, "off", "", network) for leaf in leaves]
    return sum(one.size for one in readers) * (network.frames or 1) if all(map(is_flat, readers)) else None


def unset_in(run: Run, plan: Plan) -> list[str]:
    """The names that `without` needs, to get the user's `run` back from its plan."""
    network = run.network or Network()
    of_run = [name for name in ("algorithm", "network", "num_envs", *_OFF) if getattr(run, name) is None]
    of_network = ["frames"] * memory.is_unset(network) + ["pointer"] * (network.pointer is None)
    return sorted({*plan.choices, *of_run, *of_network})


def without(run: Run, unset: Collection[str]) -> Run:
    """The run with those settings left to canter again."""
    assert run.network is not None
    of_network: dict[str, Any] = {"frames": None, "memory": None} if "frames" in unset else {}
    of_network |= {"pointer": None if "pointer" in unset else run.network.pointer or ""}
    algorithm = replaced(run.algorithm, dict.fromkeys(run.algorithm.__dataclass_fields__.keys() & set(unset)))
    changes: dict[str, Any] = {"algorithm": algorithm, "network": dataclasses.replace(run.network, **of_network)}
    changes |= dict.fromkeys({"algorithm", "network", "num_envs", "correction_scale", *_OFF} & set(unset))
    return dataclasses.replace(run, **changes)
