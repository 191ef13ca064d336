"""Progress while training: live on a terminal, plain lines anywhere else."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Self

import numpy as np
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from canter.data.constraints import Constraint
from canter.data.ragged import Array
from canter.diagnose.findings import Finding
from canter.profiling.profile import describe
from canter.train.progress import Progress, Summary

_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.25, 5.0
_POLICIES_AT_EACH_END = 3
_CURVE_WIDTH = 40


def describe_shares(shares: Mapping[str, float]) -> str:
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{phase.replace('_', ' ')} {share:.0%}" for phase, share in ranked if share >= 0.005)


def describe_speed(summary: Summary) -> Iterator[str]:
    """The forecast, and the env's profile, with more of its lines if the env is the bottleneck."""
    if summary.forecast:
        yield str(summary.forecast)
    shown = 5 if summary.forecast and summary.forecast.bottleneck == "env" else 3
    yield from describe(summary.profile[:shown], summary.functions, summary.wrappers)


class Display(logging.Handler):
    """A callback for `Trainer.train`, and the handler of canter's log messages meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_interactive else None
        self._shown = -math.inf
        self._history: deque[tuple[float, int]] = deque(maxlen=8)
        self._evaluated = math.nan
        self._returns: list[tuple[int, float, float]] = []
        self._findings: list[Finding] = []

    def show(self, trainer: object, progress: Progress) -> None:
        if progress.evaluation:
            self._evaluated = progress.evaluation.mean
        self._findings += progress.findings
        if not math.isnan(progress.mean_return):
            self._note_return(progress.steps, progress.mean_return, progress.return_error)
        pause = _SECONDS_BETWEEN_FRAMES if self._live else _SECONDS_BETWEEN_LINES
        if time.monotonic() - self._shown < pause and progress.steps < progress.target_steps:
            return
        self._shown = time.monotonic()
        self._history.append((progress.seconds, progress.steps))
        seconds, steps = self._history[0]
        if progress.steps > steps:
            speed = (progress.steps - steps) / (progress.seconds - seconds)
        else:  # The first round's compile will not come again.
            speed = progress.steps_per_second / (1 - progress.time_shares["compiling"])
        is_timed = progress.seconds_left is not None
        left = progress.seconds_left if is_timed else (progress.target_steps - progress.steps) / speed
        figures = {
            "steps": f"{progress.steps:,}" + ("" if is_timed else f" / {progress.target_steps:,}"),
            "speed": f"{speed:,.0f} steps/s",
            "return": _number(progress.mean_return)
            + self._trend()
            + ("" if math.isnan(self._evaluated) else f" (evaluated {_number(self._evaluated)})"),
            **_measures(progress),
            "left": str(timedelta(seconds=round(left or 0))),
            "time": describe_shares(progress.time_shares),
        }
        if self._live:
            self._live.start()
            self._live.update(self._panel(progress, figures), refresh=True)
        else:
            print(" | ".join(f"{label} {text}" for label, text in figures.items()), flush=True)

    def _note_return(self, steps: int, value: float, error: float) -> None:
        """Keeps points that span the whole run, thinning them as it goes on."""
        if len(self._returns) > 2 and steps - self._returns[-2][0] < (steps - self._returns[0][0]) / (4 * _CURVE_WIDTH):
            self._returns.pop()
        self._returns.append((steps, value, error))

    def _curve(self, points: int) -> Array:
        steps, values, _ = np.array(self._returns).T
        return np.interp(np.linspace(steps[0], steps[-1], points), steps, values)

    def _trend(self) -> str:
        """How the return has moved in the last quarter of the steps, judged against its noise."""
        if len(self._returns) < 4:
            return ""
        first, (steps, now, error) = self._returns[0][0], self._returns[-1]
        _, before, error_before = min(self._returns[:-1], key=lambda point: abs(point[0] - (first + 3 * steps) / 4))
        if abs(now - before) <= 2 * math.hypot(error, error_before) or math.isclose(now, before):
            return ", flat"
        return ", rising" if now > before else ", falling"

    def _panel(self, progress: Progress, figures: Mapping[str, str]) -> RenderableType:
        """Learning comes first: the return, its curve and any finding. Speed follows."""
        table = Table.grid(padding=(0, 2))
        table.add_row(Text("return", "dim"), Text(figures["return"], "bold"))
        if len(self._returns) > 1:
            curve, bars = self._curve(_CURVE_WIDTH), "_.-=^" if self._console.options.ascii_only else "▁▂▃▄▅▆▇█"
            heights = ((curve - curve.min()) / (np.ptp(curve) or 1) * (len(bars) - 1)).round().astype(int)
            table.add_row(
                "", Text(f"{''.join(bars[h] for h in heights)}  {_number(curve.min())} to {_number(curve.max())}")
            )
        for label, text in (_measures(progress) | _policies(progress)).items():
            table.add_row(Text(label, "dim"), Text(text))
        for finding in self._findings:
            table.add_row(
                Text("finding", "dim"), Text(f"{finding.heading}: {finding.advice or finding.message}", "yellow")
            )
        table.add_row()
        done = progress.steps / progress.target_steps
        if progress.seconds_left is not None:
            done = progress.seconds / (progress.seconds + progress.seconds_left)
        table.add_row("", ProgressBar(1.0, done, width=_CURVE_WIDTH))
        for label in ("steps", "left", "speed", "time"):
            table.add_row(Text(label, "dim"), Text(figures[label]))
        return table

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(
            record.getMessage(), style="yellow" if record.levelno > logging.INFO else "dim", soft_wrap=True
        )

    def close(self) -> None:
        if self._live:
            self._live.stop()
        super().close()

    def __enter__(self) -> Self:
        logging.getLogger("canter").addHandler(self)
        logging.getLogger("canter").setLevel(logging.INFO)
        return self

    def __exit__(self, *exception: object) -> None:
        logging.getLogger("canter").removeHandler(self)
        self.close()


def _measures(progress: Progress) -> dict[str, str]:
    """The info keys, each constraint against its limit, a league's rating, and the error on held-out logs."""
    limited = {Constraint.parse(text).measure for text in progress.constraints}
    shown = {f"info/{key}": _number(value) for key, value in progress.info.items() if key not in limited}
    for text, outcome in progress.constraints.items():
        shown[text] = "-" if math.isnan(outcome.value) else f"at {_number(outcome.value)}, {outcome.verdict}"
    if "rating" in progress.metrics:
        shown["rating"] = _number(progress.metrics["rating"])
    if "held_out_error" in progress.metrics:
        shown["held-out error"] = f"{progress.metrics['held_out_error']:.1%}"
    return shown


def _policies(progress: Progress) -> dict[str, str]:
    """The best and the worst few, however many there are."""
    returns = {
        name: row["mean_return"] for name, row in progress.by_policy.items() if not math.isnan(row["mean_return"])
    }
    if len(returns) < 2:
        return {}
    ranked = [f"{name} {_number(returns[name])}" for name in sorted(returns, key=lambda name: -returns[name])]
    if (hidden := len(ranked) - 2 * _POLICIES_AT_EACH_END) > 0:
        ranked[_POLICIES_AT_EACH_END:-_POLICIES_AT_EACH_END] = [f"({hidden:,} more)"]
    return {"policies": ", ".join(ranked)}


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
