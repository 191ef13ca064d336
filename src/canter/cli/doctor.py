"""`canter doctor`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from canter.checkup.doctor import doctor
from canter.cli.flags import POSITIONAL, parse


@dataclass(frozen=True, kw_only=True)
class Command:
    """Drive an env with random actions, and say what slows it or hinders learning. Exits with 1 on a finding."""

    env: str = field(metadata=POSITIONAL)
    """A registered id, module:thing or file.py:thing."""
    seconds: float = 10.0
    """For about how long."""
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the env: KEY=VALUE pairs, or one JSON object."""
    num_envs: int | None = None
    """Copies of the env. By default one per worker, and at least 4."""
    workers: int | None = None
    """Worker processes. By default one per usable core."""
    atari: bool = False
    """Wrap the env as canter train --atari does."""
    bypass_checks: bool = True
    """Step past the wrappers of Gymnasium and PettingZoo that only check, as training does."""
    flamegraph: str | None = None
    """Write the whole profile to this file: .svg or .html for a browser, or .json for speedscope."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    command = parse(Command, argv, "doctor")
    diagnosis = doctor(
        command.env,
        seconds=command.seconds,
        env_kwargs=command.env_kwargs,
        num_envs=command.num_envs,
        workers=command.workers,
        atari=command.atari,
        bypass_checks=command.bypass_checks,
        flamegraph=command.flamegraph,
    )
    print(diagnosis)
    if command.flamegraph and diagnosis.profile:
        print(f"Wrote {command.flamegraph}")
    return int(bool(diagnosis.findings)), dataclasses.asdict(diagnosis)
