"""One self-contained HTML page about a run."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.choice import Choice
from canter.data.constraints import Constraint
from canter.data.ragged import Array
from canter.errors import UsageError
from canter.files import write_text
from canter.report import charts
from canter.store.folder import (
    FINDINGS,
    METRICS,
    POLICY_METRICS,
    PROFILE,
    from_text,
    info_title,
    read_json,
    read_run,
    read_table,
    read_verdicts,
)
from canter.store.sharing import file_name, shareable

_MOST_POLICIES = _MOST_LINES = 8
_NOT_THE_LEARNERS = (
    "steps",
    "agent_steps",
    "episodes",
    "seconds",
    "steps_per_second",
    "mean_return",
    "eval_return",
    "rating",
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 900px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 1.6em 0 .3em; font-size: 1.15em }
h3 { margin: .6em 0 0; font-size: 1em } svg { width: 100%; height: auto } .lead { color: #555; margin-top: .2em }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 0 1.5em }
.finding { border-left: 4px solid #d9822b; background: #fdf6ee; padding: .5em 1em; margin: .7em 0 }
.finding p { margin: .2em 0 } code, td { overflow-wrap: anywhere } td:first-child { color: #666; padding-right: 1.5em }
.scroll { overflow-x: auto } .scroll td, th { padding: .15em 1.5em .15em 0; text-align: left; overflow-wrap: normal }
"""


def write_report(folder: Path, page: Path | None = None, shown: Collection[str] = ()) -> Path:
    """`shown` names arguments of the env that are not to be hidden."""
    run = read_run(folder)
    with reading(folder):
        run = shareable(run, shown)
        title, body = title_of(run, folder), "\n".join(_sections(folder, run))
    return write_page(page or folder / "report.html", title, body)


def write_page(path: Path, title: str, body: str) -> Path:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    page = f'<!doctype html>\n<html lang="en">{head}<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>\n{body}</html>\n'
    write_text(path, page)
    return path


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"The files in {folder} are not as canter wrote them ({type(error).__name__}: {error})."
        ) from error


def title_of(run: Mapping[str, Any], folder: Path) -> str:
    name, env = run["algorithm"]["name"], run["env"]
    is_named = (env["short_name"] or "<")[0] != "<"
    where = env["name"] or (env["short_name"] if is_named else folder.resolve().name)
    return f"{name[1:] if name.startswith(':') else name.upper()} on {where}"


def score_titles(columns: Iterable[str]) -> dict[str, str]:
    """A heading for each column that says how well a run does: the returns, and the info keys."""
    titles = {"mean_return": "Training return", "eval_return": "Evaluation return"}
    for key in (name.removeprefix("info/") for name in columns if name.startswith("info/")):
        titles |= {f"info/{key}": f"Training {info_title(key)}", f"eval_info/{key}": f"Evaluation {info_title(key)}"}
    return titles


def _sections(folder: Path, run: Mapping[str, Any]) -> Iterator[str]:
    columns = read_columns(folder)
    yield f'<p class="lead">{_lead(columns, run["total_steps"])}</p>'
    if last := read_verdicts(folder):
        yield f"<h2>The policy of step {last['steps']:,}, over {last['episodes']:,} episodes</h2>"
        yield _table(last["verdicts"])
    yield "<h2>Findings</h2>"
    findings = read_json(folder / FINDINGS) if (folder / FINDINGS).exists() else []
    yield from map(_finding, findings) if findings else ["<p>None.</p>"]
    if columns:
        limits = list(map(Constraint.parse, run["settings"]["constraints"]))
        yield from _charts(columns, read_table(folder / POLICY_METRICS), limits, _profile(folder))
    tables = {
        "Chosen by canter": {name: str(Choice(**choice)) for name, choice in run["choices"].items()},
        "Algorithm": run["algorithm"]["settings"],
        "Run": run["settings"] | run["machine"],
        "Network": run["network"],
        "Env": {"the env": run["env"]["name"] or "a callable"} | run["env"]["kwargs"],
        "Versions": run["versions"],
        "History": {"started from": run["start_from"] or "new weights"}
        | {
            f"{name}, at {change['steps']:,} steps": f"from {values['from']} to {values['to']}"
            for change in run["changes"]
            for name, values in change["settings"].items()
        },
    }
    yield '<h2>Settings</h2><div class="grid">'
    for heading, table in filter(lambda pair: pair[1], tables.items()):
        yield f"<div><h3>{heading}</h3>{_table(table)}</div>"
    yield "</div>"


