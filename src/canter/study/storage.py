"""An Optuna study in a folder, which several processes can share and any of them can be killed in.

A process holds a lock on a file for as long as it runs a trial. So a trial that is running in the database, and whose
lock is free, has been killed.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from canter.errors import UsageError, import_extra
from canter.learn.catalogue import ALGORITHMS
from canter.nets.network import Network
from canter.store.checkpoint import RUN
from canter.store.env_record import same_env, same_source
from canter.store.migrate import migrate_study

DATABASE = "study.db"
_KILLED = "killed"
_OPEN = {"memory", "frames", "anneal", "pointer"}
_OPEN |= {one.name for kind in ALGORITHMS.values() for one in dataclasses.fields(kind) if one.default is None}


class SharedStudy:
    """Hands out trials until enough have ended.

    Args:
        identity: What must be the same for trials to be compared.
        first: The parameters of the first trial.

    Attributes:
        inherited: The study's values for the settings that `identity` leaves open, which later trials must keep to.
    """

    def __init__(
        self, folder: Path, identity: Mapping[str, Any], first: Mapping[str, Any], seed: int, minimize: bool
    ) -> None:
        self._optuna = optuna = import_extra("optuna", "Tuning")
        self._folder, self._seed, self._state = folder, seed, optuna.trial.TrialState
        if folder.is_file() or (folder / RUN).exists():
            raise UsageError(f"{folder} is a file or holds a run. Give the study a folder of its own.")
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        url = import_extra("sqlalchemy", "Tuning").URL.create("sqlite", database=str(folder.absolute() / DATABASE))
        with self.lock("study"):
            storage = optuna.storages.RDBStorage(str(url), engine_kwargs={"connect_args": {"timeout": 60}})
            options = {
                "study_name": "canter",
                "direction": "minimize" if minimize else "maximize",
                "load_if_exists": True,
            }
            self.study = optuna.create_study(storage=storage, pruner=optuna.pruners.MedianPruner(), **options)
            self._require_same(json.loads(json.dumps(identity)))
            if not self.study.trials:
                self.study.enqueue_trial(dict(first))

    def _require_same(self, identity: Mapping[str, Any]) -> None:
        if "identity" not in self.study.user_attrs:
            self.study.set_user_attr("identity", identity)
        stored = migrate_study(self.study.user_attrs["identity"])
        left_open = [name for name, value in identity["settings"].items() if value is None and name in _OPEN]
        left_open += ["flatten_up_to"] if identity["settings"]["flatten_up_to"] == Network.flatten_up_to else []
        stored["settings"] = dict.fromkeys(left_open) | stored["settings"]  # The study may be older than a setting.
        self.inherited = {name: stored["settings"][name] for name in left_open}
        identity = {**identity, "settings": identity["settings"] | self.inherited}
        for name, theirs in stored.items():
            ours = identity.get(name)
            if name in ("env", "eval_env") and ours and theirs:
                if same_env(ours, theirs) or (same_source(ours, theirs) and ours["kwargs"] != theirs["kwargs"]):
                    continue  # Arguments that differ are named below.
                ours, theirs = (f"{env['short_name']} from {env['file'] or 'the registry'}" for env in (ours, theirs))
                ours += " with other contents" if ours == theirs else ""
            if isinstance(ours, dict) and isinstance(theirs, dict) and ours != theirs:
                name = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
                ours, theirs = ours.get(name), theirs.get(name)
            if ours != theirs:
                raise UsageError(
                    f"The study in {self._folder} has {name}={theirs!r}, not {ours!r}, so its trials cannot be "
                    "compared with these. Choose a new folder."
                )

    def lock(self, name: object) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / ".locks" / str(name))

    def ended(self) -> list[Any]:
        """The trials that count: those that finished, were pruned or diverged."""
        trials = self.study.get_trials(deepcopy=False)
        return [trial for trial in trials if trial.state.is_finished() and _KILLED not in trial.user_attrs]

    def trials(self, count: int, choices: Mapping[str, list[Any]] | None = None) -> Iterator[Any]:
        """Trials for this process to run and `tell`. It ends once that many have ended, here or elsewhere.

        `choices` are the values of each parameter, if the search space is finite.
        """
        while True:
            with contextlib.ExitStack() as held:
                with self.lock("study"):
                    running, trial = self._running(), None
                    if len(self.ended()) + len(running) < count:
                        trial = self._ask(choices)
                        held.enter_context(self.lock(trial.number))
                if trial is not None:
                    yield trial
                elif running:
                    held.enter_context(self.lock(running[0]))  # Waits for it to end, or to be killed.
                else:
                    return

    def _ask(self, choices: Mapping[str, list[Any]] | None) -> Any:
        """Each trial draws from a seed of its own. In a finite space, none repeats another while any are untried."""
        optuna, trials = self._optuna, self.study.get_trials(deepcopy=False)
        begun = [trial for trial in trials if trial.state != self._state.WAITING]
        rng = np.random.default_rng([self._seed, len(begun)])
        self.study.sampler = optuna.samplers.TPESampler(seed=int(rng.integers(1 << 32)))
        if choices and len(begun) == len(trials):
            draft = optuna.create_study(sampler=self.study.sampler, direction=self.study.direction)
            draft.add_trials(self.ended())
            params = draft.ask(
                {name: optuna.distributions.CategoricalDistribution(one) for name, one in choices.items()}
            ).params
            # A trial that has only just begun in another process has its parameters among its fixed ones.
            tried = [trial.system_attrs.get("fixed_params", {}) | trial.params for trial in begun]
            while params in tried and len(tried) < math.prod(len(set(values)) for values in choices.values()):
                name = list(choices)[rng.integers(len(choices))]
                params[name] = choices[name][rng.integers(len(choices[name]))]
            self.study.enqueue_trial(params)
        return self.study.ask()

    def _running(self) -> list[int]:
        """The trials that a living process runs. Those that were killed are queued again."""
        running = []
        for trial in self.study.get_trials(deepcopy=False, states=[self._state.RUNNING]):
            try:
                with self.lock(trial.number).acquire(blocking=False):
                    pass
            except filelock.Timeout:
                running.append(trial.number)
                continue
            # It may have ended just now.
            if self.study.get_trials(deepcopy=False)[trial.number].state == self._state.RUNNING:
                self._optuna.Trial(self.study, trial._trial_id).set_user_attr(_KILLED, True)  # noqa: SLF001
                self.study.tell(trial.number, state=self._state.FAIL)
                if "retry" not in trial.user_attrs:  # Once only: its settings may be what kills the process.
                    self.study.enqueue_trial(trial.params, {"retry": True})
        return running

    def tell(self, trial: Any, outcome: str, score: float | None = None) -> None:
        """`outcome` is `"COMPLETE"` or `"PRUNED"`."""
        self.study.tell(trial, score, self._state[outcome])
