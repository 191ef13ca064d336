"""Carrying a stored run on."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from canter.envs.lookup import EnvLike
from canter.errors import UsageError, suggest, warn
from canter.learn.catalogue import recall_algorithm
from canter.learn.interface.algorithm import OTHER_NAMES, Algorithm, replaced
from canter.nets.network import Encoder, Network
from canter.store.checkpoint import LATEST, RUN, Checkpoint, PathLike, to_plain
from canter.store.env_record import same_env, same_kwargs
from canter.store.folder import read_run, run_id_in
from canter.store.policies import fixed_player_names
from canter.store.recall import StoredRun, new_run_id, recall_origin, recall_run
from canter.store.run import SETTINGS, Run
from canter.store.sharing import without_secrets
from canter.train.trainer import Trainer

FIXED = {"buffer_size", "central_critic", "her", "precondition", "average_weights", *Network.__dataclass_fields__}
FIXED |= {name for name, field in SETTINGS.items() if field.metadata.get("fixed")}
"""Settings that decide the shapes of what is stored, or what it means."""

_APART = {name for name, field in SETTINGS.items() if field.metadata.get("apart")}


def load(
    path: PathLike,
    env: EnvLike | None = None,
    encoder: Encoder | None = None,
    matchmaker: Callable[..., Any] | None = None,
    *,
    algorithm: Algorithm | None = None,
    scripts: Mapping[str, Any] | None = None,
    **changes: Any,
) -> Trainer:
    """A `Trainer` that carries on from a run's folder or a checkpoint file. Only open episodes start again.

    A checkpoint holds no code. So an env or an `eval_env` that is not a registered id, an encoder, a matchmaker,
    loggers, extensions, a baseline, a base policy, demonstrations and an algorithm of your own must be passed again.

    Args:
        path: A run's folder, which means its latest checkpoint, or a checkpoint file.
        env: Needed unless the run's was a registered id. It may be another with the same spaces.
        encoder: Needed if the run had one of your own. Its weights come from the checkpoint.
        matchmaker: Needed to train on, if the run had one.
        algorithm: An instance of the run's own class. It takes the stored settings.
        scripts: The function of each scripted player, by its name.
        changes: New values for any settings of `Run` or of the algorithm that leave the stored shapes alone. They are
            recorded in the run. `env_kwargs` go over the stored ones, and `total_steps` or `total_time` stretches the
            schedules.
            None leaves `eval_env`, `eval_lineup` and the envs' keywords as they were.
            `out` is by default the run's folder if its latest checkpoint is what was opened, and otherwise None.
    """
    checkpoint = Checkpoint(path)
    with checkpoint.reading():
        for name in (scripts or {}).keys() - set(known := fixed_player_names(checkpoint)):
            raise UsageError(f"This run has no script {name!r}. It has {known}. Add a new one with add_policy.")
    trainer = Trainer(resumed(checkpoint, algorithm, encoder, env=env, matchmaker=matchmaker, **changes))
    try:
        for name, script in (scripts or {}).items():
            trainer.add_policy(name, script=script)
    except BaseException:
        trainer.close()
        raise
    return trainer


def resumed(
    checkpoint: Checkpoint, algorithm: Algorithm | None, encoder: Encoder | None = None, **changes: Any
) -> StoredRun:
    """The stored run with the user's changes laid over it."""
    header, folder = checkpoint.header, checkpoint.path.parent
    out = changes.pop("out", folder if checkpoint.path.name == LATEST and (folder / RUN).exists() else None)
    changes = {name: value for name, value in changes.items() if value is not None or name not in _APART | FIXED}
    with checkpoint.reading():
        algorithm = recall_algorithm(header["algorithm"], algorithm)
        of_algorithm = {field.name for field in dataclasses.fields(algorithm) if field.init} - _APART
        before = {name: getattr(algorithm, name) for name in of_algorithm} | header["network"] | header["settings"]
    _require_changeable(changes, before, type(algorithm).__name__)
    given = {*changes, *(["frames"] if "memory" in changes else [])}
    changes = {name: value for name, value in changes.items() if name not in FIXED}
    if "learning_rate" in changes and "target_kl" in header["choices"]:  # It guarded the rate that canter chose.
        changes = {"target_kl": None} | changes
    algorithm = replaced(algorithm, {name: changes[name] for name in changes.keys() & of_algorithm})
    of_run = {name: changes[name] for name in changes.keys() - of_algorithm}
    run = recall_run(checkpoint, encoder, algorithm=algorithm, out=out, **of_run)

    record = {}
    for name in [name for name in changes if name not in _APART]:
        old, new = _storable(before.get(name)), _storable(getattr(algorithm if name in of_algorithm else run, name))
        if old != new:
            record[name] = {"from": old, "to": new}
    # What the user now sets is no longer canter's to choose.
    origin = recall_origin(checkpoint)
    given |= {"algorithm", "network"} if changes.keys() & of_algorithm else set()
    choices = {name: choice for name, choice in origin.choices.items() if name not in changes}
    origin = dataclasses.replace(origin, choices=choices, unset=[name for name in origin.unset if name not in given])
    if "negamax" in choices and "game" in changes:  # It was chosen for the other kind of game.
        run = dataclasses.replace(run, negamax=run.negamax and run.game == "perfect")
    with checkpoint.reading():
        if settings := record | _task_changes(header, run.header()):
            change = {"steps": checkpoint.steps, "settings": settings}
            origin = dataclasses.replace(origin, changes=[*origin.changes, change])
        if _is_branch(run, checkpoint, is_changed=bool(record)):
            origin = dataclasses.replace(origin, run_id=new_run_id())
        elif out is not None and (folder / RUN).exists():
            _warn_of_edits(folder, header)
    return StoredRun(run, origin, checkpoint)


