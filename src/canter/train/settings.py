"""The settings of a run that belong neither to the algorithm nor to the network."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

from canter.errors import UsageError, require_between, require_choice, require_counts

_EVAL_EVERY_TO_STOP = 20_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is a keyword of `Trainer` and a flag of `canter train`, and is stored with the run."""

    num_envs: int | None = None
    """Copies of the env. By default 16 for PPO, and 1 for DQN, SAC and TD3, or a batched env's own size."""
    seed: int = 0
    """The same seed and workers give the same run."""
    normalize: bool | None = None
    """Standardise observations and scale rewards by running statistics. By default on, without your own encoder."""
    overlap: bool = False
    """Collect the next rollout, with weights one round old, while the learner updates."""
    eval_every: int | None = None
    """Steps between evaluations, which decide the best checkpoint. Without them, the training return does."""
    eval_episodes: int = 10
    """Episodes in each of those evaluations."""
    info_keys: Sequence[str] = ()
    """Keys of the env's info whose values at the end of an episode are logged."""
    best_by: str | None = None
    """The info key whose highest mean marks the best checkpoint. By default the return does."""
    stop_at: float | None = None
    """End the run once an evaluation's mean return reaches this. It sets eval_every to 20,000 if that is not set."""
    patience: int | None = None
    """End the run after this many evaluations in a row with no new best. It sets eval_every likewise."""
    checkpoint_every: int = 100_000
    """Steps between checkpoints."""
    masks: bool = True
    """Obey the env's action mask, if it has one."""
    obs_keys: Sequence[str] | None = None
    """The fields of a Dict observation to learn from. By default all."""
    critic_keys: Sequence[str] = ()
    """The fields of a Dict observation that only the critic reads. The policy then acts without them."""
    atari: bool = False
    """Wrap the env as is usual for Atari (84×84 grey, 4 frames skipped and stacked), and learn from clipped rewards."""
    act_in: Literal["workers", "caller"] | None = None
    """Where the policy acts. By default in the workers, unless the network is heavy."""
    timeout: float | None = None
    """Seconds after which one call of an env counts as hung."""
    restarts: int = 0
    """How many times in all a dead or hung worker is rebuilt."""

    def __post_init__(self) -> None:
        require_counts(self, "seed", "restarts", least=0)
        require_counts(self, "eval_episodes", "checkpoint_every")
        require_counts(self, "num_envs", "eval_every", "patience", optional=True)
        keys = self.info_keys
        if isinstance(keys, str) or not isinstance(keys, Iterable) or not all(isinstance(key, str) for key in keys):
            raise UsageError(f"info_keys must be a list of keys, as in ['profit'], not {keys!r}.")
        if isinstance(self.critic_keys, str) or not isinstance(self.critic_keys, Iterable):
            raise UsageError(f"critic_keys must be a list of keys, not {self.critic_keys!r}.")
        object.__setattr__(self, "critic_keys", tuple(self.critic_keys))
        if not isinstance(self.best_by, str | None):
            raise UsageError(f"best_by must be a key of the env's info, not {self.best_by!r}.")
        object.__setattr__(self, "info_keys", tuple(dict.fromkeys([*keys, *filter(None, [self.best_by])])))
        if self.stop_at is not None:
            require_between("stop_at", self.stop_at, -math.inf)
        if self.eval_every is None and (self.stop_at is not None or self.patience):
            object.__setattr__(self, "eval_every", _EVAL_EVERY_TO_STOP)
        for name in ("overlap", "masks", "atari"):
            require_choice(name, getattr(self, name), (False, True))
        require_choice("normalize", self.normalize, (None, False, True))
        require_choice("act_in", self.act_in, (None, "workers", "caller"))


class Purpose(IntEnum):
    """What a seed is for. Seeds for different purposes, or of different runs, have nothing to do with one another."""

    ENVS, ACTING, MATCHMAKING, EVALUATION = range(4)


def derive_seeds(seed: int, purpose: Purpose, count: int, steps: int = 0) -> list[int]:
    """Below 2**31, which every env takes. A resumed run passes its `steps`, so as not to replay its first episodes."""
    words = np.random.SeedSequence(seed, spawn_key=(purpose, steps)).generate_state(count)
    return (words >> 1).tolist()  # type: ignore[no-any-return]
