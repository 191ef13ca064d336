"""Carrying a stored run on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from canter.envs.names import EnvLike
from canter.errors import UsageError, require_count, suggest
from canter.learn.catalogue import ALGORITHMS
from canter.nets.network import Encoder
from canter.store.checkpoint import LATEST, RUN, Checkpoint, PathLike
from canter.store.policies import read_network
from canter.train.league import Matchmaker
from canter.train.run import Run
from canter.train.settings import Settings
from canter.train.stored_env import recall_env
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
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: EnvLike | None = None,
    workers: Workers = None,
    device: str | None = None,
    out: PathLike | None = _ITS_OWN,
    total_steps: int | None = None,
    **changes: Any,
) -> Trainer:
    """A `Trainer` that carries on from a run's folder or a checkpoint file. Only open episodes start again.

    A checkpoint holds no code. So an env that is not a registered id, an encoder and a matchmaker must be passed again.

    Args:
        out: By default a run's folder if its latest checkpoint is what was opened, and otherwise None.
        total_steps: Stretches the schedules to a new total.
        changes: New values for any of `eval_every`, `eval_episodes`, `checkpoint_every`, `overlap`, `act_in`,
            `timeout` and `restarts`.
    """
    for name in changes.keys() - CHANGEABLE:
        raise UsageError(
            f"load cannot change {name}. It can change {', '.join(CHANGEABLE)}.{suggest(name, CHANGEABLE)}"
        )
    if total_steps is not None:
        require_count("total_steps", total_steps)
    checkpoint = Checkpoint(path)
    header, folder = checkpoint.header, checkpoint.path.parent
    with checkpoint.reading():
        algorithm = ALGORITHMS[header["algorithm"]["name"]](**header["algorithm"]["settings"])
        network, settings = read_network(checkpoint, encoder), Settings(**header["settings"])
        env, env_kwargs = recall_env(header["env"], env, env_kwargs)
        header["counters"]["total_steps"] = total_steps or header["counters"]["total_steps"]
        lacks_matchmaker = header["has_matchmaker"] and matchmaker is None
    if out is _ITS_OWN:
        out = folder if checkpoint.path.name == LATEST and (folder / RUN).exists() else None
    run = Run(
        env,
        algorithm,
        network,
        dataclasses.replace(settings, **changes),
        env_kwargs=env_kwargs,
        eval_env=eval_env,
        workers=workers,
        device=device,
        out=out,
        matchmaker=_missing_matchmaker if lacks_matchmaker else matchmaker,
        checkpoint=checkpoint,
    )
    return Trainer._of(run)


def _missing_matchmaker(*_: Any) -> Any:
    """Stands in so that the run can be evaluated and saved, but not trained with other pairings than it had."""
    raise UsageError("This run used a matchmaker. To train on, pass it to load again as matchmaker=.")
