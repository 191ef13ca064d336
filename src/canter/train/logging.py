"""The extension that writes a row of numbers for each round, to the run's folder and to the user's loggers."""

import math
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

from canter.data.infos import as_number
from canter.data.timings import Timings
from canter.errors import UsageError, warn
from canter.store import events
from canter.store.checkpoint import to_plain
from canter.store.folder import METRICS, POLICY_METRICS, RunFolder, as_text
from canter.store.sharing import shareable
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.progress import Progress
from canter.train.runner import Runner
from canter.train.trackers import TRACKERS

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


class Logging(Feature):
    """Makes each round's row. TensorBoard's events cost more than CSV, and get about one round a second.

    A logger is a function of a row, or has `log(row)`. It may also have `open`, `end` and `close`.

    Args:
        earlier: That of an earlier plan, whose numbers from the user are still to be written.
    """

    name = "logging"

    def __init__(self, runner: Runner, earlier: "Logging | None") -> None:
        self._runner, self._folder = runner, runner.resources.folder
        metrics = runner.policies.populations[0].learner.metrics
        for at, name in enumerate(metrics):
            if _is_canters(name) or name in metrics[:at]:
                other = "canter" if _is_canters(name) else "another part of it"
                raise UsageError(f"The algorithm logs {name!r}, and so does {other}. Give the metric another name.")
        self._metrics, self._of_extensions = [*metrics, "updates"], set[str]()
        self._unopened, self._loggers = _as_loggers(runner.run.loggers), list[Any]()
        self._failed: set[int] = set()
        self.users_values: Row = dict(earlier.users_values) if earlier else {}
        self._users_columns = set(self.users_values)
        self._unsent: tuple[Progress, Row, Mapping[str, Row]] | None = None

    def start(self, control: Control) -> None:
        self._control, self._timings = control, Timings()
        if self._folder:
            name = f"events.out.tfevents.{time.time():.6f}.canter"
            self._events = (self._folder.path / name).open("wb", buffering=0)
            self._events.write(events.opening(control.steps))
            self._last_event = -math.inf
        unopened, self._unopened = self._unopened, []
        self._loggers += [one for one in unopened if self._call(one, "open", shareable(to_plain(self._runner.record)))]

    def finish(self, control: Control, error: BaseException | None) -> None:
        if self._folder:
            self._events.close()
        self.end(error)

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
            if not isinstance(name, str) or _is_canters(name) or name in (*self._metrics, *self._of_extensions, ""):
                raise UsageError(
                    f"log cannot take the name {name!r}. It must be text, and not one of canter's columns."
                )
            numbers[name] = as_number(value.item() if getattr(value, "shape", None) == () else value)
            if math.isnan(numbers[name]) and not isinstance(value, float) and not hasattr(value, "shape"):
                raise UsageError(f"log takes numbers, and {name!r} is {value!r}.")
        if len(self._users_columns | numbers.keys()) > _MOST_USER_COLUMNS:
            raise UsageError(f"log takes at most {_MOST_USER_COLUMNS:,} different names in a run.")
        self._users_columns |= numbers.keys()
        self.users_values |= numbers

    def after_round(self, progress: Progress) -> None:
        """Writes the round's row. The loggers get it from `send`, once the callbacks have added to it."""
        self._of_extensions |= progress.metrics.keys() - set(self._metrics)
        for name in self._of_extensions:
            if not isinstance(name, str) or _is_canters(name):
                raise UsageError(f"An extension logs {name!r}. The name must be text, and not one of canter's columns.")
        if not (self._folder or self._loggers):
            return
        evaluation, clock, several_policies = progress.evaluation, self._runner.clock, len(self._runner.policies) > 1
        before, self._timings = self._timings, Timings(self._control.seconds_by_phase())
        timings = self._timings.since(before)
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
            **progress.metrics,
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
        self._unsent = progress, row, by_policy

    def send(self) -> None:
        """Adds the user's numbers to the round's row, and gives it to the loggers."""
        if self._unsent is None:
            return
        (progress, row, by_policy), users_values = self._unsent, self.users_values
        self._unsent, self.users_values = None, {}
        if self._folder and users_values:
            self._folder.append(METRICS, [_cells(row | users_values)], again=True)
        is_notable = bool(progress.steps >= progress.target_steps or progress.evaluation or users_values)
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


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        as_text(key): ("" if math.isnan(v) else f"{v:.7g}") if isinstance(v, float) else v for key, v in row.items()
    }
