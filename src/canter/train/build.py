"""Builds a run's networks and policies from its plan, and describes the run for its folder."""

import dataclasses
import importlib.metadata
import logging
import math
import platform
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, cast

from gymnasium import spaces

from canter.data.group import BASE_KEY, MASK_KEY, Group
from canter.errors import UsageError
from canter.learn.backend.device import find_devices
from canter.learn.catalogue import describe_algorithm, recall_algorithm, require_algorithm
from canter.learn.interface.algorithm import require_schedulable, warn_of_undeclared_settings
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.population import Population
from canter.learn.sources.hindsight import Hindsight
from canter.nets.actions.distributions import units_around, usual_units
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.readers.features import select
from canter.nets.readers.images import image_axes
from canter.nets.readers.module_encoder import ModuleEncoder
from canter.plan.plan import Plan
from canter.store.checkpoint import Checkpoint, handed_over, to_plain
from canter.store.header import Record
from canter.store.policies import describe_network, has_base_policy, read_network
from canter.store.run import STARTS, Run
from canter.train import state
from canter.train.clock import Clock
from canter.train.offline import with_dataset
from canter.train.policies import PolicyMap, default_lineup
from canter.train.resources import Resources

log = logging.getLogger("canter")

_MASK_PLACES = {"observation": "observation", "info": "info", "method": "action_masks() method"}
_SCALING = "normalize", "standardize", "action_units"
_MANY_PIXELS = 128 * 128
_LARGE_IMAGE = (
    "%s is an image of %d×%d. Every pixel costs time, and 84×84 is usually enough: "
    "shrink it with ResizeObservation or, in an Atari game, set atari=True (--atari)."
)


def resolve(run: Run, stored: Checkpoint | None) -> tuple[Run, Checkpoint | None]:
    """The checked run, and the checkpoint that it resumes or starts from. A folder to start from means its best."""
    source = stored
    if stored is None and run.start_from is not None:
        with (source := Checkpoint(handed_over(run.start_from))).reading():
            run = _inherit(run, source)
    if run.algorithm is not None:
        require_algorithm(run.algorithm)
        warn_of_undeclared_settings(run.algorithm)
    if run.base_policy is not None:
        _require_correctable(run)
    return with_dataset(run, stored) if isinstance(run.algorithm, OfflineAlgorithm) else run, source


