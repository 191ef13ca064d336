"""`Dataset`: recorded episodes to learn from."""

import contextlib
import math
import os
import re
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.collect.sampler import open_pool
from canter.data.batch import Batch
from canter.data.group import MASK, MASK_KEY, TERMINATED, Group, bounds, choice_counts, mask_size
from canter.data.layout import Leaf
from canter.data.ragged import Array, arrays_of
from canter.data.spaces import same_form, to_json
from canter.datasets.columns import ColumnMap
from canter.datasets.minari_log import load_minari, read_minari
from canter.datasets.steps import Account, Steps, from_batches
from canter.envs.build import Factory
from canter.envs.global_random import restoring_globals
from canter.envs.lookup import factories
from canter.errors import UsageError, suggest
from canter.nets.actions.head import require_dense_actions

_MINARI_ID = re.compile(r"[\w/-]+-v\d+")
_LOG_SUFFIXES = ".csv", ".tsv", ".csv.gz", ".parquet", ".pq", ".npz"
_PIECES_DRAWN = 8  # A sample of the steps comes from at least this many places.


class Dataset:
    """Recorded steps, for `Trainer(demonstrations=...)`. Make one with `read`, and print it to see what was read.

    Its length is its number of transitions.

    Attributes:
        returns: Of each episode. It is empty if the source has no rewards, or its rows form no episodes.
        rows: How many rows the source has.
        episodes: How many episodes they form. None for rows in no order, such as a replay buffer's.
        terminated: How many episodes terminate.
        ignored_columns: The names of the columns that were not read.
        rows_without_next_obs: How many rows are no transition, since nothing says what followed them.
    """

    def __init__(self, group: Group, steps: Steps, returns: Iterable[float], account: Account | None = None) -> None:
        if not len(steps.is_last):
            raise UsageError(
                "The demonstrations have no step to learn from. A step must terminate, or be followed by another in "
                "its episode, which gives its next observation."
            )
        self.group, self.steps, self.returns = group, steps, np.asarray(returns, np.float64).tolist()
        ends, terminated = int(steps.is_last.sum()), int(steps.outputs[TERMINATED].sum())
        self.account = account or Account(len(self), ends, terminated, [], 0)
        self.rows, self.episodes, self.terminated, self.ignored_columns, self.rows_without_next_obs = self.account

    @classmethod
    def read(
        cls,
        source: Any,
        env: Any = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        columns: ColumnMap | None = None,
    ) -> "Dataset":
        """Reads a log, and checks it against an env's spaces.

        Args:
            source: A table, a list of tables or a folder of them. A table is a CSV, Parquet or `.npz` file, a data
                frame or a dict of arrays. Or a Minari dataset or its id, or a `Collector`'s batches.
            env: An env, its name, a callable that makes one, or `(observation_space, action_space)`. Only tables need
                it.
            env_kwargs: Keywords for the env.
            columns: The log's name for each column that canter does not recognise, as in
                `{"obs": ["level", "flow"], "action": "valve", "episode": "batch"}`. None leaves a column out.
        """
        if isinstance(env, str | type) or (callable(env) and not hasattr(env, "action_space")):
            group = sole_group(groups_of(factories(env, 1, env_kwargs)[0], masks=True))
            return cls.for_group(source, group, columns=columns)
        spaces_only = None if env is None else _group_of_spaces(env)
        dataset = source if isinstance(source, Dataset) else _read(source, spaces_only, None, columns)
        if spaces_only and MASK in dataset.steps.inputs:  # Spaces do not show a mask outside the observation.
            spaces_only = spaces_only.replace(mask_source=spaces_only.mask_source or "info")
        return cls.for_group(dataset, spaces_only)

    @classmethod
    def for_group(
        cls, source: Any, group: Group | None, needed: Collection[str] | None = None, columns: ColumnMap | None = None
    ) -> "Dataset":
        """As `read`, for those agents. It has a mask just if they have. `needed` names the fields that it must hold."""
        dataset = source if isinstance(source, Dataset) else _read(source, group, needed, columns)
        group, theirs, steps = group or dataset.group, dataset.group, dataset.steps
        held = {leaf.name: leaf.space for leaf in theirs.obs.leaves if leaf.name in steps.inputs}
        fitting = [
            leaf.name for leaf in group.obs.leaves if leaf.name in held and same_form(held[leaf.name], leaf.space)
        ]
        for name in set(_readable(group) if needed is None else needed).difference(fitting):
            lack = "" if name in held or group.obs.is_leaf else f" They do not hold {name}."
            raise UsageError(
                f"The demonstrations observe {theirs.obs.space}, but the env gives {group.obs.space}.{lack}"
            )
        if to_json(theirs.action.space) != to_json(group.action.space):
            raise UsageError(
                f"The demonstrations' actions are {theirs.action.space}, but the env takes {group.action.space}."
            )
        inputs = {name: steps.inputs[name] for name in fitting}
        if group.mask_source:
            inputs[MASK] = _masks(group, steps)
        return cls(group, _checked(group, steps._replace(inputs=inputs)), dataset.returns, dataset.account)

    def split(self, rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """About that many rows, and the other rows. They are whole episodes drawn at random, or pieces of long ones."""
        numbers = np.arange(len(self))
        step = numbers - np.maximum.accumulate(np.where(np.roll(self.steps.is_last, 1), numbers, 0))
        lengths = np.diff((step % math.ceil(rows / _PIECES_DRAWN) == 0).nonzero()[0], append=len(self))
        order, is_drawn = rng.permutation(len(lengths)), np.zeros(len(lengths), bool)
        is_drawn[order[: 1 + lengths[order].cumsum().searchsorted(rows)]] = True
        is_in = is_drawn.repeat(lengths)
        return is_in.nonzero()[0], (~is_in).nonzero()[0]

    def __len__(self) -> int:
        return len(self.steps.is_last)

    def __repr__(self) -> str:
        earned = f", mean return {statistics.fmean(self.returns):.5g}" if self.returns else ""
        order = "no order" if self.episodes is None else f"{self.episodes:,} episodes"
        return f"Dataset({len(self):,} steps in {order}{earned})"

    def __str__(self) -> str:
        names = ", ".join(map(repr, self.ignored_columns[:20])) + (" and more" if self.ignored_columns[20:] else "")
        return (
            f"{self!r}. Rows: {self.rows:,}. Episodes that terminate: {self.terminated:,}. "
            f"Rows with no next observation: {self.rows_without_next_obs:,}. Ignored columns: {names or 'none'}."
        )


def _readable(group: Group) -> list[str]:
    """The fields that are read by default: all but text."""
    return [leaf.name for leaf in group.obs.leaves if type(leaf) is not Leaf]


def groups_of(factory: Factory, masks: bool) -> Sequence[Group]:
    """Opens one env, to see."""
    with restoring_globals(), contextlib.closing(open_pool([factory], range, workers=0, masks=masks)) as pool:
        return pool.layout.groups


def sole_group(groups: Sequence[Group]) -> Group:
    if len(groups) > 1:
        raise UsageError("Demonstrations need an env whose agents all have the same spaces.")
    return groups[0]


def _group_of_spaces(env: Any) -> Group:
    pair: Any = (
        env
        if isinstance(env, tuple | list)
        else [getattr(env, f"{part}_space", None) for part in ("observation", "action")]
    )
    if getattr(env, "possible_agents", None):
        pair = [space(env.possible_agents[0]) for space in pair]
    if len(pair) != 2 or not all(isinstance(space, spaces.Space) for space in pair):
        raise UsageError(f"env must be an env, its name, or (observation_space, action_space), not {env!r}.")
    require_dense_actions((group := Group(*pair, multi_agent=bool(getattr(env, "possible_agents", None)))).action)
    if isinstance(pair[0], spaces.Dict) and MASK_KEY in pair[0].spaces and mask_size(group.action):
        return group.replace(mask_source="observation")
    return group


def _read(source: Any, group: Group | None, needed: Collection[str] | None, columns: ColumnMap | None) -> Dataset:
    if not isinstance(columns, Mapping | None):
        raise UsageError(f'columns must be a dict, as in {{"action": "valve"}}, not {columns!r}.')
    if isinstance(source, str) and _MINARI_ID.fullmatch(source) and not Path(source).exists():
        source = load_minari(source)
    if hasattr(source, "iterate_episodes"):
        theirs = _group_of_spaces(source)
        return Dataset(theirs, *read_minari(source, theirs))
    is_one = _is_table(source) or not isinstance(source, Iterable)
    parts = [source] if is_one else list(source)
    if parts and all(isinstance(part, Batch) for part in parts):
        returns = [value for batch in parts for episode in batch.episodes for value in episode.returns.values()]
        return Dataset(parts[0].group, from_batches(parts), returns)
    if not parts or not all(map(_is_table, parts)):
        raise UsageError(
            "A dataset is read from CSV or Parquet files, data frames, a Minari dataset or a Collector's batches, "
            f"not from {source!r:.80}."
        )
    tables = [table for part in parts for table in (_files(part) if isinstance(part, str | os.PathLike) else [part])]
    if group is None:
        raise UsageError(
            "A table does not say what its spaces are. Give the env too, or use "
            "Dataset.read(log, (observation_space, action_space))."
        )
    from canter.datasets.tables import read_tables  # Only tables need Arrow, which is slow to import.

    return Dataset(group, *read_tables(tables, group, _readable(group) if needed is None else needed, columns or {}))


def _is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "columns")


