"""Reading and writing checkpoint files. `docs/stored-runs.md` describes what is in them."""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from canter.data.ragged import Array
from canter.data.spaces import plain_key
from canter.errors import UsageError, suggest
from canter.files import replacing
from canter.store.migrate import FORMAT_VERSION, migrate_checkpoint

SUFFIX = ".safetensors"
LATEST, BEST, RUN = "checkpoint" + SUFFIX, "best" + SUFFIX, "run.json"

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


def write_checkpoint(path: Path, header: dict[str, Any], tensors: Mapping[str, Array]) -> None:
    metadata = {"canter": json.dumps({"format_version": FORMAT_VERSION, **to_plain(header)}, allow_nan=False)}
    contiguous = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    try:
        with replacing(path) as staged:
            safetensors.numpy.save_file(contiguous, staged, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from None


def amend_header(path: Path, changes: Mapping[str, Any]) -> None:
    """Writes a checkpoint of today's format again, with those entries in its header."""
    header, tensors = Checkpoint(path).header, safetensors.numpy.load_file(path)
    write_checkpoint(path, header | dict(changes), tensors)


class Checkpoint:
    """An open checkpoint. Tensors are read one at a time, when they are asked for.

    Attributes:
        header: Its JSON, in today's format.
    """

    def __init__(self, path: PathLike) -> None:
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
            self.header, self._read = migrate_checkpoint(header, partial(_read_tensor, file))

    def tensor(self, name: str) -> Array:
        array = self._read(name)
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


def _read_tensor(file: Any, name: str) -> Array:
    try:
        return file.get_tensor(name)  # type: ignore[no-any-return]
    except safetensors.SafetensorError:
        raise KeyError(name) from None


def _missing(path: Path) -> str:
    if path.is_dir():
        return f"{path} holds no {LATEST}" + (" yet." if (path / RUN).exists() else ", so it is not a canter run.")
    neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    return f"There is no run or checkpoint at {path}.{suggest(str(path), neighbours)}"
