"""Acting and evaluating."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import canter
from benchmarks.collecting import hundred, in_turns
from benchmarks.harness import Workload
from benchmarks.width.common import SIZES, Noise
from canter.machine import usable_cores


def trained(env, steps, **settings):
    """Gives a trainer whose policy has statistics of its observations, as any real policy does."""
    trainer = canter.Trainer(env, canter.PPO(gamma=0.99), eval_every=0, **settings)
    trainer.train(steps)
    return trainer


def acting(size, rows):
    """With no rows it times `act`, and otherwise `act_batch`."""
    import onnxruntime

    numbers, hidden = SIZES[size]
    with trained(partial(Noise, numbers), 1, network=canter.Network(hidden=hidden, memory=0), workers=0) as trainer:
        policy, obs = trainer.policy, np.random.default_rng(0).uniform(-1, 1, (rows or 1, numbers)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It would take canter's turns too.
        session = onnxruntime.InferenceSession(policy.to_onnx(Path(folder) / "policy.onnx"), options)
    ours = partial(policy.act_batch, obs) if rows else partial(policy.act, obs[0])
    figures = in_turns(hundred(ours), hundred(partial(session.run, None, {"obs": obs})), "peer", turns=5)
    return {"value": 1e6 / figures["value"], "ONNX Runtime": 1e6 / figures["peer"]}


def evaluating(env, episodes, is_traced):
    """The limit is collecting with the same policy on as many envs as an evaluation has, which is one for each core."""
    with trained(env, 20_000) as trainer, tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.csv" if is_traced else None

        def evaluate():
            return sum(one.length for one in trainer.evaluate(episodes, deterministic=False, trace=trace).episodes)

        with canter.Collector(env, num_envs=(cores := usable_cores())) as collector:
            collector.set_policy(trainer.policy)
            steps = evaluate() // cores
            return in_turns(evaluate, lambda: collector.collect(steps).reward.size, "collecting", turns=7)


EVALUATIONS = {"cartpole": ("CartPole-v1", 200), "lunar": ("LunarLander-v3", 60), "cheetah": ("HalfCheetah-v5", 16)}
WORKLOADS = {
    **{f"act-{size}": Workload("µs", {"canter": partial(acting, size, 0)}) for size in SIZES},
    **{f"act-batch-{size}": Workload("µs", {"canter": partial(acting, size, 256)}) for size in SIZES},
    **{
        f"{'trace' if is_traced else 'evaluate'}-{name}": Workload(
            "steps/s", {"canter": partial(evaluating, *task, is_traced)}
        )
        for is_traced in (False, True)
        for name, task in EVALUATIONS.items()
    },
}
