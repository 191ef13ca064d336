"""The population workload on RLlib, with no remote runners. It does not import canter."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name: keeps Ray on loopback.
# With this file in its home, Ray does not ask the clouds' metadata services where it is.
home = tempfile.TemporaryDirectory()
Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
os.environ["HOME"] = home.name

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env

from benchmarks.envs import cartpoles

count = int(sys.argv[1])
torch.set_num_threads(1)
start = time.perf_counter()
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
ray_started = time.perf_counter() - start
register_env("cartpoles", lambda _: ParallelPettingZooEnv(cartpoles(count)))
config = (
    PPOConfig()
    .environment("cartpoles", disable_env_checking=True)
    .env_runners(num_env_runners=0)
    .multi_agent(policies={f"cart_{k}" for k in range(count)}, policy_mapping_fn=lambda agent, *_, **__: agent)
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
    .training(train_batch_size_per_learner=256, minibatch_size=64, num_epochs=4, lr=3e-4)
)
start = time.perf_counter()
algorithm = config.build_algo()
built = time.perf_counter() - start


def agent_steps():
    return sum(algorithm.train()["env_runners"]["num_agent_steps_sampled_lifetime"].values())


before, start = agent_steps(), time.perf_counter()
after = [agent_steps() for _ in range(5)][-1]
speed = float(after - before) / (time.perf_counter() - start)
print("\n" + json.dumps({"value": speed, "built in s": built, "Ray started in s": ray_started}))
