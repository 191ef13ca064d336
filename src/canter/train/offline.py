"""The checks on a run that learns from logs alone, which come before anything is built."""

import dataclasses
from typing import Any

from canter.collect.fixed_players import names_player
from canter.datasets.dataset import Dataset
from canter.errors import UsageError
from canter.store.checkpoint import Checkpoint
from canter.store.policies import read_model
from canter.store.run import Run


def with_dataset(run: Run, stored: Checkpoint | None) -> Run:
    """Where there is no env to give the spaces, the demonstrations must, so they are read now."""
    name = type(run.algorithm).__name__
    if run.demonstrations is None:
        raise UsageError(
            f"{name} learns from demonstrations, which a stored run does not hold. Pass them (--demonstrations)."
        )
    for setting in ("constraints", "matchmaker", "overlap", "critic_keys"):
        if getattr(run, setting):
            raise UsageError(f"{name} learns from logs alone, so it cannot go with {setting}.")
    if run.env is not None or names_player(run.demonstrations):
        return run
    spaces: Any = None
    if stored and not isinstance(run.demonstrations, Dataset):
        model = read_model(stored, 0, run.network.encoder if run.network else None)
        spaces = model.observation_space, model.action.space
    elif run.eval_env is not None:
        spaces = run.eval_factories()[0]
    return dataclasses.replace(run, demonstrations=Dataset.read(run.demonstrations, spaces, columns=run.columns))
