"""`canter train`."""

import contextlib
import dataclasses
import re
import shlex
import time
from pathlib import Path
from typing import Any

import platformdirs

from canter.cli import evaluate, video
from canter.cli.display import Display, describe_shares
from canter.cli.train_flags import Command, given_settings
from canter.errors import UsageError, require_count
from canter.learn.catalogue import algorithm_name, find_algorithm, recall_algorithm
from canter.learn.device import keep_compiled_updates
from canter.machine import usable_cores
from canter.nets.network import Network
from canter.store.checkpoint import LATEST, Checkpoint, checkpoint_file, to_plain
from canter.store.env_record import recall_env
from canter.train.loading import CHANGEABLE, load
from canter.train.settings import Settings
from canter.train.trainer import Trainer
from canter.workers.ray.setting import Ray

_RUNS = Path("runs")


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    given = given_settings(argv, _stored_algo)
    command = Command(**_among(given, Command))
    require_count("steps", command.steps)
    if command.video:
        video.require_writable(command.video)
    keep_compiled_updates(platformdirs.user_cache_path("canter"))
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
                _say_how_to_resume(command, out, trainer.steps)
                raise
            display.close()
            result: dict[str, Any] = {"out": str(out), "steps": trainer.steps}
            if summary:
                print(
                    f"Took {summary.steps:,} steps in {summary.seconds:.1f} s: {describe_shares(summary.time_shares)}"
                )
                result |= dataclasses.asdict(summary) | result
            episodes = trainer.settings.eval_episodes  # A policy that stands still may make each take minutes.
            print(f"The run is saved. Playing {evaluate.counted_episodes(episodes)}; Ctrl-C skips that.", flush=True)
            evaluation = trainer.evaluate(episodes)
    result |= evaluate.report(evaluation)
    if command.video:
        evaluate.film(Checkpoint(out), command.env, given.get("env_kwargs"), command.video)
    return 0, result


def _begin(command: Command, given: dict[str, Any]) -> tuple[Trainer, Path, int]:
    if command.env is None:
        raise UsageError("Name an env, as in: canter train CartPole-v1")
    algorithm = _algorithm(command, given)
    out = Path(command.out).expanduser() if command.out else _new_folder(command.env)
    trainer = Trainer(
        command.env,
        algorithm,
        network=dataclasses.replace(algorithm.default_network, **_among(given, Network)),
        out=out,
        policy_for=str if command.policy_per_agent else None,
        **_machinery(command, given),
        **_among(given, Settings),
    )
    return trainer, out, int(command.steps)


def _resume(command: Command, given: dict[str, Any]) -> tuple[Trainer, Path, int]:
    checkpoint = _to_resume(command.out, command.env)
    out, algorithm = checkpoint.path.parent, _algorithm(command, given) if ":" in command.algo else None
    with checkpoint.reading():
        header = checkpoint.header
        stored = header["algorithm"]["settings"] | header["network"] | header["settings"]
        stored |= {} if algorithm else {"algo": header["algorithm"]["name"]}
        if command.policy_per_agent and any(group["table"] != group["agents"] for group in header["groups"]):
            stored["policy_per_agent"] = False
        total = int(given.get("steps") or header["total_steps"] or command.steps)
    for name in given.keys() & stored.keys() - set(CHANGEABLE):
        if to_plain(given[name]) != stored[name]:
            raise UsageError(f"The run in {out} has {name}={stored[name]!r}, and --resume cannot change that.")
    options = _machinery(command, given) | {name: given[name] for name in CHANGEABLE if name in given}
    return load(out, command.env, algorithm=algorithm, out=out, total_steps=total, **options), out, total


def _to_resume(out: str | None, env: str | None) -> Checkpoint:
    file = checkpoint_file(out or _latest_folder(env))
    if file.name != LATEST and file.exists():
        raise UsageError(
            f"--resume carries on in a folder, from its {LATEST}, and {file} is another file. "
            f"To train on from it, copy it into a new folder as {LATEST}."
        )
    return Checkpoint(out or file)


def _stored_algo(out: str | None, env: str | None) -> str:
    checkpoint = _to_resume(out, env)
    with checkpoint.reading():
        return algorithm_name(type(recall_algorithm(checkpoint.header["algorithm"], None)))


def _algorithm(command: Command, given: dict[str, Any]) -> Any:
    kind: Any = find_algorithm(command.algo)
    settings = {name: tuple(own) if isinstance(own, list) else own for name, own in _among(given, kind).items()}
    for field in dataclasses.fields(kind):
        if field.init and field.name not in settings and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{kind.__name__} has no default for {field.name}. Give it one, or set it with its flag.")
    return kind(**settings)


def _say_how_to_resume(command: Command, out: Path, steps: int) -> None:
    with contextlib.suppress(UsageError):
        if Checkpoint(out).header["counters"]["steps"] == steps:
            words = ["canter", "train", *filter(None, [command.env]), "--out", str(out), "--resume"]
            words += ["--algo", command.algo] * (":" in command.algo)
            words += ["--eval-env", command.eval_env] if command.eval_env else []
            print(f"Saved at {steps:,} steps. To carry on: {shlex.join(words)}")


def _machinery(command: Command, given: dict[str, Any]) -> dict[str, Any]:
    """What a new run and a resumed one are both told."""
    on_ray = command.ray or command.ray_address
    return {
        "env_kwargs": given.get("env_kwargs"),
        "eval_env": command.eval_env,
        "workers": Ray(command.workers or usable_cores(), command.ray_address) if on_ray else command.workers,
        "device": command.device,
    }


def _among(given: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given}


def _folder_prefix(env: str) -> str:
    return re.sub(r"[^\w.-]+", "-", env.rpartition(":")[2]) + "-"


def _new_folder(env: str) -> Path:
    name = _folder_prefix(env) + time.strftime("%Y%m%d-%H%M%S")
    return next(path for n in range(1, 1000) if not (path := _RUNS / (name + f"-{n}" * (n > 1))).exists())


def _latest_folder(env: str | None) -> Path:
    found = list(_RUNS.glob(f"{_folder_prefix(env) if env else ''}*/{LATEST}"))
    if not found:
        raise UsageError(
            f"There is no run{f' of {env}' if env else ''} under {_RUNS}/ to resume. Name its folder with --out."
        )
    return max(found, key=lambda path: path.stat().st_mtime).parent