def _require_changeable(changes: Mapping[str, Any], stored: Mapping[str, Any], algorithm: str) -> None:
    known = (stored.keys() | SETTINGS.keys()) - FIXED
    for name in sorted(changes.keys() - known):
        if name not in FIXED:
            hint = suggest(OTHER_NAMES.get(name, name), known)
            raise UsageError(f"load cannot change {name}: {algorithm} and Trainer have no such setting.{hint}")
        if name not in stored or to_plain(changes[name]) != to_plain(stored[name]):
            has = f"{name}={to_plain(stored[name])!r}" if name in stored else f"its own {name}"
            raise UsageError(
                f"This run has {has}, which its stored weights depend on. load and --resume cannot change that."
            )


def _task_changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Those to the run's length, its envs' arguments and its lineup. The record shows nothing that could be secret."""

    def task(header: Mapping[str, Any]) -> dict[str, Any]:
        names = ("total_steps", "total_time", "eval_env_kwargs", "eval_lineup")
        return {"env_kwargs": header["env"]["kwargs"]} | {name: header[name] for name in names}

    if not (stored["total_steps"] or stored["total_time"]):  # It has no budget until it first trains.
        stored = {**stored, "total_steps": now["total_steps"], "total_time": now["total_time"]}
    old, new, changes = task(stored), task(now), {}
    for name in old:
        if not name.endswith("kwargs") and old[name] != new[name]:
            changes[name] = {"from": old[name], "to": new[name]}
        elif name.endswith("kwargs") and not same_kwargs(old[name], new[name]):
            changes[name] = {"from": without_secrets(old[name]), "to": without_secrets(new[name])}
    return changes


def _storable(value: Any) -> Any:
    plain = to_plain(value)
    return plain if isinstance(plain, int | float | str | list | None) else repr(value)


def _is_branch(run: Run, checkpoint: Checkpoint, is_changed: bool) -> bool:
    """Whether this becomes a run of its own, beside one that can go on under the stored id."""
    header = checkpoint.header
    if run.out is None:
        return is_changed or (checkpoint.path.parent / RUN).exists() or not same_env(header["env"], run.header()["env"])
    out = Path(run.out).expanduser().resolve()
    if run_id_in(out) != header["run_id"]:
        return True
    home = Path(header["folder"] or out)  # If it differs and is still there, `out` is a copy.
    return home != out and run_id_in(home) == header["run_id"]


def _warn_of_edits(folder: Path, header: Mapping[str, Any]) -> None:
    sections = {key: header[key] for key in ("env", "algorithm", "network", "settings", "total_steps")}
    differences = _differences("", sections, read_run(folder))
    if edits := [f"{name} is {ours!r}, not {theirs!r}" for name, ours, theirs in differences]:
        warn(f"{RUN} is only a record, and will be written again from the checkpoint, in which {'; '.join(edits[:4])}.")


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in [*ours, *(theirs.keys() - ours.keys() if name else ())]:
            yield from _differences(key, ours.get(key), theirs.get(key))
    elif ours != theirs:
        yield name, ours, theirs
