"""The folder of a run: its settings, metrics and findings."""

import csv
import fcntl
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from canter.errors import UsageError, suggest
from canter.store.checkpoint import BEST, FORMAT_VERSION, LATEST, RUN, PathLike, write_atomically

METRICS, POLICY_METRICS, FINDINGS = "metrics.csv", "policies.csv", "findings.json"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def write_json(path: Path, data: Any) -> None:
    write_atomically(path, lambda partial: partial.write_text(json.dumps(data, indent=2) + "\n", "utf-8"))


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
    text = path.read_text("utf-8-sig") if path.exists() else ""
    return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline="")))


def require_unclaimed(folder: Path, run_id: str) -> None:
    """Refuses a path that is not a folder, or holds a run other than this one."""
    if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UsageError(f"{blocker} is a file, so {folder} cannot be a run's folder.")
    if (folder / RUN).exists() and read_run(folder)["run_id"] != run_id:
        raise UsageError(
            f"{folder} holds another run. Choose a new folder, or carry that run on with --resume or canter.load."
        )


class RunFolder:
    """Where a run writes. Constructing one only checks that it may."""

    def __init__(self, path: PathLike, run_id: str) -> None:
        self.path, self._run_id = Path(path).expanduser().absolute(), run_id
        self._require_free()

    @contextmanager
    def writing(self, description: Mapping[str, Any], steps: int) -> Iterator[None]:
        """Keeps other trainers out. Rows past `steps` are dropped: they are of training that the run has lost."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another trainer is writing to {self.path}.") from None
            self._require_free()
            write_json(self.path / RUN, {"format_version": FORMAT_VERSION, **description})
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            for table in (self.path / METRICS, self.path / POLICY_METRICS):
                _drop_rows_after(table, steps)
            yield
        finally:
            os.close(lock)

    def append(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """The first row ever written decides the columns."""
        with (self.path / name).open("a+", newline="", encoding="utf-8", errors="replace") as file:
            file.seek(0)
            header = next(csv.reader([file.readline().removeprefix("\ufeff")]), None)
            file.seek(0, os.SEEK_END)
            writer = csv.DictWriter(file, header or list(rows[0]), extrasaction="ignore")
            if not header:
                writer.writeheader()
            writer.writerows(rows)

    def _require_free(self) -> None:
        require_unclaimed(self.path, self._run_id)
        found = [name for name in (LATEST, BEST, METRICS, POLICY_METRICS) if (self.path / name).exists()]
        if found and not (self.path / RUN).exists():
            raise UsageError(
                f"{self.path} already holds a {found[0]}, which this run would overwrite. Choose a new folder."
            )


def _drop_rows_after(table: Path, steps: int) -> None:
    """Rows start with their step count, and rise by it. A row cut short by a crash goes too."""
    if not table.exists():
        return
    with table.open("rb+") as file:
        size = 0
        for line in file:
            first = line.partition(b",")[0]
            if not line.endswith(b"\n") or (first.isdigit() and int(first) > steps):
                break
            size += len(line)
        file.truncate(size)
