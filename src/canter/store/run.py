"""`Run`: the one record of what a run is. It is also the header of its checkpoints."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

import numpy as np

from canter.data.constraints import Constraint
from canter.envs.base_action import BaseActionFactory
from canter.envs.build import Factory
from canter.envs.lookup import EnvLike, as_kwargs, factories
from canter.envs.rules import absolute_name, names_code
from canter.errors import UsageError, as_seconds, require_between, require_choice, require_counts, require_positive
from canter.nets.network import Network
from canter.policy import PolicyRule
from canter.store.checkpoint import PathLike
from canter.store.env_record import MissingEnv, describe_env, describe_kwargs
from canter.store.policies import as_rule, describe_network
from canter.workers.placement import Workers

FIXED = {"fixed": True}
"""Marks a setting that the stored weights depend on, so that `load` cannot change it."""
APART = {"apart": True}
"""Marks a field that is not among the header's plain `settings`: it has an entry of its own, or is not stored."""

STARTS = ("start_action", "base_gain", "base_offset")
"""The settings that say how a new policy acts. Each is some numbers, and is empty if it is off."""

_EVAL_EVERY_TO_STOP, _EVAL_EPISODES, _EPISODES_TO_JUDGE, _GAMES = 20_000, 10, 50, 200


class Purpose(IntEnum):
    """What a seed is for. Seeds for different purposes, or of different runs, have nothing to do with one another."""

    ENVS, ACTING, MATCHMAKING, EVALUATION, CHOOSING, TEACHING, CONFIRMING, PILOT, PAIRING = range(9)


