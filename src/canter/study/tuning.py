"""`tune`: trials, then the best few on fresh seeds, then a settings file."""

import contextlib
import copy
import itertools
import json
import logging
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from canter.collect.reuse import reusing
from canter.datasets.dataset import Dataset
from canter.envs.lookup import EnvLike, as_kwargs
from canter.errors import ContractError, UsageError, WorkerError, import_extra, require_count, suggest, whole
from canter.files import write_text
from canter.learn.catalogue import describe_algorithm, require_algorithm
from canter.learn.interface.algorithm import Algorithm
from canter.learn.ppo import PPO
from canter.nets.network import Network
from canter.score.objective import objective_for
from canter.store.checkpoint import PathLike, to_plain
from canter.store.env_record import describe_env, describe_kwargs
from canter.store.policies import describe_network
from canter.store.run import SETTINGS, Run
from canter.study.best_settings import BEST_SETTINGS, as_config
from canter.study.space import applied, default_space, finite_choices, present_values, read_space, suggested
from canter.study.storage import SharedStudy
from canter.train.progress import Progress
from canter.train.trainer import Trainer

log = logging.getLogger("canter.tune")

_QUARTERS, _FIRST_EVALUATED = 4, 2  # Earlier than half way, a slow start would be taken for a bad end.
_DIVERGED = (FloatingPointError, ContractError, WorkerError)
_NO_SCORE = "Some episodes of the evaluation ended with no number for best_by."
_OF_THE_MACHINE = ("workers", "device", "timeout", "restarts")


@dataclass(frozen=True)
class Finalist:
    """Some settings, run again on seeds that the search never saw."""

    trial: int | None
    """Its number, or None for the settings that the study started from."""
    settings: dict[str, Any]
    scores: list[float]
    """On each fresh seed. A run that diverged has the worst infinity."""
    missed: int = 0
    """On how many of those seeds it was not shown to keep the constraints."""
    outside: int = 0
    """On how many of those its mean was past a limit."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What `tune` found."""

    algorithm: Algorithm
    """With the best settings."""
    network: Network
    """With the best settings."""
    settings: dict[str, Any]
    """The best value of each setting that was searched. It is empty if none beat those that the study started from."""
    score: float
    """Their mean on fresh seeds."""
    untuned_score: float
    """The same for the settings that the study started from."""
    finalists: list[Finalist]
    """From best to worst. Those that miss the constraints on fewer seeds come first."""
    config: Path
    """The file for `canter train --config`."""
    study: Any
    """Optuna's, for its plots and tables."""


def tune(
    env: EnvLike,
    algorithm: Algorithm | None = None,
    *,
    trials: int,
    steps: int,
    out: PathLike,
    space: Mapping[str, Any] | PathLike | None = None,
    finalists: int = 3,
    final_seeds: int = 3,
    **options: Any,
) -> Tuning:
    """Searches for the settings that score best after `steps`, with Optuna.

    The score is the mean return of an evaluation, or the mean of `best_by`. A trial worse than the median half way,
    or later, is stopped, and one whose mean ends past a limit counts as stopped. Call it again with the same
    `out` to carry on, or from other processes to share the work.

    Args:
        env: As for `Trainer`.
        algorithm: By default `PPO()`. A setting that is not at its default is left out of the default space.
        trials: How many, over all calls and processes.
        steps: Of each trial.
        out: A folder for the study's database and for `best.toml`.
        space: A dict or a TOML file. Each setting has a list of choices, or `{"low": …, "high": …, "log": True}`.
        finalists: How many of the best trials are run again on fresh seeds, beside the untuned settings.
        final_seeds: How many such seeds. 0 picks the best trial as it is.
        options: Other keywords of `Trainer`, such as `network`, `env_kwargs`, `eval_env_kwargs` and `best_by`.
    """
    toml = import_extra("tomli_w", "Tuning", "optuna tomli-w")
    counts = {"trials": trials, "steps": steps, "finalists": finalists, "final_seeds": final_seeds}
    for name, count in counts.items():
        require_count(name, whole(count), 0 if name == "final_seeds" else 1)
    trials, steps, finalists, final_seeds = map(int, counts.values())
    require_algorithm(algorithm := PPO() if algorithm is None else algorithm)
    known = SETTINGS.keys() - {"total_steps", "total_time"}
    for name in options.keys() - known:
        raise UsageError(f"tune takes no {name}.{suggest(name, known)}")
    runs, folder = _Runs(env, algorithm, steps, options), Path(out).expanduser()
    space = read_space(default_space(algorithm) if space is None else space, algorithm, runs.network)
    with reusing(), _without_findings():
        runs.trainer({}, runs.seed).close()  # So that a mistake shows before anything is written.
        first = present_values(space, algorithm, runs.network)
        shared = SharedStudy(folder, runs.identity() | {"space": space}, first, runs.seed, runs.objective.sign < 0)
        runs.inherit(shared.inherited)
        with contextlib.closing(shared.trials(trials, finite_choices(space))) as own_trials:  # type: ignore[type-var]
            for trial in own_trials:
                _run_trial(shared, trial, suggested(trial, space, algorithm), runs)
        with shared.lock("finals"):
            ranked = _finals(shared, runs, finalists, final_seeds)
            best = ranked[0]
            text = f"# Scored {best.mean:.6g} after {steps:,} steps.\n" + toml.dumps(runs.config(best.settings))
            write_text(folder / BEST_SETTINGS, text)
    tuned, network, _ = applied(best.settings, runs.algorithm, runs.network)
    return Tuning(
        algorithm=tuned,
        network=network,
        settings=best.settings,
        score=best.mean,
        untuned_score=next((one.mean for one in ranked if one.trial is None), math.nan),
        finalists=ranked,
        config=folder / BEST_SETTINGS,
        study=shared.study,
    )


