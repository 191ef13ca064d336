"""`Dataset`: recorded episodes to learn from."""

import contextlib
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
from canter.data.group import MASK, MASK_KEY, REWARD, TERMINATED, Group, bounds, choice_counts, mask_size
from canter.data.ragged import Array, arrays_of
from canter.data.spaces import same_form, to_json
from canter.envs.build import Factory
from canter.envs.global_random import restoring_globals
from canter.envs.lookup import factories
from canter.errors import UsageError, import_extra, suggest
from canter.logs.csv_log import read_csv
from canter.logs.steps import Steps, from_batches, from_rows
from canter.nets.actions.head import require_dense_actions

_MINARI_ID = re.compile(r"[\w/-]+-v\d+")


class Dataset:
    """Recorded steps, for `Trainer(demonstrations=...)`. Make one with `read`. Its length is its number of transitions.

    Attributes:
        returns: Of each episode. It is empty if the source has no rewards.
    """

    def __init__(self, group: Group, steps: Steps, returns: Iterable[float]) -> None:
        if not len(steps.is_last):
            raise UsageError(
                "The demonstrations have no step to learn from. A step must terminate, or be followed by another in "
                "its episode, which gives its next observation."
            )
        self.group, self.steps, self.returns = group, steps, [float(value) for value in returns]

    @classmethod
    def read(cls, source: Any, env: Any = None, *, env_kwargs: Mapping[str, Any] | None = None) -> "Dataset":
        """Reads a log, and checks it against an env's spaces.

        Args:
            source: A CSV file with the columns of a trace, a Minari dataset or its id, or a `Collector`'s batches.
            env: An env, its name, a callable that makes one, or `(observation_space, action_space)`. Only a CSV file
                needs it.
            env_kwargs: Keywords for the env.
        """
        if isinstance(env, str | type) or (callable(env) and not hasattr(env, "action_space")):
            return cls.for_group(source, sole_group(groups_of(factories(env, 1, env_kwargs)[0], masks=True)))
        group = None if env is None else _group_of_spaces(env)
        dataset = source if isinstance(source, Dataset) else _read(source, group, None)
        if group and MASK in dataset.steps.inputs:  # Spaces do not show a mask that is kept outside the observation.
            group.mask_source = group.mask_source or "info"
        return cls.for_group(dataset, group)

    @classmethod
    def for_group(cls, source: Any, group: Group | None, needed: Collection[str] | None = None) -> "Dataset":
        """As `read`, for those agents. It has a mask just if they have. `needed` names the fields that it must hold."""
        dataset = source if isinstance(source, Dataset) else _read(source, group, needed)
        group, theirs, steps = group or dataset.group, dataset.group, dataset.steps
        if not same_form(theirs.obs.space, group.obs.space):
            raise UsageError(f"The demonstrations observe {theirs.obs.space}, but the env gives {group.obs.space}.")
        if to_json(theirs.action.space) != to_json(group.action.space):
            raise UsageError(
                f"The demonstrations' actions are {theirs.action.space}, but the env takes {group.action.space}."
            )
        inputs = {name: field for name, field in steps.inputs.items() if name != MASK}
        if group.mask_source:
            inputs[MASK] = _masks(group, steps)
        return cls(group, _checked(group, steps._replace(inputs=inputs)), dataset.returns)

    def split(self, rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """About that many rows, in whole episodes drawn at random unless one is far too long, and the other rows."""
        ends = self.steps.is_last.nonzero()[0] + 1
        lengths, order = np.diff(ends, prepend=0), rng.permutation(len(ends))
        is_drawn = np.zeros(len(ends), bool)
        is_drawn[order[: 1 + lengths[order].cumsum().searchsorted(rows)]] = True
        is_in = is_drawn.repeat(lengths)
        is_in[is_in.nonzero()[0][: -2 * rows]] = False
        return is_in.nonzero()[0], (~is_in).nonzero()[0]

    def __len__(self) -> int:
        return len(self.steps.is_last)

    def __repr__(self) -> str:
        earned = f", mean return {statistics.fmean(self.returns):.5g}" if self.returns else ""
        return f"Dataset({len(self):,} steps in {int(self.steps.is_last.sum()):,} episodes{earned})"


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
    require_dense_actions((group := Group(*pair)).action)
    if isinstance(pair[0], spaces.Dict) and MASK_KEY in pair[0].spaces and mask_size(group.action):
        group.mask_source = "observation"
    return group


def _read(source: Any, group: Group | None, needed: Collection[str] | None) -> Dataset:
    if isinstance(source, str | os.PathLike):
        if (path := Path(source).expanduser()).is_file():
            if group is None:
                raise UsageError(
                    f"A CSV file does not say what its spaces are. Give the env too, or use "
                    f"Dataset.read({str(source)!r}, (observation_space, action_space))."
                )
            return Dataset(group, *read_csv(path, group, needed))
        if not (isinstance(source, str) and _MINARI_ID.fullmatch(source)):
            raise UsageError(f"There is no file {path}.{suggest(str(path), map(str, path.parent.glob('*.csv')))}")
        try:
            source = import_extra("minari", "A Minari dataset", '"minari[hdf5]" pillow').load_dataset(source)
        except FileNotFoundError:
            raise UsageError(
                f"There is no file or Minari dataset {source} here. To fetch one: minari download {source}"
            ) from None
    if hasattr(source, "iterate_episodes"):
        return _from_minari(source)
    batches = [source] if isinstance(source, Batch) else list(source) if isinstance(source, Iterable) else []
    if not batches or not all(isinstance(batch, Batch) for batch in batches):
        raise UsageError(
            f"A dataset is read from a CSV file, a Minari dataset or a Collector's batches, not from {source!r:.80}."
        )
    returns = [value for batch in batches for episode in batch.episodes for value in episode.returns.values()]
    return Dataset(batches[0].group, from_batches(batches), returns)


def _from_minari(source: Any) -> Dataset:
    """Each episode has one more observation than steps, which becomes a row that only follows."""
    group, returns = _group_of_spaces(source), []
    if group.obs.dense != group.obs.leaves:
        raise UsageError(f"canter reads Minari datasets of arrays, and this one observes {group.obs.space}.")
    parts: list[dict[str, Array]] = []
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
    return Dataset(group, from_rows(inputs, table, np.arange(len(is_last)), is_last), returns)


def _masks(group: Group, steps: Steps) -> Array:
    """Where a log has none, every action counts as legal."""
    if MASK in steps.inputs:
        return steps.inputs[MASK]  # type: ignore[no-any-return]
    rows = len(steps.is_last) + int(steps.is_last.sum())
    parts = [leaf for leaf in group.obs.dense if leaf.path[:1] == (MASK_KEY,) and group.mask_source == "observation"]
    if parts:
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
