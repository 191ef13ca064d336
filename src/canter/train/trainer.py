"""`Trainer`: the one loop that samples, learns, and then evaluates, logs and saves as they fall due."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from canter.collect.weights import Lineup
from canter.data.batch import Batch
from canter.data.group import Agent
from canter.data.timings import Timings
from canter.diagnose.findings import Finding
from canter.envs.lookup import EnvLike
from canter.errors import UsageError, require_count, suggest, whole
from canter.learn.interface.algorithm import OTHER_NAMES, Algorithm, settings_at
from canter.learn.population import Metrics
from canter.policy import Policy
from canter.score.evaluation import Evaluation, standard_error
from canter.score.evaluator import MAX_STEPS, Evaluator
from canter.score.tournament import Tournament, play_tournament
from canter.store.checkpoint import PathLike, checkpoint_file
from canter.store.env_record import MissingEnv
from canter.store.folder import RunFolder, saving
from canter.store.run import SETTINGS, Run
from canter.train import state
from canter.train.build import build_policies, describe, resolve
from canter.train.callbacks.checkpoints import Checkpoints
from canter.train.callbacks.diagnosis import RunDiagnosis
from canter.train.callbacks.log import RunLog
from canter.train.clock import Clock, Scores, mean, mean_over_policies, recall_counters
from canter.train.interrupts import exiting_on_sigterm, uninterrupted
from canter.train.progress import Progress, Stop, Summary
from canter.train.sampling import TrainingEnvs

log = logging.getLogger("canter")

Callback: TypeAlias = Callable[["Trainer", Progress], object]


class Trainer:
    """Trains policies on an env.

    Args:
        env: A name, a callable that makes a Gymnasium, PettingZoo or batched env, or a list of callables, one per env.
            Or a whole `Run`.
        algorithm: `PPO()`, which is the default, `DQN()`, `SAC()`, `TD3()` or one of your own.
        settings: Any others of `Run`, such as `network`, `out`, `seed` and `eval_every`.
    """

    def __init__(self, env: EnvLike | Run, algorithm: Algorithm | None = None, **settings: Any) -> None:
        for name in settings.keys() - SETTINGS.keys():
            raise TypeError(f"Trainer has no setting {name}.{suggest(OTHER_NAMES.get(name, name), SETTINGS)}")
        if algorithm is not None:
            settings["algorithm"] = algorithm
        run, source = resolve(
            dataclasses.replace(env, **settings) if isinstance(env, Run) else Run(env=env, **settings)
        )
        history, self._name, self._timings = run._history, uuid.uuid4().hex, Timings()
        self._lineage, self._closing = dict(history.lineage), contextlib.ExitStack()
        self._folder = None if run.out is None else RunFolder(run.out)
        if self._folder:
            self._folder.require_free(history.run_id, self._lineage)
        self._clock, self._scores = recall_counters(run) if history.checkpoint else (Clock(), Scores())
        with self._closing as closing:
            self._envs = envs = closing.enter_context(contextlib.closing(TrainingEnvs(run, self.steps, self._timings)))
            run = dataclasses.replace(run, num_envs=envs.pool.num_envs)
            groups, self._round_steps = envs.pool.layout.groups, envs.pool.num_envs * run.algorithm.rollout_steps
            self._policies = policies = build_policies(run, groups, source, envs.goal_env, self._timings, envs.reusable)
            policies.progress = self._clock.progress(run.total_steps)
            policies.named(run.eval_lineup)  # A wrong name shows now.
            self._run = run = dataclasses.replace(run, _history=dataclasses.replace(history, checkpoint=None))
            self._record = describe(run, envs.workers)
            self._diagnosis = RunDiagnosis(run, policies, self._clock, self._scores)
            self._checkpoints = Checkpoints(run, self._scores, self._folder, self._write)
            self._log = RunLog(self._folder, policies.populations[0].learner.metrics, run.loggers)
            closing.callback(self._log.close)
            envs.attach(policies, self._diagnosis.monitor, self.steps)
            size = f"{max(model.multiplications for model in policies.models):,}"
            log.info(
                "Acting in the %s: an action takes about %s multiplications. act_in overrides this.", self.act_in, size
            )
            self._evaluator = closing.enter_context(contextlib.closing(self._new_evaluator(run)))
            if (run.eval_env is not None or run.eval_env_kwargs) and not isinstance(run.eval_env, MissingEnv):
                gone = {agent: None for agent, name in policies.default_lineup.items() if name not in policies}
                self._evaluator.require_fit(policies.players(), gone)  # Before any time is spent on training.
            self._closing = closing.pop_all()

    def train(self, steps: int, callback: Callback | Sequence[Callback] | None = None) -> Summary:
        """Takes that many more env steps, over all envs, rounded up to whole rounds.

        After Ctrl-C, SIGTERM or an error, the last good update is saved to `out`, and `train` may be called again.

        Args:
            steps: How many.
            callback: `callback(trainer, progress)`, or a list of such. It is called after every round, and stops the
                run by returning False.
        """
        callbacks = [callback] if callable(callback) else list(callback or ())
        self._envs.require_open(self.steps)
        if self._run.eval_every:
            self._run.eval_factories()  # One that has not been passed again is refused now.
        target = self._target(whole(steps))
        start, before, timings = perf_counter(), dataclasses.replace(self._clock), self._envs.timings()
        findings: list[Finding] = []
        with exiting_on_sigterm(), self._writing():
            stopped_by = self._train_to(target, callbacks, findings)
        self._evaluator.key_watch.warn()
        return Summary(
            steps=self.steps - before.steps,
            agent_steps=self._clock.agent_steps - before.agent_steps,
            seconds=perf_counter() - start,
            mean_return=mean(self._scores.returns),
            time_shares=self._envs.timings().since(timings).shares,
            findings=findings,
            info=self._scores.mean_info(self._run.info_keys),
            stopped_by=stopped_by,
        )

    def _target(self, steps: int) -> int:
        """The step count at which to stop. The first call also settles the run's total."""
        require_count("steps", steps)
        algorithm, total = self._run.algorithm, self._run.total_steps or self.steps + steps
        target: int = self.steps + steps + -steps % self._round_steps
        ends_at_zero = algorithm.learning_rate and settings_at(algorithm, 1.0).get("learning_rate") == 0
        if ends_at_zero and target - self._round_steps >= total:
            raise UsageError(
                f"The learning rate anneals to zero at total_steps={total:,}, and this run is at {self.steps:,}, "
                f"so it cannot take {steps:,} more. Set a higher total_steps, in Trainer or in load."
            )
        self._run, self._record["total_steps"] = dataclasses.replace(self._run, total_steps=total), total
        return target

    def _train_to(self, target: int, callbacks: Sequence[Callback], findings: list[Finding]) -> Stop | None:
        """Takes rounds, and after each evaluates, saves, calls back and logs. Says what stopped it early."""
        run, clock, scores = self._run, self._clock, self._scores
        scores_last_weights = bool(run.eval_every and self._folder)  # They are always a candidate for the best.
        was_cut_short = clock.evaluated_at < clock.steps and clock.is_due(run.eval_every, self._round_steps)
        if was_cut_short and (stop := self._checkpoints.after_round(self._score(), is_periodic=True, is_due=False)):
            return stop
        first = before = self._envs.timings()
        began = perf_counter()
        while clock.steps < target:
            is_last = clock.steps + self._round_steps >= target
            batches, metrics = self._envs.round(self._learn, self._diagnosis.not_finite, clock.steps, is_last)
            is_periodic = clock.is_due(run.eval_every, self._round_steps)
            evaluation = self._score() if is_periodic or (is_last and scores_last_weights) else None
            with self._timings.measure("logging"):
                now, timings = perf_counter(), self._envs.timings()
                clock.seconds += now - began
                in_round, returns = timings.since(before), scores.returns
                progress = Progress(
                    steps=clock.steps,
                    target_steps=target,
                    rounds=clock.rounds,
                    seconds=clock.seconds,
                    steps_per_second=self._round_steps / (now - began),
                    episodes=batches[0].episodes,
                    mean_return=mean(returns),
                    return_error=standard_error(returns),
                    mean_length=mean(length for _, length in scores.recent),
                    info=scores.mean_info(run.info_keys),
                    metrics=mean_over_policies(metrics),
                    by_policy=self._policies.with_returns(metrics, batches[0].episodes),
                    time_shares=timings.since(first).shares,
                    evaluation=evaluation,
                    findings=self._diagnosis.after_round(batches, metrics, evaluation, in_round),
                )
                findings += progress.findings
                began, before = now, timings
                is_due = clock.is_due(run.checkpoint_every, self._round_steps)
                stop = self._checkpoints.after_round(evaluation, is_periodic=is_periodic, is_due=is_due)
                with self._log.recording(progress, clock, in_round, len(self._policies) > 1):
                    is_stopped = self._call_back(callbacks, progress)
            if is_stopped and scores_last_weights and not evaluation:
                self._checkpoints.after_round(self._score(), is_periodic=False, is_due=False)
            if is_stopped or stop:
                return "callback" if is_stopped else stop
        return None

    def _score(self) -> Evaluation:
        """One of the run's own evaluations."""
        evaluation = self.evaluate(self._run.eval_episodes)
        self._envs.require_open(self.steps)  # They may have made room for it.
        self._clock.evaluated_at = self.steps
        return evaluation

    def _call_back(self, callbacks: Sequence[Callback], progress: Progress) -> bool:
        """Says whether any of them stops the run."""
        with self._timings.measure("callbacks"):
            answers = [callback(self, progress) for callback in callbacks]
        return any(answer is False or answer is np.False_ for answer in answers)

    def _learn(self, batches: list[Batch], ids: Sequence[Mapping[str, int]]) -> dict[str, Metrics]:
        """All that a round changes of the stored state."""
        policies, scores = self._policies, self._scores
        with uninterrupted(), self._timings.measure("learning"):
            metrics = policies.learn(batches, ids)
            self._clock.tick(self._round_steps, batches)
            self._lineage[self._name], scores.stopped_by = self.steps, None
            policies.progress = self._clock.progress(self._run.total_steps)
            scores.add_episodes(batches[0].episodes, policies.learners)
            scores.add_infos(infos := list(policies.final_infos(batches, ids)))
            self._evaluator.key_watch.add(infos)
        return metrics

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Holds the run's folder, if it has one, and leaves a checkpoint in it however the block ends."""
        with contextlib.ExitStack() as stack:
            if self._folder:
                stack.enter_context(self._folder.holding(self._record["run_id"], self._lineage))
                self._folder.begin(self._record, self.steps)
            self._checkpoints.begin(self._record)
            stack.enter_context(self._log.writing(self._record, self.steps))
            try:
                yield
            except BaseException as error:
                try:
                    self._checkpoints.after_round(None, is_periodic=False, is_due=True)
                except OSError as second:
                    error.add_note(f"The run could not be saved: {second}")
                raise
            self._checkpoints.after_round(None, is_periodic=False, is_due=True)

    def _write(self, file: Path) -> None:
        more = {"lineage": self._lineage, "counters": vars(self._clock) | vars(self._scores)}
        state.save(file, self._record | more | {"has_matchmaker": self._run.matchmaker is not None}, self._policies)

    def save(self, path: PathLike) -> Path:
        """Writes all that `load` needs to carry on, to a `.safetensors` file or into a folder. Returns the file."""
        with saving(file := checkpoint_file(path), self._record["run_id"], self._lineage, self._folder):
            self._write(file)
        return file

    def _new_evaluator(self, run: Run) -> Evaluator:
        workers = self._envs.workers if self._envs.pool.shares_memory else 1
        return Evaluator(run, workers, self._envs.reusable, self._envs.release)

    def evaluate(
        self,
        episodes: int = 20,
        *,
        env: EnvLike | None = None,
        deterministic: bool = True,
        max_steps: int = MAX_STEPS,
        lineup: Lineup | None = None,
        trace: PathLike | None = None,
    ) -> Evaluation:
        """Plays whole episodes on envs of its own, from the same seeds each time. Only players that learn count.

        Args:
            episodes: For a list of different envs, it is rounded up so that each plays as many.
            env: In place of `eval_env`. It gets no keywords.
            deterministic: Take the likeliest actions, and do not sample.
            max_steps: An episode that lasts this long is stopped, and counted in `unfinished`.
            lineup: Policies for some agents, in place of their own. None or `"random"` plays at random.
                By default `eval_lineup`.
            trace: A CSV file to write every step to.
        """
        run, policies, evaluator = self._run, self._policies, self._evaluator
        with self._timings.measure("evaluating"), contextlib.ExitStack() as stack:
            lineup = policies.lineup(policies.named(run.eval_lineup) if lineup is None else lineup)
            if env is not None:
                evaluator = self._new_evaluator(dataclasses.replace(run, eval_env=env, eval_env_kwargs={}))
            if env is not None or self._envs.is_closed:
                stack.callback(evaluator.close)
            rules: dict[str, Any] = {"deterministic": deterministic, "max_steps": max_steps, "trace": trace}
            return evaluator.score(policies.players(), episodes, lineup=lineup, **rules)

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
        self._log.add(values)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every training env, or reads an attribute, looking through its wrappers."""
        self._envs.require_open(self.steps)
        return self._envs.sampler.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every training env, and of any that replaces one. It is not stored with the run."""
        self._envs.require_open(self.steps)
        self._envs.set_attr(name, value)

    @property
    def steps(self) -> int:
        """Env steps of the whole run."""
        return self._clock.steps

    @property
    def stopped_by(self) -> Stop | None:
        """`"stop_at"` or `"patience"`, if that ended the run's last round and has not been changed since."""
        return self._scores.stopped_by

    @property
    def settings(self) -> Run:
        """Every setting of the run, with those that it left open filled in."""
        return self._run

    @property
    def act_in(self) -> Literal["workers", "caller"]:
        """Where the policy acts."""
        return self._envs.sampler.place

    @property
    def policy(self) -> Policy:
        """A copy of the one policy that learns, as it now is."""
        return self.policies[self._policies.known(None)]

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
        if script is not None or isinstance(copy_of, Policy):
            if copy_of is not None and (script is not None or not frozen):
                raise UsageError(
                    "Give a script, or copy_of with frozen=True. A policy from another run comes without its critic, "
                    "so it can only play. To train on from it, use start_from."
                )
            self._policies.add_fixed_player(name, copy_of or script, agent)
            return
        self._policies.add(name, copy_of, frozen, agent)
        try:
            self._policies.require_room()
        except UsageError:
            self._policies.remove(name)
            raise

    def remove_policy(self, name: str) -> None:
        """Removes a policy or a script. It finishes the episodes that it has open, and learns no more."""
        if name in self._policies.default_lineup.values() and not self._run.matchmaker:
            raise UsageError(f"Policy {name!r} cannot be removed: agents play it, and no matchmaker chooses others.")
        self._policies.remove(name)

    def freeze_policy(self, name: str, frozen: bool = True) -> None:
        """Stops a policy from learning, or with `frozen=False` lets it learn again. It still plays."""
        self._policies.freeze(name, frozen)

    def close(self) -> None:
        """Ends the workers and closes the loggers. Policies can still be read and saved."""
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._log.end(error)
        self.close()
