"""What a run's timings mean: how long more steps will take, what limits them, and what more cores would give."""

from collections.abc import Mapping
from dataclasses import dataclass

from canter.diagnose.findings import duration

_ONE_OFF = "compiling", "pilot", "recording"
_NAMES = {"env": "the env", "waiting": "waiting for workers", "callbacks": "callbacks and extensions"}
_NOTABLE_WAIT = 0.15


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """It leaves out what happens only once, such as compiling."""

    million_steps_seconds: float
    """How long a million steps take."""
    bottleneck: str
    """The phase that takes the most time. `"env"` stands for stepping and resetting."""
    share: float
    """That phase's part of the time."""
    gain_from_twice_the_cores: float
    """The most that twice as many workers, each with a core, could multiply the speed by."""
    core_wait: float
    """The part of the workers' busy time in which they waited for a core that another process or thread had."""

    def __str__(self) -> str:
        gain = f"at most {self.gain_from_twice_the_cores:.1f} times as fast"
        text = (
            f"A million steps take {duration(self.million_steps_seconds)}. The bottleneck is "
            f"{_NAMES.get(self.bottleneck, self.bottleneck)}, at {self.share:.0%}. "
            f"Twice as many workers, each with a core, would make it {gain}."
        )
        return f"{text} {core_wait_note(self.core_wait)}".rstrip()


def forecast(seconds: Mapping[str, float], wall: float, steps: int, overlaps: bool, core_wait: float) -> Forecast:
    """From the seconds of each phase, over steps that took `wall` seconds."""
    phases = {name: spent for name, spent in seconds.items() if name not in _ONE_OFF}
    env = phases.pop("env_step") + phases.pop("env_reset")
    phases |= {"env": env * (1 - core_wait), "waiting": phases["waiting"] + env * core_wait}
    total, in_workers = sum(phases.values()) or 1.0, _sampling(seconds)
    saved = min(in_workers / 2, max(in_workers - phases["learning"], 0.0)) if overlaps else in_workers / 2
    steady = _steady(seconds, wall)
    bottleneck = max(phases, key=phases.__getitem__)
    return Forecast(
        million_steps_seconds=1e6 * steady / steps,
        bottleneck=bottleneck,
        share=phases[bottleneck] / total,
        gain_from_twice_the_cores=steady / (steady - saved),
        core_wait=core_wait,
    )


def env_share(seconds: Mapping[str, float], wall: float, overlaps: bool) -> float:
    """The part of a run's time that an env which took none would save."""
    env = seconds["env_step"] + seconds["env_reset"]
    saved = min(env, max(_sampling(seconds) - seconds["learning"], 0.0)) if overlaps else env
    return min(saved / _steady(seconds, wall), 0.999)


def _sampling(seconds: Mapping[str, float]) -> float:
    return sum(seconds[name] for name in ("env_step", "env_reset", "acting", "waiting"))


def _steady(seconds: Mapping[str, float], wall: float) -> float:
    return max(wall - sum(seconds[name] for name in _ONE_OFF), _sampling(seconds), seconds["learning"], 1e-9)


def core_wait_note(core_wait: float) -> str:
    if core_wait < _NOTABLE_WAIT:
        return ""
    return f"The workers waited for a busy core for {core_wait:.0%} of their time, which is not counted as the env's."
