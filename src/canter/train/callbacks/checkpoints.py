"""When a run saves itself, and which of its checkpoints is the best."""

import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from canter.errors import warn
from canter.score.evaluation import Evaluation
from canter.store.checkpoint import BEST, LATEST, SUFFIX
from canter.store.folder import RunFolder, read_header
from canter.store.run import Run, same_scoring
from canter.train.clock import Scores, mean
from canter.train.interrupts import uninterrupted
from canter.train.progress import Stop


class Checkpoints:
    """Keeps the best score and, if the run has a folder, the latest checkpoint and the best."""

    def __init__(self, run: Run, scores: Scores, folder: RunFolder | None, save: Callable[[Path], object]) -> None:
        self._run, self._scores, self._folder, self._save = run, scores, folder, save

    def begin(self, record: Mapping[str, Any]) -> None:
        """Takes the score to beat from the best checkpoint itself, since a kill may have left the latest behind it."""
        if self._folder is None:
            return
        path, self._scores.best_return = self._folder.path, None
        if (best := read_header(path / BEST)) and same_scoring(best, record):
            self._scores.best_return = best["counters"]["best_return"]
        elif (path / BEST).exists():
            names = (path / f"best-earlier-{number}{SUFFIX}" for number in itertools.count(1))
            kept = (path / BEST).rename(next(name for name in names if not name.exists()))
            warn(f"The env or the way of scoring has changed, so the best checkpoint so far is now {kept.name}.")
        if read_header(path / LATEST).get("run_id") != record["run_id"]:  # So that a run killed outright can resume.
            self._write(LATEST)

    def after_round(self, evaluation: Evaluation | None, *, is_periodic: bool, is_due: bool) -> Stop | None:
        """Counts a score and saves what is due. Says what ends the run, which only a periodic evaluation can."""
        run, scores, is_best = self._run, self._scores, False
        if evaluation:
            score = evaluation.score(run.best_by)
            if is_periodic and not math.isnan(score):
                scores.evaluations_since_best += 1
            is_best = scores.count_score(score)
        elif is_due and not run.eval_every:
            recent = scores.recent_info.get(run.best_by, ()) if run.best_by else scores.returns
            is_best = scores.count_score(mean(recent))
        if evaluation and is_periodic:
            if run.stop_at is not None and evaluation.mean >= run.stop_at:
                scores.stopped_by = "stop_at"
            elif run.patience and scores.evaluations_since_best >= run.patience:
                scores.stopped_by = "patience"
        if is_best:
            self._write(BEST)
        if is_best or is_due:
            self._write(LATEST)
        return scores.stopped_by

    def _write(self, name: str) -> None:
        if self._folder:
            with uninterrupted():
                self._save(self._folder.path / name)
