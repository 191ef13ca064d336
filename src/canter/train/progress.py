"""What callbacks and callers are told about a run."""

from dataclasses import dataclass
from typing import Literal

from canter.data.batch import Episode
from canter.data.choice import Choice
from canter.data.outcomes import Outcome
from canter.diagnose.findings import Finding
from canter.diagnose.forecast import Forecast
from canter.profiling.profile import Line, Part
from canter.score.evaluation import Evaluation

Stop = Literal["callback", "extension", "stop_at", "patience"]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The run after a round."""

    steps: int
    """Env steps of the whole run, over all envs."""
    target_steps: int
    """Where this call of `train` will stop. With a budget of time, an estimate."""
    seconds_left: float | None
    """Of this call's budget of time, if it has one."""
    rounds: int
    """Of the whole run."""
    seconds: float
    """Of training, over the whole run."""
    steps_per_second: float
    """In this round."""
    episodes: list[Episode]
    """Those that ended in this round."""
    mean_return: float
    """Of the last 100 episodes, or NaN before the first. Only players that learn count."""
    return_error: float
    """The standard error of that mean."""
    mean_length: float
    """Of the same episodes, in steps."""
    info: dict[str, float]
    """For each of `info_keys`, its mean at the end of the last 100 episodes. It is NaN if some had no number for it."""
    constraints: dict[str, Outcome]
    """For each, its `value` in those episodes of training, and its `verdict` there."""
    metrics: dict[str, float]
    """The algorithm's figures for this round, and those of any extensions. With several policies, their mean."""
    by_policy: dict[str, dict[str, float]]
    """The same for each policy that played, with its own `mean_return`."""
    time_shares: dict[str, float]
    """Each phase's part of the time in this call of `train`."""
    evaluation: Evaluation | None
    """If this round ended with one of the run's own evaluations."""
    findings: list[Finding]
    """Those first made in this round."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What one call of `train` did."""

    steps: int
    """Env steps, over all envs."""
    agent_steps: int
    """Transitions, over all agents."""
    seconds: float
    """On the clock."""
    mean_return: float
    """Of the last 100 episodes."""
    info: dict[str, float]
    """As in `Progress`."""
    constraints: dict[str, Outcome]
    """For each, the best policy's `value` and `verdict`, on fresh episodes if there was time to play them."""
    metrics: dict[str, float]
    """Those of the last round, such as `held_out_error`."""
    time_shares: dict[str, float]
    """Each phase's part of the time."""
    forecast: Forecast | None
    """What those mean for a longer run. None if the call took no env steps."""
    profile: list[Line]
    """The env's costliest lines, each with its `share` of the env's time."""
    functions: list[Part]
    """Its costliest functions."""
    wrappers: list[Part]
    """Each of its wrappers, with its own `share`."""
    findings: list[Finding]
    """What slowed the run, or hindered its learning."""
    stopped_by: Stop | None
    """What ended it early, if anything did."""
    choices: dict[str, Choice]
    """Each setting that canter has chosen for the run, with its `value` and its `reason`."""
    best_steps: int
    """The run's step count at its best policy."""
    outlook: Finding | None
    """Whether the run is `still_improving`, has `levelled_off`, and so on. None if its returns say nothing of that."""
