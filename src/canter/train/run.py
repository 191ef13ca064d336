"""The parts of a run, put together: envs, policies, counters and folder."""

import dataclasses
import importlib.metadata
import logging
import math
import platform
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.collect.gatherer import Gatherer
from canter.collect.policy_actor import bind_numpy
from canter.collect.setup import choose_place, open_pool
from canter.data.group import Agent, Group
from canter.data.timings import Timings
from canter.envs.names import EnvLike, as_kwargs, factories
from canter.errors import UsageError
from canter.learn.acting import device_binder
from canter.learn.algorithm import Algorithm
from canter.learn.backend import find_device
from canter.learn.catalogue import ALGORITHMS
from canter.learn.population import Population
from canter.nets.images import image_axes
from canter.nets.model import Model
from canter.nets.network import Network
from canter.store.checkpoint import Checkpoint, PathLike, checkpoint_file, write_checkpoint
from canter.store.folder import RunFolder, require_unclaimed
from canter.store.policies import describe_network
from canter.train import snapshot
from canter.train.evaluation import MAX_STEPS, Evaluation, Evaluator
from canter.train.league import League, Matchmaker, policy_table
from canter.train.logbook import Logbook
from canter.train.progress import Counters
from canter.train.settings import Purpose, Settings, derive_seeds
from canter.train.stored_env import describe_env
from canter.workers.pool import Workers

log = logging.getLogger("canter")

_MASK_PLACES = {"observation": "observation", "info": "info", "method": "action_masks() method"}
_MANY_PIXELS = 128 * 128
_LARGE_IMAGE = (
    "%s is an image of %d×%d. Every pixel costs time, and 84×84 is usually enough: "
    "shrink it with ResizeObservation or, in an Atari game, set atari=True (--atari)."
)


