"""`canter train`."""

import contextlib
import dataclasses
import itertools
import json
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from canter.cli import evaluate, video
from canter.cli.display import Display, describe_shares, describe_speed
from canter.cli.flags import typed
from canter.cli.seeds import best_seed
from canter.cli.train_flags import SharedFlags, among, folder_name, given_algorithm, given_settings, run_settings
from canter.collect.fixed_players import as_baseline
from canter.collect.reuse import reusing
from canter.envs.lookup import resolve
from canter.errors import UsageError, as_seconds, require_count
from canter.learn.catalogue import algorithm_name, find_algorithm, recall_algorithm
from canter.learn.interface.algorithm import replaced
from canter.learn.interface.offline import OfflineAlgorithm
from canter.nets.network import Network
from canter.score.players import Players
from canter.store.checkpoint import LATEST, Checkpoint, checkpoint_file, handed_over
from canter.store.env_record import describe_env, same_source
from canter.store.folder import read_header
from canter.store.policies import read_network
from canter.store.recall import StoredRun
from canter.store.run import Run
from canter.train.loading import resumed
from canter.train.trainer import Trainer

_RUNS = Path("runs")
_STEPS, _UPDATES = 1_000_000, 50_000
_MOST_TO_START, _NEAR_ENOUGH = 0.2, 0.03  # Shares of a budget of time.
_STOPS = {"stop_at": "an evaluation reached --stop-at", "patience": "--patience evaluations brought no new best"}
_NOT_STORED = (
    "algo",
    "eval_env",
    "baseline",
    "base_policy",
    "demonstrations",
    "columns",
    "seeds",
    "loggers",
    "workers",
    "ray",
    "ray_address",
    "device",
    "video",
)


@dataclass(frozen=True, kw_only=True)
class Command(SharedFlags):
    """Train an agent. The algorithm's flags below are those of --algo. Write a schedule as 0:1e-3,1:1e-5."""

    steps: int | None = None
    """The run's total of env steps, also with --resume. By default a million, or 50,000 updates of bc or iql."""
    time: str | None = None
    """The run's total of time, such as 90s, 5m or 1h30m, also with --resume. With --steps, the first to end counts."""
    resume: bool = False
    """Carry on the run in --out, or else this env's latest under runs/, with its stored settings and any new ones."""
    seeds: tuple[int, ...] = ()
    """Make a run for each of these seeds, one after another, in folders under --out."""
    policy_per_agent: bool = False
    """Give every agent of a PettingZoo env a policy of its own."""
    video: str | None = None
    """Film the first episode of the final evaluation into this .mp4 or .gif file."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    given = given_settings(argv, Command, "train", _stored_algo)
    command = Command(**among(given, Command))
    _budget(command)
    if command.seeds and ("seed" in given or command.video or len(set(command.seeds)) < len(command.seeds)):
        raise UsageError("--seeds takes different seeds, and goes with neither --seed nor --video.")
    if command.seeds and command.resume and not given.get("out"):
        raise UsageError("With --seeds, --resume needs --out: the folder that holds the runs.")
    if not (command.resume or given.get("env") or given.get("demonstrations")):
        raise UsageError("Name an env, as in: canter train CartPole-v1")
    with _folder(given) as out:
        if command.seeds:
            return 0, _train_seeds(command, given, out)
        return 0, _train((_resumed if command.resume else _new)(command, given, out), given, out)


def _train(planned: Run | StoredRun, given: Mapping[str, Any], whole: Path) -> dict[str, Any]:
    """`whole` is the folder of the command that this run is part of."""
    settings = planned.run if isinstance(planned, StoredRun) else planned
    out, began = Path(str(settings.out)), time.time() if given.get("seeds") else psutil.Process().create_time()
    if can_play := settings.has_env or bool(given.get("video")):
        settings.eval_factories()  # The run ends with an evaluation, so an eval_env that is missing is refused now.
    if film := given.get("video"):
        video.require_filmable(film, settings)
    with Display() as display, Trainer(planned) as trainer:
        del planned  # It holds the checkpoint open, which on Windows could then not be replaced.
        print(f"Training {_described_budget(trainer.settings)}, in {out}", flush=True)
        result: dict[str, Any] = {"stopped_by": trainer.stopped_by}
        try:
            if (left := _budget_left(trainer, time.time() - began)) and not trainer.stopped_by:
                summary = trainer.train(callback=display.show, **left)
                result = dataclasses.asdict(summary)
                result["choices"] = {name: choice._asdict() for name, choice in summary.choices.items()}
                result["constraints"] = {text: outcome._asdict() for text, outcome in summary.constraints.items()}
                display.close()
                spent = f"{summary.steps:,} {_unit(trainer.settings)} in {summary.seconds:.1f} s"
                print(f"Took {spent}: {describe_shares(summary.time_shares)}")
                for row in describe_speed(summary):
                    print(row)
                if summary.outlook and summary.outlook not in summary.findings:
                    print(f"{summary.outlook.message} {summary.outlook.advice}".rstrip())
            if trainer.stopped_by:
                print(f"Stopped at {trainer.steps:,} steps, since {_STOPS[trainer.stopped_by]}.")
            if not can_play:
                return result | {"out": str(out), "steps": trainer.steps}
            episodes = trainer.settings.episodes_to_judge
            # A policy that stands still may make each episode take minutes.
            playing = evaluate.counted_episodes(episodes) if episodes else "50 episodes or more"
            print(f"The run is saved. Playing {playing}; Ctrl-C skips that.", flush=True)
            play, best = (
                partial(trainer.evaluate, episodes, best=True),
                Checkpoint(handed_over(out, trainer.best_steps == trainer.steps)),
            )
            evaluate.introduce(best, "best")
            result |= {"out": str(out), "steps": trainer.steps, "best_steps": trainer.best_steps}
            result |= evaluate.report(evaluation := play())
            evaluate.explain_gap(trainer.settings, evaluation, evaluate.training_returns(best), play)
        except BaseException:
            display.close()
            if (header := read_header(out / LATEST)) and header["counters"]["steps"] == trainer.steps:
                print(f"Saved at {trainer.steps:,} steps. To carry on: {_resuming_command(given, whole)}")
            raise
    if film:
        players = Players.stored(best, trainer.settings.eval_lineup)
        video.film(film, trainer.settings, players, baseline=as_baseline(settings.baseline, bool(settings.base_policy)))
    return result


def _budget(command: Command) -> dict[str, Any]:
    """As settings of `Run`. It is empty if the command names none."""
    if command.steps is not None:
        require_count("steps", command.steps)
    budget = {"total_steps": command.steps, "total_time": command.time and as_seconds("time", command.time)}
    return {name: total for name, total in budget.items() if total}


def _unit(run: Run) -> str:
    return "updates" if isinstance(run.algorithm, OfflineAlgorithm) else "steps"


def _described_budget(run: Run) -> str:
    steps = [f"to {run.total_steps:,} {_unit(run)}"] if run.total_steps else []
    return " or ".join(steps + ([f"for {timedelta(seconds=round(run.total_time))}"] if run.total_time else []))


def _budget_left(trainer: Trainer, starting_seconds: float) -> dict[str, Any]:
    """The keywords of `train`, or none if the run is done. The command's start and its pilot count, in part."""
    run, left = trainer.settings, dict[str, Any]()
    if run.total_steps:
        left["steps"] = run.total_steps - trainer.steps
    if run.total_time:
        seconds = run.total_time - trainer.seconds - min(starting_seconds, _MOST_TO_START * run.total_time)
        left["time"] = seconds if seconds > _NEAR_ENOUGH * run.total_time else 0
    return left if min(left.values()) > 0 else {}


