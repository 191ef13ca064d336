"""`Profile`: the costliest lines, functions and wrappers of an env, from the samples of all its workers."""

import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from canter.profiling.sampler import Samples, Stack
from canter.profiling.tree import Site

_MOST_KEPT, _LINES_SHOWN, _FUNCTIONS_SHOWN, _LEAST_SHARE_SHOWN = 20, 5, 4, 0.005


@dataclass(frozen=True)
class Line:
    """A line of the env's own code."""

    where: str
    """As in `file.py:49`."""
    function: str
    """The function that it is in."""
    text: str
    """Its source, or nothing if that cannot be read."""
    share: float
    """Its part of the env's time, with that of the libraries it calls, and without that of the env's other lines."""
    calls: str | None
    """The library function in which most of that is spent, or else any compiled functions that the line names."""


@dataclass(frozen=True)
class Part:
    """A function or a wrapper of the env."""

    name: str
    """That of the function, or of the wrapper's class."""
    share: float
    """Its part of the env's time. A function's includes all that it calls. A wrapper's leaves out what it wraps."""


class Profile:
    """Each list is sorted with the costliest first.

    Attributes:
        seconds: All the envs' time, of which the shares are.
        steps: Over all the envs.
        traced: The number of calls that were sampled.
    """

    def __init__(self, samples: Sequence[Samples] = ()) -> None:
        sampled = [one for one in samples if one.traced]
        self.stacks = [stack for one in sampled for stack in one.stacks]
        self.seconds, self.steps = sum(one.seconds for one in sampled), sum(one.steps for one in sampled)
        self.traced = sum(one.traced for one in sampled)
        self.lines = self.lines_of(self.stacks)[:_MOST_KEPT]
        functions, wrappers = defaultdict[str, float](float), {name: 0.0 for one in sampled for name in one.wrappers}
        for _, sites, cost in self.stacks:
            for name in {site.function for site in sites if site.kind == "own" and not site.wrapper}:
                functions[name] += cost.seconds
            if name := sites[-1].wrapper or "":
                wrappers[name] += cost.seconds
        self.functions, self.wrappers = self._parts(functions)[:_MOST_KEPT], self._parts(wrappers)

    def _parts(self, seconds: dict[str, float]) -> list[Part]:
        return [Part(name, seconds[name] / self.seconds) for name in sorted(seconds, key=lambda name: -seconds[name])]

    def lines_of(self, stacks: Iterable[Stack]) -> list[Line]:
        """Charges each stack to the innermost of the env's own lines in it."""
        parts: defaultdict[tuple[str, int], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        sites: dict[tuple[str, int], Site] = {}
        for _, (*outer, last), cost in stacks:
            site = last if last.kind == "own" else outer[-1]
            sites.setdefault(place := (site.file, site.line), site)
            parts[place][", ".join(last.operands.compiled) if last is site else _public(last.function)] += cost.seconds
        totals = {place: sum(own.values()) for place, own in parts.items()}
        return [
            self._line(sites[place], totals[place], max(parts[place], key=parts[place].__getitem__))
            for place in sorted(totals, key=lambda place: -totals[place])[:_MOST_KEPT]
        ]

    def _line(self, site: Site, seconds: float, calls: str) -> Line:
        # The text is read here and not in the worker, which knows nothing of a notebook's cells.
        text = linecache.getline(site.file, site.line).strip()
        return Line(f"{site.file}:{site.line}", site.function, text, seconds / self.seconds, calls or None)


def _public(function: str) -> str:
    """As its library's users know it: `numpy.clip` for `numpy._core.fromnumeric._clip_dispatcher`."""
    return re.sub(r"^(numpy(\.linalg)?)\.(lib\.)?_.*\._?(\w+?)(_dispatcher)?$", r"\1.\4", function)


def short_place(where: str) -> str:
    """A place within an installed package or the present folder, without the path that leads up to that."""
    return re.split(r"(?:site|dist)-packages[\\/]", where)[-1].removeprefix(f"{Path.cwd()}/")


def describe(lines: Sequence[Line], functions: Sequence[Part], wrappers: Sequence[Part]) -> Iterator[str]:
    """The first few of each, as rows of text."""
    if shown := [line for line in lines[:_LINES_SHOWN] if line.share >= _LEAST_SHARE_SHOWN]:
        yield "The costliest lines, by their share of the env's time:"
    for line in shown:
        calls = f", calling {line.calls}" if line.calls else ""
        yield f"{line.share:5.0%}  {short_place(line.where)} in {line.function}{calls}"
        yield from [f"         {line.text}"] * bool(line.text)
    costly = [part for part in functions[:_FUNCTIONS_SHOWN] if part.share >= _LEAST_SHARE_SHOWN]
    for title, parts in ("Functions, with what they call", costly), ("Wrappers", wrappers):
        if shown and parts:
            yield f"{title}: " + ", ".join(f"{part.name} {part.share:.0%}" for part in parts)