class Run:
    """Starts the workers and builds the policies, new or from `checkpoint`.

    Attributes:
        timings: All but those of collecting, which `gatherer` keeps.
    """

    def __init__(
        self,
        env: EnvLike,
        algorithm: Algorithm,
        network: Network,
        settings: Settings,
        *,
        env_kwargs: Mapping[str, Any] | None,
        eval_env: EnvLike | None,
        workers: Workers,
        device: str | None,
        out: PathLike | None,
        policy_for: Callable[[Agent], str] | None = None,
        matchmaker: Matchmaker | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.algorithm, self.network, self.timings = algorithm, network, Timings()
        self._env, self._env_kwargs, self.device = env, as_kwargs(env_kwargs), find_device(device)
        self.run_id, self.counters = _stored_identity(checkpoint) if checkpoint else (uuid.uuid4().hex, Counters())
        folder = None if out is None else RunFolder(out, self.run_id)
        made = factories(env, settings.num_envs, env_kwargs, atari=settings.atari, default=algorithm.default_num_envs)
        self.settings = settings = dataclasses.replace(settings, num_envs=len(made))
        self._eval_factories = made if eval_env is None else self._other_factories(eval_env)
        self._evaluator: Evaluator | None = None
        self.round_steps = len(made) * algorithm.rollout_steps

        def seeds(purpose: Purpose, count: int) -> list[int]:
            return derive_seeds(settings.seed, purpose, count, self.counters.steps)

        supervision: dict[str, Any] = {"timeout": settings.timeout, "restarts": settings.restarts}
        self.pool = open_pool(
            made, seeds(Purpose.ENVS, len(made)), workers=workers, masks=settings.masks, **supervision
        )
        self._eval_workers = 0 if workers == 0 else len(self.pool.spans) if self.pool.shares_memory else 1
        self.matchmaking = np.random.default_rng(seeds(Purpose.MATCHMAKING, 1))
        try:
            self.gatherer = Gatherer(self.pool, seeds(Purpose.ACTING, 1)[0])
            groups = self.gatherer.groups
            # A stored run keeps what the default came to when it began.
            chosen = _stored_normalize(checkpoint) if checkpoint else []
            populations = list(map(self._population, groups, [*chosen, *[settings.normalize] * len(groups)]))
            self.league = League(groups, populations, len(made), policy_table(groups, policy_for), matchmaker)
            if checkpoint:
                with checkpoint.reading():
                    snapshot.restore(self.league, checkpoint)
            else:
                self.league.add_table()
            self.league.progress = self.progress
            self._cast()
        except BaseException:
            self.close()
            raise
        self.logbook = folder and Logbook(folder, populations[0].learner.metrics)

    def _population(self, group: Group, normalize: bool | None) -> Population:
        settings, algorithm = self.settings, self.algorithm
        algorithm.check(group.action.space, self.network)
        if normalize is None:
            normalize = algorithm.kind == "stochastic" and any(
                isinstance(a.space, spaces.Box) for a in group.action.leaves
            )
        options: dict[str, Any] = {"kind": algorithm.kind, "obs_keys": settings.obs_keys, "masks": settings.masks}
        model = Model(group.obs.space, group.action.space, self.network, normalize=normalize, **options)
        if group.mask_source:
            log.info(
                "Using the action mask in the env's %s. masks=False turns it off.", _MASK_PLACES[group.mask_source]
            )
        for leaf in model.obs.leaves:
            if math.prod(sides := [leaf.shape[axis] for axis in image_axes(leaf) or ()]) > _MANY_PIXELS:
                log.info(_LARGE_IMAGE, leaf.name, *sides)
        return Population(
            algorithm,
            model,
            group,
            self.pool.num_envs,
            seed=settings.seed,
            clip_rewards=settings.atari,
            device=self.device,
            timings=self.timings,
        )

    def _cast(self) -> None:
        rosters, act_in = self.league.rosters, self.settings.act_in
        if self.settings.overlap and act_in == "caller":
            raise UsageError("overlap needs acting in the workers, so it cannot go with act_in='caller'.")
        place = choose_place(rosters, "workers" if self.settings.overlap else act_in, self.pool)
        self.gatherer.cast(rosters, place, device_binder(self.device) if place == "caller" else bind_numpy)
        size = max(roster.model.multiplications for roster in rosters)
        log.info(
            "Acting in the %s: an action takes about %s multiplications. act_in overrides this.", place, f"{size:,}"
        )

    @property
    def progress(self) -> float:
        """How far the schedules have run, from 0 to 1."""
        return min(self.counters.steps / self.counters.total_steps, 1.0) if self.counters.total_steps else 0.0

    def all_timings(self) -> Timings:
        timings = self.gatherer.timings
        timings.add(self.timings.seconds)
        return timings

    def evaluate(
        self,
        episodes: int,
        env: EnvLike | None = None,
        deterministic: bool = True,
        max_steps: int = MAX_STEPS,
        lineup: Mapping[Agent, str | None] | None = None,
    ) -> Evaluation:
        seats = self.league.lineup(lineup or {})
        if env is None:
            if self._evaluator is None or self._evaluator.pool.closed:
                self._evaluator = Evaluator(self._eval_factories, self.settings, self._eval_workers)
            return self._evaluator.run(self.league, seats, episodes, deterministic, max_steps)
        evaluator = Evaluator(self._other_factories(env), self.settings, self._eval_workers)
        try:
            return evaluator.run(self.league, seats, episodes, deterministic, max_steps)
        finally:
            evaluator.pool.close()

    def _other_factories(self, env: EnvLike) -> list[Any]:
        """`env_kwargs` belong to the training env, and reach no other."""
        return factories(env, None, None, atari=self.settings.atari)

    def describe(self) -> dict[str, Any]:
        """Every setting, so that the run means the same after defaults have changed."""
        name = next(name for name, kind in ALGORITHMS.items() if isinstance(self.algorithm, kind))
        description = {
            "run_id": self.run_id,
            "env": describe_env(self._env, self._env_kwargs),
            "algorithm": {"name": name, "settings": dataclasses.asdict(self.algorithm)},  # type: ignore[call-overload]
            "network": describe_network(self.network),
            "settings": dataclasses.asdict(self.settings),
            "total_steps": self.counters.total_steps,
            "machine": {"workers": len(self.pool.spans) * bool(self._eval_workers), "device": self.device.platform},
            "versions": _versions(),
        }
        return _plain(description)  # type: ignore[no-any-return]

    def save(self, path: PathLike) -> Path:
        file = checkpoint_file(path)
        require_unclaimed(file.parent, self.run_id)
        if file.exists():
            try:
                Checkpoint(file)
            except UsageError as error:
                raise UsageError(f"{error} It has not been overwritten: save somewhere else, or remove it.") from None
        header, tensors = snapshot.capture(self.league)
        write_checkpoint(file, self.describe() | _plain(header | {"counters": vars(self.counters)}), tensors)
        return file

    def close(self) -> None:
        self.pool.close()
        if self._evaluator:
            self._evaluator.pool.close()


def _stored_identity(checkpoint: Checkpoint) -> tuple[str, Counters]:
    with checkpoint.reading():
        return checkpoint.header["run_id"], Counters(**checkpoint.header["counters"])


def _stored_normalize(checkpoint: Checkpoint) -> list[bool]:
    with checkpoint.reading():
        return [group["model"]["options"]["normalize"] for group in checkpoint.header["groups"]]


def _plain(data: Any) -> Any:
    """With lists for other sequences, and Python's numbers for NumPy's."""
    if isinstance(data, dict):
        return {key: _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple | deque):
        return list(map(_plain, data))
    return data.item() if isinstance(data, np.generic) else data


@cache
def _versions() -> dict[str, str]:
    packages = ("canter", "gymnasium", "jax", "numpy", "optax")
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in packages}
