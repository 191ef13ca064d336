"""A row of numbers for each round, written to the run's folder and given to the user's loggers."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from canter.data.timings import Timings
from canter.errors import UsageError, warn
from canter.score.infos import as_number
from canter.store import events
from canter.store.checkpoint import to_plain
from canter.store.folder import FINDINGS, METRICS, POLICY_METRICS, RunFolder, as_text, read_json, write_json
from canter.store.sharing import shareable
from canter.train.callbacks.trackers import TRACKERS
from canter.train.clock import Clock
from canter.train.progress import Progress

_SECONDS_BETWEEN_EVENTS = 1.0
_MOST_POLICIES_IN_EVENTS, _MOST_USER_COLUMNS = 16, 1000
_OWN_COLUMNS = (
    "steps", "agent_steps", "episodes", "seconds", "steps_per_second", "mean_return", "mean_length", "eval_return",
    "policy", "updates",
)  # fmt: skip
_OWN_PREFIXES = ("time/", "info/", "eval_info/", "policy/")

Row: TypeAlias = dict[str, float]


def _is_canters(name: str) -> bool:
    return name in _OWN_COLUMNS or name.startswith(_OWN_PREFIXES)


def _as_loggers(loggers: Any) -> list[Any]:
    listed = loggers if isinstance(loggers, list | tuple) else [loggers]
    made = [TRACKERS[one]() if isinstance(one, str) and one in TRACKERS else one for one in listed]
    for one in made:
        if isinstance(one, type) or not callable(getattr(one, "log", one)):
            raise UsageError(
                f"A logger is 'wandb', 'mlflow', a function of a row, or an object with log(row), not {one!r}."
            )
    return made


class RunLog:
    """Makes the rows. TensorBoard's events cost more than CSV, and get about one round a second.

    A logger is a function of a row, or has `log(row)`. It may also have `open`, `chosen`, `end` and `close`.
    """

    def __init__(self, folder: RunFolder | None, metrics: Sequence[str], loggers: Any) -> None:
        self._folder = folder
        self.expect(metrics)
        self._unopened, self._loggers = _as_loggers(loggers), list[Any]()
        self._failed: set[int] = set()
        self._users_values: Row = {}
        self._users_columns: set[str] = set()

    def expect(self, metrics: Sequence[str]) -> None:
        """The names of the algorithm's."""
        for at, name in enumerate(metrics):
            if _is_canters(name) or name in metrics[:at]:
                other = "canter" if _is_canters(name) else "another part of it"
                raise UsageError(f"The algorithm logs {name!r}, and so does {other}. Give the metric another name.")
        self._metrics = [*metrics, "updates"]

    def update(self, record: Mapping[str, Any]) -> None:
        """Tells the loggers of settings that canter has chosen since they were opened."""
        for logger in self._loggers:
            self._call(logger, "chosen", to_plain(shareable(record)))

    @contextmanager
    def writing(self, record: Mapping[str, Any], steps: int) -> Iterator[None]:
        """For one call of `train`."""
        with contextlib.ExitStack() as stack:
            if self._folder:
                name = f"events.out.tfevents.{time.time():.6f}.canter"
                self._events = stack.enter_context((self._folder.path / name).open("wb", buffering=0))
                self._events.write(events.opening(steps))
                self._last_event = -math.inf
            unopened, self._unopened = self._unopened, []
            self._loggers += [one for one in unopened if self._call(one, "open", to_plain(shareable(record)))]
            try:
                yield
            except BaseException as error:
                self.end(error)
                raise
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        """Tells the loggers that no more rows come for now, and of any error that is the cause."""
        for logger in self._loggers:
            self._call(logger, "end", error)

    def add(self, values: Mapping[str, Any]) -> None:
        """Keeps the user's numbers for the next row."""
        if not isinstance(values, Mapping):
            raise UsageError(f"log takes a dict of numbers, as in {{'level': 3}}, not {values!r}.")
        numbers = {}
        for name, value in values.items():
            if not isinstance(name, str) or _is_canters(name) or name in (*self._metrics, ""):
                raise UsageError(
                    f"log cannot take the name {name!r}. It must be text, and not one of canter's columns."
                )
            numbers[name] = as_number(value.item() if getattr(value, "shape", None) == () else value)
            if math.isnan(numbers[name]) and not isinstance(value, float) and not hasattr(value, "shape"):
                raise UsageError(f"log takes numbers, and {name!r} is {value!r}.")
        if len(self._users_columns | numbers.keys()) > _MOST_USER_COLUMNS:
            raise UsageError(f"log takes at most {_MOST_USER_COLUMNS:,} different names in a run.")
        self._users_columns |= numbers.keys()
        self._users_values |= numbers

    @contextmanager
    def recording(self, progress: Progress, clock: Clock, timings: Timings, several_policies: bool) -> Iterator[None]:
        """Writes a round's row, whose `timings` these are. What is added in the block joins it."""
        if not (self._folder or self._loggers):
            yield
            return
        evaluation = progress.evaluation
        row = {
            "steps": progress.steps,
            "agent_steps": clock.agent_steps,
            "episodes": clock.episodes,
            "seconds": progress.seconds,
            "steps_per_second": progress.steps_per_second,
            "mean_return": progress.mean_return,
            "mean_length": progress.mean_length,
            "eval_return": evaluation.mean if evaluation else math.nan,
            **{name: progress.metrics.get(name, math.nan) for name in self._metrics},
            **{f"time/{phase}": seconds for phase, seconds in timings.seconds.items()},
            **{f"info/{key}": value for key, value in progress.info.items()},
            **{f"eval_info/{key}": evaluation.score(key) if evaluation else math.nan for key in progress.info},
        }
        evaluated = evaluation.by_policy if evaluation else {}
        by_policy = {
            name: {key: values.get(key, math.nan) for key in ("mean_return", *self._metrics)}
            | {"eval_return": evaluated.get(name, math.nan)}
            for name, values in progress.by_policy.items()
            if several_policies
        }
        if self._folder:
            _append(self._folder, row, by_policy, progress)
        try:
            yield
        finally:
            users_values, self._users_values = self._users_values, {}
            if self._folder and users_values:
                self._folder.append(METRICS, [_cells(row | users_values)], again=True)
            is_notable = bool(progress.steps >= progress.target_steps or evaluation or users_values)
            self._send(progress.steps, row | users_values, by_policy, is_notable)

    def _send(self, steps: int, row: Row, by_policy: Mapping[str, Row], is_notable: bool) -> None:
        is_event = self._folder and (is_notable or time.monotonic() - self._last_event > _SECONDS_BETWEEN_EVENTS)
        if not (is_event or self._loggers):
            return
        for name, values in list(by_policy.items())[:_MOST_POLICIES_IN_EVENTS]:
            row |= {f"policy/{name}/{key}": value for key, value in values.items()}
        known = {tag: value for tag, value in row.items() if not math.isnan(value)}
        if is_event:
            self._events.write(events.scalars(steps, known))
            self._last_event = time.monotonic()
        for logger in self._loggers:
            self._call(logger, "log" if hasattr(logger, "log") else "__call__", dict(known))

    def close(self) -> None:
        while self._loggers:
            self._call(self._loggers.pop(), "close")

    def _call(self, logger: Any, method: str, *args: Any) -> bool:
        """Calls a method if the logger has it, and says whether that went well. Only its first failure is reported."""
        try:
            getattr(logger, method, lambda *_: None)(*args)
        except Exception as error:
            if id(logger) not in self._failed:
                name = getattr(logger, "__name__", type(logger).__name__)
                rest = "without it" if method == "open" else "and tries it again, but reports no more of its failures"
                warn(f"The logger {name} failed ({type(error).__name__}: {error}). The run goes on {rest}.")
            self._failed.add(id(logger))
            return False
        return True


def _append(folder: RunFolder, row: Row, by_policy: Mapping[str, Row], progress: Progress) -> None:
    folder.append(METRICS, [_cells(row)])
    if by_policy:
        rows = [_cells({"steps": progress.steps, "policy": as_text(name), **row}) for name, row in by_policy.items()]
        folder.append(POLICY_METRICS, rows)
    if progress.findings:
        path = folder.path / FINDINGS
        new = [{"steps": progress.steps, **dataclasses.asdict(finding)} for finding in progress.findings]
        write_json(path, [*(read_json(path) if path.exists() else []), *new])


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        as_text(key): ("" if math.isnan(v) else f"{v:.7g}") if isinstance(v, float) else v for key, v in row.items()
    }
