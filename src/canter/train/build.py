"""What a run is made of, and building its envs and policies from that."""

import dataclasses
import importlib.metadata
import logging
import math
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from gymnasium import spaces

from canter.collect.sampler import RolloutSampler, open_pool
from canter.data.group import MASK_KEY, Agent, Group
from canter.data.timings import Timings
from canter.envs.build import Factory
from canter.envs.global_random import restoring_globals
from canter.envs.lookup import EnvLike, asked_for, factories
from canter.errors import UsageError
from canter.learn.algorithm import Algorithm, require_schedulable, traced_settings, warn_of_undeclared_settings
from canter.learn.catalogue import describe_algorithm, require_algorithm
from canter.learn.device import device_binder, find_device
from canter.learn.hindsight import Hindsight
from canter.learn.population import Population
from canter.nets.features import select
from canter.nets.images import image_axes
from canter.nets.model import Model
from canter.nets.module_encoder import ModuleEncoder
from canter.nets.network import Network
from canter.store.env_record import describe_env
from canter.store.policies import describe_network
from canter.train.evaluation import Evaluator
from canter.train.loggers import LoggerLike, as_loggers, require_distinct_columns
from canter.train.policies import Matchmaker, PolicyMap, default_lineup
from canter.train.reuse import spares
from canter.train.settings import Purpose, Settings, derive_seeds
from canter.workers.pool import Seeds, WorkerPool, Workers

log = logging.getLogger("canter")

_MASK_PLACES = {"observation": "observation", "info": "info", "method": "action_masks() method"}
_MANY_PIXELS = 128 * 128
_LARGE_IMAGE = (
    "%s is an image of %d×%d. Every pixel costs time, and 84×84 is usually enough: "
    "shrink it with ResizeObservation or, in an Atari game, set atari=True (--atari)."
)


