"""Writes a run's progress into its folder, as CSV and as TensorBoard events."""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from canter.data.timings import Timings
from canter.errors import UsageError
from canter.store import events
from canter.store.folder import FINDINGS, METRICS, POLICY_METRICS, RunFolder, as_text, read_json, write_json
from canter.train.progress import Counters, Progress

_SECONDS_BETWEEN_EVENTS = 1.0
_MOST_POLICIES_IN_EVENTS = 16
_OWN_COLUMNS = (
    "steps", "agent_steps", "episodes", "seconds", "steps_per_second", "mean_return", "mean_length", "eval_return",
    "policy", "updates",
)  # fmt: skip


def require_distinct_columns(metrics: Sequence[str]) -> None:
    for at, name in enumerate(metrics):
        if name in _OWN_COLUMNS or name in metrics[:at]:
            other = "canter" if name in _OWN_COLUMNS else "another part of it"
            raise UsageError(f"The algorithm logs {name!r}, and so does {other}. Give the metric another name.")


class Logger:
    """Writes a CSV row for each round. TensorBoard's events cost more, and get at most one round a second."""

    def __init__(self, folder: RunFolder, metrics: Sequence[str]) -> None:
        self.folder, self._metrics = folder, [*metrics, "updates"]

    @contextmanager
    def writing(self, description: Mapping[str, Any], steps: int) -> Iterator[None]:
        name = f"events.out.tfevents.{time.time():.6f}.canter"
        with self.folder.writing(description, steps), (self.folder.path / name).open("wb", buffering=0) as self._events:
            self._events.write(events.opening(steps))
            self._last_event = -math.inf
            yield

    def record(self, progress: Progress, counters: Counters, timings: Timings, several_policies: bool) -> None:
        """`timings` are those of this round."""
        evaluated = progress.evaluation.by_policy if progress.evaluation else {}
        row = {
            "steps": progress.steps,
            "agent_steps": counters.agent_steps,
            "episodes": counters.episodes,
            "seconds": progress.seconds,
            "steps_per_second": progress.steps_per_second,
            "mean_return": progress.mean_return,
            "mean_length": progress.mean_length,
            "eval_return": progress.evaluation.mean if progress.evaluation else math.nan,
            **{name: progress.metrics.get(name, math.nan) for name in self._metrics},
            **{f"time/{phase}": seconds for phase, seconds in timings.seconds.items()},
        }
        self.folder.append(METRICS, [_cells(row)])
        by_policy = {
            name: {key: own.get(key, math.nan) for key in ("mean_return", *self._metrics)}
            | {"eval_return": evaluated.get(name, math.nan)}
            for name, own in progress.by_policy.items()
            if several_policies
        }
        if by_policy:
            rows = [
                _cells({"steps": progress.steps, "policy": as_text(name), **own}) for name, own in by_policy.items()
            ]
            self.folder.append(POLICY_METRICS, rows)
        if progress.findings:
            path = self.folder.path / FINDINGS
            new = [{"steps": progress.steps, **dataclasses.asdict(finding)} for finding in progress.findings]
            write_json(path, [*(read_json(path) if path.exists() else []), *new])
        is_last = progress.steps >= progress.target_steps
        if is_last or progress.evaluation or time.monotonic() - self._last_event > _SECONDS_BETWEEN_EVENTS:
            for name, own in list(by_policy.items())[:_MOST_POLICIES_IN_EVENTS]:
                row |= {f"policy/{name}/{key}": value for key, value in own.items()}
            known = {tag: value for tag, value in row.items() if not math.isnan(value)}
            self._events.write(events.scalars(progress.steps, known))
            self._last_event = time.monotonic()


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        as_text(key): ("" if math.isnan(v) else f"{v:.7g}") if isinstance(v, float) else v for key, v in row.items()
    }
