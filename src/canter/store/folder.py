"""The folder of a run: its settings, metrics and findings."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from canter.errors import UsageError, suggest, warn
from canter.files import replacing, write_text
from canter.store.checkpoint import BEST, LATEST, RUN, Checkpoint, PathLike, require_known_format, to_plain
from canter.store.migrate import FORMAT_VERSION, migrate_record

METRICS, POLICY_METRICS, FINDINGS = "metrics.csv", "policies.csv", "findings.json"
_LOCK = ".lock"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(to_plain(data), indent=2) + "\n")


def read_run(folder: Path) -> dict[str, Any]:
    if not (folder / RUN).is_file():
        neighbours = [str(run.parent) for run in folder.parent.glob(f"*/{RUN}")]
        raise UsageError(f"{folder} is not the folder of a run: it has no {RUN}.{suggest(str(folder), neighbours)}")
    run = read_json(folder / RUN)
    if not isinstance(run, dict) or "run_id" not in run:
        raise UsageError(f"{folder / RUN} was not written by canter.")
    return run


def read_table(path: Path) -> list[dict[str, str]]:
    """The complete rows of a CSV file that may still be growing."""
    text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
    rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
    return [row for row in rows if None not in row.values()]


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as staged, staged.open("w", newline="", encoding="utf-8", errors="replace") as file:
        (writer := csv.DictWriter(file, columns, extrasaction="ignore")).writeheader()
        writer.writerows(rows)


def as_text(cell: str) -> str:
    """A user's text for a CSV file. A spreadsheet would run it if it started as a formula does."""
    return "'" + cell if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def require_unclaimed(folder: Path, run_id: str) -> None:
    """Refuses a path that is not a folder, or holds a run other than this one."""
    if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UsageError(f"{blocker} is a file, so {folder} cannot be a run's folder.")
    if (folder / RUN).exists() and read_run(folder)["run_id"] != run_id and not _never_began(folder):
        raise UsageError(
            f"{folder} holds another run. Choose a new folder, or carry that run on with --resume or canter.load."
        )


def _never_began(folder: Path) -> bool:
    """Whether the folder's run ended in its first round, so that there is nothing to lose."""
    if (folder / METRICS).exists() or (folder / BEST).exists():
        return False
    return not (folder / LATEST).exists() or _header(folder / LATEST).get("counters", {}).get("steps") == 0


def _header(checkpoint: Path) -> dict[str, Any]:
    try:
        return Checkpoint(checkpoint).header
    except UsageError:
        return {}


class RunFolder:
    """Where a run writes. Constructing one only checks that it may."""

    def __init__(self, path: PathLike, run_id: str) -> None:
        self.path, self._run_id = Path(path).expanduser().absolute(), run_id
        self._last_added: dict[str, tuple[int | None, list[Mapping[str, Any]]]] = {}
        self._require_free()

    @contextmanager
    def writing(self, description: Mapping[str, Any], steps: int) -> Iterator[None]:
        """Keeps other trainers out. Rows past `steps` are dropped: they are of training that the run has lost."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another trainer is writing to {self.path}.") from None
        try:
            self._require_free()
            write_json(self.path / RUN, {"format_version": FORMAT_VERSION, **description})
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            for table in (self.path / METRICS, self.path / POLICY_METRICS):
                _drop_rows_after(table, steps)
            yield
        finally:
            lock.release()

    @property
    def has_checkpoint(self) -> bool:
        return _header(self.path / LATEST).get("run_id") == self._run_id

    def append(self, name: str, rows: Sequence[Mapping[str, Any]], again: bool = False) -> None:
        """Adds rows, which may bring new columns. With `again`, they take the place of those last added.

        On Windows, a spreadsheet locks a file that it shows. The rows then wait until it has let go.
        """
        start, waiting = self._last_added.get(name, (None, []))
        earlier = waiting[: -len(rows)] if again else waiting * (start is None)
        try:
            self._last_added[name] = self._append(name, [*earlier, *rows], start if again else None), [*earlier, *rows]
        except PermissionError:
            if start is not None or not waiting:
                warn(f"{self.path / name} cannot be written. Its rows wait until it can: close whatever has it open.")
            self._last_added[name] = None, [] if again and start is not None else [*earlier, *rows]

    def _append(self, name: str, rows: Sequence[Mapping[str, Any]], start: int | None) -> int:
        """Says at which byte the rows start. Given a `start`, it first cuts the file there."""
        columns = {column: None for row in rows for column in row}
        with (path := self.path / name).open("a+", newline="", encoding="utf-8", errors="replace") as file:
            if start is not None:
                file.truncate(start)
            file.seek(0)
            header = [column.removeprefix("\ufeff") for column in next(csv.reader(file), [])]
            if columns.keys() <= set(header):
                start = file.seek(0, os.SEEK_END)
                csv.DictWriter(file, header).writerows(rows)
                return start
        write_table(path, [*dict.fromkeys([*header, *columns])], read_table(path))
        return self._append(name, rows, None)

    def _require_free(self) -> None:
        require_unclaimed(self.path, self._run_id)
        found = [name for name in (LATEST, BEST, METRICS, POLICY_METRICS) if (self.path / name).exists()]
        if found and not (self.path / RUN).exists() and not self.has_checkpoint:
            raise UsageError(
                f"{self.path} already holds a {found[0]}, which this run would overwrite. Choose a new folder."
            )


def _drop_rows_after(table: Path, steps: int) -> None:
    """Rows start with their step count, and rise by it. A row cut short by a crash goes too."""
    if not table.exists():
        return
    with table.open("rb+") as file:
        size, row = 0, b""
        for line in file:
            if (row := row + line).count(b'"') % 2:  # A newline inside quotes ends no row.
                continue
            first = row.partition(b",")[0]
            if not row.endswith(b"\n") or (first.isdigit() and int(first) > steps):
                break
            size, row = size + len(row), b""
        file.truncate(size)
