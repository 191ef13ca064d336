"""One HTML page that compares runs, grouping those that differ only in their seed."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.data.ragged import Array
from canter.report import charts
from canter.report.page import read_columns, reading, score_titles, title_of, write_page
from canter.store.env_record import same_env
from canter.store.folder import flat_settings, read_run, read_verdicts
from canter.store.sharing import could_be_secret, shareable

_POINTS, _RESAMPLES, _LONGEST_LABEL = 100, 2000, 40
_OF_NO_BEARING = ("seed", "checkpoint_every", "timeout", "restarts")


class _Run(NamedTuple):
    seed: int
    settings: dict[str, Any]
    columns: dict[str, Array]
    verdicts: dict[str, str]


def write_comparison(folders: Sequence[Path], page: Path | None, shown: Collection[str] = ()) -> Path:
    groups: dict[str, list[_Run]] = {}
    titles, stand_ins = set(), _StandIns(shown)
    for folder in folders:
        run = read_run(folder)
        with reading(folder):
            member = _Run(
                run["settings"]["seed"],
                _settings(run, stand_ins),
                read_columns(folder),
                read_verdicts(folder).get("verdicts", {}),
            )
            titles.add(title_of(shareable(run), folder))
        groups.setdefault(json.dumps(member.settings, sort_keys=True), []).append(member)
    page = page or Path(os.path.commonpath([folder.resolve() for folder in folders])) / "report.html"
    title = f"{len(folders)} runs" + (f" of {titles.pop()}" if len(titles) == 1 else "")
    return write_page(page, title, "\n".join(_sections(list(groups.values()))))


class _StandIns:
    """Numbers for what a page must tell apart and cannot show: envs of one name, and text that could be secret."""

    def __init__(self, shown: Collection[str]) -> None:
        self._shown = shown
        self._envs: list[Mapping[str, Any]] = []
        self._texts: dict[str, list[str | None]] = {}

    def env(self, record: Mapping[str, Any]) -> str:
        if not any(same_env(known, record) for known in self._envs):
            self._envs.append(record)
        return f"number {1 + [same_env(known, record) for known in self._envs].index(True)}"

    def argument(self, key: str, text: str | None) -> str | None:
        if key in self._shown or not could_be_secret(key, text):
            return text
        if text not in (seen := self._texts.setdefault(key, [])):
            seen.append(text)
        return f"hidden value {1 + seen.index(text)}"


def _settings(run: Mapping[str, Any], stand_ins: _StandIns) -> dict[str, Any]:
    env, held_out = run["env"], run["eval_env"]
    settings = flat_settings(shareable(run)) | {"env": env["short_name"], "which env": stand_ins.env(env)}
    settings |= {f"env {key}": stand_ins.argument(key, text) for key, text in env["kwargs"].items()}
    if held_out:
        settings |= {"eval env": held_out["short_name"], "which eval env": stand_ins.env(held_out)}
    settings |= {f"eval env {key}": stand_ins.argument(key, text) for key, text in run["eval_env_kwargs"].items()}
    changes = [
        f"{name}={new['to']} at {change['steps']:,}"
        for change in shareable(run)["changes"]
        for name, new in change["settings"].items()
    ]
    source = run["start_from"] and stand_ins.argument("start_from", repr(run["start_from"]))
    settings |= {"start_from": source, "eval_lineup": run["eval_lineup"], "changes": changes or None}
    return {key: value for key, value in settings.items() if key not in _OF_NO_BEARING and value is not None}


def interval(values: Array) -> Array:
    """`[3, ...]`: the mean over the first axis, and the ends of its 95% percentile bootstrap interval."""
    runs = len(values)
    weights = np.random.default_rng(0).multinomial(runs, np.full(runs, 1 / runs), _RESAMPLES) / runs
    return np.stack([values.mean(0), *np.percentile(weights @ values, [2.5, 97.5], axis=0)])


def _curves(group: Sequence[_Run], axis: str, name: str) -> list[tuple[Array, Array]]:
    """The known values of each run that has any."""
    known = [(run.columns, np.isfinite(run.columns[name])) for run in group if name in run.columns]
    return [(columns[axis][rows], columns[name][rows]) for columns, rows in known if rows.any()]


def _band(curves: Sequence[tuple[Array, Array]], axis: str) -> tuple[Array, Array] | None:
    """Over the steps that every run covers, or over all the seconds, in which a run keeps its first and last value."""
    starts, stops = [x[0] for x, _ in curves], [x[-1] for x, _ in curves]
    start, stop = (max(starts), min(stops)) if axis == "steps" else (min(starts), max(stops))
    grid = np.unique(np.linspace(start, stop, _POINTS))
    if start > stop:
        return None
    return grid, interval(np.array([np.interp(grid, charts.thinned(x), charts.thinned(y)) for x, y in curves]))


def _sections(groups: Sequence[Sequence[_Run]]) -> Iterator[str]:
    settings = [group[0].settings for group in groups]
    every = dict.fromkeys(key for one in settings for key in one)
    differing = [key for key in every if any(one.get(key) != settings[0].get(key) for one in settings)]
    for name in ("env", "eval env"):  # Its number is needed only if its name and arguments do not tell it apart.
        described = [{key: one.get(key) for key in differing if key.startswith(name)} for one in settings]
        numbered = [(str(one), values.get(f"which {name}")) for one, values in zip(described, settings, strict=True)]
        if len(set(numbered)) == len(set(map(str, described))):
            differing = [key for key in differing if key != f"which {name}"]
    labels = [", ".join(f"{key}={one.get(key)}" for key in differing) or "all runs" for one in settings]
    is_numbered = max(map(len, labels)) > _LONGEST_LABEL or len(set(labels)) < len(labels)
    labels = [f"group {number + 1}" for number in range(len(groups))] if is_numbered else labels
    titles = score_titles(name for group in groups for run in group for name in run.columns)
    titles = {name: title for name, title in titles.items() if any(_curves(group, "steps", name) for group in groups)}

    yield '<p class="lead">A line is the mean over seeds, and a band or a range its 95% bootstrap interval. '
    yield "With fewer than five seeds, the true uncertainty is larger.</p>"
    rows = [("seeds", [", ".join(str(run.seed) for run in group) for group in groups])]
    rows += [(key, [str(one.get(key, "")) for one in settings]) for key in differing]
    rows += [(f"{title}, at the end", [_last(group, name) for group in groups]) for name, title in titles.items()]
    for subject in dict.fromkeys(subject for group in groups for run in group for subject in run.verdicts):
        said = [
            [f"seed {run.seed}: {run.verdicts[subject]}" for run in group if subject in run.verdicts]
            for group in groups
        ]
        rows.append((subject, list(map("; ".join, said))))
    yield '<div class="scroll"><table><tr><th></th>' + "".join(f"<th>{escape(text)}</th>" for text in labels) + "</tr>"
    for heading, cells in rows:
        yield "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in (heading, *cells)) + "</tr>"
    yield "</table></div>"
    for name, title in titles.items():
        yield f'<h2>{escape(title)}</h2><div class="grid">'
        for axis in ("steps", "seconds"):
            bands = [_band(curves, axis) if (curves := _curves(group, axis, name)) else None for group in groups]
            yield f"<div>{charts.bands(dict(zip(labels, bands, strict=True)), axis)}</div>"
        yield "</div>"


def _last(group: Sequence[_Run], name: str) -> str:
    if not (values := [curve[-1] for _, curve in _curves(group, "steps", name)]):
        return ""
    mean, low, high = interval(np.array(values))
    return f"{mean:.4g} ({low:.4g} to {high:.4g})" if len(values) > 1 else f"{mean:.4g}"
