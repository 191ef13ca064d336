"""What watching costs, whether healthy envs are left in peace, and the trading example at full size."""

import re
import statistics
import time
from functools import partial

import numpy as np
import psutil

import canter
from benchmarks.harness import Workload
from benchmarks.observations import seconds_per_round
from benchmarks.stepping import beside_a_busy_process
from examples import trading

HEALTHY = [
    *("CartPole-v1", "Acrobot-v1", "LunarLander-v3", "BipedalWalker-v3", "Hopper-v5", "HalfCheetah-v5"),
    *("ALE/Pong-v5", "MiniGrid-DoorKey-8x8-v0", "classic/connect_four-v3", "mpe/simple_spread-v4"),
]
KNOWN_CAUSES = {
    "highway-fast-v0": "KinematicObservation|numpy.clip",
    "classic/chess-v6": "mirror",
    "mpe/simple_spread-v4": "__getattr__",
    "MiniGrid-DoorKey-8x8-v0": "Wall|Grid.slice|Grid.encode|Grid.process_vis",
}
"""By published env, the code whose mending is known to speed it up. MiniGrid's is that of `gen_obs`."""


def known_causes():
    """The place of each known cause among the doctor's lines, and the number that are among its first three."""
    places = {}
    for env, cause in KNOWN_CAUSES.items():
        lines = canter.doctor(env, seconds=5, bypass_checks=False).profile
        places[env] = 1 + [bool(re.search(cause, f"{line.function} {line.calls}")) for line in lines].index(True)
    return {"value": sum(place <= 3 for place in places.values()), **places}


def cost_of_timings():
    """Rollouts of 8 CartPoles with all timing and profiling, against the bare loop over the same envs, in turns."""
    with canter.Collector("CartPole-v1", num_envs=8, workers=0) as collector:
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        envs = collector._pool.backend.worker.env_batch
        timed, ratios = envs.step, []

        def bare(actions):
            return envs._step(envs.steps, envs._split(actions))

        for _ in range(20):
            seconds = {timed: 0.0, bare: 0.0}
            for step in (timed, bare, bare, timed) * 10:
                envs.step, start = step, time.perf_counter()
                collector.collect(128)
                seconds[step] += time.perf_counter() - start
            ratios.append(seconds[timed] / seconds[bare])
    # A median would hide the few rollouts that hold a traced call, so each ratio is of many rollouts.
    return {"value": 100 * (statistics.median(ratios) - 1)}


def cost_of_learning_checks(algorithm, steps):
    """Their share of a run on CartPole, whose rounds are about the cheapest there are. Compiling is left out."""
    with canter.Trainer("CartPole-v1", getattr(canter, algorithm)()) as trainer:
        trainer.train(4096)
        [diagnosis] = [one for one in trainer._runner.extensions if one.name == "diagnosis"]
        check, seconds = diagnosis._check_learning, []

        def timed(*args):
            start, findings = time.perf_counter(), list(check(*args))
            seconds.append(time.perf_counter() - start)
            return findings

        diagnosis._check_learning = timed
        summary = trainer.train(steps)
    return {"value": 100 * sum(seconds) / summary.seconds}


def false_alarms(runs=1, seconds=6):
    """Findings about speed or memory, and those of them whose advice promises less than a tenth or names no gain."""
    found = [
        (env, finding)
        for env in HEALTHY * runs
        for finding in canter.doctor(env, seconds=seconds).findings
        if finding.kind != "contract"
    ]
    gains = [re.search(r"at most ([\d.]+) times", finding.advice) for _, finding in found]
    small = sum(not gain or float(gain[1]) < 1.1 for gain in gains)
    return {"value": small, "runs": runs * len(HEALTHY), **{f"{env} {finding.kind}": 1 for env, finding in found}}


def seconds_to_name_the_line(training):
    start = time.perf_counter()
    if training:
        with trading.trainer(trading.SlowTrading) as trainer:
            findings = trainer.train(10**6, lambda _, p: not any(f.where for f in p.findings)).findings
    else:
        findings = canter.doctor(trading.SlowTrading).findings
    assert any("np.diff" in finding.message and "net_worths" in finding.message for finding in findings)
    return {"value": time.perf_counter() - start}


def mended_run():
    with trading.trainer() as trainer:
        rounds = seconds_per_round(trainer, 5_000_000)
    return {"value": np.median(rounds[-20:]) / np.median(rounds[1:21]), "s per round": np.median(rounds)}


def copies_of_a_table():
    """The workers' proportional memory once every env has read all of a 400 MB table, over that with a tiny one."""

    def workers_memory(table):
        with canter.Collector(partial(trading.MendedTrading, table), num_envs=16) as collector:
            collector._pool.visit(lambda env: env.table.sum(), dict.fromkeys(range(16), ()), "")
            return sum(child.memory_full_info().pss for child in psutil.Process().children())

    table = np.ones((400_000_000 // 28, 7), np.float32)
    return {"value": (workers_memory(table) - workers_memory(table[:100])) / table.nbytes}


WORKLOADS = {
    "timings": Workload("% slower", {"canter": cost_of_timings}),
    "known-causes": Workload("of 4", {"canter": known_causes}),
    "learning-checks": Workload(
        "% of the time",
        {
            "canter": partial(cost_of_learning_checks, "PPO", 100_000),
            "DQN": partial(cost_of_learning_checks, "DQN", 50_000),
        },
    ),
    "healthy": Workload(
        "findings", {"canter": false_alarms, "busy": partial(beside_a_busy_process, false_alarms)}, rounds=1
    ),
    "trading-doctor": Workload("s", {"canter": partial(seconds_to_name_the_line, False)}, rounds=1),
    "trading-warning": Workload("s", {"canter": partial(seconds_to_name_the_line, True)}, rounds=1),
    "trading-mended": Workload("× time per round", {"canter": mended_run}, rounds=1),
    "trading-table": Workload("copies", {"canter": copies_of_a_table}),
}