def _profile(folder: Path) -> str:
    """Only the names of the env's files are shown, since a report may be shared."""
    if not (folder / PROFILE).exists():
        return ""
    profile = read_json(folder / PROFILE)
    rows = [
        [f"{line['share']:.0%}", file_name(line["where"]), line["function"], line["text"], line["calls"] or ""]
        for line in profile["lines"][:_MOST_LINES]
    ]
    cells = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    head = "".join(f"<th>{title}</th>" for title in ("Share", "Line", "Function", "Code", "Calls"))
    parts = {"Functions, with what they call": profile["functions"][:_MOST_LINES], "Wrappers": profile["wrappers"]}
    tables = "".join(
        f"<div><h3>{title}</h3>{_table({part['name']: format(part['share'], '.0%') for part in own})}</div>"
        for title, own in parts.items()
        if own
    )
    lines = f'<div class="scroll"><table><tr>{head}</tr>{cells}</table></div><div class="grid">{tables}</div>'
    return f"<p>{escape(profile['forecast'])}</p>" + (f"<h2>Where the env's time goes</h2>{lines}" if rows else "")


def _table(table: Mapping[str, Any]) -> str:
    rows = "".join(f"<tr><td>{escape(key)}</td><td>{escape(str(value))}</td></tr>" for key, value in table.items())
    return f"<table>{rows}</table>"


def _charts(
    columns: Mapping[str, Array], policy_rows: list[dict[str, str]], limits: list[Constraint], profile: str
) -> Iterator[str]:
    steps = columns["steps"]
    if np.isfinite(columns.get("rating", np.nan)).any():
        rated = np.where(np.isfinite(columns["eval_return"]), columns["rating"], np.nan)
        yield "<h2>Rating, where random play is 0</h2>" + charts.lines({"": (steps, rated)}, wide=True)
    scores = {"Return": ("mean_return", "eval_return")}
    scores |= {info_title(name[5:]): (name, f"eval_{name}") for name in columns if name.startswith("info/")}
    for title, names in scores.items():
        both = zip(("training, last 100 episodes", "evaluation"), (columns[name] for name in names), strict=True)
        series = {label: (steps, values) for label, values in both if np.isfinite(values).any()}
        for limit in [limit for limit in limits if series and names[0] == f"info/{limit.measure}"]:
            series[limit.text] = steps, np.full(len(steps), limit.limit)
        empty = "<p>No episode has ended yet.</p>" if title == "Return" else "<p>No episode has ended with it.</p>"
        yield f"<h2>{escape(title)}</h2>" + (charts.lines(series, wide=True) if series else empty)
    if by_policy := _policy_returns(policy_rows):
        ranked = sorted(by_policy, key=lambda name: -by_policy[name][1][-1])
        shown = [ranked[round(at)] for at in np.linspace(0, len(ranked) - 1, min(len(ranked), _MOST_POLICIES))]
        some = f" ({len(shown)} of {len(ranked):,}, from best to worst)" if len(shown) < len(ranked) else ""
        yield f"<h2>Return by policy{some}</h2>" + charts.lines({name: by_policy[name] for name in shown}, wide=True)
    yield "<h2>Steps per second</h2>" + charts.lines(
        {"": (steps, columns["steps_per_second"])}, wide=True, from_zero=True
    )
    phases = {
        name[5:].replace("_", " "): times for name, times in columns.items() if name.startswith("time/") and times.sum()
    }
    yield "<h2>Where the time went</h2>" + charts.shares(steps, phases) + profile
    yield '<h2>Learning</h2><div class="grid">'
    for name, values in columns.items():
        if (
            name not in _NOT_THE_LEARNERS
            and not name.startswith(("time/", "info/", "eval_info/"))
            and np.isfinite(values).any()
        ):
            yield f"<div><h3>{escape(name.replace('_', ' '))}</h3>{charts.lines({'': (steps, values)})}</div>"
    yield "</div>"


def _lead(columns: Mapping[str, Array], total_steps: int | None) -> str:
    if not columns:
        return "The first round has not ended yet."
    steps, seconds, latest = (columns[name][-1] for name in ("steps", "seconds", "mean_return"))
    planned = f" of {total_steps:,}" if steps < (total_steps or 0) else ""
    earned = "" if math.isnan(latest) else f" Mean return of the last episodes: {latest:.4g}."
    return (
        f"{steps:,.0f}{planned} steps in {timedelta(seconds=round(seconds))}, {steps / seconds:,.0f} a second.{earned}"
    )


def _finding(finding: Mapping[str, Any]) -> str:
    where = f" at <code>{escape(file_name(finding['where']))}</code>" if finding["where"] else ""
    advice = f"<p>{escape(finding['advice'])}</p>" if finding["advice"] else ""
    return (
        f'<div class="finding"><p><b>{escape(finding["kind"])}</b>{where}, after {finding["steps"]:,} steps</p>'
        f"<p>{escape(finding['message'])}</p>{advice}</div>"
    )


def read_columns(folder: Path) -> dict[str, Array]:
    rows = read_table(folder / METRICS)
    return {
        from_text(name): np.array([float(row[name] or "nan") for row in rows]) for name in (rows[0] if rows else ())
    }


def _policy_returns(rows: list[dict[str, str]]) -> dict[str, tuple[Array, Array]]:
    points: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        if row["mean_return"]:
            points.setdefault(from_text(row["policy"]), []).append((float(row["steps"]), float(row["mean_return"])))
    return {name: (np.array(xy)[:, 0], np.array(xy)[:, 1]) for name, xy in points.items()}
