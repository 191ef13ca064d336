"""Writes a profile as a flame graph: as SVG for a browser, or in speedscope's format."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from canter.errors import UsageError
from canter.files import write_text
from canter.profiling.profile import Profile, short_place
from canter.profiling.tree import Site

_WIDTH, _ROW, _LETTER = 1200, 18, 7
_SUFFIXES = ".svg", ".html", ".json"

_Stacks = Sequence[tuple[tuple[str, ...], float]]


def require_flamegraph_file(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"A flame graph is an .svg or .html file for a browser, or .json for speedscope, not {path}.")


def write_flamegraph(profile: Profile, path: Path) -> None:
    """The file's suffix chooses the format. It names no folder that leads up to the env's code."""
    stacks = [((call, *map(_label, sites)), cost.seconds) for call, sites, cost in profile.stacks]
    if (suffix := path.suffix.lower()) == ".json":
        write_text(path, json.dumps(_speedscope(stacks)))
    else:
        head = '<!doctype html>\n<meta charset="utf-8"><title>Flame graph</title>\n' * (suffix == ".html")
        write_text(path, head + _svg(stacks))


def _label(site: Site) -> str:
    if site.kind != "own":
        return site.function
    file = short_place(site.file)
    return f"{site.function} ({Path(file).name if Path(file).is_absolute() else file}:{site.line})"


def _speedscope(stacks: _Stacks) -> dict[str, object]:
    numbers = {name: at for at, name in enumerate({name: None for names, _ in stacks for name in names})}
    weights = [seconds for _, seconds in stacks]
    profile = {"type": "sampled", "name": "The env", "unit": "seconds", "startValue": 0, "endValue": sum(weights)}
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "shared": {"frames": [{"name": name} for name in numbers]},
        "profiles": [
            profile | {"samples": [[numbers[one] for one in names] for names, _ in stacks], "weights": weights}
        ],
    }


def _svg(stacks: _Stacks) -> str:
    total, depth = sum(seconds for _, seconds in stacks), max((len(names) for names, _ in stacks), default=1)
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {depth * _ROW}" font-family="monospace"'
    return f'<svg {frame} font-size="11">\n{"".join(_boxes(stacks, 0, 0.0, total))}</svg>\n'


def _boxes(stacks: _Stacks, depth: int, left: float, total: float) -> Iterator[str]:
    """Each caller is drawn above what it calls, with the costliest on the left."""
    groups = defaultdict(list)
    for names, seconds in stacks:
        if len(names) > depth:
            groups[names[depth]].append((names, seconds))
    shares = {name: sum(seconds for _, seconds in group) / total for name, group in groups.items()}
    for name in sorted(shares, key=lambda name: -shares[name]):
        if (width := shares[name] * _WIDTH) < 1:
            return
        colour, text = f"hsl({10 + zlib.crc32(name.encode()) % 40}, 85%, 68%)", name[: int(width / _LETTER)]
        yield (
            f'<g transform="translate({left:.1f} {depth * _ROW})"><title>{escape(name)}: {shares[name]:.1%}</title>'
            f'<rect width="{width:.1f}" height="{_ROW}" fill="{colour}" stroke="white"/>'
            f'<text x="2" y="13">{escape(text) if len(text) > 2 else ""}</text></g>\n'
        )
        yield from _boxes(groups[name], depth + 1, left, total)
        left += width
