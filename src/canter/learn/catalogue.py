"""The algorithms, by the names that the command and stored runs use."""

from typing import Any

from canter.learn.dqn import DQN
from canter.learn.ppo import PPO
from canter.learn.sac import SAC

ALGORITHMS: dict[str, Any] = {"ppo": PPO, "dqn": DQN, "sac": SAC}