class _Score(NamedTuple):
    value: float
    is_within: bool
    """Whether its means are within the limits."""
    is_shown: bool
    """Whether it has been shown to keep them."""


class _Runs:
    """What all of a study's runs have in common."""

    def __init__(self, env: EnvLike, algorithm: Algorithm, steps: int, options: Mapping[str, Any]) -> None:
        self._env, self.algorithm, self._steps, self._options = env, algorithm, steps, dict(options)
        self.network = self._options.pop("network", None) or algorithm.default_network
        self.seed = self._options.pop("seed", 0)
        self.objective = objective_for(Run(env=env, **self._options))

    def inherit(self, settings: Mapping[str, Any]) -> None:
        """Takes the values that the study began with."""
        self.algorithm, self.network, _ = applied(settings, self.algorithm, self.network)

    def trainer(self, settings: Mapping[str, Any], seed: int) -> Trainer:
        algorithm, network, of_run = applied(settings, self.algorithm, self.network)
        # A trial scores itself. But a run aims at its constraints by its own evaluations.
        may_stop = any(self._options.get(name) is not None for name in ("stop_at", "patience"))
        options = {} if may_stop or self._options.get("constraints") else {"eval_every": 0}
        # Each trial starts from the state that the user's extensions had at first.
        own = {"extensions": copy.deepcopy(self._options.get("extensions"))}
        return Trainer(self._env, algorithm, network=network, seed=seed, **options | self._options | of_run | own)

    def score(
        self, settings: Mapping[str, Any], seed: int, goes_on: Callable[[int, float], bool] | None = None
    ) -> tuple[_Score, float]:
        """A run's last score, and its seconds of training.

        `goes_on(quarter, score)` may stop it early.
        """
        scores: dict[int, _Score] = {}

        def evaluate(trainer: Trainer, progress: Progress) -> bool:
            quarter = _QUARTERS * progress.steps // progress.target_steps
            if not goes_on or quarter in scores or not _FIRST_EVALUATED <= quarter < _QUARTERS:
                return True
            scores[quarter] = score = _score(trainer, trainer.settings.episodes_to_score)
            if not score.is_within or math.isnan(score.value):  # It says little yet, and must not raise the median.
                return True
            return goes_on(quarter, score.value)

        with self.trainer(settings, seed) as trainer:
            summary = trainer.train(self._steps, evaluate)
            others = sum(
                summary.time_shares[phase] for phase in ("callbacks", "compiling", "evaluating", "recording", "pilot")
            )
            seconds = summary.seconds * (1 - others)
            is_stopped = summary.stopped_by == "callback"
            return scores[max(scores)] if is_stopped else _score(trainer, trainer.settings.episodes_to_judge), seconds

    def identity(self) -> dict[str, Any]:
        options = {name: value for name, value in self._options.items() if name not in _OF_THE_MACHINE}
        for name in ("demonstrations", "base_policy"):
            if not isinstance(code := options.get(name), str | None):
                is_data = isinstance(code, Dataset | os.PathLike)
                options[name] = repr(code) if is_data else describe_env(code, {})["fingerprint"]
        env = describe_env(self._env, as_kwargs(options.pop("env_kwargs", None)))
        return {
            "env": env,
            "eval_env": options.get("eval_env") and describe_env(options["eval_env"], {}),
            "env_kwargs": env["kwargs"],
            "algorithm": describe_algorithm(self.algorithm)["name"],
            "settings": describe_algorithm(self.algorithm)["settings"] | to_plain(describe_network(self.network)),
            "steps": self._steps,
            "seed": self.seed,
            "options": describe_kwargs(options),
        }

    def config(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        algorithm, network, of_run = applied(settings, self.algorithm, self.network)
        options = {"env": self._env, "steps": self._steps, "seed": self.seed} | self._options | of_run
        return as_config(algorithm, network, options)


def _score(trainer: Trainer, episodes: int | None) -> _Score:
    run = trainer.settings
    evaluation = trainer.evaluate(episodes, best=bool(run.constraints))
    if all(map(math.isnan, evaluation.scores(run.best_by))):
        raise UsageError(f"No episode of the evaluation ended with a number for best_by={run.best_by!r}.")
    outcomes = evaluation.constraints
    is_within = all(limit.allows(outcomes[limit.text].value) for limit in run.limits)
    return _Score(evaluation.score(run.best_by), is_within, all(outcome.holds for outcome in outcomes.values()))


def _run_trial(shared: SharedStudy, trial: Any, settings: dict[str, Any], runs: _Runs) -> None:
    is_pruned = False

    def goes_on(quarter: int, score: float) -> bool:
        nonlocal is_pruned
        trial.report(score, quarter)
        return not (is_pruned := trial.should_prune())

    trial.set_user_attr("settings", settings)
    try:
        (score, is_within, is_shown), seconds = runs.score(settings, runs.seed, goes_on)
    except _DIVERGED as error:
        # Optuna's samplers pass over a failed trial, and try its settings all the more. A pruned one counts as bad.
        trial.set_user_attr("error", str(error))
        shared.tell(trial, "PRUNED")
        log.info("Trial %d failed with %s: %s", trial.number, described(settings), error)
        return
    trial.set_user_attr("training_seconds", seconds)
    if math.isnan(score):
        trial.set_user_attr("error", _NO_SCORE)
        shared.tell(trial, "PRUNED")
        log.info("Trial %d failed with %s: %s", trial.number, described(settings), _NO_SCORE)
        return
    if not is_within:
        trial.set_user_attr("score_outside_constraints", score)
    elif not is_shown:
        trial.set_user_attr("constraints_not_shown", True)
    shared.tell(trial, *(("PRUNED", None) if is_pruned or not is_within else ("COMPLETE", score)))
    outcome = "stopped at" if is_pruned else "scored" if is_within else "missed the constraints at"
    log.info("Trial %d %s %.5g with %s", trial.number, outcome, score, described(settings))


def _finals(shared: SharedStudy, runs: _Runs, count: int, seeds: int) -> list[Finalist]:
    """The best trial is partly the luckiest, so the choice is made on seeds that had no part in the search."""
    worst = -runs.objective.sign * math.inf
    complete = [one for one in shared.ended() if one.state.name == "COMPLETE"]
    rank = runs.objective.standing
    complete.sort(key=lambda one: rank(one.value, 0, "constraints_not_shown" in one.user_attrs), reverse=True)
    if not complete and any(one.user_attrs.get("error") == _NO_SCORE for one in shared.ended()):
        raise UsageError(f"No trial has a score. {_NO_SCORE} Give it at the end of every episode.")
    if not complete and any("score_outside_constraints" in one.user_attrs for one in shared.ended()):
        raise UsageError("No trial has kept the constraints. Give each more steps, in a new folder, or loosen them.")
    if not complete:
        raise FloatingPointError("Every trial failed. Try canter train on the env, to see why.")
    if not seeds:
        return [Finalist(one.number, one.user_attrs["settings"], [one.value]) for one in complete[:count]]
    finalists = []
    chosen: dict[Any, Any] = {None: {}} | {one.number: one.user_attrs["settings"] for one in complete[:count]}
    for number, settings in chosen.items():
        key = f"scores of {json.dumps(settings)}"
        scores = [worst if score is None else score for score in shared.study.user_attrs.get(key, [])]
        keys = [f"{how} with {json.dumps(settings)}" for how in ("missed", "outside")]
        while len(scores) < seeds:
            try:
                score, _ = runs.score(settings, runs.seed + 1 + len(scores))
                for name in itertools.compress(keys, (not score.is_shown, not score.is_within)):
                    shared.study.set_user_attr(name, [*shared.study.user_attrs.get(name, []), len(scores)])
                scores.append(worst if math.isnan(score.value) else score.value)
            except _DIVERGED:
                scores.append(worst)
            shared.study.set_user_attr(key, [score if math.isfinite(score) else None for score in scores])
        counts = (len(set(shared.study.user_attrs.get(name, [])) & set(range(seeds))) for name in keys)
        finalists.append(Finalist(number, settings, scores[:seeds], *counts))
        who = "The untuned settings" if number is None else f"Trial {number}"
        outside = (
            f", and did not show the constraints to be kept on {finalists[-1].missed}" if finalists[-1].missed else ""
        )
        log.info("%s scored %s on fresh seeds%s", who, ", ".join(f"{score:.5g}" for score in scores[:seeds]), outside)
    return sorted(finalists, key=lambda one: rank(one.mean, one.outside, one.missed), reverse=True)


def described(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in settings.items()
    )


@contextlib.contextmanager
def _without_findings() -> Iterator[None]:
    """Bad settings are tried on purpose, so what the diagnosis says of them would be noise."""

    def refuse(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger("canter").addFilter(refuse)
    try:
        yield
    finally:
        logging.getLogger("canter").removeFilter(refuse)
