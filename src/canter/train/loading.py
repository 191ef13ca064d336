"""Carrying a stored run on."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from canter.envs.lookup import EnvLike, as_kwargs
from canter.errors import UsageError, require_count, suggest, warn, whole
from canter.learn.algorithm import Algorithm
from canter.learn.catalogue import recall_algorithm
from canter.nets.network import Encoder
from canter.store.checkpoint import BEST, LATEST, RUN, Checkpoint, PathLike
from canter.store.env_record import differ, recall_env, recall_eval_env
from canter.store.folder import read_run
from canter.store.policies import read_network
from canter.train.build import RunSpec
from canter.train.policies import Matchmaker
from canter.train.progress import Counters
from canter.train.settings import Settings
from canter.train.trainer import Trainer
from canter.workers.pool import Workers

CHANGEABLE = ("eval_every", "eval_episodes", "checkpoint_every", "overlap", "act_in", "timeout", "restarts")
"""Settings that have no bearing on what the stored policies mean."""

_ITS_OWN: Any = object()


def load(
    path: PathLike,
    env: EnvLike | None = None,
    encoder: Encoder | None = None,
    matchmaker: Matchmaker | None = None,
    *,
    algorithm: Algorithm | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    workers: Workers = None,
    device: str | None = None,
    out: PathLike | None = _ITS_OWN,
    total_steps: int | None = None,
    **changes: Any,
) -> Trainer:
    """A `Trainer` that carries on from a run's folder or a checkpoint file. Only open episodes start again.

    A checkpoint holds no code. So an env that is not a registered id, an encoder, a matchmaker and an algorithm of
    your own must be passed again. Whatever else cannot be as it was gets a warning.

    Args:
        algorithm: An instance of the run's own class. It takes the stored settings.
        out: By default a run's folder if its latest checkpoint is what was opened, and otherwise None.
        total_steps: Stretches the schedules to a new total.
        changes: New values for any of `eval_every`, `eval_episodes`, `checkpoint_every`, `overlap`, `act_in`,
            `timeout` and `restarts`.
    """
    for name in changes.keys() - CHANGEABLE:
        raise UsageError(
            f"load cannot change {name}. It can change {', '.join(CHANGEABLE)}.{suggest(name, CHANGEABLE)}"
        )
    if (total_steps := whole(total_steps)) is not None:
        require_count("total_steps", total_steps)
    checkpoint, env_kwargs = Checkpoint(path), as_kwargs(env_kwargs)
    header, folder = checkpoint.header, checkpoint.path.parent
    if out is _ITS_OWN:
        out = folder if checkpoint.path.name == LATEST and (folder / RUN).exists() else None
    with checkpoint.reading():
        algorithm = recall_algorithm(header["algorithm"], algorithm)
        network, settings = read_network(checkpoint, encoder), Settings(**header["settings"])
        env, env_kwargs = recall_env(header["env"], env, env_kwargs)
        eval_env = recall_eval_env(header.get("eval_env")) if eval_env is None else eval_env
        counters = Counters(**header["counters"] | ({"total_steps": total_steps} if total_steps else {}))
        lacks_matchmaker = header["has_matchmaker"] and matchmaker is None
    spec = RunSpec(
        env=env,
        env_kwargs=env_kwargs,
        eval_env=eval_env,
        algorithm=algorithm,
        network=network,
        settings=dataclasses.replace(settings, **changes),
        workers=workers,
        device=device,
        matchmaker=_missing_matchmaker if lacks_matchmaker else matchmaker,
    )
    with checkpoint.reading():
        own_folder = None if out is None else Path(out).expanduser()
        _forget_old_scores(counters, header, spec, own_folder)
        if own_folder and own_folder.resolve() == folder.resolve() and (folder / RUN).exists():
            _warn_of_edits(folder, header)
    trainer = Trainer.__new__(Trainer)
    trainer._start(spec, counters, out, checkpoint)
    return trainer


def _forget_old_scores(counters: Counters, header: Mapping[str, Any], spec: RunSpec, out: Path | None) -> None:
    """Returns on one env say nothing of those on another, and an evaluation's nothing of training's."""
    now, was_evaluated = spec.envs_described, bool(header["settings"]["eval_every"])
    if differ(header["env"], now["env"]):
        counters.recent.clear()
    # Format 1 did not record an eval_env, so one that is passed is taken to be the same.
    scored = header.get("eval_env", now["eval_env"]) or header["env"] if was_evaluated else header["env"]
    is_changed = differ(scored, now["eval_env"] or now["env"] if spec.settings.eval_every else now["env"])
    if out and not (out / BEST).exists():
        counters.best_return = None
    elif counters.best_return is not None and (is_changed or was_evaluated != bool(spec.settings.eval_every)):
        counters.best_return = None
        if out:
            warn(f"The env or the way of scoring has changed, so {BEST} will be replaced by the best from now on.")


def _warn_of_edits(folder: Path, header: Mapping[str, Any]) -> None:
    run = read_run(folder)
    sections = {key: header[key] for key in ("env", "algorithm", "network", "settings", "total_steps")}
    if edits := [f"{name} is {ours!r}, not {theirs!r}" for name, ours, theirs in _differences("", sections, run)]:
        warn(f"{RUN} is only a record, and will be written again from the checkpoint, in which {'; '.join(edits[:4])}.")


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in [*ours, *(theirs.keys() - ours.keys() if name else ())]:
            yield from _differences(key, ours.get(key), theirs.get(key))
    elif ours != theirs:
        yield name, ours, theirs


def _missing_matchmaker(*_: Any) -> Any:
    """Stands in so that the run can be evaluated and saved, but not trained with other pairings than it had."""
    raise UsageError("This run used a matchmaker. To train on, pass it to load again as matchmaker=.")
