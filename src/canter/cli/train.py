"""`canter train`."""

import dataclasses
import re
import shlex
import time
from pathlib import Path
from typing import Any

import platformdirs

from canter.cli import evaluate, video
from canter.cli.display import Display, describe_shares
from canter.cli.parsing import flag_names, flag_value
from canter.cli.train_flags import Command, field_names, given_settings
from canter.errors import UsageError, require_count, whole
from canter.learn.backend import keep_compiled_updates
from canter.learn.catalogue import ALGORITHMS
from canter.nets.network import Network
from canter.store.checkpoint import LATEST, RUN, Checkpoint
from canter.store.folder import read_run
from canter.train.loading import CHANGEABLE, load
from canter.train.settings import Settings
from canter.train.trainer import Trainer
from canter.workers.cores import usable_cores
from canter.workers.ray_setting import Ray

_RUNS = Path("runs")


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    named = flag_value(argv, "--out")
    is_stored = "resume" in flag_names(argv) and named and (Path(named) / RUN).exists()
    given = given_settings(argv, read_run(Path(str(named)))["algorithm"]["name"] if is_stored else None)
    given |= {"steps": whole(given["steps"])} if "steps" in given else {}
    command = Command(**_among(given, Command))
    require_count("steps", command.steps)
    if command.video:
        video.require_writable(command.video)
    keep_compiled_updates(platformdirs.user_cache_path("canter"))
    with Display() as display:
        trainer, out, total = (
            _resume(command, given, "algo" in flag_names(argv)) if command.resume else _begin(command, given)
        )
        with trainer:
            print(f"Training to {total:,} steps, in {out}", flush=True)
            try:
                summary = trainer.train(total - trainer.steps, display.show) if total > trainer.steps else None
            except KeyboardInterrupt:
                display.close()
                again = shlex.join(["canter", "train", *filter(None, [command.env]), "--out", str(out), "--resume"])
                print(f"Saved at {trainer.steps:,} steps. To carry on: {again}")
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
    algorithm = ALGORITHMS[command.algo](**_among(given, ALGORITHMS[command.algo]))
    out = Path(command.out) if command.out else _new_folder(command.env)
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


def _resume(command: Command, given: dict[str, Any], algo_is_given: bool) -> tuple[Trainer, Path, int]:
    out = Path(command.out) if command.out else _latest_folder(command.env)
    checkpoint = Checkpoint(out)
    with checkpoint.reading():
        header = checkpoint.header
        stored = header["algorithm"]["settings"] | header["network"] | header["settings"]
        stored |= {"algo": header["algorithm"]["name"]} if algo_is_given else {}
        total = int(given.get("steps") or header["total_steps"] or command.steps)
    for name in given.keys() & stored.keys() - set(CHANGEABLE):
        if (list(given[name]) if isinstance(given[name], tuple) else given[name]) != stored[name]:
            raise UsageError(f"The run in {out} has {name}={stored[name]!r}, and --resume cannot change that.")
    changes = {name: given[name] for name in CHANGEABLE if name in given}
    return load(out, command.env, total_steps=total, **_machinery(command, given), **changes), out, total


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
    return {name: given[name] for name in field_names(kind) if name in given}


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
