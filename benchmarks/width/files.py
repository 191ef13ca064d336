"""Exporting, loading, checkpoints and reports. Each figure is the library's, with the whole command's beside it."""

import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import canter
from benchmarks.harness import Workload
from benchmarks.width.common import NOISE, SIZES, command_seconds, python_seconds, seconds

REPLAYS = {"small": 20_000, "large": 300_000}
ROUNDS = {"small": 100, "large": 10_000}


@contextlib.contextmanager
def stored_run(size, algorithm=None, steps=1, **settings):
    """Gives an open trainer, and the folder of its run."""
    numbers, hidden = SIZES[size]
    settings = {"network": canter.Network(hidden=hidden, memory=0), "env_kwargs": {"size": numbers}} | settings
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        with canter.Trainer(NOISE, algorithm or canter.PPO(gamma=0.99), out=out, workers=0, **settings) as trainer:
            trainer.train(steps)
            yield trainer, out


def exporting(size):
    import onnx

    with stored_run(size) as (trainer, out):
        file = out / "policy.onnx"
        return {
            "value": 1e3 * seconds(partial(trainer.policy.to_onnx, file)),
            "ms to check and save the graph": 1e3
            * seconds(
                partial(lambda model: (onnx.checker.check_model(model), onnx.save(model, file)), onnx.load(file))
            ),
            "command s": command_seconds("export", out, file),
            "s to import onnx": python_seconds("-c", "import gymnasium, onnx"),
        }


def loading(size):
    import safetensors.numpy

    with stored_run(size) as (_, out):
        return {
            "value": 1e3 * seconds(partial(canter.load_policy, out)),
            "ms to read the file": 1e3 * seconds(partial(safetensors.numpy.load_file, out / "best.safetensors")),
            "evaluate command s": command_seconds("evaluate", out, "--env", NOISE, "--episodes", 10),
            "s to import gymnasium": python_seconds("-c", "import gymnasium"),
        }


def full_replay(size):
    """The run never leaves its warm-up, so filling the replay costs little."""
    rows = REPLAYS[size]
    algorithm = canter.DQN(buffer_size=rows, warmup_steps=10 * rows, gamma=0.99, n_steps=1)
    return stored_run(size, algorithm, rows, num_envs=16, eval_every=0)


def saving(size):
    with full_replay(size) as (trainer, out):
        file = trainer.save(out / "copy.safetensors")
        data = np.fromfile(file, np.uint8)

        def write():
            with open(out / "plain", "wb") as plain:
                plain.write(data)
                plain.flush()
                os.fsync(plain.fileno())

        ours = 1e3 * seconds(partial(trainer.save, file))
        return {"value": ours, "ms to write the bytes": 1e3 * seconds(write), "MB": data.size / 1e6}


def resuming(size):
    with full_replay(size) as (trainer, out):
        trainer.close()
        fresh = partial(canter.Trainer, NOISE, canter.DQN(), workers=0, env_kwargs={"size": SIZES[size][0]})
        return {
            "value": 1e3 * seconds(lambda: canter.load(out, env=NOISE).close()),
            "ms to read the bytes": 1e3 * seconds((out / "latest.safetensors").read_bytes),
            "ms to build a new trainer": 1e3 * seconds(lambda: fresh().close()),
            "command s": command_seconds("train", NOISE, "--resume", "--out", out, "--steps", trainer.steps),
        }


def reporting(size):
    import pandas

    from canter.report.page import write_report

    algorithm = canter.PPO(gamma=0.99, rollout_steps=4, epochs=1)
    with stored_run("small", algorithm, 4 * ROUNDS[size], num_envs=1) as (_, out):
        return {
            "value": 1e3 * seconds(partial(write_report, out)),
            "ms for pandas to read the metrics": 1e3 * seconds(partial(pandas.read_csv, out / "metrics.csv")),
            "command s": command_seconds("report", out),
            "s to import matplotlib": python_seconds("-c", "import matplotlib.figure"),
        }


FEATURES = {"export": exporting, "load": loading, "checkpoint": saving, "resume": resuming, "report": reporting}
WORKLOADS = {
    f"{name}-{size}": Workload("ms", {"canter": partial(feature, size)}, rounds=1)
    for name, feature in FEATURES.items()
    for size in SIZES
}
