"""`Diagnosis`: what the doctor has found."""

import math
from dataclasses import dataclass, field

from canter.diagnose.findings import Finding, duration
from canter.profiling.profile import Line, Part, describe


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `doctor` found. Figures are NaN if the env broke its contract before they could be measured."""

    step_seconds: float = math.nan
    """The env's own time for a step, without any in which it waited for a busy core."""
    reset_seconds: float = math.nan
    """The same for a reset."""
    reset_share: float = math.nan
    """The part of the env's time that goes to resets."""
    limit: float = math.nan
    """Steps per second on this machine, with the `workers` below, if nothing but the env took any time."""
    limit_per_core: float = math.nan
    """What each further core would add to that."""
    workers: int = 1
    """The number to use."""
    num_envs: int = 1
    """The number to use."""
    profile: list[Line] = field(default_factory=list)
    """The env's costliest lines, from the first on."""
    functions: list[Part] = field(default_factory=list)
    """Its costliest functions."""
    wrappers: list[Part] = field(default_factory=list)
    """Each of its wrappers."""
    findings: list[Finding] = field(default_factory=list)
    """What slows it, or hinders learning."""
    notes: list[str] = field(default_factory=list)
    """What is worth knowing, and may be no fault."""

    def __str__(self) -> str:
        found = [f"{one.heading}\n  {one.message}\n  {one.advice}" for one in self.findings]
        lines = [] if math.isnan(self.limit) else self._figures()
        if profile := list(describe(self.profile, self.functions, self.wrappers)):
            lines += [*profile, ""]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes] + (found or ["No findings."]))

    def _figures(self) -> list[str]:
        call, share = ("reset", self.reset_share) if self.reset_share > 0.5 else ("step", 1 - self.reset_share)
        more = f"Each further core would add {self.limit_per_core:,.0f} steps/s."
        return [
            f"step    {duration(self.step_seconds)}",
            f"reset   {duration(self.reset_seconds)}",
            f"limit   {self.limit:,.0f} steps/s on this machine",
            f"best    workers={self.workers}, num_envs={self.num_envs}",
            "",
            f"A million steps take at least {duration(1e6 / self.limit)}, and {share:.0%} of that is in {call}.",
            more if self.limit_per_core else "More cores would add nothing, since the env mostly waits.",
            "",
        ]
