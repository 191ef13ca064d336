"""Overlap and many workers on envs that sleep, and the model of a round's time."""

from functools import partial

import canter
from benchmarks.envs import FACTORIES, Delayed
from benchmarks.harness import Workload, rate
from benchmarks.training import TASKS


def sleepy_training(width):
    """The env sleeps for about as long in a round as the learner works, which a first short run measures."""
    algorithm, network = (
        canter.PPO(rollout_steps=128, minibatch_size=64, epochs=40),
        canter.Network(hidden=(width,) * 2),
    )

    def train(sleep, rounds, **options):
        env = partial(Delayed, "cartpole", sleep, True)
        with canter.Trainer(env, algorithm, network=network, num_envs=16, **options) as trainer:
            trainer.train(2048)
            return trainer.train(rounds * 2048)

    first = train(0.0, 3)
    sleep = first.seconds * first.time_shares["learning"] / (3 * 128)
    overlapped, in_turns = (train(sleep, 15, workers=16, overlap=overlap).seconds for overlap in (True, False))
    return {"value": in_turns / overlapped, "ms asleep a step": 1e3 * sleep}


def sleepy_workers(workers):
    with canter.Collector(partial(Delayed, "cartpole", 0.005, True), num_envs=workers, workers=workers) as collector:
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        return {"value": rate(lambda: collector.collect(128).reward.size)}


def steady_round(env, workers, num_envs):
    """The seconds of a round of 256 steps with `ppo-lunar`'s settings, by phase."""
    algorithm = canter.PPO(**TASKS["ppo-lunar"].settings | {"rollout_steps": 256})
    with canter.Trainer(env, algorithm, num_envs=num_envs, workers=workers) as trainer:
        trainer.train(1)
        summary = trainer.train(6 * 256 * num_envs)
    return {phase: share * summary.seconds / 6 for phase, share in summary.time_shares.items()}


def round_model(sleep, workers, num_envs):
    """The model of docs/scaling.md, with its constants from other runs, against a measured round."""
    with canter.Collector(FACTORIES["cartpole"], num_envs=16, workers=16) as collector:
        message = 1 / rate(lambda: collector.collect(1).reward.size, 1.0)
    one, rows = steady_round(FACTORIES["lunar"], 1, 8), 256 * 8
    step, act = (one["env_step"] + one["env_reset"]) / rows, one["acting"] / 256
    carry, learn = (one["waiting"] - message) / rows, one["learning"] / rows
    predicted = 256 * (num_envs / workers * (step + sleep) + act) + workers * message + 256 * num_envs * (carry + learn)
    measured = sum(
        steady_round(
            partial(Delayed, "lunar", sleep, True) if sleep else FACTORIES["lunar"], workers, num_envs
        ).values()
    )
    constants = {"step": step, "act": act, "message": message, "carry": carry, "learn": learn}
    return {"value": measured / predicted, "measured ms": 1e3 * measured} | {
        f"{k} µs": 1e6 * v for k, v in constants.items()
    }


WORKLOADS = {
    "model-2-workers": Workload("× predicted", {"canter": partial(round_model, 0, 2, 16)}),
    "model-32-sleepy": Workload("× predicted", {"canter": partial(round_model, 0.005, 32, 32)}),
    **{
        f"overlap-sleepy-{width}": Workload("× taking turns", {"canter": partial(sleepy_training, width)})
        for width in (64, 192)
    },
    "workers-sleepy": Workload(
        "steps/s", {"canter": partial(sleepy_workers, 32), "1 worker": partial(sleepy_workers, 1)}
    ),
}