def _files(source: str | os.PathLike[str]) -> list[Path]:
    """The file, or those in a folder and below it, in the order of their names and numbers."""
    if (path := Path(source).expanduser()).is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"There is no file {path}.{suggest(str(path), map(str, path.parent.glob('*.csv')))}")
    files = [file for file in path.rglob("*") if file.name.lower().endswith(_LOG_SUFFIXES) and file.is_file()]
    if not (files := [file for file in files if not any(part[0] == "." for part in file.relative_to(path).parts)]):
        raise UsageError(f"{path} holds no run, and no file that ends in {', '.join(_LOG_SUFFIXES)}.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def _masks(group: Group, steps: Steps) -> Array:
    """Where a log has none, every action counts as legal."""
    if MASK in steps.inputs:
        return steps.inputs[MASK]  # type: ignore[no-any-return]
    rows = len(steps.is_last) + int(steps.is_last.sum())
    parts = [leaf for leaf in group.obs.dense if leaf.path[:1] == (MASK_KEY,) and group.mask_source == "observation"]
    if parts and all(leaf.name in steps.inputs for leaf in parts):
        return np.concatenate([steps.inputs[leaf.name].reshape(rows, -1) != 0 for leaf in parts], 1)
    return np.ones((rows, mask_size(group.action) or 0), bool)


def _checked(group: Group, steps: Steps) -> Steps:
    rows, start = len(steps.is_last), 0
    for name, field in (steps.inputs | steps.outputs).items():
        if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays_of(field)):
            raise UsageError(f"The demonstrations' {name} holds NaN or infinity.")
    for leaf in group.action.dense:
        if (counts := choice_counts(leaf)) is None:
            continue
        index = (steps.outputs[leaf.name] - bounds(leaf)[0]).reshape(rows, -1).astype(np.int64)
        is_legal = ((index >= 0) & (index < counts)).all(1)
        if MASK in steps.inputs and is_legal.all():
            is_legal = np.take_along_axis(steps.inputs[MASK][:rows], start + counts.cumsum() - counts + index, 1).all(1)
        if not is_legal.all():
            episode = int(steps.is_last[: (row := int(is_legal.argmin()))].sum())
            step = row - int(np.roll(steps.is_last, 1)[: row + 1].nonzero()[0][-1])
            raise UsageError(
                f"At step {step:,} of the demonstrations' episode {episode:,}, {leaf.name} is "
                f"{steps.outputs[leaf.name][row]}, which the action space or its mask does not allow."
            )
        start += int(counts.sum())
    return steps