@dataclass(kw_only=True)
class RunSpec:
    """The arguments of `Trainer`, checked."""

    env: EnvLike
    env_kwargs: dict[str, Any]
    eval_env: EnvLike | None
    algorithm: Algorithm
    network: Network
    settings: Settings
    workers: Workers
    device: str | None
    matchmaker: Matchmaker | None
    policy_for: Callable[[Agent], str] | None = None
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)
    eval_lineup: Any = None
    loggers: Sequence[LoggerLike] = ()
    scripts: Mapping[str, Any] = field(default_factory=dict)
    history: dict[str, Any] = field(default_factory=dict)
    """For the record: the run that it started from, and the changes to its settings since."""

    def __post_init__(self) -> None:
        require_algorithm(self.algorithm)
        require_schedulable(self.algorithm)
        warn_of_undeclared_settings(self.algorithm)
        if not isinstance(self.network, Network):
            raise UsageError(f"network must be a canter.Network(), not {self.network!r}.")
        self.jax_device, num_envs, default = (
            find_device(self.device),
            self.settings.num_envs,
            self.algorithm.default_num_envs,
        )
        self.factories = factories(self.env, num_envs, self.env_kwargs, atari=self.settings.atari, default=default)
        if self.settings.overlap and self.settings.act_in == "caller":
            raise UsageError("overlap needs acting in the workers, so it cannot go with act_in='caller'.")
        if not isinstance(self.eval_lineup, Mapping | None):
            raise UsageError(f"eval_lineup is a dict from agents to policy names, not {self.eval_lineup!r}.")
        self.eval_lineup = {str(agent): name for agent, name in (self.eval_lineup or {}).items()}
        self.goal_env: Any = None
        """With `her`, an env in this process that computes rewards."""
        self.loggers, self.spares = as_loggers(self.loggers), spares()
        self.envs_described: dict[str, Any] = {
            "env": describe_env(self.env, self.env_kwargs),
            "eval_env": None if self.eval_env is None else describe_env(self.eval_env, {}),
            "eval_env_kwargs": describe_env("", self.eval_env_kwargs)["kwargs"],
        }

    def _open_pool(self, made: Sequence[Factory], seeds: Seeds, **options: Any) -> WorkerPool:
        key = repr((self.envs_described, self.settings.atari, len(made), options))
        return self.spares.pool(key, seeds, partial(open_pool, made, seeds, **options))

    def open_envs(self, steps: int) -> WorkerPool:
        """`steps` is how far the run has come, so that it does not play its first episodes again."""
        settings = self.settings
        seeds, wanted = (
            partial(derive_seeds, settings.seed, Purpose.ENVS, steps=steps),
            asked_for(self.env, settings.num_envs),
        )
        supervision: dict[str, Any] = {"timeout": settings.timeout, "restarts": settings.restarts}
        kept: dict[str, Any] = {"masks": settings.masks, "info_keys": settings.info_keys, "final_infos_only": True}
        kept["state"] = getattr(self.algorithm, "central_critic", False)
        pool = self._open_pool(self.factories, seeds, workers=self.workers, num_envs=wanted, **kept, **supervision)
        if pool.num_envs != len(self.factories):  # A batched env has set their number.
            self.factories = self.factories[:1] * pool.num_envs
        self.settings = dataclasses.replace(settings, num_envs=pool.num_envs)
        return pool

    def build_policies(
        self, groups: Sequence[Group], timings: Timings, stored_options: Sequence[Mapping[str, Any]] = ()
    ) -> PolicyMap:
        """A population for each group, with no policy in it yet. A stored run keeps the options that it began with."""
        keys, her = self.settings.critic_keys, getattr(self.algorithm, "her", 0)
        if getattr(self.algorithm, "central_critic", False) and not (groups[0].multi_agent or keys):
            raise UsageError(
                "central_critic is for PettingZoo envs. In any other, name the critic's own fields in critic_keys."
            )
        if her:
            with restoring_globals():
                self.goal_env = self.factories[0]()
        populations = [
            Population(
                self.algorithm,
                self._model(group, stored_options[at] if at < len(stored_options) else None),
                group,
                len(self.factories),
                seed=self.settings.seed,
                clip_rewards=self.settings.atari,
                device=self.jax_device,
                timings=timings,
                critic_fields=select(group.obs.space, keys, "critic_keys") if keys else None,
                hindsight=Hindsight(self.goal_env, group.obs, her) if her else None,
            )
            for at, group in enumerate(groups)
        ]
        traced = traced_settings(self.algorithm, 0.0)
        fixed = {name: repr(value) for name, value in vars(self.algorithm).items() if name not in traced}
        for at, own in enumerate(populations):
            shapes = repr((fixed, list(traced), self.envs_described, at, len(self.factories), own.model.options, keys))
            key: Any = type(self.algorithm), self.jax_device, repr(self.network), id(self.network.encoder), shapes
            own.compiled = self.spares.update(key, own.compiled)
        require_distinct_columns(populations[0].learner.metrics)
        return PolicyMap(groups, populations, default_lineup(groups, self.policy_for))

    def build_sampler(self, pool: WorkerPool, policies: PolicyMap, steps: int) -> RolloutSampler:
        sampler = RolloutSampler(pool, derive_seeds(self.settings.seed, Purpose.ACTING, 1, steps)[0])
        sampler.require_room(self.algorithm.rollout_steps, "rollout_steps")
        models = [population.model for population in policies.populations]
        act_in = "workers" if self.settings.overlap else self.settings.act_in
        sampler.set_actors(models, act_in, device_binder(self.jax_device))
        size = f"{max(model.multiplications for model in models):,}"
        log.info(
            "Acting in the %s: an action takes about %s multiplications. act_in overrides this.", sampler.place, size
        )
        return sampler

    def build_evaluator(self, pool: WorkerPool, env: EnvLike | None = None) -> Evaluator:
        """For `env` as it is, or else for `eval_env` or the training env, with `eval_env_kwargs`."""
        workers, atari = 0 if self.workers == 0 else len(pool.spans) if pool.shares_memory else 1, self.settings.atari
        if env is not None:
            return Evaluator(factories(env, None, None, atari=atari), self.settings, workers)
        env, kwargs = (self.env, self.env_kwargs) if self.eval_env is None else (self.eval_env, {})
        is_same = self.eval_env is None and not self.eval_env_kwargs
        made = self.factories if is_same else factories(env, None, kwargs | self.eval_env_kwargs, atari=atari)
        return Evaluator(made, self.settings, workers, self._open_pool)

    def describe(self, pool: WorkerPool) -> dict[str, Any]:
        """Every setting, so that the run means the same after defaults have changed."""
        return (
            self.envs_described
            | self.history
            | {
                "eval_lineup": self.eval_lineup or None,
                "algorithm": describe_algorithm(self.algorithm),
                "network": describe_network(self.network),
                "settings": dataclasses.asdict(self.settings),
                "machine": {"workers": 0 if self.workers == 0 else len(pool.spans), "device": self.jax_device.platform},
                "versions": _versions(),
            }
        )

    def _actor_keys(self, group: Group) -> Sequence[Any] | None:
        settings = self.settings
        if not settings.critic_keys:
            return settings.obs_keys
        theirs: Any = select(group.obs.space, settings.critic_keys, "critic_keys")
        ours: Any = select(group.obs.space, settings.obs_keys)
        is_masked = settings.obs_keys is None and group.mask_source == "observation"
        if keys := [key for key in ours if key not in theirs.spaces and not (is_masked and key == MASK_KEY)]:
            return keys
        raise UsageError("critic_keys leaves the actor no field to read.")

    def _model(self, group: Group, stored: Mapping[str, Any] | None) -> Model:
        settings, algorithm = self.settings, self.algorithm
        algorithm.check(group.action.space, self.network)
        # An encoder of the user's may count on the env's own units. A module's weights may even be pretrained on them.
        encoder, has_box = self.network.encoder, any(isinstance(leaf.space, spaces.Box) for leaf in group.action.leaves)
        is_control = not isinstance(encoder, ModuleEncoder) and algorithm.policy_kind == "stochastic" and has_box
        standardize = (encoder is None or is_control) if settings.normalize is None else settings.normalize
        scaling = stored or {"normalize": settings.normalize is not False, "standardize": standardize}
        options: dict[str, Any] = {
            "kind": algorithm.policy_kind,
            "obs_keys": self._actor_keys(group),
            "masks": settings.masks,
        }
        model = Model(group.obs.space, group.action.space, self.network, **scaling, **options)
        if group.mask_source:
            log.info(
                "Using the action mask in the env's %s. masks=False turns it off.", _MASK_PLACES[group.mask_source]
            )
        for leaf in model.obs.leaves:
            if math.prod(sides := [leaf.shape[axis] for axis in image_axes(leaf) or ()]) > _MANY_PIXELS:
                log.info(_LARGE_IMAGE, leaf.name, *sides)
        return model


@cache
def _versions() -> dict[str, str]:
    packages = ("canter", "gymnasium", "jax", "numpy", "optax")
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
