"""The folder of a run: its settings, metrics and findings."""

import csv
import dataclasses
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
from canter.store.header import Header
from canter.store.migrate import FORMAT_VERSION, migrate_record

METRICS, POLICY_METRICS, FINDINGS = "metrics.csv", "policies.csv", "findings.json"
EVALUATION, PROFILE, _LOCK = "evaluation.json", "profile.json", ".lock"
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
    try:
        require_known_format(folder / RUN, run)
        return migrate_record(run)
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder / RUN} is not as canter wrote it ({type(error).__name__}: {error}).") from error


def read_verdicts(folder: Path) -> dict[str, Any]:
    """How the last evaluation stood to the run's baseline and constraints. It is empty if there has been none."""
    return read_json(folder / EVALUATION) if (folder / EVALUATION).exists() else {}


def flat_settings(run: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's record in one table. A setting of the user's algorithm never takes the name of canter's."""
    env, algorithm = run["env"], run["algorithm"]
    settings = {"env": env["name"] or env["short_name"], "algorithm": algorithm["name"].lstrip(":")}
    settings |= {"total_steps": run["total_steps"], "total_time": run["total_time"]} | run["network"] | run["settings"]
    for name, value in (algorithm["settings"] | algorithm.get("others", {})).items():
        settings[f"algorithm {name}" if name in settings else name] = value
    return settings


def info_title(key: str) -> str:
    """What people are shown for an info key. One called "return" must not pass for the run's own."""
    return f"info[{key!r}]" if key.strip().lower() == "return" else key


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


def read_header(checkpoint: Path) -> Header | None:
    """None if the file is missing or cannot be read."""
    try:
        return Checkpoint(checkpoint).header
    except UsageError:
        return None


def run_id_in(folder: Path) -> str | None:
    """That of the folder's latest checkpoint, if it has one."""
    return header["run_id"] if (header := read_header(folder / LATEST)) else None


class RunFolder:
    """Where a run writes. It keeps other runs out, and copies of this one that are behind it."""

    def __init__(self, path: PathLike) -> None:
        self.path, self._is_held = Path(path).expanduser().absolute(), False
        self._last_added: dict[str, tuple[int | None, list[Mapping[str, Any]]]] = {}

    def require_folder(self) -> None:
        if blocker := next((place for place in (self.path, *self.path.parents) if place.is_file()), None):
            raise UsageError(f"{blocker} is a file, so {self.path} cannot be a run's folder.")

    def require_free(self, run_id: str, lineage: Mapping[str, int], may_be_behind: bool = False) -> None:
        """Raises unless a trainer with that id and lineage would overwrite only what it has grown from."""
        self.require_folder()
        path, latest = self.path, read_header(self.path / LATEST)
        theirs, found = (
            latest["lineage"] if latest else {},
            [name for name in (BEST, METRICS, POLICY_METRICS) if (path / name).exists()],
        )
        if theirs or (not latest and (path / LATEST).exists()):
            found.insert(0, LATEST)
        if not found:  # Any run that was here ended in its first round.
            return
        their_id = run_id_in(path) or ((path / RUN).exists() and read_run(path)["run_id"])
        if their_id != run_id and not theirs.keys() & lineage.keys():
            if not (path / RUN).exists():
                raise UsageError(
                    f"{path} already holds a {found[0]}, which this run would overwrite. Choose a new folder."
                )
            raise UsageError(
                f"{path} holds another run. Choose a new folder, or carry that run on with --resume or canter.load."
            )
        if not may_be_behind and any(steps > lineage.get(trainer, 0) for trainer, steps in theirs.items()):
            raise UsageError(
                f"The run in {path} is at {max(theirs.values()):,} steps, with training that this one does not have "
                "and would overwrite. Load that folder again to carry it on, or give this one a new folder."
            )

    @contextmanager
    def holding(self, run_id: str, lineage: Mapping[str, int]) -> Iterator[None]:
        """Keeps other trainers out. A trainer that holds it already may do so again."""
        if self._is_held:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another trainer is writing to {self.path}.") from None
        try:
            self.require_free(run_id, lineage)
            self._is_held = True
            yield
        finally:
            self._is_held = False
            lock.release()

    def begin(self, record: Mapping[str, Any], steps: int) -> None:
        """Writes the run's record, and drops the rows past `steps`: they are of training that the run has lost."""
        self.write_record(record)
        for table in (self.path / METRICS, self.path / POLICY_METRICS):
            _drop_rows_after(table, steps)

    def add_finding(self, finding: Any, steps: int) -> None:
        write_json(self.path / FINDINGS, [*self._findings(), {"steps": steps, **dataclasses.asdict(finding)}])

    def _findings(self) -> list[dict[str, Any]]:
        return read_json(self.path / FINDINGS) if (self.path / FINDINGS).exists() else []

    def conclude(self, finding: Any, steps: int) -> None:
        """Puts what the end of a call of `train` has shown among the findings, in place of what the last one did."""
        found = self._findings()
        new = [{"steps": steps, "is_conclusion": True, **dataclasses.asdict(finding)}] if finding else []
        write_json(self.path / FINDINGS, [*(one for one in found if not one.get("is_conclusion")), *new])

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_json(self.path / RUN, {"format_version": FORMAT_VERSION, **record})

    def append(self, name: str, rows: Sequence[Mapping[str, Any]], again: bool = False) -> None:
        """Adds rows, which may bring new columns. With `again`, they take the place of those last added.

        On Windows, a spreadsheet locks a file that it shows. The rows then wait until it has let go.
        """
        start, waiting = self._last_added.get(name, (None, []))
        unwritten = waiting if start is None else []
        earlier = waiting[: -len(rows)] if again else unwritten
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


@contextmanager
def saving(file: Path, run_id: str, lineage: Mapping[str, int], own: RunFolder | None) -> Iterator[None]:
    """Refuses to let a checkpoint replace any other kind of file, another run's, or training that it lacks."""
    if file.exists():
        try:
            theirs = Checkpoint(file).header["lineage"]
        except UsageError as error:
            raise UsageError(f"{error} It has not been overwritten: save somewhere else, or remove it.") from None
        if theirs.keys() & lineage.keys() and max(theirs.values()) > max(lineage.values()):
            raise UsageError(
                f"{file} has this run at {max(theirs.values()):,} steps, which is further on. Save elsewhere."
            )
    folder = own if own and own.path.resolve() == file.parent.resolve() else RunFolder(file.parent)
    folder.require_folder()
    if not (folder.path / RUN).exists():
        yield
    elif file.name == BEST:
        raise UsageError(f"canter keeps the run's best checkpoint in {file}. Save under another name.")
    elif file.name == LATEST:
        with folder.holding(run_id, lineage):
            yield
    else:
        folder.require_free(run_id, lineage, may_be_behind=True)
        yield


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
