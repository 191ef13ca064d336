"""A Minari dataset, as steps."""

from typing import Any

import numpy as np

from canter.data.group import REWARD, TERMINATED, Group
from canter.data.ragged import Array
from canter.datasets.steps import Steps, from_rows
from canter.errors import UsageError, import_extra


def load_minari(name: str) -> Any:
    try:
        return import_extra("minari", "A Minari dataset", '"minari[hdf5]" pillow').load_dataset(name)
    except FileNotFoundError:
        raise UsageError(
            f"There is no file or Minari dataset {name} here. To fetch one: minari download {name}"
        ) from None


def read_minari(source: Any, group: Group) -> tuple[Steps, list[float]]:
    """Its steps and returns. Of the observation, it reads the fields that are arrays.

    Each episode has one more observation than steps, which becomes a row that only follows.
    """
    parts, returns = list[dict[str, Array]](), []
    for episode in source.iterate_episodes():
        steps = len(episode.rewards)
        done = {leaf.name: leaf.convert(leaf.pick(episode.actions), (steps,)) for leaf in group.action.dense}
        done |= {REWARD: np.asarray(episode.rewards, np.float64), TERMINATED: np.asarray(episode.terminations, bool)}
        parts.append(
            {name: np.concatenate([array, np.zeros_like(array[:1])]) for name, array in done.items()}
            | {leaf.name: leaf.convert(leaf.pick(episode.observations), (steps + 1,)) for leaf in group.obs.dense}
            | {"is_last": np.arange(steps + 1) == steps}
        )
        returns.append(done[REWARD].sum())
    if not parts:
        raise UsageError("The Minari dataset has no episodes.")
    table = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    inputs, is_last = {leaf.name: table.pop(leaf.name) for leaf in group.obs.dense}, table.pop("is_last")
    return from_rows(inputs, table, np.arange(len(is_last)), is_last), returns
