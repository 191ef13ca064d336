"""Reinforcement learning at the speed of your own Python environment."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from canter.collect.collector import Collector as Collector
    from canter.data.batch import Batch as Batch
    from canter.data.ragged import Ragged as Ragged
    from canter.diagnose.doctor import doctor as doctor
    from canter.errors import ContractError as ContractError
    from canter.errors import UsageError as UsageError
    from canter.errors import WorkerError as WorkerError
    from canter.learn.dqn import DQN as DQN
    from canter.learn.flax_encoder import from_flax as from_flax
    from canter.learn.off_policy import OffPolicyAlgorithm as OffPolicyAlgorithm
    from canter.learn.off_policy import Trainable as Trainable
    from canter.learn.on_policy import OnPolicyAlgorithm as OnPolicyAlgorithm
    from canter.learn.ppo import PPO as PPO
    from canter.learn.sac import SAC as SAC
    from canter.learn.td3 import TD3 as TD3
    from canter.nets.network import Network as Network
    from canter.nets.policy import Policy as Policy
    from canter.nets.pytorch.encoder import from_torch as from_torch
    from canter.store.policies import load_policy as load_policy
    from canter.study.tuning import tune as tune
    from canter.train.loading import load as load
    from canter.train.trackers import MLflowLogger as MLflowLogger
    from canter.train.trackers import WandbLogger as WandbLogger
    from canter.train.trainer import Trainer as Trainer
    from canter.vector.gymnasium_env import VectorEnv as VectorEnv
    from canter.vector.gymnasium_env import make_vec as make_vec
    from canter.workers.ray.setting import Ray as Ray

__version__ = "0.1.0"

# Each name loads on first use, so that workers and users of a stored policy never import JAX.
_HOMES = {
    "Batch": "data.batch",
    "Collector": "collect.collector",
    "ContractError": "errors",
    "DQN": "learn.dqn",
    "MLflowLogger": "train.trackers",
    "Network": "nets.network",
    "OffPolicyAlgorithm": "learn.off_policy",
    "OnPolicyAlgorithm": "learn.on_policy",
    "PPO": "learn.ppo",
    "Policy": "nets.policy",
    "Ragged": "data.ragged",
    "Ray": "workers.ray.setting",
    "SAC": "learn.sac",
    "TD3": "learn.td3",
    "Trainable": "learn.off_policy",
    "Trainer": "train.trainer",
    "UsageError": "errors",
    "VectorEnv": "vector.gymnasium_env",
    "WandbLogger": "train.trackers",
    "WorkerError": "errors",
    "doctor": "diagnose.doctor",
    "from_flax": "learn.flax_encoder",
    "from_torch": "nets.pytorch.encoder",
    "load": "train.loading",
    "load_policy": "store.policies",
    "make_vec": "vector.gymnasium_env",
    "tune": "study.tuning",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'canter' has no attribute {name!r}")
    globals()[name] = found = getattr(importlib.import_module(f"canter.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
