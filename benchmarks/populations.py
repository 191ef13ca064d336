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


def ours(count, algorithm="PPO", everyone_acts=False, value="speed", steps=256, policy_for=str):
    """Rounds 2 to 6 give the speed. Start-up is construction and the first round, less a steady round."""
    if algorithm == "PPO":
        settings = canter.PPO(rollout_steps=steps, minibatch_size=64, epochs=4, learning_rate=3e-4)
    else:
        settings = canter.DQN(rollout_steps=steps, warmup_steps=0, updates=max(steps // 16, 1), buffer_size=10_000)
    env, make, network = partial(cartpoles, count, everyone_acts), canter.Trainer, canter.Network(hidden=(64, 64))
    start = time.perf_counter()
    with make(env, settings, network=network, num_envs=1, policy_for=policy_for) as trainer:
        trainer.train(steps)
        first = time.perf_counter() - start
        rounds = [trainer.train(steps) for _ in range(5)]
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
    """Rounds are short and all alike here, or the noise in the round that is subtracted would drown the figure."""

    def seconds(count, **options):
        return {"value": ours(count, algorithm, True, "start-up s", steps=16, **options)["value"]}

    contenders = {
        "canter": partial(seconds, 1000),
        "1 policy, 1 agent": partial(seconds, 1),
        "1 policy, the same 1,000 agents": partial(seconds, 1000, policy_for=None),
    }
    return Workload("s", contenders)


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
