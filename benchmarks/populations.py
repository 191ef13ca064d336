"""One parallel env of N independent CartPoles, with a 64×64 policy each."""

import json
import os
import resource
import statistics
import subprocess
import time
from functools import partial

import canter
from benchmarks.envs import cartpoles
from benchmarks.harness import Workload

ROUND = 256


def ours(count, algorithm="PPO", everyone_acts=False, value="speed"):
    """Rounds 2 to 6 give the speed. Start-up is construction and the first round, less a steady round."""
    if algorithm == "PPO":
        settings = canter.PPO(rollout_steps=ROUND, minibatch_size=64, epochs=4, learning_rate=3e-4)
    else:
        settings = canter.DQN(rollout_steps=ROUND, warmup_steps=0, updates=16, buffer_size=10_000)
    make, network = canter.Trainer, canter.Network(hidden=(64, 64))
    start = time.perf_counter()
    with make(
        partial(cartpoles, count, everyone_acts), settings, network=network, num_envs=1, policy_for=str
    ) as trainer:
        trainer.train(ROUND)
        first = time.perf_counter() - start
        rounds = [trainer.train(ROUND) for _ in range(5)]
    figures = {
        "speed": sum(summary.agent_steps for summary in rounds) / sum(summary.seconds for summary in rounds),
        "start-up s": first - statistics.median(summary.seconds for summary in rounds),
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    return {"value": figures.pop(value), **figures}


def rllib(count):
    """RLlib pins another Gymnasium, so it runs in an environment of its own."""
    if "RLLIB_PYTHON" not in os.environ:
        raise SystemExit('set RLLIB_PYTHON to a Python that has "ray[rllib]", torch and pettingzoo')
    command = [os.environ["RLLIB_PYTHON"], "-m", "benchmarks.rllib", str(count)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def start_up(algorithm):
    contenders = {"canter": 1000, "1 policy": 1}
    return Workload(
        "s", {name: partial(ours, count, algorithm, value="start-up s") for name, count in contenders.items()}
    )


WORKLOADS = {
    **{
        f"population-{count}": Workload(
            "agent steps/s", {"canter": partial(ours, count), "RLlib": partial(rllib, count)}, slow=frozenset({"RLlib"})
        )
        for count in (30, 200)
    },
    "population-growth": Workload(
        "agent steps/s",
        {
            name: partial(ours, n, everyone_acts=True)
            for name, n in {"canter": 100, "110 policies": 110, "1,000 policies": 1000}.items()
        },
    ),
    "population-start-ppo": start_up("PPO"),
    "population-start-dqn": start_up("DQN"),
}
