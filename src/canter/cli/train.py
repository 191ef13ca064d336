"""`canter train`."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import platformdirs

from canter.cli import evaluate, video
from canter.cli.display import Display, describe_shares
from canter.cli.flags import POSITIONAL, flag_value, is_on, typed
from canter.cli.train_flags import RunFlags, algorithm_settings, among, given_algorithm, given_settings, machinery
from canter.errors import UsageError, require_count
from canter.learn.algorithm import with_settings
from canter.learn.catalogue import algorithm_name, find_algorithm, recall_algorithm
from canter.learn.device import keep_compiled_updates
from canter.nets.network import Network
from canter.store.checkpoint import LATEST, Checkpoint, checkpoint_file, to_plain
from canter.store.env_record import recall_env
from canter.store.policies import describe_network, read_network
from canter.train.changes import FIXED
from canter.train.loading import load
from canter.train.reuse import reusing
from canter.train.settings import Settings
from canter.train.trainer import Trainer

_RUNS = Path("runs")
_STOPS = {"stop_at": "an evaluation reached --stop-at", "patience": "--patience evaluations brought no new best"}


@dataclass(frozen=True, kw_only=True)
class Command(RunFlags):
    """Train an agent. The algorithm's flags below are those of --algo. Write a schedule as 0:1e-3,1:1e-5."""

    env: str | None = field(default=None, metadata=POSITIONAL)
    """A registered id, module:thing or file.py:thing."""
    steps: int = 1_000_000
    """The run's total of env steps, also with --resume."""
    out: str | None = None
    """The run's folder. By default a new one under runs/."""
    resume: bool = False
    """Carry on the run in --out, or else this env's latest under runs/, with its stored settings and any new ones."""
    start_from: str | None = None
    """Begin with the weights and normaliser of this stored run, and by default with its algorithm and network."""
    seeds: tuple[int, ...] = ()
    """Make a run for each of these seeds, one after another, in folders under --out."""
    loggers: tuple[Literal["wandb", "mlflow"], ...] = ()
    """Log to these trackers too. Their own environment variables set them up."""
    policy_per_agent: bool = False
    """Give every agent of a PettingZoo env a policy of its own."""
    video: str | None = None
    """Film the first episode of the final evaluation into this .mp4 or .gif file."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    given = given_settings(argv, Command, "train", _stored_algo)
    command = Command(**among(given, Command))
    require_count("steps", command.steps)
    if command.video:
        video.require_writable(command.video)
    keep_compiled_updates(platformdirs.user_cache_path("canter"))
    return 0, _train_seeds(command, given) if command.seeds else _train(command, given, command)


def _train(command: Command, given: dict[str, Any], whole: Command) -> dict[str, Any]:
    """`whole` is the command that this run is part of."""
    with Display() as display:
        trainer, out, total = (_resume if command.resume else _begin)(command, given)
        with trainer:
            if command.video:
                stored = Checkpoint(out).header["env"] if command.resume else {"name": command.env, "kwargs": {}}
                video.require_filmable(
                    *recall_env(stored, command.env, given.get("env_kwargs")), trainer.settings.atari
                )
            print(f"Training to {total:,} steps, in {out}", flush=True)
            try:
                summary = trainer.train(total - trainer.steps, display.show) if total > trainer.steps else None
            except BaseException:
                display.close()
                _say_how_to_resume(whole, out, trainer.steps)
                raise
            display.close()
            result: dict[str, Any] = {"out": str(out), "steps": trainer.steps}
            if summary:
                if summary.stopped_by in _STOPS:
                    print(f"Stopped at {trainer.steps:,} steps, since {_STOPS[str(summary.stopped_by)]}.")
                print(
                    f"Took {summary.steps:,} steps in {summary.seconds:.1f} s: {describe_shares(summary.time_shares)}"
                )
                result |= dataclasses.asdict(summary) | result
            episodes = trainer.settings.eval_episodes  # A policy that stands still may make each take minutes.
            print(f"The run is saved. Playing {evaluate.counted_episodes(episodes)}; Ctrl-C skips that.", flush=True)
            evaluation = trainer.evaluate(episodes)
    result |= evaluate.report(evaluation)
    if command.video:
        evaluate.film(evaluate.Command(run=str(out), env=command.env), given.get("env_kwargs"), command.video)
    return result


def _train_seeds(command: Command, given: dict[str, Any]) -> dict[str, Any]:
    """All the runs are stored before any trains, so that --resume finds each with its settings."""
    if "seed" in given or command.video or len(set(command.seeds)) < len(command.seeds):
        raise UsageError("--seeds takes different seeds, and goes with neither --seed nor --video.")
    if command.resume and not command.out:
        raise UsageError("With --seeds, --resume needs --out: the folder that holds the runs.")
    parent = Path(command.out).expanduser() if command.out else _new_folder(_env(command))
    runs = [dataclasses.replace(command, out=str(parent / f"seed-{seed}")) for seed in command.seeds]
    with reusing():
        for seed, own in zip(command.seeds, runs, strict=True) if not command.resume else ():
            trainer, out, _ = _begin(own, given | {"seed": seed})
            with trainer:
                trainer.save(out)
        whole = dataclasses.replace(command, out=str(parent))
        results = [_train(dataclasses.replace(own, resume=True), given, whole) for own in runs]
    means = [result["mean"] for result in results]
    print(f"Mean return over seeds {statistics.fmean(means):.5g}, from {min(means):.5g} to {max(means):.5g}")
    print(f"To compare them: {typed('canter', 'report', str(parent))}")
    return {"out": str(parent), "mean": statistics.fmean(means), "runs": results}


def _env(command: Command) -> str:
    if command.env is None:
        raise UsageError("Name an env, as in: canter train CartPole-v1")
    return command.env


def _begin(command: Command, given: dict[str, Any]) -> tuple[Trainer, Path, int]:
    env, algorithm = _env(command), given_algorithm(command.algo, given)
    network = algorithm.default_network
    if command.start_from:
        with (source := Checkpoint(command.start_from)).reading():
            network = read_network(source, None)
            if source.header["algorithm"]["name"] == algorithm_name(kind := type(algorithm)):
                stored = algorithm_settings(source.header["algorithm"]["settings"] | given, kind)
                (algorithm := with_settings(algorithm, stored)).__post_init__()
    out = Path(command.out).expanduser() if command.out else _new_folder(env)
    trainer = Trainer(
        env,
        algorithm,
        network=dataclasses.replace(network, **among(given, Network)),
        out=out,
        total_steps=command.steps,
        start_from=command.start_from,
        loggers=command.loggers,
        policy_for=str if command.policy_per_agent else None,
        **machinery(command, given),
        **among(given, Settings),
    )
    return trainer, out, int(command.steps)


def _resume(command: Command, given: dict[str, Any]) -> tuple[Trainer, Path, int]:
    checkpoint, kind = _to_resume(command.out, command.env), find_algorithm(command.algo)
    out, changes = checkpoint.path.parent, algorithm_settings(given, kind) | among(given, Settings)
    with checkpoint.reading():
        header = checkpoint.header
        network = to_plain(describe_network(Network())) | header["network"]  # An older format lacks some of them.
        stored = header["algorithm"]["settings"] | network | header["settings"]
        own = {name: value for name, value in header["algorithm"]["settings"].items() if name in given}
        algorithm = given_algorithm(command.algo, given | own) if ":" in command.algo else None
        stored |= {} if algorithm else {"algo": header["algorithm"]["name"]}
        if command.policy_per_agent and any(group["table"] != group["agents"] for group in header["groups"]):
            stored["policy_per_agent"] = False
        total = int(given.get("steps") or header["total_steps"] or command.steps)
    for name in given.keys() & {*FIXED, "algo", "policy_per_agent"} & stored.keys():
        if to_plain(given[name]) != stored[name]:
            raise UsageError(f"The run in {out} has {name}={stored[name]!r}, and --resume cannot change that.")
    options = machinery(command, given) | {name: changes[name] for name in changes if name not in FIXED & stored.keys()}
    trainer = load(
        out, command.env, algorithm=algorithm, out=out, total_steps=total, loggers=command.loggers, **options
    )
    return trainer, out, total


def _to_resume(out: str | None, env: str | None) -> Checkpoint:
    file = checkpoint_file(out or _latest_folder(env))
    if file.name != LATEST and file.exists():
        raise UsageError(
            f"--resume carries on in a folder, from its {LATEST}, and {file} is another file. "
            f"To train on from it, copy it into a new folder as {LATEST}."
        )
    return Checkpoint(out or file)


def _stored_algo(argv: Sequence[str], in_file: Mapping[str, Any]) -> str | None:
    """Of the run to resume or to start from."""
    if is_on(argv, "resume", in_file.get("resume") is True):
        out, env = flag_value(argv, "--out") or in_file.get("out"), in_file.get("env")
        of_seeds = sorted(Path(out).expanduser().glob(f"seed-*/{LATEST}")) if out else []
        first = argv[0] if argv and not argv[0].startswith("-") else env
        checkpoint = Checkpoint(of_seeds[0]) if of_seeds else _to_resume(out, first)
    elif source := flag_value(argv, "--start-from") or flag_value(argv, "--start_from") or in_file.get("start_from"):
        checkpoint = Checkpoint(str(source))
    else:
        return None
    with checkpoint.reading():
        return algorithm_name(type(recall_algorithm(checkpoint.header["algorithm"], None)))


def _say_how_to_resume(command: Command, out: Path, steps: int) -> None:
    with contextlib.suppress(UsageError):
        if Checkpoint(out).header["counters"]["steps"] == steps:
            folder = out.parent if command.seeds else out
            words = ["canter", "train", *filter(None, [command.env]), "--out", str(folder), "--resume"]
            words += ["--algo", command.algo] * (":" in command.algo)
            words += ["--eval-env", command.eval_env] if command.eval_env else []
            words += ["--seeds", *map(str, command.seeds)] if command.seeds else []
            words += ["--loggers", *command.loggers] if command.loggers else []
            print(f"Saved at {steps:,} steps. To carry on: {typed(*words)}")


def _new_folder(env: str) -> Path:
    name = RunFlags.folder_prefix(env) + time.strftime("%Y%m%d-%H%M%S")
    return next(path for n in range(1, 1000) if not (path := _RUNS / (name + f"-{n}" * (n > 1))).exists())


def _latest_folder(env: str | None) -> Path:
    found = list(_RUNS.glob(f"{RunFlags.folder_prefix(env) if env else ''}*/{LATEST}"))
    if not found:
        raise UsageError(
            f"There is no run{f' of {env}' if env else ''} under {_RUNS}/ to resume. Name its folder with --out."
        )
    return max(found, key=lambda path: path.stat().st_mtime).parent
