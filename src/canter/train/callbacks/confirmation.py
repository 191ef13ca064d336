"""The last evaluation of a run with constraints, which checks the best policy on episodes that did not choose it."""

import math
from collections.abc import Callable

from canter.data.intervals import LEAST_EPISODES
from canter.data.outcomes import Outcome, unmet
from canter.diagnose.findings import Finding
from canter.score.evaluation import Evaluation
from canter.score.settling import Settling
from canter.store.run import Purpose, Run
from canter.train.clock import Scores, mean

_SHARE_OF_BUDGET, _SHARE_OF_TIME_TAKEN, _LEAST_SECONDS = 0.05, 0.1, 2.0
_STEPS_OF_ENDLESS_EPISODE = 1000


def seconds_to_confirm(run: Run, budget: float | None, taken: float) -> float:
    """The time that it may take, in a call of `train` with that budget of seconds that has taken that many."""
    if not run.constraints:
        return 0.0
    return _SHARE_OF_BUDGET * budget if budget else max(_SHARE_OF_TIME_TAKEN * taken, _LEAST_SECONDS)


def confirm(
    run: Run, scores: Scores, score: Callable[..., Evaluation], seconds: float, step_seconds: float
) -> dict[str, Outcome] | None:
    """Plays as many episodes as settle the constraints, within that time. None if too few of them would fit."""
    if scores.recent:
        length = mean(length for _, length in scores.recent)
    elif all(limit.over == "mean" for limit in run.limits):
        length = _STEPS_OF_ENDLESS_EPISODE
    else:
        return None
    if LEAST_EPISODES * length * step_seconds > seconds:
        return None
    max_steps = scores.longest_to_play if scores.recent else _STEPS_OF_ENDLESS_EPISODE
    rules = {"max_steps": max_steps, "purpose": Purpose.CONFIRMING, "extend": Settling(seconds=seconds)}
    return score(LEAST_EPISODES, **rules).constraints


def limit_finding(outcomes: dict[str, Outcome]) -> Finding | None:
    """The finding for a best policy that has not been shown to keep every constraint."""
    if not (message := unmet(outcomes)):
        return None
    open_ones = [outcome for outcome in outcomes.values() if not outcome.holds]
    if any(outcome.verdict == "broken" for outcome in open_ones):
        advice = "Do not rely on this policy where the limit matters."
    elif any(math.isnan(outcome.value) or outcome.unfinished for outcome in open_ones):
        advice = "A limit on a sum or on a last value needs episodes that end. Give the env a time limit."
    elif needed := max(outcome.episodes_needed or 0 for outcome in open_ones):
        advice = f"Evaluate it on {needed:,} episodes or more before you rely on it."
    elif any(outcome.error == 0 and outcome.value in (0, 1) for outcome in open_ones):
        advice = "Episodes can show that a rate is within a limit such as 0.001, but never that it is exactly 0 or 1."
    else:
        advice = "Evaluate it before you rely on it."
    return Finding("limit_not_kept", f"The best policy has not been shown to keep its constraints. {message}", advice)
