"""`Trainer`: what a user can do with a run."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from canter.collect.weights import Lineup
from canter.data.group import Agent
from canter.envs.lookup import EnvLike
from canter.errors import UsageError, as_seconds, require_count, suggest, whole
from canter.learn.interface.algorithm import OTHER_NAMES, Algorithm
from canter.learn.interface.offline import OfflineAlgorithm
from canter.policy import Policy
from canter.score.evaluation import Evaluation
from canter.score.evaluator import MAX_STEPS
from canter.score.tournament import Tournament, play_tournament
from canter.store.checkpoint import LATEST, PathLike, checkpoint_file
from canter.store.folder import EVALUATION, read_header, saving, write_json
from canter.store.run import SETTINGS, Run
from canter.train.loop import Loop
from canter.train.parts import Parts
from canter.train.progress import Progress, Stop, Summary

Callback: TypeAlias = Callable[["Trainer", Progress], object]


class Trainer:
    """Trains policies on an env.

    Args:
        env: A name, a callable that makes a Gymnasium, PettingZoo or batched env, or a list of callables, one per env.
            Or a whole `Run`. It may be None for `BC` and `IQL`, where an env only evaluates.
        algorithm: `PPO()`, `DQN()`, `SAC()`, `TD3()`, `BC()`, `IQL()` or one of your own. By default canter chooses.
        settings: Any others of `Run`, such as `network`, `out`, `seed` and `eval_every`.
    """

    def __init__(self, env: EnvLike | Run | None, algorithm: Algorithm | None = None, **settings: Any) -> None:
        for name in settings.keys() - SETTINGS.keys():
            raise TypeError(f"Trainer has no setting {name}.{suggest(OTHER_NAMES.get(name, name), SETTINGS)}")
        if algorithm is not None:
            settings["algorithm"] = algorithm
        self._parts = Parts(dataclasses.replace(env, **settings) if isinstance(env, Run) else Run(env=env, **settings))
        self._policies = self._parts.policies

    def train(
        self,
        steps: int | None = None,
        callback: Callback | Sequence[Callback] | None = None,
        *,
        time: str | float | timedelta | None = None,
        updates: int | None = None,
    ) -> Summary:
        """Trains for that many more steps, or that much more time, or until the first of the two is spent.

        After Ctrl-C, SIGTERM or an error, the last good update is saved to `out`, and `train` may be called again.

        Args:
            steps: Env steps over all envs, rounded up to whole rounds.
            callback: `callback(trainer, progress)`, or a list of such. It is called after every round, and stops the
                run by returning False.
            time: Seconds, or text such as `"5m"` or `"1h30m"`. Compiling, evaluating and callbacks count.
            updates: Gradient steps, for `BC` and `IQL`. Their runs take no env steps, and count these as their steps.
        """
        if updates is not None and (steps is not None or not isinstance(self.settings.algorithm, OfflineAlgorithm)):
            raise UsageError("updates is a budget for BC and IQL, in place of steps.")
        steps = updates if steps is None else steps
        if steps is None and time is None:
            raise UsageError('train needs a budget, as in train(100_000) or train(time="5m").')
        if isinstance(steps, str):
            raise UsageError(f"steps must be a number. For a length of time, write train(time={steps!r}).")
        if (steps := whole(steps)) is not None:
            require_count("steps", steps)
        callbacks = [callback] if callable(callback) else list(callback or ())

        def goes_on(progress: Progress) -> bool:
            with self._parts.timings.measure("callbacks"):
                answers = [callback(self, progress) for callback in callbacks]
            return not any(answer is False or answer is np.False_ for answer in answers)

        return Loop(self._parts, steps, None if time is None else as_seconds("time", time), goes_on).train()

    def save(self, path: PathLike) -> Path:
        """Writes the present weights and all that `load` needs, to a `.safetensors` file or folder. Gives the file.

        Outside the run's own folder, the file may be shared. So it holds no local path, and none of the env's
        arguments that could be secret. Those must be passed to `load` again.
        """
        parts = self._parts
        with saving(file := checkpoint_file(path), parts.record["run_id"], parts.lineage, parts.folder):
            is_at_home = parts.folder is not None and file.resolve().parent == parts.folder.path.resolve()
            parts.write(file, is_shared=not is_at_home)
        return file

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        best: bool = False,
        env: EnvLike | None = None,
        deterministic: bool | None = None,
        max_steps: int = MAX_STEPS,
        lineup: Lineup | None = None,
        trace: PathLike | None = None,
    ) -> Evaluation:
        """Plays whole episodes on envs of its own, from the same seeds each time. Only players that learn count.

        Any baseline plays the same seeds. With `out`, how they compare and keep the constraints goes to the report.

        Args:
            episodes: By default 20, or 50 with a baseline or constraints, and then for up to 5 s as many more as settle
                the constraints. For a list of different envs, it is rounded up so that each plays as many.
            best: Play the best policy, and not the present one. It was chosen on other episodes than these.
            env: In place of `eval_env`. It gets no keywords.
            deterministic: Take the likeliest actions, and do not sample. By default as the policy itself does.
            max_steps: An episode that lasts this long is stopped, and counted in `unfinished`.
            lineup: Policies for some agents, in place of their own. None or `"random"` plays at random.
                By default `eval_lineup`. In a league with none, it meets the baseline or random play, from both seats.
            trace: A CSV file to write every step to.
        """
        parts, policies, evaluator = self._parts, self._policies, self._parts.evaluator
        with parts.timings.measure("evaluating"), contextlib.ExitStack() as stack:
            is_own = (env, lineup, deterministic, max_steps) == (None, None, None, MAX_STEPS)
            lineup = parts.checked(lineup)
            if env is not None:
                evaluator = parts.new_evaluator(dataclasses.replace(parts.run, eval_env=env, eval_env_kwargs={}))
            if env is not None or parts.envs.is_closed:
                stack.callback(evaluator.close)
            rules: dict[str, Any] = {"deterministic": deterministic, "max_steps": max_steps, "trace": trace}
            players = parts.best_players() if best else policies.players()
            evaluation = evaluator.score(players, episodes, lineup=lineup, baseline=parts.baseline, **rules)
        if is_own and parts.folder and (verdicts := evaluation.verdicts()) and self._is_stored():
            steps = self.best_steps if best else self.steps
            write_json(
                parts.folder.path / EVALUATION,
                {"steps": steps, "episodes": len(evaluation.episodes), "verdicts": verdicts},
            )
        return evaluation

    def _is_stored(self) -> bool:
        """Whether its folder holds this run."""
        folder = self._parts.folder
        return bool(folder and read_header(folder.path / LATEST).get("run_id") == self._parts.record["run_id"])

    def tournament(
        self, names: Sequence[str] | None = None, episodes: int = 100, *, deterministic: bool = False
    ) -> Tournament:
        """Plays every pair of players against each other from both seats, in an env with two agents.

        Args:
            names: Of policies and scripts, or `"random"`. By default all the run's.
            episodes: For each pair and seat.
            deterministic: Take the likeliest actions. Two such players would repeat one game in most envs.
        """
        names, seats = list(self._policies) if names is None else names, list(self._policies.default_lineup)
        if isinstance(names, str) or not 2 <= len(set(names)) == len(names):
            raise UsageError(f"A tournament needs a list of two or more different names, not {names!r}.")
        for name in names:
            self._policies.lineup(dict.fromkeys(seats, name))
        return play_tournament(
            names, seats, lambda seated: self.evaluate(episodes, lineup=seated, deterministic=deterministic)
        )

    def log(self, values: Mapping[str, float]) -> None:
        """Adds numbers of your own to the logs: from a callback, to that round's row, and otherwise to the next."""
        self._parts.log.add(values)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every training env, or reads an attribute, looking through its wrappers."""
        self._parts.envs.require_open(self.steps)
        return self._parts.envs.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every training env, and of any that replaces one. It is not stored with the run."""
        self._parts.envs.require_open(self.steps)
        self._parts.envs.set_attr(name, value)

    @property
    def steps(self) -> int:
        """Env steps of the whole run."""
        return self._parts.clock.steps

    @property
    def seconds(self) -> float:
        """Of training, over the whole run."""
        return self._parts.clock.seconds

    @property
    def stopped_by(self) -> Stop | None:
        """`"stop_at"` or `"patience"`, if that ended the run's last round and has not been changed since."""
        return self._parts.scores.stopped_by

    @property
    def settings(self) -> Run:
        """Every setting of the run, with those that it left open filled in."""
        return self._parts.run

    @property
    def act_in(self) -> Literal["workers", "caller"]:
        """Where the policy acts."""
        return self._parts.envs.place

    @property
    def policy(self) -> Policy:
        """A copy of the one policy that learns, as it now is."""
        return self.policies[self._policies.known(None)]

    @property
    def best_policy(self) -> Policy:
        """A copy of that policy as it was when it scored best."""
        best: Any = self._parts.best_players().named(self._policies.known(None))
        policy = Policy.of(best.model, copy.deepcopy(best.params), best.needs_mask, best.deterministic)
        policy.constraints = self._parts.checkpoints.outcomes(self.settings, best=True)
        return policy

    @property
    def best_steps(self) -> int:
        """The run's step count at its best policy."""
        return self._parts.checkpoints.best_steps

    @property
    def policies(self) -> Mapping[str, Policy]:
        """By name. Each look-up gives a copy of that policy as it now is."""
        return self._policies

    def add_policy(
        self,
        name: str,
        *,
        copy_of: str | Policy | None = None,
        script: Callable[[Any, Any], Any] | None = None,
        frozen: bool = False,
        agent: Agent | None = None,
    ) -> None:
        """Adds a player for a matchmaker or a lineup to choose. By default it is a new policy.

        Args:
            name: What lineups call it.
            copy_of: The name of one of this run's policies, or a `Policy` from another run, which must be frozen.
            script: `script(obs, mask)` gives one action. `mask` is None if the env has none. It never learns.
            frozen: Whether it only plays, and never learns.
            agent: In an env whose agents differ in their spaces, one whose spaces it is for.
        """
        self._policies.add_player(name, copy_of, script, frozen, agent)

    def remove_policy(self, name: str) -> None:
        """Removes a policy or a script. It finishes the episodes that it has open, and learns no more."""
        if name in self._policies.default_lineup.values() and not self._parts.run.matchmaker:
            raise UsageError(f"Policy {name!r} cannot be removed: agents play it, and no matchmaker chooses others.")
        self._policies.remove(name)

    def freeze_policy(self, name: str, frozen: bool = True) -> None:
        """Stops a policy from learning, or with `frozen=False` lets it learn again. It still plays."""
        self._policies.freeze(name, frozen)

    def close(self) -> None:
        """Ends the workers and closes the loggers. Policies can still be read and saved."""
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._parts.log.end(error)
        self.close()