def _train_seeds(command: Command, given: Mapping[str, Any], parent: Path) -> dict[str, Any]:
    """All the runs are stored before any trains, so that --resume finds each with its settings."""
    folders = {seed: parent / f"seed-{seed}" for seed in command.seeds}
    with reusing():
        for seed, out in folders.items() if not command.resume else ():
            with Trainer(_new(command, {**given, "seed": seed}, out)) as trainer:
                trainer.save(out)
        results = [_train(_resumed(command, given, out), given, parent) for out in folders.values()]
        run = _resumed(command, given, next(iter(folders.values()))).run
        best = best_seed(run, dict(zip(folders.values(), results, strict=True))) if "mean" in results[0] else {}
    overall: dict[str, Any] = {"out": str(parent), "runs": results}
    if means := [result["mean"] for result in results if "mean" in result]:
        overall["mean"] = statistics.fmean(means)
        print(f"Mean return over seeds {overall['mean']:.5g}, from {min(means):.5g} to {max(means):.5g}")
    if verdicts := Counter(result["versus_baseline"]["verdict"] for result in results if "versus_baseline" in result):
        print(
            "Against the baseline: " + ", ".join(f"{verdict} in {count}" for verdict, count in verdicts.most_common())
        )
    if "within_constraints" in best:
        print(f"{len(best['within_constraints'])} of {len(results)} seeds are shown to keep the constraints.")
    if best.get("best"):
        print(f"The best is {best['best']}.")
    print(f"To compare them: {typed('canter', 'report', str(parent))}")
    return overall | best


