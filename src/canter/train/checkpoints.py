"""The extension that keeps a run's folder up to date, and saving a run elsewhere. The best policy goes with it."""

import itertools
from pathlib import Path
from time import perf_counter
from typing import Any

from canter.errors import warn
from canter.store.checkpoint import BEST, LATEST, SUFFIX, Snapshot, checkpoint_file, write_checkpoint
from canter.store.folder import read_header, saving
from canter.store.sharing import for_sharing
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.interrupts import uninterrupted
from canter.train.progress import Progress
from canter.train.runner import Runner


class Checkpoints(Feature):
    """Writes the latest checkpoint and the best, if the run has a folder."""

    name = "checkpoints"

    def __init__(self, runner: Runner) -> None:
        self._runner, self._best, self._folder = runner, runner.best, runner.resources.folder
        self._best_written: Snapshot | None = None

    def start(self, control: Control) -> None:
        self._countdown, self._saved_at = control.countdown, (control.steps, perf_counter())
        self.begin()

    def begin(self) -> None:
        """Makes the folder that of this run."""
        if self._folder is None:
            return
        self._folder.begin(self._runner.record, self._runner.clock.steps)
        self._set_aside("The env or the way of scoring has changed")
        latest = read_header(self._folder.path / LATEST)
        # So that a run that is killed outright can resume, with its plan.
        if latest is None or latest["run_id"] != self._runner.record["run_id"] or latest["unset"]:
            self._write()

    def after_round(self, progress: Progress) -> None:
        runner, (steps, moment), chosen = self._runner, self._saved_at, self._best.chosen
        if self._folder and (
            runner.clock.is_due(runner.run.checkpoint_every, runner.round_steps)
            or self._countdown.is_save_due(progress.steps - steps, perf_counter() - moment, runner.round_steps)
            or (chosen and progress.evaluation and chosen.snapshot is not self._best_written)
        ):
            self._write()

    def finish(self, control: Control, error: BaseException | None) -> None:
        if self._folder:
            self._set_aside("The run can no longer be scored as it was")
            self._write()

    def _set_aside(self, cause: str) -> None:
        """Keeps a best checkpoint that is no longer the run's best, and that no later one has beaten."""
        assert self._folder is not None
        if not self._best.is_chosen and _is_chosen(best := self._folder.path / BEST):
            names = (best.with_name(f"best-earlier-{number}{SUFFIX}") for number in itertools.count(1))
            kept = best.rename(next(name for name in names if not name.exists()))
            warn(f"{cause}, so the best checkpoint so far is now {kept.name}.")

    def _write(self) -> None:
        assert self._folder is not None
        runner, best, chosen = self._runner, self._folder.path / BEST, self._best.chosen
        with uninterrupted():
            write_checkpoint(self._folder.path / LATEST, runner.snapshot())
            if chosen or (runner.clock.steps and not _is_chosen(best)):
                write_checkpoint(best, _best_snapshot(runner))
        self._saved_at, self._best_written = (runner.clock.steps, perf_counter()), chosen and chosen.snapshot


def save(runner: Runner, path: Any, *, best: bool) -> Path:
    """As `Trainer.save`."""
    resources, file = runner.resources, checkpoint_file(path)
    is_at_home = resources.folder is not None and file.resolve().parent == resources.folder.path.resolve()

    def prepared(snapshot: Snapshot) -> Snapshot:
        return snapshot if is_at_home else snapshot._replace(header=for_sharing(snapshot.header))

    snapshot = prepared(_best_snapshot(runner, is_best=None) if best else runner.snapshot())
    beside = file.with_name(BEST)
    # A file of that name that canter did not write as a run's best is the user's own.
    is_free = not beside.exists() or ((header := read_header(beside)) is not None and header["is_best"] is not None)
    goes_beside = file.name == LATEST and is_free and bool(runner.clock.steps or beside.exists())
    if runner.best.chosen and not (best or goes_beside):
        snapshot = snapshot.with_best(prepared(_best_snapshot(runner)))
    with saving(file, resources.origin.run_id, snapshot.header["lineage"] or resources.lineage, resources.folder):
        write_checkpoint(file, snapshot)
        if goes_beside and (runner.best.chosen or not (is_at_home and _is_chosen(beside))):
            write_checkpoint(beside, prepared(_best_snapshot(runner)))
    return file


def _best_snapshot(runner: Runner, **entries: Any) -> Snapshot:
    """The run as it was at its best policy, without the replay buffer, and with what has since been measured of it."""
    best, record = runner.best, runner.record
    snapshot = best.chosen.snapshot if best.chosen else runner.snapshot(with_replay=False)
    outcomes = {text: outcome.stored() for text, outcome in best.outcomes(best.steps).items()}
    entries = {"run_id": record["run_id"], "folder": record["folder"], "is_best": best.is_chosen} | entries
    return snapshot._replace(header={**snapshot.header, "outcomes": outcomes, **entries})  # type: ignore[typeddict-item]


def _is_chosen(file: Path) -> bool:
    """Whether the file holds a best policy that an evaluation chose, and not a copy of the last weights."""
    return file.exists() and ((header := read_header(file)) is None or bool(header["is_best"]))
