"""Reading and writing checkpoint files. `docs/stored-runs.md` describes what is in them."""

import json
import operator
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors
import safetensors.numpy

from canter.data.ragged import Array
from canter.data.spaces import plain_key
from canter.errors import UsageError, suggest
from canter.files import replacing
from canter.store.header import Header
from canter.store.migrate import FORMAT_VERSION, migrate_checkpoint
from canter.store.sections import PREFIX

SUFFIX = ".safetensors"
LATEST, BEST, RUN = "checkpoint" + SUFFIX, "best" + SUFFIX, "run.json"

_INSIDE = "best/"
_SIGNS_OF_DAMAGE = (
    safetensors.SafetensorError,
    *(LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError, RecursionError),
)

PathLike = str | os.PathLike[str]


def checkpoint_file(path: PathLike) -> Path:
    """A path is a checkpoint file if it is named like one, or else a folder that holds one."""
    path = Path(path).expanduser()
    return path if path.suffix == SUFFIX or path.is_file() else path / LATEST


def handed_over(path: PathLike, latest: bool = False) -> PathLike:
    """The checkpoint whose policy a user gets from a path: for a run's folder the best, if it has one."""
    best = Path(path).expanduser() / BEST
    return best if not latest and best.is_file() else path


def to_plain(data: Any) -> Any:
    """With lists for other sequences, and Python's own values for NumPy's and for enums."""
    if isinstance(data, dict):
        return {key: to_plain(value) for key, value in data.items()}
    return list(map(to_plain, data)) if isinstance(data, list | tuple | deque) else plain_key(data)


class Snapshot(NamedTuple):
    """A checkpoint in memory."""

    header: Header
    tensors: Mapping[str, Array]

    def with_best(self, best: "Snapshot") -> "Snapshot":
        """The same with the run's best checkpoint inside it, for a file that has none beside it."""
        tensors = {_INSIDE + name: array for name, array in best.tensors.items()}
        return Snapshot({**self.header, "best": best.header}, {**self.tensors, **tensors})


def write_checkpoint(path: Path, snapshot: Snapshot) -> None:
    metadata = {"canter": json.dumps({**snapshot.header, "format_version": FORMAT_VERSION}, allow_nan=False)}
    contiguous = {name: np.require(array, requirements="C") for name, array in snapshot.tensors.items()}
    try:
        with replacing(path) as staged:
            safetensors.numpy.save_file(contiguous, staged, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from None


class Checkpoint:
    """An open checkpoint. Tensors are read one at a time, when they are asked for.

    Attributes:
        header: Its JSON, in today's format.
        section_tensors: The names of the tensors that belong to extensions.
    """

    header: Header

    def __init__(self, path: PathLike, *, is_best_inside: bool = False) -> None:
        self.path = checkpoint_file(path)
        if not self.path.is_file():
            raise UsageError(_missing(Path(path).expanduser()))
        open_file: Any = safetensors.safe_open
        with self.reading():
            file = open_file(self.path, "numpy")
            if "canter" not in (metadata := file.metadata() or {}):
                raise UsageError(f"{self.path} is a safetensors file, but not a canter checkpoint.")
            header = json.loads(metadata["canter"])
            require_known_format(self.path, header)
            prefix = _INSIDE if is_best_inside else ""
            header = header["best"] | {"format_version": header["format_version"]} if is_best_inside else header
            migrated, self._read = migrate_checkpoint(header, partial(_read_tensor, file, prefix))
            self.header = cast(Header, migrated)
            self.section_tensors = [name[len(prefix) :] for name in file.keys() if name.startswith(prefix + PREFIX)]  # noqa: SIM118

    @property
    def steps(self) -> int:
        with self.reading():
            if (steps := operator.index(self.header["counters"]["steps"])) < 0:
                raise ValueError("its count of steps is negative")
            return steps

    def best(self) -> "Checkpoint | None":
        """The checkpoint of the run's best policy, inside this one or beside it. None if the last weights are."""
        if "best" in self.header:
            return Checkpoint(self.path, is_best_inside=True)
        if self.path.name != LATEST:
            return None
        try:
            best = Checkpoint(self.path.with_name(BEST))
        except UsageError:  # It is missing, or training will set it aside.
            return None
        with best.reading():
            is_of_this_run = best.header["lineage"].keys() & self.header["lineage"].keys()
            is_clone = not best.steps and best.header["run_id"] == self.header["run_id"]
            return best if best.header["is_best"] and (is_of_this_run or is_clone) else None

    def tensor(self, name: str) -> Array:
        array = self._read(name)
        if name.startswith(PREFIX):
            return array
        # Training stops before it would store a NaN. An overflow in a replay or in an optimiser does not stop it.
        may_overflow = "/replay/" in name or "/" in name.partition("/state/")[2]
        if array.dtype.kind == "f" and (np.isnan(array) if may_overflow else ~np.isfinite(array)).any():
            raise ValueError(f"{name} holds NaN or infinity")
        return array

    def under(self, prefix: str) -> "Tensors":
        return Tensors(self, prefix)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Reports whatever goes wrong in making sense of the file as damage to the file."""
        try:
            yield
        except UsageError:
            raise
        except _SIGNS_OF_DAMAGE as error:
            if hasattr(error, "__notes__"):  # The user's own code raised it.
                raise
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"{self.path} is cut short, damaged or not a canter checkpoint ({cause}).") from error


class Tensors:
    """The tensors of a checkpoint whose names start with a prefix."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint, self._prefix = checkpoint, prefix

    def __getitem__(self, name: str) -> Array:
        return self._checkpoint.tensor(self._prefix + name)

    def like(self, examples: Mapping[str, Array]) -> dict[str, Array]:
        """One for each example, checked to have its shape and dtype."""
        found = {name: self[name] for name in examples}
        for name, example in examples.items():
            if (found[name].shape, found[name].dtype) != (example.shape, example.dtype):
                raise ValueError(f"{self._prefix}{name} should be {example.dtype}{list(example.shape)}")
        return found


def require_known_format(path: Path, header: Mapping[str, Any]) -> None:
    if (version := header["format_version"]) > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, and this canter reads up to {FORMAT_VERSION}. Upgrade it.")


def _read_tensor(file: Any, prefix: str, name: str) -> Array:
    try:
        return file.get_tensor(prefix + name)  # type: ignore[no-any-return]
    except safetensors.SafetensorError:
        raise KeyError(name) from None


def _missing(path: Path) -> str:
    if path.is_dir():
        return f"{path} holds no {LATEST}" + (" yet." if (path / RUN).exists() else ", so it is not a canter run.")
    neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    return f"There is no run or checkpoint at {path}.{suggest(str(path), neighbours)}"
