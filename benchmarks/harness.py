"""Runs each contender in a process of its own, in turn, and compares them round by round."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

Figures = dict[str, float]
"""`value` is what contenders are compared by. Any other entry is shown beside it."""

_SPEED_POWER = dict.fromkeys(("steps/s", "learnt/s", "trials/min"), 1) | dict.fromkeys(
    ("s", "ms", "µs", "ms/round"), -1
)
"""By the last word of a unit: 1 for a speed, and -1 for a time. Other figures get no ratio."""


@dataclass(frozen=True)
class Workload:
    """The first contender is canter.

    Attributes:
        slow: Peers that take long to start or run, and so run in the first `slow_rounds` only.
        rounds: A limit on the number of rounds, where canter itself takes minutes or the figure does not vary.
        seeds: If set, there are this many rounds. They differ more by seed than by drift, so medians are compared.
        published: Figures by others to show beside those measured.
    """

    unit: str
    contenders: dict[str, Callable[[], Figures]]
    slow: frozenset[str] = field(default_factory=frozenset)
    rounds: int | None = None
    slow_rounds: int = 1
    seeds: int | None = None
    published: dict[str, float] = field(default_factory=dict)


def seed() -> int:
    """The number of the round, so that three rounds of training are also three seeds."""
    return int(os.environ.get("BENCHMARK_ROUND", 0))


def rate(work: Callable[[], int], seconds: float = 2.0, warm_up: bool = True) -> float:
    """Units of work per second, where each call of `work` says how many it did."""
    if warm_up:
        work()
    done, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        done += work()
    return done / elapsed


def measure(
    name: str, workload: Workload, rounds: int, wanted: Callable[[str], bool], other: Path | None = None
) -> dict[str, list[Figures] | str]:
    """Each contender's figures in each round, or why there are none.

    Args:
        other: Another checkout of canter. Each wanted contender of canter's also runs with that library.
    """
    entries = {}
    for contender in filter(wanted, workload.contenders):
        entries[contender] = contender, None
        if other and contender in ("canter", "canter, second run"):
            entries[contender.replace("canter", other.name)] = contender, other
    results: dict[str, list[Figures] | str] = {label: [] for label in entries}
    for number in range(workload.seeds or min(rounds, workload.rounds or rounds)):
        for label, (contender, checkout) in entries.items():
            so_far = results[label]
            if isinstance(so_far, str) or (number >= workload.slow_rounds and contender in workload.slow):
                continue
            child = _run(name, contender, number, checkout)
            if child.returncode:
                results[label] = "not run: " + (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1]
            else:
                so_far.append(json.loads(child.stdout.splitlines()[-1]))
    return results


def _run(name: str, contender: str, number: int, checkout: Path | None) -> "subprocess.CompletedProcess[str]":
    """With an empty cache folder, so that compiling counts in every round."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"BENCHMARK_ROUND": str(number), "XDG_CACHE_HOME": cache}
        environment |= {"PYTHONPATH": str(checkout / "src")} if checkout else {}
        command = [sys.executable, "-m", "benchmarks.child", name, contender]
        return subprocess.run(command, capture_output=True, text=True, env=environment)


def rows(name: str, workload: Workload, results: dict[str, list[Figures] | str]) -> list[list[str]]:
    """Medians. A ratio is the median of each round's own or, against a peer with fewer, that of the medians."""
    first = results.get(next(iter(workload.contenders)))
    ours = [figures["value"] for figures in first] if isinstance(first, list) else []
    table = []
    for contender, own in results.items():
        if isinstance(own, str):
            table.append([name, contender, "", "", own])
            continue
        keys = dict.fromkeys(key for figures in own for key in figures)
        medians = {key: statistics.median(figures[key] for figures in own if key in figures) for key in keys}
        value, ratio = medians.pop("value"), ""
        if ours and own is not first and value and (power := _SPEED_POWER.get(workload.unit.rpartition(" ")[2])):
            times = statistics.median(ours) / value
            if len(own) == len(ours) and not workload.seeds:
                times = statistics.median(a / b["value"] for a, b in zip(ours, own, strict=True))
            ratio = f"{times**power:.3g}"
        notes = [f"{key} {_number(figure)}" for key, figure in medians.items()] + ["one run"] * (len(own) == 1)
        table.append([name, contender, f"{_number(value)} {workload.unit}", ratio, ", ".join(notes)])
    return table + [[name, by, _number(figure), "", "published"] for by, figure in workload.published.items()]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
