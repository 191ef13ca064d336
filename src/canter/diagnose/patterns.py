"""Findings for the usual ways in which an env wastes its time, from its profile."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from canter.diagnose.findings import Finding
from canter.profiling.profile import Profile
from canter.profiling.sampler import Stack
from canter.profiling.tree import Site

_LEAST_SHARE, _LEAST_SHARE_OF_RUN, _LEAST_TRACED = 0.15, 0.1, 3
_SECONDS_OF_UFUNC = 1e-6  # On a scalar it takes no longer than this, so the rest of its line is not counted.
_LOADS = re.compile(
    r"open|(Text|Buffered)\w+\.read\w*"
    r"|(json|pickle|_pickle|numpy|pandas|yaml|tomllib|pathlib|torch|scipy|pyarrow|polars|PIL|imageio|cv2|joblib)\b.*"
    r"\.(\w*load(txt|mat)?|open|read_\w+|genfromtxt|fromfile|imread)"
)
_RENDERS = re.compile(r"(^|\.)_?render(_frame|_gui)?$|^(pygame\.(display|draw|time)|matplotlib|pyglet)\.")
_PRINTS = re.compile(r"print|TextIOWrapper\.(write|flush)|(logging|loguru|rich|tqdm|pprint|warnings|_warnings)\..*")


class Pattern(NamedTuple):
    """`seconds` gives the part of a stack's time that the pattern accounts for.

    It must take `least_seconds` a step, since a sound but tiny env spends much of its time on almost anything. A
    pattern that no such env has needs no floor, which on a fast processor would hide it.
    """

    kind: str
    subject: str
    cure: str
    seconds: Callable[[Stack], float]
    least_seconds: float = 1e-5


def is_rendering(sites: Sequence[Site]) -> bool:
    return any(map(_renders, sites))


@cache
def _renders(site: Site) -> bool:
    return any(map(_RENDERS.search, [site.function, *site.operands.compiled]))


def _calling(names: re.Pattern[str], call: str | None = None) -> Callable[[Stack], float]:
    def seconds(stack: Stack) -> float:
        called = [site.function for site in stack.sites if site.kind == "library"]
        is_match = any(map(names.fullmatch, [*called, *stack.sites[-1].operands.compiled]))
        return stack.cost.seconds * (is_match and call in (None, stack.call))

    return seconds


def _on_scalars(stack: Stack) -> float:
    site, (seconds, _, runs) = stack.sites[-1], stack.cost
    calls = site.operands.on_scalars
    return seconds * bool(calls) if site.kind == "library" else min(seconds, calls * runs * _SECONDS_OF_UFUNC)


PATTERNS = [
    Pattern(
        "rendering",
        "Rendering, with any wait for its frame rate,",
        "Leave render_mode out for training, or draw only in render(). If the picture is the observation, draw less.",
        lambda stack: stack.cost.seconds * is_rendering(stack.sites),
    ),
    Pattern(
        "loads_in_reset",
        "Loading a file in reset",
        "Load it once, in __init__, and have reset only choose where to start.",
        _calling(_LOADS, "reset"),
    ),
    Pattern(
        "deepcopy",
        "copy.deepcopy",
        "Copy only what changes, with the copy method of each array, list or dict.",
        _calling(re.compile(r"copy\.deepcopy")),
        least_seconds=0,
    ),
    Pattern(
        "printing",
        "Printing or logging",
        "Remove it or put it behind a flag. To see a value, return it in the info and set info_keys.",
        _calling(_PRINTS),
    ),
    Pattern(
        "pandas_in_step",
        "pandas, in step,",
        "Convert the table with to_numpy() once, in __init__, and index that. Build observations without a DataFrame.",
        _calling(re.compile(r"pandas\..*"), "step"),
        least_seconds=0,
    ),
    Pattern(
        "numpy_on_scalars",
        "NumPy on single numbers",
        "Use min, max and the math module there. They are many times faster on one number.",
        _on_scalars,
    ),
    Pattern(
        "waits_on_io",
        "Sleeping or waiting",
        "Remove any sleep, and keep a local copy of what is fetched. If it must wait, run more workers than cores.",
        lambda stack: stack.cost.asleep,
    ),
]
"""The first that accounts for any of a stack's time has that stack."""


def pattern_findings(profile: Profile, env_share: float = 1.0) -> Iterator[Finding]:
    """Those that hold a real share of the env's time, and of a run's of which the env takes `env_share`."""
    found: defaultdict[Pattern, list[Stack]] = defaultdict(list)
    for stack in profile.stacks if profile.traced >= _LEAST_TRACED else ():
        for pattern in PATTERNS:
            if seconds := pattern.seconds(stack):
                found[pattern].append(stack._replace(cost=stack.cost._replace(seconds=seconds)))
                break
    totals = {pattern: sum(stack.cost.seconds for stack in stacks) for pattern, stacks in found.items()}
    for pattern in sorted(totals, key=lambda pattern: -totals[pattern]):
        share, line = totals[pattern] / profile.seconds, profile.lines_of(found[pattern])[0]
        is_real = share >= _LEAST_SHARE and share * env_share >= _LEAST_SHARE_OF_RUN
        if is_real and totals[pattern] >= pattern.least_seconds * profile.steps:
            where = f" The costliest line, at {line.share:.0%}, is `{line.text}`." * bool(line.text)
            message = f"{pattern.subject} takes {share:.0%} of the env's time.{where}"
            gain = most_gain(share * env_share, "the env" if env_share == 1 else "the run")
            yield Finding(pattern.kind, message, f"{pattern.cure} {gain}", line.where)


def most_gain(share: float, subject: str) -> str:
    """What would follow if that share of the time were saved whole."""
    if share > 0.98:  # So small a rest is not measured well enough to divide by.
        return f"That is nearly all of {subject}'s time, so it could become many times as fast."
    return f"That could make {subject} at most {1 / (1 - share):.{1 if share < 0.9 else 0}f} times as fast."
