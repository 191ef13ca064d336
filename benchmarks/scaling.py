"""Overlap, many workers, and Ray."""

from functools import partial

import canter
from benchmarks.envs import Delayed
from benchmarks.harness import Workload, rate
from benchmarks.training import TASKS, ours


def sleepy_training(overlap):
    """The env sleeps for about as long in a round as the learner works, which a first short run measures."""
    algorithm = canter.PPO(rollout_steps=128, minibatch_size=64, epochs=40)
    with canter.Trainer(partial(Delayed, "cartpole", 0.0, True), algorithm, num_envs=16) as trainer:
        trainer.train(2048)
        summary = trainer.train(5 * 2048)
    seconds = summary.seconds * summary.time_shares["learning"] / (5 * 128)
    with canter.Trainer(
        partial(Delayed, "cartpole", seconds, True), algorithm, num_envs=16, workers=16, overlap=overlap
    ) as trainer:
        trainer.train(2048)
        summary = trainer.train(25 * 2048)
    return {"value": summary.steps / summary.seconds}


def sleepy_workers(workers):
    with canter.Collector(partial(Delayed, "cartpole", 0.005, True), num_envs=workers, workers=workers) as collector:
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        return {"value": rate(lambda: collector.collect(128).reward.size)}


WORKLOADS = {
    "overlap-sleepy": Workload(
        "steps/s", {"canter": partial(sleepy_training, True), "taking turns": partial(sleepy_training, False)}
    ),
    "workers-sleepy": Workload(
        "steps/s", {"canter": partial(sleepy_workers, 32), "1 worker": partial(sleepy_workers, 1)}
    ),
    "scale-lunar": Workload(
        "steps/s",
        {
            "canter": partial(ours, TASKS["ppo-lunar"], workers=2),
            "with overlap": partial(ours, TASKS["ppo-lunar"], workers=2, overlap=True),
            "on Ray": lambda: ours(TASKS["ppo-lunar"], workers=canter.Ray(2)),
        },
    ),
}
