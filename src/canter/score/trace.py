"""Every step of some episodes, as the rows of a CSV file."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.batch import Batch
from canter.data.cells import pack_cell
from canter.data.group import MASK, bounds, is_outside
from canter.data.layout import Dense, Leaf
from canter.data.ragged import Field
from canter.datasets.columns import OUTSIDE_SPACE
from canter.errors import UsageError
from canter.store.checkpoint import RUN, PathLike
from canter.store.folder import METRICS, POLICY_METRICS, as_text, write_table

Row = dict[str, Any]

_MOST_COLUMNS = 1000


def trace_file(path: PathLike) -> Path:
    """Checked before any episode is played."""
    file = Path(path).expanduser()
    if file.suffix.lower() != ".csv" or file.is_dir():
        raise UsageError(f"A trace is written to a file that ends in .csv, not to {file}.")
    if (file.parent / RUN).exists() and file.name in (METRICS, POLICY_METRICS):
        raise UsageError(f"{file} is a run's own record. Give the trace another name.")
    return file


def rows_of(batch: Batch, envs: Collection[int], info_keys: Sequence[str]) -> Iterator[tuple[int, Row]]:
    """Each transition of those envs, with its env. The info is that which came with the reward."""
    group, trajectory, policies = batch.group, batch.trajectory, batch.policy
    infos = batch.step_infos if info_keys else None
    env_of, agent_of, is_out = batch.env.tolist(), batch.agent, np.zeros(batch.active.shape, bool)
    for dense in group.obs.dense:  # A log's reader refuses such values, unless they are marked as the env's own.
        is_out |= is_outside(trajectory.inputs[dense.name][:-1], *bounds(dense)).reshape(*is_out.shape, -1).any(-1)
    for step, column in np.argwhere(batch.active & np.isin(batch.env, list(envs))).tolist():
        row: Row = (
            {"agent": _text(agent_of[column]), "policy": _text(policies[step, column])} if group.multi_agent else {}
        )
        for leaves, fields in ((group.obs, trajectory.inputs), (group.action, trajectory.outputs)):
            for leaf in leaves.leaves:
                row |= _cells(leaf, fields[leaf.name][step, column])
        row |= {name: getattr(batch, name)[step, column].item() for name in ("reward", "terminated", "truncated")}
        if group.mask_source in ("info", "method"):
            mask = trajectory.inputs[MASK][step, column]
            is_wide = mask.size > _MOST_COLUMNS
            row |= {MASK: pack_cell(mask)} if is_wide else {f"mask[{at}]": int(one) for at, one in enumerate(mask)}
        if is_out[step, column]:
            row[OUTSIDE_SPACE] = True
        info = {} if infos is None else infos[step, column] or {}
        yield env_of[column], row | {f"info/{key}": _text(info.get(key, "")) for key in info_keys}


def _cells(leaf: Leaf, value: Field) -> Row:
    if not isinstance(leaf, Dense):
        return {leaf.column_names[0]: _text(value)}
    if math.prod(leaf.shape) > _MOST_COLUMNS:
        return {leaf.column_names[0].removesuffix("[0]"): pack_cell(value)}
    return dict(zip(leaf.column_names, np.ravel(value).astype(str).tolist(), strict=True))


def _text(value: Any) -> Any:
    """A number as it is, and anything else as text that a spreadsheet will not run."""
    if isinstance(value, int | float | np.number | np.bool_):
        return value
    if isinstance(value, np.ndarray | list | tuple | dict):
        value = json.dumps(value, default=lambda part: getattr(part, "tolist", part.__str__)(), skipkeys=True)
    return as_text(str(value))


def write_trace(file: Path, episodes: Sequence[Sequence[Mapping[str, Any]]]) -> None:
    """`step` counts each agent's own moves."""
    columns = {name: None for rows in episodes for row in rows for name in row}

    def numbered() -> Iterator[Row]:
        for episode, rows in enumerate(episodes):
            steps: dict[Any, int] = {}
            for row in rows:
                steps[row.get("agent")] = step = steps.get(row.get("agent"), -1) + 1
                yield {"episode": episode, "step": step, OUTSIDE_SPACE: False, **row}

    write_table(file, ["episode", "step", *columns], numbered())
