"""What ragged observations, memory and a large replay cost."""

import statistics
import time
from functools import partial

import numpy as np

import canter
from benchmarks.envs import FACTORIES, Entities
from benchmarks.harness import Workload


class PaddedPooling:
    """The default encoder for sets, as it must be written for padded ones."""

    def init(self, rng, space):
        return {
            "w0": rng.normal(0, 0.3, (10, 64)),
            "b0": np.zeros(64),
            "w1": rng.normal(0, 0.1, (64, 64)),
            "b1": np.zeros(64),
        }

    def apply(self, ops, params, obs):
        xp, present = ops.xp, obs["present"].astype(np.float32)[..., None]
        hidden = ops.relu(obs["entities"].reshape(-1, 10) @ params["w0"] + params["b0"])
        hidden = ops.relu(hidden @ params["w1"] + params["b1"]).reshape(len(present), 100, 64) * present
        count = present.sum(1)
        return xp.concatenate([hidden.sum(1) / xp.maximum(count, 1), hidden.max(1), xp.log1p(count)], -1)


def seconds_per_round(trainer, steps, phase=None):
    """Of each round, or of one phase of it."""
    totals, start = [0.0], time.perf_counter()

    def note(_, progress):
        totals.append((time.perf_counter() - start) * (progress.time_shares[phase] if phase else 1))

    trainer.train(steps, note)
    return np.diff(totals)


def entities(padded):
    env = partial(Entities, padded)
    with canter.Collector(env, num_envs=16) as collector:
        obs = collector.collect(128).obs
    network = canter.Network(encoder=PaddedPooling() if padded else None)
    with canter.Trainer(env, canter.PPO(epochs=4), network=network) as trainer:
        learning = seconds_per_round(trainer, 2048 * (6 if padded else 30), "learning")
        compiles = trainer._policies.populations[0].compiled.compiles
    row_bytes = (obs["entities"] if padded else obs).nbytes / 2048
    return {"value": 2048 / statistics.median(learning[1:]), "bytes per observation": row_bytes, "compiles": compiles}


def time_to_first_update(rollout_steps):
    """From before construction to the start of the first update, the first rollout included."""
    start = time.perf_counter()
    algorithm = canter.PPO(rollout_steps=rollout_steps, minibatch_size=24 * rollout_steps, epochs=4)
    network = canter.Network(hidden=(64,), memory=64, layer_norm=True)
    with canter.Trainer(FACTORIES["blind-cartpole"], algorithm, network=network, num_envs=24) as trainer:
        summary = trainer.train(1)
        return {"value": time.perf_counter() - start - summary.seconds * summary.time_shares["learning"]}


def replay_round(stored):
    algorithm = canter.DQN(buffer_size=stored, warmup_steps=stored, rollout_steps=16, updates=128)
    with canter.Trainer(FACTORIES["cartpole"], algorithm, num_envs=16) as trainer:
        trainer.train(stored + 1024)
        return {"value": 1000 * statistics.median(seconds_per_round(trainer, 256 * 100))}


WORKLOADS = {
    "entities": Workload("rows learnt/s", {"canter": partial(entities, False), "padded": partial(entities, True)}),
    "lstm-start": Workload(
        "s", {"canter": partial(time_to_first_update, 1024), "32 steps": partial(time_to_first_update, 32)}
    ),
    "replay": Workload(
        "ms/round", {"canter": partial(replay_round, 1_000_000), "10k stored": partial(replay_round, 10_000)}
    ),
}