@dataclass(frozen=True, kw_only=True)
class Run:
    """Every setting of a run. Each is a keyword of `Trainer` and, unless it is code, a flag and a TOML key."""

    env: EnvLike | None = field(metadata=APART)
    """A registered id, module:thing or file.py:thing. In Python also a callable that makes one, or a list of such."""
    algorithm: Any = field(default=None, metadata=APART)
    """`PPO()`, `DQN()`, `SAC()`, `TD3()`, for logs alone `BC()` or `IQL()`, or your own. By default canter chooses."""
    network: Network | None = field(default=None, metadata=APART | FIXED)
    """By default canter chooses, for the algorithm and the spaces."""
    env_kwargs: Mapping[str, Any] = field(default_factory=dict, metadata=APART)
    """Keywords for the env."""
    total_steps: int | None = field(default=None, metadata=APART)
    """What schedules run over. By default each call of `train` runs them to its own end."""
    total_time: float | None = field(default=None, metadata=APART)
    """The same in seconds, or as text such as "5m". With both, schedules end at whichever comes first."""
    out: PathLike | None = field(default=None, metadata=APART)
    """A folder for settings, metrics and checkpoints. In Python none by default, and for the command one in runs/."""
    start_from: PathLike | None = field(default=None, metadata=APART | FIXED)
    """A stored run whose weights and normaliser this one begins with. Its algorithm and network become the defaults."""
    baseline: str | Any = field(default=None, metadata=APART)
    """What evaluations compare the policy with: another run, or a function of (obs, mask), as file.py:name."""
    base_policy: str | Any = field(default=None, metadata=APART)
    """Your own controller, in any form that baseline takes. The policy starts as that, and learns to correct it."""
    correction_scale: Sequence[float] | None = field(default=None, metadata=FIXED)
    """The unit of a continuous correction: one number, or one for each of the action's. By default measured."""
    base_gain: Sequence[float] | None = field(default=None, metadata=FIXED)
    """What base_policy's continuous action is multiplied by. By default what a search finds best, or none: []."""
    base_offset: Sequence[float] | None = field(default=None, metadata=FIXED)
    """What is then added to it. canter searches for the two only if neither is set."""
    start_action: Sequence[float] | None = field(default=None, metadata=FIXED)
    """The continuous action that a new PPO policy explores around. By default the best constant one, or none: []."""
    common_mode: bool | None = field(default=None, metadata=FIXED)
    """Have PPO also move all the numbers of a continuous action together. By default where their sum matters most."""
    demonstrations: str | Any = field(default=None, metadata=APART)
    """What to start from: a log or a folder of logs, a Minari id, a rule or a run. In Python also a `Dataset`."""
    columns: Mapping[str, Any] = field(default_factory=dict, metadata=APART)
    """The log's own names for its columns, as in action=valve or obs=level,flow."""
    constraints: Sequence[str] = field(default=(), metadata=FIXED)
    """Limits on info keys, such as "fill_rate >= 0.97" at an episode's end, "sum(cost) <= 25" or "mean(speed) <= 3"."""
    num_envs: int | None = None
    """Copies of the env. By default 16 for PPO, and 1 for DQN, SAC and TD3, or a batched env's own size."""
    seed: int = 0
    """The same seed and workers give the same run."""
    normalize: bool | None = field(default=None, metadata=FIXED)
    """Scale rewards and standardise observations. By default on, but an encoder of your own gets the env's units."""
    overlap: bool | None = None
    """Collect with weights one round old while the learner updates. By default if off-policy and workers act."""
    pair_episodes: bool | None = None
    """Have groups of four envs play the same episodes, to cancel luck. By default where the pilot finds much luck."""
    noise_beta: float | None = None
    """How correlated in time the noise on continuous actions is: 0 is white, and 1 pink. By default it is white."""
    novelty_bonus: float | None = None
    """An exploration bonus for observations that are new in their episode. By default on while rewards are rare."""
    eval_env: EnvLike | None = field(default=None, metadata=APART)
    """The env to evaluate on, if it is not the one trained on."""
    eval_env_kwargs: Mapping[str, Any] = field(default_factory=dict, metadata=APART)
    """Keywords for eval_env or, if there is none, over env_kwargs in evaluations: those for held-out data."""
    eval_lineup: Mapping[str, str | None] = field(default_factory=dict, metadata=APART)
    """Policies for some agents in evaluations. "random" plays at random."""
    eval_every: int | None = None
    """Steps between the evaluations that find the best policy, or 0. By default they take about 5% of the run."""
    eval_episodes: int | None = None
    """Episodes in each of them. By default what fits or, with eval_every, 10: 50 with constraints, 200 in a league."""
    info_keys: Sequence[str] = ()
    """Keys of the env's info whose values at the end of an episode are logged."""
    best_by: str | None = None
    """The info key whose highest mean marks the best policy, also beside a baseline. By default the return does."""
    minimize: bool = False
    """Have the lowest mean of best_by mark the best policy."""
    stop_at: float | None = None
    """End the run once an evaluation's mean return reaches this. It sets eval_every to 20,000 if that is not set."""
    patience: int | None = None
    """End the run after this many evaluations in a row with no new best. It sets eval_every likewise."""
    checkpoint_every: int = 100_000
    """Steps between checkpoints. One is also written after each tenth of the budget, and every five minutes."""
    loggers: Sequence[Literal["wandb", "mlflow"] | Any] = field(default=(), metadata=APART)
    """Each gets every round's row: wandb, mlflow or, in Python, a function or an object with `log(row)`."""
    masks: bool = field(default=True, metadata=FIXED)
    """Obey the env's action mask, if it has one."""
    obs_keys: Sequence[str] | None = field(default=None, metadata=FIXED)
    """The fields of a Dict observation to learn from. By default all."""
    critic_keys: Sequence[str] = field(default=(), metadata=FIXED)
    """The fields of a Dict observation that only the critic reads. The policy then acts without them."""
    atari: bool = field(default=False, metadata=FIXED)
    """Wrap the env as is usual for Atari (84×84 grey, 4 frames skipped and stacked), and learn from clipped rewards."""
    workers: Workers = field(default=None, metadata=APART)
    """Worker processes. By default one per usable core, and at most one per env. 0 runs the envs in this process."""
    device: str | None = field(default=None, metadata=APART)
    """Where to learn: cpu, gpu, gpu:1, or gpu:0,1 to share each minibatch. By default a GPU, if JAX has one."""
    act_in: Literal["workers", "caller"] | None = None
    """Where the policy acts. By default in the workers, unless the network is heavy."""
    timeout: float | None = None
    """Seconds after which one call of an env counts as hung."""
    restarts: int = 0
    """How many times in all a dead or hung worker is rebuilt."""
    bypass_checks: bool = True
    """Step past the wrappers of Gymnasium and PettingZoo that only check, after each env's first episode."""
    self_play: bool | None = None
    """Play a league against past selves. By default on, in a game of two in which one's gain is the other's loss."""
    game: Literal["perfect", "imperfect"] | None = None
    """In self-play, whether the game is one of perfect information. By default the pilot tests that."""
    negamax: bool | None = None
    """In such a game, value a move by the opponent's value, negated. By default for PPO if only the outcome pays."""
    policy_for: Callable[[Any], str] | None = field(default=None, metadata=APART | FIXED)
    """Gives the name of an agent's policy. By default agents with the same spaces share one."""
    matchmaker: Callable[..., Any] | None = field(default=None, metadata=APART)
    """`matchmaker(agents, rng)` gives `{agent: policy name}`, for each env before each round."""
    extensions: Sequence[Any] | None = field(default=None, metadata=APART)
    """Instances of subclasses of `Extension`, which add behaviour such as a curriculum or an exploration bonus."""

    def __post_init__(self) -> None:
        require_counts(self, "seed", "restarts", least=0)
        require_counts(self, "checkpoint_every")
        require_counts(self, "num_envs", "total_steps", "eval_episodes", "patience", optional=True)
        require_counts(self, "eval_every", least=0, optional=True)
        for name in ("masks", "atari", "minimize", "bypass_checks"):
            require_choice(name, getattr(self, name), (False, True))
        for name in ("normalize", "overlap", "pair_episodes", "common_mode", "self_play", "negamax"):
            require_choice(name, getattr(self, name), (None, False, True))
        require_choice("game", self.game, (None, "perfect", "imperfect"))
        require_choice("act_in", self.act_in, (None, "workers", "caller"))
        if self.overlap and self.act_in == "caller":
            raise UsageError("overlap needs acting in the workers, so it cannot go with act_in='caller'.")
        require_between("noise_beta", self.noise_beta or 0, 0, 2)
        require_between("novelty_bonus", self.novelty_bonus or 0, 0)
        if self.stop_at is not None:
            require_between("stop_at", self.stop_at, -math.inf)
        if not isinstance(self.network, Network | None):
            raise UsageError(f"network must be a canter.Network(), not {self.network!r}.")
        keys = self.info_keys
        if isinstance(keys, str) or not isinstance(keys, Iterable) or not all(isinstance(key, str) for key in keys):
            raise UsageError(f"info_keys must be a list of keys, as in ['profit'], not {keys!r}.")
        if isinstance(self.critic_keys, str) or not isinstance(self.critic_keys, Iterable):
            raise UsageError(f"critic_keys must be a list of keys, not {self.critic_keys!r}.")
        texts = [self.constraints] if isinstance(self.constraints, str) else self.constraints or ()
        if not isinstance(texts, Iterable):
            raise UsageError(f"constraints must be a list, as in ['fill_rate >= 0.97'], not {texts!r}.")
        if not isinstance(self.best_by, str | None):
            raise UsageError(f"best_by must be a key of the env's info, not {self.best_by!r}.")
        if self.minimize and self.best_by is None:
            raise UsageError("minimize needs best_by: the key of the env's info that should be low.")
        if not isinstance(self.eval_lineup, Mapping | None):
            raise UsageError(f"eval_lineup is a dict from agents to policy names, not {self.eval_lineup!r}.")
        scale = None if self.correction_scale is None else tuple(np.ravel(self.correction_scale).tolist())
        for unit in scale or ():
            require_positive("correction_scale", unit)
        if scale is not None and self.base_policy is None:
            raise UsageError("correction_scale is the size of a correction to base_policy, which is not set.")
        given = {name: getattr(self, name) for name in STARTS if getattr(self, name) is not None}
        starts = {name: tuple(np.ravel(numbers).tolist()) for name, numbers in given.items()}
        for name, numbers in starts.items():
            for number in numbers:
                require_between(name, number, -math.inf)
        if (starts.get("base_gain") or starts.get("base_offset")) and self.base_policy is None:
            raise UsageError("base_gain and base_offset change the action of base_policy, which is not set.")
        can_stop = self.stop_at is not None or self.patience
        if can_stop and self.eval_every == 0:
            raise UsageError("stop_at and patience go by evaluations, and with eval_every=0 there are none.")
        tidied = {
            "total_time": None if self.total_time is None else as_seconds("total_time", self.total_time),
            "env_kwargs": as_kwargs(self.env_kwargs),
            "eval_env_kwargs": as_kwargs(self.eval_env_kwargs),
            "eval_lineup": {str(agent): name for agent, name in (self.eval_lineup or {}).items()},
            "eval_every": self.eval_every or (_EVAL_EVERY_TO_STOP if can_stop else self.eval_every),
            "info_keys": tuple(dict.fromkeys([*keys, self.best_by] if self.best_by else keys)),
            "correction_scale": scale,
            **starts,
            "critic_keys": tuple(self.critic_keys),
            "constraints": tuple(dict.fromkeys(Constraint.parse(text).text for text in texts)),
        }
        for name, value in tidied.items():
            object.__setattr__(self, name, value)

    @property
    def is_trimmed(self) -> bool:
        """Whether a new policy is the base policy with a gain or an offset, and not the base policy itself."""
        return bool(self.base_gain or self.base_offset)

    @property
    def episodes_to_score(self) -> int:
        return self.eval_episodes or (
            _GAMES if self.self_play else _EPISODES_TO_JUDGE if self.constraints else _EVAL_EPISODES
        )

    @property
    def episodes_to_judge(self) -> int | None:
        """For a last evaluation. None leaves it to `evaluate`, which plays as many as its verdicts need."""
        has_verdicts = bool(self.constraints) or self.baseline is not None or self.base_policy is not None
        return None if has_verdicts and not self.eval_episodes else self.episodes_to_score

    @property
    def has_env(self) -> bool:
        """Whether there is one to evaluate on."""
        return self.env is not None or self.eval_env is not None

    @property
    def limits(self) -> list[Constraint]:
        return list(map(Constraint.parse, self.constraints))

    @property
    def required_measures(self) -> list[Constraint]:
        """The info keys that every episode must give, each with how an episode's steps make one number of it."""
        return self.limits

    @property
    def keys_of_each_step(self) -> list[str]:
        """The info keys that every step must give."""
        return list(dict.fromkeys(one.key for one in self.required_measures if one.over != "end"))

    @property
    def measures(self) -> list[str]:
        """The names of the numbers that are kept of each episode, beside its return."""
        return list(dict.fromkeys([*self.info_keys, *(limit.measure for limit in self.limits)]))

    @property
    def keys_to_keep(self) -> list[str]:
        """Of the env's infos, from which those come."""
        return list(dict.fromkeys([*self.info_keys, *(limit.key for limit in self.limits)]))

    def seeds(self, purpose: Purpose, count: int, steps: int = 0) -> list[int]:
        """Below 2**31, which every env takes. A resumed run passes its `steps`, so as not to repeat its episodes."""
        words = np.random.SeedSequence(self.seed, spawn_key=(purpose, steps)).generate_state(count)
        return (words >> 1).tolist()  # type: ignore[no-any-return]

    def factories(self, default_num_envs: int = 1) -> list[Factory]:
        """One for each env to train on."""
        env = MissingEnv.refuse(self.env)
        return self._with_base(
            factories(env, self.num_envs, self.env_kwargs, atari=self.atari, default=default_num_envs)
        )

    def eval_factories(self) -> list[Factory]:
        """One for the env that scores are taken on, or for each entry of a list of them."""
        env, kwargs = (self.env, self.env_kwargs) if self.eval_env is None else (self.eval_env, {})
        made = factories(MissingEnv.refuse(env), None, {**kwargs, **self.eval_env_kwargs}, atari=self.atari)
        return self._with_base(made)

    def _with_base(self, made: list[Factory]) -> list[Factory]:
        """Factories that were the same object still are, since that tells copies from different envs."""
        if self.base_policy is None:
            return made
        rule = as_rule("base_policy", self.base_policy)
        if names_code(self.base_policy) and not isinstance(rule, PolicyRule):
            rule = absolute_name(self.base_policy)
        wrapped = {id(one): BaseActionFactory(one, rule, self.masks) for one in made}
        return [wrapped[id(one)] for one in made]

    def header(self) -> dict[str, Any]:
        """All that is stored of it but the algorithm, so that the run means the same after defaults have changed."""
        plain = [one.name for one in dataclasses.fields(self) if not one.metadata.get("apart")]
        return {
            "total_steps": self.total_steps,
            "total_time": self.total_time,
            "env": describe_env(self.env, self.env_kwargs),
            "eval_env": None if self.eval_env is None else describe_env(self.eval_env, {}),
            "eval_env_kwargs": describe_kwargs(self.eval_env_kwargs),
            "eval_lineup": self.eval_lineup or None,
            "start_from": self.start_from and str(self.start_from),
            "network": self.network and describe_network(self.network),
            "settings": {name: getattr(self, name) for name in plain},
        }


SETTINGS = {one.name: one for one in dataclasses.fields(Run)}
