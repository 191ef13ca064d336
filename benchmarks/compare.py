"""Compares settings by their time to solve, over many seeds and tasks, with a 95% interval on each ratio.

    python -m benchmarks.compare "solve-*" --settings "" "epochs=4" "learning_rate=3e-3, hidden=(64, 64)"

The first settings are the baseline. Each core runs one seed at a time, with the envs in the same process and with
compiled updates shared. Time runs from the first update on, without evaluating. So it is much quicker
than the `solve-*` workloads, which should confirm what it finds.
"""

import argparse
import ast
import contextlib
import dataclasses
import fnmatch
import itertools
import multiprocessing
import os
import time

import numpy as np

from benchmarks.solve import OVERRUN, TASKS, Clock, trainer_for

FIRST_SEED = 100  # The workloads that confirm a choice use other seeds.
_process = contextlib.ExitStack()


def parsed(text):
    """Gives the keywords of a text such as `epochs=4, hidden=(64, 64)`."""
    return {word.arg: ast.literal_eval(word.value) for word in ast.parse(f"f({text})", mode="eval").body.keywords}


def solve(name, settings, seed, most_seconds, kind=None):
    """Gives the seconds, the steps and the envs' share of the time. A run that gives up counts with those so far."""
    import canter

    task, settings = TASKS[name], dict(settings)
    kind = kind or getattr(canter, task.algorithm)
    own, layers = (
        {key: settings.pop(key) for key in [*settings] if key in one.__dataclass_fields__}
        for one in (kind, canter.Network)
    )
    network = dataclasses.replace(kind.default_network, **layers) if layers else None
    clock = Clock(time.time(), task.threshold)

    def score():
        is_near = max(trainer.evaluate(2).returns) >= task.threshold - abs(task.threshold) / 2
        return trainer.evaluate(10).mean if is_near else -np.inf

    def goes_on(trainer, progress):
        return (
            clock.goes_on(score, "updates" in progress.metrics)
            and clock.seconds < (clock.first_update or np.inf) + most_seconds
        )

    with trainer_for(task, seed, kind(**own), network=network, workers=0, eval_every=0, **settings) as trainer:
        shares = trainer.train(OVERRUN * task.steps, goes_on).time_shares
        sampling = shares["env_step"] + shares["env_reset"] + shares["acting"]
        return (
            clock.seconds - clock.first_update,
            trainer.steps,
            sampling / (sampling + shares["learning"] + shares["logging"]),
        )


def take_core(cores):
    from canter.collect.reuse import reusing

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [cores.get()])
    _process.enter_context(reusing())


def one_for_each_core():
    context = multiprocessing.get_context("spawn")
    usable, cores = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count()),
        context.Queue(),
    )
    for core in usable:
        cores.put(core)
    return context.Pool(len(usable), take_core, [cores])


def speedup(before, after):
    """From seconds `[tasks, seeds]`, gives the geometric mean of the medians' ratios, with a bootstrap interval."""
    rng, (tasks, seeds) = np.random.default_rng(0), np.shape(before)

    def typical(seconds):
        return np.log(np.median(seconds, -1)).mean(-1)

    def resampled(seconds):
        return typical(np.take_along_axis(np.array([seconds]), rng.integers(seeds, size=(4000, tasks, seeds)), 2))

    low, high = np.exp(np.quantile(resampled(before) - resampled(after), [0.025, 0.975]))
    return f"{np.exp(typical(before) - typical(after)):.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("patterns", nargs="+", help=f"which tasks, of {', '.join(TASKS)}")
    parser.add_argument("--settings", nargs="+", required=True, help='keywords for each contender; "" is the defaults')
    parser.add_argument("--seeds", type=int, default=10, help="for each task and contender (default: 10)")
    parser.add_argument("--most-seconds", type=float, default=60, help="after which a run gives up (default: 60)")
    options = parser.parse_args()
    names = [name for pattern in options.patterns for name in fnmatch.filter(TASKS, pattern)]
    seeds, contenders = range(FIRST_SEED, FIRST_SEED + options.seeds), list(map(parsed, options.settings))
    jobs = [(name, one, seed, options.most_seconds) for name, seed, one in itertools.product(names, seeds, contenders)]
    with one_for_each_core() as pool:
        found = np.reshape(pool.starmap(solve, jobs, 1), (len(names), len(seeds), len(contenders), -1))
    seconds, steps, _ = found.transpose(3, 2, 0, 1)
    print("| Settings | Task | Median seconds | Median steps | Times faster |\n|---|---|--:|--:|--:|")
    for at, text in enumerate(options.settings):
        for task, name in enumerate(names):
            ratio = speedup(seconds[0, [task]], seconds[at, [task]]) if at else ""
            medians = f"{np.median(seconds[at, task]):.3g} | {np.median(steps[at, task]):,.0f}"
            print(f"| {text or 'defaults'} | {name} | {medians} | {ratio} |")
        if at and len(names) > 1:
            print(f"| {text or 'defaults'} | all | | | {speedup(seconds[0], seconds[at])} |")


if __name__ == "__main__":
    main()
