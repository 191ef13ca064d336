"""A run's charts, as SVG."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from canter.data.ragged import Array

Series = Mapping[str, tuple[Array, Array]]
"""Steps and values, by label. A value may be NaN."""

_MOST_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A policy's name may hold a dollar sign.
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


def lines(series: Series, *, wide: bool = False, from_zero: bool = False) -> str:
    with _chart(wide) as (axes, svg):
        drawn = []
        for steps, values in series.values():
            known = np.isfinite(values)
            drawn += axes.plot(
                thinned(steps[known]), thinned(values[known]), marker="o" if known.sum() < 30 else "", ms=3
            )
        if len(series) > 1:
            axes.legend(drawn, list(series), loc="upper left", bbox_to_anchor=(1, 1))
        if from_zero:
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return svg[0]


def bands(series: Mapping[str, tuple[Array, Array] | None], axis: str) -> str:
    """A line with a band round it for each label: x, and `[3, n]` of the mean and the band's edges."""
    with _chart(wide=False, height=2.8) as (axes, svg):
        drawn = {}
        for number, (label, band) in enumerate(series.items()):
            if band is not None:
                x, (mean, low, high) = band
                [drawn[label]] = axes.plot(x, mean, color=f"C{number}", marker="o" if len(x) == 1 else "")
                axes.fill_between(x, low, high, color=f"C{number}", alpha=0.2, linewidth=0)
        axes.set_xlabel(axis)
        if len(series) > 1:
            axes.legend(list(drawn.values()), list(drawn), fontsize=8)
    return svg[0]


def shares(steps: Array, seconds: Mapping[str, Array]) -> str:
    """Each phase's part of the time, as the run went on."""
    with _chart(wide=True) as (axes, svg):
        parts = np.array([thinned(times, 100) for times in seconds.values()])
        total = sum(times.sum() for times in seconds.values())
        labels = [f"{phase} {times.sum() / total:.0%}" for phase, times in seconds.items()]
        # Each round's band reaches back to where the round began.
        edges = np.concatenate([[0], [chunk[-1] for chunk in np.array_split(steps, parts.shape[1])]])
        parts = np.column_stack([parts[:, 0], parts])
        axes.stackplot(edges, 100 * parts / np.maximum(parts.sum(0), 1e-12), labels=labels, step="pre", linewidth=0)
        axes.set(ylim=(0, 100), ylabel="% of the time")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
    return svg[0]


def thinned(values: Array, most: int = _MOST_POINTS) -> Array:
    """Means of neighbours, so that the page of a long run is no larger than that of a short one."""
    return values if len(values) <= most else np.array([chunk.mean() for chunk in np.array_split(values, most)])


@contextmanager
def _chart(wide: bool, height: float = 2.2) -> Iterator[tuple[Any, list[str]]]:
    svg: list[str] = []
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9.0, 3.0) if wide else (4.4, height), layout="constrained")
        axes = figure.subplots()
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("steps")
        axes.margins(x=0)
        yield axes, svg
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg.append(text.getvalue()[text.getvalue().index("<svg") :])