def _new(command: Command, given: Mapping[str, Any], out: Path) -> Run:
    algorithm = given_algorithm(command.algo, given)
    network = algorithm.default_network
    if given.get("start_from"):
        with (source := Checkpoint(handed_over(given["start_from"]))).reading():
            network, stored = read_network(source, None), source.header["algorithm"]
            if stored["name"] == algorithm_name(type(algorithm)):
                algorithm = replaced(algorithm, among(stored["settings"] | given, algorithm))
    return Run(
        algorithm=algorithm if "algo" in given else None,
        network=dataclasses.replace(network, **layers) if (layers := among(given, Network)) else None,
        **_budget(command) or {"total_steps": _UPDATES if isinstance(algorithm, OfflineAlgorithm) else _STEPS},
        policy_for=str if command.policy_per_agent else None,
        **run_settings({"env": None, **given, "out": out}),
    )


def _resumed(command: Command, given: Mapping[str, Any], out: Path) -> StoredRun:
    checkpoint, kind = Checkpoint(out), find_algorithm(command.algo)
    with checkpoint.reading():
        header, stored = checkpoint.header, checkpoint.header["algorithm"]
        if "algo" in given and ":" not in command.algo and command.algo != stored["name"]:
            raise UsageError(f"The run in {out} has algo={stored['name']!r}, and --resume cannot change that.")
        if command.policy_per_agent and any(group["table"] != group["agents"] for group in header["groups"]):
            raise UsageError(f"The run in {out} has policy_per_agent=False, and --resume cannot change that.")
        algorithm = given_algorithm(command.algo, {**given, **stored["settings"]}) if ":" in command.algo else None
        has_budget = header["total_steps"] or header["total_time"]
    changes = among(given, kind) | among(given, Network) | run_settings(given)
    changes |= {"out": out, "start_from": None} | (_budget(command) or ({} if has_budget else {"total_steps": _STEPS}))
    return resumed(checkpoint, algorithm, **changes)


@contextlib.contextmanager
def _folder(given: Mapping[str, Any]) -> Iterator[Path]:
    """The one to work in. A new one is made at once, so that commands that start together get one each."""
    if given.get("resume") and not given.get("seeds"):
        yield _to_resume(given).path.parent
    elif given.get("out"):
        yield Path(given["out"]).expanduser()
    else:
        name = f"{folder_name(given.get('env') or Path(given['demonstrations']).stem)}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (folder := _RUNS / (name if number == 1 else f"{name}-{number}")).mkdir(parents=True)
                break
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):  # It is removed only if nothing was written.
                os.removedirs(folder)


def _to_resume(given: Mapping[str, Any]) -> Checkpoint:
    if not given.get("out"):
        return _latest(given.get("env"), given.get("env_kwargs", {}))
    if (file := checkpoint_file(given["out"])).name != LATEST and file.exists():
        raise UsageError(
            f"--resume carries on in a folder, from its {LATEST}, and {file} is another file. "
            f"To train on from it, copy it into a new folder as {LATEST}."
        )
    return Checkpoint(given["out"])


def _latest(env: str | None, env_kwargs: Mapping[str, Any]) -> Checkpoint:
    """The run under runs/ that was saved last, of those with that env and those of its arguments."""
    if env:
        resolve(env)  # A mistake in the name has its own message.
        wanted = describe_env(env, env_kwargs)
    for file in sorted(_RUNS.glob(f"*/{LATEST}"), key=lambda file: -file.stat().st_mtime):
        if not env:
            return Checkpoint(file)
        stored = header["env"] if (header := read_header(file)) else None
        is_same = stored and stored["short_name"] and same_source(stored, wanted)
        if (
            stored
            and is_same
            and all(stored["kwargs"].get(key, text) == text for key, text in wanted["kwargs"].items())
        ):
            return Checkpoint(file)
    which = f" of {env}{' with those arguments' if env_kwargs else ''}" if env else ""
    raise UsageError(f"There is no run{which} under {_RUNS}/ to resume. Name its folder with --out.")


def _stored_algo(given: Mapping[str, Any]) -> str | None:
    """Of the run to resume or to start from."""
    if given.get("resume") is True:
        of_seeds = sorted(Path(given["out"]).expanduser().glob(f"seed-*/{LATEST}")) if given.get("out") else []
        checkpoint = Checkpoint(of_seeds[0]) if of_seeds else _to_resume(given)
    elif given.get("start_from"):
        checkpoint = Checkpoint(str(given["start_from"]))
    else:
        return None
    with checkpoint.reading():
        return algorithm_name(type(recall_algorithm(checkpoint.header["algorithm"], None)))


def _resuming_command(given: Mapping[str, Any], out: Path) -> str:
    words = ["canter", "train", *filter(None, [given.get("env")]), "--out", str(out), "--resume"]
    for name in _NOT_STORED:
        if (value := given.get(name)) is not None and (name != "algo" or ":" in value):
            values = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
            words += ["--" + name.replace("_", "-"), *map(str, values)]
    return typed(*words)
