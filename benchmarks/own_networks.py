"""PyTorch modules: as the encoder in training, and as the policy that collects."""

import time
from dataclasses import replace
from functools import partial

import canter
from benchmarks import training
from benchmarks.envs import FACTORIES
from benchmarks.harness import Workload, rate

TASK = replace(training.TASKS["ppo-lunar"], steps=262_144)
ENVS, STEPS = 16, 256


def extractor_class():
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, 64)
            self.layers = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())

        def forward(self, observations):
            return self.layers(observations)

    return Extractor


def encoder_in_canter():
    encoder = canter.from_torch(extractor_class()(FACTORIES["lunar"]().observation_space))
    return training.ours(replace(TASK, network={"encoder": encoder}))


def encoder_in_stable_baselines():
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(1)
    arguments = training.sb3_arguments(TASK)
    arguments["policy_kwargs"]["features_extractor_class"] = extractor_class()
    model = PPO("MlpPolicy", DummyVecEnv([FACTORIES["lunar"]] * TASK.num_envs), seed=0, **arguments)
    start = time.perf_counter()
    model.learn(32_768)
    return {"value": model.num_timesteps / (time.perf_counter() - start), "first steps only:": model.num_timesteps}


def policy_module():
    import torch

    from benchmarks.torch_policy import Policy

    torch.set_num_threads(1)
    return Policy()


def collect_in_canter(act_in):
    """The weights are sent before each rollout, as a learner would send them."""
    with canter.Collector(FACTORIES["lunar"], module := policy_module(), num_envs=ENVS, act_in=act_in) as collector:

        def rollout():
            collector.set_policy(module)
            return collector.collect(STEPS).reward.size

        return {"value": rate(rollout, 4.0)}


def collect_in_torchrl(sync):
    from tensordict.nn import TensorDictModule
    from torchrl import collectors, envs

    def half():
        return envs.SerialEnv(
            ENVS // 2, lambda: envs.GymWrapper(FACTORIES["lunar"](), categorical_action_encoding=True)
        )

    policy = TensorDictModule(policy_module(), in_keys=["observation"], out_keys=["action"])
    kind = collectors.MultiSyncCollector if sync else collectors.MultiAsyncCollector
    collector = kind([half, half], policy, frames_per_batch=ENVS * STEPS // (1 if sync else 2))
    batches = iter(collector)

    def rollout():
        collector.update_policy_weights_()
        return next(batches).numel()

    try:
        return {"value": rate(rollout, 6.0)}
    finally:
        collector.shutdown()


WORKLOADS = {
    "torch-encoder": Workload(
        "steps/s", {"canter": encoder_in_canter, "Stable-Baselines3": encoder_in_stable_baselines}
    ),
    "collect-torch": Workload(
        "steps/s",
        {
            "canter": partial(collect_in_canter, "workers"),
            "acting in the caller": partial(collect_in_canter, "caller"),
            "TorchRL, sync": partial(collect_in_torchrl, True),
            "TorchRL, async": partial(collect_in_torchrl, False),
        },
    ),
}