def _require_correctable(run: Run) -> None:
    network = run.network or Network()
    obstacles = {
        "DQN, whose values have no place for the rule's lead": getattr(run.algorithm, "policy_kind", None) == "greedy",
        "an offline algorithm": isinstance(run.algorithm, OfflineAlgorithm),
        "demonstrations, since the policy already starts as the rule": run.demonstrations is not None,
        "her, since the rule acts for the true goal alone": getattr(run.algorithm, "her", 0),
        "an encoder of your own": network.encoder is not None,
        "frames. Use memory": (network.frames or 1) > 1,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise UsageError(f"base_policy cannot go with {obstacle}.")


def _inherit(run: Run, source: Checkpoint) -> Run:
    """The run with the source's algorithm, network and fields to read, where it names none."""
    header, encoder = source.header, run.network.encoder if run.network else None
    if header["network"]["encoder"] and encoder is None:
        raise UsageError(f"{source.path} used its own encoder. Pass it again, in network=Network(encoder=...).")
    network = read_network(source, encoder)
    ours, theirs = (to_plain(describe_network(one)) for one in (run.network or network, network))
    left_open = [name for name in ("memory", "frames", "pointer") if ours[name] is None]
    left_open += [name for name in ("flatten_up_to", "board_filter") if ours[name] == getattr(Network, name)]
    for name in [name for name in ours if ours[name] != theirs[name] and name not in left_open]:
        raise UsageError(f"{source.path} has {name}={theirs[name]!r}, so its weights do not fit {name}={ours[name]!r}.")
    if has_base_policy(source) != (run.base_policy is not None):
        raise UsageError(f"start_from needs a base_policy just if the source had one, and {source.path} does not fit.")
    normalize = header["groups"][0]["model"]["options"]["normalize"]
    if run.normalize not in (None, normalize):
        raise UsageError(f"{source.path} has normalize={normalize}, and its weights count on that.")
    starts: dict[str, Any] = {name: header["settings"].get(name) or () for name in STARTS}
    return dataclasses.replace(
        run,
        algorithm=run.algorithm or recall_algorithm(header["algorithm"], None),
        network=network,
        obs_keys=run.obs_keys or header["settings"]["obs_keys"],
        critic_keys=run.critic_keys or header["settings"]["critic_keys"],
        correction_scale=header["settings"]["correction_scale"],
        common_mode=bool(header["settings"].get("common_mode")),
        **starts,
        start_from=source.path,
    )


def build_policies(run: Run, resources: Resources, clock: Clock, source: Checkpoint | PolicyMap | None) -> PolicyMap:
    """New policies, stored ones, new ones with the weights of another run, or those of an earlier plan."""
    groups = resources.groups
    if isinstance(source, PolicyMap):
        scaling = [{name: model.options[name] for name in _SCALING} for model in source.models]
        kinds = [(type(one.algorithm), one.model.network) for one in source.populations]
        is_same = kinds[0] == (type(run.algorithm), run.network)
        policies = PolicyMap(
            groups, _populations(run, resources, scaling if is_same else []), source.default_lineup, clock
        )
        policies.take_over(source, with_weights=is_same)
        return policies
    populations, lineup = _populations(run, resources, _stored_scaling(source)), default_lineup(groups, run.policy_for)
    for group, population in zip(groups, populations, strict=True):
        _say_what_is_read(group, population.model)
    if source is None:
        (policies := PolicyMap(groups, populations, lineup, clock)).add_defaults()
        return policies
    with source.reading():
        lineup = state.stored_lineup(groups, source) if resources.is_resumed else lineup
        policies = PolicyMap(groups, populations, lineup, clock)
        (state.restore if resources.is_resumed else state.start_from)(policies, source)
    return policies


def _populations(run: Run, resources: Resources, scaling: Sequence[Mapping[str, Any]]) -> list[Population]:
    """One for each group, with no policies yet."""
    groups, goal_env = resources.groups, resources.envs and resources.envs.goal_env
    require_schedulable(run.algorithm)
    if getattr(run.algorithm, "central_critic", False) and not (groups[0].multi_agent or run.critic_keys):
        raise UsageError(
            "central_critic is for PettingZoo envs. In any other, name the critic's own fields in critic_keys."
        )
    if (alternates := bool(run.self_play and run.negamax)) and not (
        run.game != "imperfect" and run.algorithm.can_alternate()
    ):
        raise UsageError("negamax needs PPO, and a game of perfect information. Set negamax=False.")
    is_batched = resources.envs is not None and resources.envs.pool.is_batched
    if run.pair_episodes and (groups[0].multi_agent or is_batched or not isinstance(run.algorithm, OnPolicyAlgorithm)):
        raise UsageError("pair_episodes needs an on-policy algorithm such as PPO, and single Gymnasium envs.")
    return [
        Population(
            run.algorithm,
            _model(run, group, scaling[number] if number < len(scaling) else None),
            group,
            run.num_envs or 1,
            seed=run.seed,
            clip_rewards=run.atari,
            devices=find_devices(run.device),
            timings=resources.timings,
            critic_fields=select(group.obs.space, run.critic_keys, "critic_keys") if run.critic_keys else None,
            alternates=alternates,
            is_paired=bool(run.pair_episodes),
            hindsight=None if goal_env is None else Hindsight(goal_env, group.obs, run.algorithm.her),
            share=resources.reusable.shared,
        )
        for number, group in enumerate(groups)
    ]


def _stored_scaling(source: Checkpoint | None) -> list[dict[str, Any]]:
    """For each group, how the stored weights expect their inputs and their actions to be scaled."""
    if source is None:
        return []
    with source.reading():
        options = [group["model"]["options"] for group in source.header["groups"]]
        return [{name: stored[name] for name in _SCALING} for stored in options]


def _model(run: Run, group: Group, scaling: Mapping[str, Any] | None) -> Model:
    assert run.network is not None
    run.algorithm.check(group.action.space, run.network)
    scaling = dict(scaling or {"normalize": run.normalize is not False, "standardize": _standardizes(run, group)})
    scaling["action_units"] = scaling.get("action_units") or _action_units(run, group)
    options: dict[str, Any] = {"kind": run.algorithm.policy_kind, "obs_keys": _actor_keys(run, group)}
    options["on_policy"] = isinstance(run.algorithm, OnPolicyAlgorithm)
    if run.base_policy is not None:
        options["correction"] = run.correction_scale or ()
        if run.is_trimmed:
            if not isinstance(group.action.space, spaces.Box):
                raise UsageError(f"base_gain and base_offset need a Box action, not {group.action.space}.")
            options["trim"] = run.base_gain or [1.0], run.base_offset or [0.0]
        if options["obs_keys"] is not None:
            options["obs_keys"] = list(dict.fromkeys([*options["obs_keys"], BASE_KEY]))
    model = Model(group.obs.space, group.action.space, run.network, masks=run.masks, **scaling, **options)
    model.features.require_independent_rows()
    return model


def _action_units(run: Run, group: Group) -> dict[str, Any] | None:
    if not (run.start_action or run.common_mode):
        return None
    space, is_plain = group.action.space, isinstance(run.algorithm, OnPolicyAlgorithm) and run.base_policy is None
    if not (is_plain and isinstance(space, spaces.Box)):
        name = "start_action" if run.start_action else "common_mode"
        raise UsageError(f"{name} needs a Box action and an on-policy algorithm such as PPO, and no base_policy.")
    units = units_around(space, run.start_action) if run.start_action else usual_units(space)
    # What the numbers share is then as large as what each has of its own.
    stretch = [math.sqrt(len(units[0]))] if run.common_mode else []
    return {group.action.leaves[0].name: [*units, *stretch]}


def _say_what_is_read(group: Group, model: Model) -> None:
    if group.mask_source:
        log.info("Using the action mask in the env's %s. masks=False turns it off.", _MASK_PLACES[group.mask_source])
    for leaf in model.obs.leaves:
        if math.prod(sides := [leaf.shape[axis] for axis in image_axes(leaf) or ()]) > _MANY_PIXELS:
            log.info(_LARGE_IMAGE, leaf.name, *sides)


def _standardizes(run: Run, group: Group) -> bool:
    """An encoder of the user's may count on the env's own units, and a module may be pretrained on them."""
    encoder = run.network.encoder if run.network else None
    if run.normalize is not None or encoder is None:
        return run.normalize is not False
    # A policy gradient hardly learns continuous control from raw readings.
    has_box = any(isinstance(leaf.space, spaces.Box) for leaf in group.action.leaves)
    return has_box and run.algorithm.policy_kind == "stochastic" and not isinstance(encoder, ModuleEncoder)


def _actor_keys(run: Run, group: Group) -> Sequence[Any] | None:
    if not run.critic_keys:
        return run.obs_keys
    critics: Any = select(group.obs.space, run.critic_keys, "critic_keys")
    read: Any = select(group.obs.space, run.obs_keys)
    is_masked = run.obs_keys is None and group.mask_source == "observation"
    if keys := [key for key in read if key not in critics.spaces and not (is_masked and key == MASK_KEY)]:
        return keys
    raise UsageError("critic_keys leaves the actor no field to read.")


def describe(plan: Plan, resources: Resources) -> Record:
    """The run's record, as `run.json` has it."""
    run, origin = plan.run, resources.origin
    record = {
        "run_id": origin.run_id,
        **run.header(),
        "changes": origin.changes,
        "choices": {name: choice._asdict() for name, choice in plan.choices.items()},
        "unset": list(plan.unset),
        "algorithm": describe_algorithm(run.algorithm),
        "folder": None if run.out is None else str(Path(run.out).expanduser().resolve()),
        "machine": {"workers": resources.workers, "device": find_devices(run.device)[0].platform},
        "versions": _versions(),
    }
    return cast(Record, to_plain(record))


@cache
def _versions() -> dict[str, str]:
    packages = ("canter", "gymnasium", "jax", "numpy", "optax")
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
