"""Carrying a stored run on."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from canter.collect.weights import Lineup
from canter.envs.lookup import EnvLike, as_kwargs
from canter.errors import UsageError, require_count, warn, whole
from canter.learn.algorithm import Algorithm
from canter.learn.catalogue import recall_algorithm
from canter.nets.network import Encoder
from canter.store.checkpoint import BEST, LATEST, RUN, Checkpoint, PathLike
from canter.store.env_record import differ, recall_env, recall_eval_env, recall_eval_env_kwargs
from canter.store.folder import read_run
from canter.store.policies import outsider_names, read_network
from canter.train.build import RunSpec
from canter.train.changes import changed
from canter.train.loggers import LoggerLike
from canter.train.policies import Matchmaker
from canter.train.progress import Counters
from canter.train.settings import Settings
from canter.train.trainer import Trainer
from canter.workers.pool import Workers

_ITS_OWN: Any = object()


def load(
    path: PathLike,
    env: EnvLike | None = None,
    encoder: Encoder | None = None,
    matchmaker: Matchmaker | None = None,
    *,
    algorithm: Algorithm | None = None,
    scripts: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    eval_lineup: Lineup | None = None,
    loggers: Sequence[LoggerLike] = (),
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
        path: A run's folder, which means its latest checkpoint, or a checkpoint file.
        env: Needed unless the run's was a registered id. It may be another with the same spaces.
        encoder: Needed if the run had one of your own. Its weights come from the checkpoint.
        matchmaker: Needed to train on, if the run had one.
        algorithm: An instance of the run's own class. It takes the stored settings.
        scripts: The function of each scripted player, by its name.
        env_kwargs: Over the stored ones.
        eval_env: Needed if the run had one that was not a registered id.
        eval_env_kwargs: In place of the stored ones.
        eval_lineup: In place of the stored one.
        loggers: As for `Trainer`.
        workers: As for `Trainer`. They belong to the machine, and are not stored.
        device: Likewise.
        out: By default a run's folder if its latest checkpoint is what was opened, and otherwise None.
        total_steps: Stretches the schedules to a new total.
        changes: New values for settings of the algorithm or the run that leave the stored shapes alone, such as
            `learning_rate` and `num_envs`. They are recorded in the run.
    """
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
        counters = Counters(**{k: v for k, v in header["counters"].items() if k != "stopped_by"} | {"total_steps": total_steps or header["total_steps"]})
        lacks_matchmaker = header["has_matchmaker"] and matchmaker is None
        if eval_env_kwargs is None and (eval_env is None) == (not header.get("eval_env")):
            eval_env_kwargs = recall_eval_env_kwargs(header.get("eval_env_kwargs"))
        eval_lineup = header.get("eval_lineup") if eval_lineup is None else eval_lineup
        history: dict[str, Any] = {"start_from": header.get("start_from"), "changes": list(header.get("changes", ()))}
        for name in (scripts or {}).keys() - set(known := outsider_names(checkpoint)):
            raise UsageError(f"This run has no script {name!r}. It has {known}. Add a new one with add_policy.")
    algorithm, settings, record = changed(algorithm, settings, changes)
    history["changes"] += [{"steps": counters.steps, "settings": record}] * bool(record)
    spec = RunSpec(
        env=env,
        env_kwargs=env_kwargs,
        eval_env=eval_env,
        algorithm=algorithm,
        network=network,
        settings=settings,
        eval_env_kwargs=as_kwargs(eval_env_kwargs),
        eval_lineup=eval_lineup,
        loggers=loggers,
        history=history,
        scripts=scripts or {},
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
        counters.recent_info.clear()
    # Format 1 did not record an eval_env, so one that is passed is taken to be the same.
    scored = header.get("eval_env", now["eval_env"]) or header["env"] if was_evaluated else header["env"]
    is_changed = differ(scored, now["eval_env"] or now["env"] if spec.settings.eval_every else now["env"])
    is_changed |= header["settings"].get("best_by") != spec.settings.best_by
    is_changed |= was_evaluated and (header.get("eval_env_kwargs") or {}) != now["eval_env_kwargs"]
    is_changed |= was_evaluated and (header.get("eval_lineup") or {}) != spec.eval_lineup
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
