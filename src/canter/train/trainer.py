"""`Trainer`: the one loop that samples, learns, and then evaluates, logs and saves as they fall due."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from canter.collect.weights import Lineup
from canter.data.batch import Batch
from canter.data.group import Agent
from canter.data.timings import Timings
from canter.diagnose.findings import Finding
from canter.envs import attributes
from canter.envs.lookup import EnvLike, as_kwargs
from canter.errors import UsageError, require_count, whole
from canter.learn.algorithm import Algorithm, settings_at
from canter.learn.population import Metrics
from canter.learn.ppo import PPO
from canter.nets.network import Network
from canter.nets.policy import Policy
from canter.store.checkpoint import BEST, LATEST, Checkpoint, PathLike
from canter.store.folder import RunFolder
from canter.train import checkpoint
from canter.train.build import RunSpec
from canter.train.diagnosis import RunDiagnosis
from canter.train.evaluation import MAX_STEPS, Evaluation, Evaluator
from canter.train.interrupts import uninterrupted
from canter.train.loggers import LoggerLike, RunLog
from canter.train.policies import Matchmaker
from canter.train.progress import Counters, Progress, Stop, Summary, mean_over_policies
from canter.train.settings import Purpose, Settings, derive_seeds
from canter.train.start_from import copy_weights, inherited
from canter.train.tournament import Tournament, play_tournament
from canter.workers.pool import WorkerPool, Workers

Callback: TypeAlias = Callable[["Trainer", Progress], object]


class Trainer:
    """Trains policies on an env. Keywords that are not described here are described in `Settings`.

    Args:
        env: A name, a callable that makes a Gymnasium, PettingZoo or batched env, or a list of callables, one per env.
        algorithm: `PPO()`, which is the default, `DQN()`, `SAC()`, `TD3()` or one of your own.
        network: By default the algorithm's own choice.
        workers: By default one per usable core, and at most one per env. 0 runs the envs in this process.
        out: A folder for settings, metrics and checkpoints. None writes nothing.
        total_steps: What schedules run over. By default the count of the first `train` call.
        env_kwargs: Keywords for the env.
        start_from: A stored run whose weights and normaliser this one begins with. Its algorithm and network are the
            defaults then.
        eval_env: The env to evaluate on, if it is not `env`.
        eval_env_kwargs: Keywords for that, or over `env_kwargs` if there is no `eval_env`.
        eval_lineup: Policies for some agents in evaluations. Those that do not learn are left out of the score.
        loggers: Each gets every round's row: `"wandb"`, `"mlflow"`, a function, or an object with `log(row)`.
        device: Where to learn, such as `"cpu"` or `"gpu:1"`. By default a GPU, if JAX has one.
        policy_for: Gives the name of an agent's policy. By default agents with the same spaces share one.
        matchmaker: `matchmaker(agents, rng)` gives `{agent: policy name}`, for each env before each round.
    """

    def __init__(
        self,
        env: EnvLike,
        algorithm: Algorithm | None = None,
        *,
        network: Network | None = None,
        num_envs: int | None = None,
        workers: Workers = None,
        seed: int = 0,
        normalize: bool | None = None,
        overlap: bool = False,
        out: PathLike | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        total_steps: int | None = None,
        eval_env: EnvLike | None = None,
        eval_env_kwargs: Mapping[str, Any] | None = None,
        eval_lineup: Lineup | None = None,
        eval_every: int | None = None,
        eval_episodes: int = Settings.eval_episodes,
        info_keys: Sequence[str] = (),
        best_by: str | None = None,
        stop_at: float | None = None,
        patience: int | None = None,
        loggers: Sequence[LoggerLike] = (),
        start_from: PathLike | None = None,
        checkpoint_every: int = Settings.checkpoint_every,
        masks: bool = True,
        obs_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] = (),
        atari: bool = False,
        act_in: Literal["workers", "caller"] | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        device: str | None = None,
        policy_for: Callable[[Agent], str] | None = None,
        matchmaker: Matchmaker | None = None,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
        if (total_steps := whole(total_steps)) is not None:
            require_count("total_steps", total_steps)
        if source := None if start_from is None else Checkpoint(start_from):
            algorithm, network, settings = inherited(source, algorithm, network, settings)
        algorithm = PPO() if algorithm is None else algorithm
        spec = RunSpec(
            env=env,
            env_kwargs=as_kwargs(env_kwargs),
            eval_env=eval_env,
            algorithm=algorithm,
            network=getattr(algorithm, "default_network", Network()) if network is None else network,
            settings=Settings(**settings),
            eval_env_kwargs=as_kwargs(eval_env_kwargs),
            eval_lineup=eval_lineup,
            loggers=loggers,
            history={"start_from": source and str(source.path), "changes": []},
            workers=workers,
            device=device,
            matchmaker=matchmaker,
            policy_for=policy_for,
        )
        self._start(spec, Counters(total_steps=total_steps), out, source=source)

    def _start(
        self,
        spec: RunSpec,
        counters: Counters,
        out: PathLike | None,
        stored: Checkpoint | None = None,
        source: Checkpoint | None = None,
    ) -> None:
        """Starts the workers and builds the policies: new, `stored`, or new with the weights of `source`."""
        self._spec, self._counters, self._timings, self._closed = spec, counters, Timings(), False
        self._run_id, options = checkpoint.identity(stored) if stored else (uuid.uuid4().hex, [])
        options = checkpoint.identity(source)[1] if source else options
        self._attributes: dict[str, Any] = {}
        self._log = RunLog(None, (), ())
        folder = None if out is None else RunFolder(out, self._run_id)
        self._matchmaking = np.random.default_rng(
            derive_seeds(spec.settings.seed, Purpose.MATCHMAKING, 1, counters.steps)
        )
        self._evaluator: Evaluator | None = None
        self._pool = spec.open_envs(counters.steps)
        self._round_steps = self._pool.num_envs * spec.algorithm.rollout_steps
        try:
            self._policies = policies = spec.build_policies(self._pool.layout.groups, self._timings, options)
            checkpoint.restore(policies, stored) if stored else policies.add_usual()
            if source:
                copy_weights(policies, source)
            for name, script in spec.scripts.items():
                policies.add_outsider(name, script)
            self._models = [population.model for population in policies.populations]
            policies.progress, self._eval_lineup = counters.progress, policies.named(spec.eval_lineup)
            self._diagnosis = RunDiagnosis(spec, policies, counters, is_new=not (counters.steps or source))
            self._attach(self._pool)
            if spec.eval_env is not None or spec.eval_env_kwargs:  # One that does not fit is refused before training.
                self._open_evaluator().fit(
                    self._models, policies, {a: n if n in policies else None for a, n in policies.usual.items()}
                )
        except BaseException:
            self.close()
            raise
        self._log = RunLog(folder, policies.populations[0].learner.metrics, spec.loggers)

    def _attach(self, pool: WorkerPool) -> None:
        """Takes up with new workers, which know nothing of the policies yet."""
        self._pool, self._sampler = pool, self._spec.build_sampler(pool, self._policies, self.steps)
        self._diagnosis.monitor.attach(pool)
        for name, value in self._attributes.items():
            self._sampler.set_attr(name, value)
        self._workers_are_new = True
        self._sampled_ahead: list[Batch] | None = None

    def train(self, steps: int, callback: Callback | Sequence[Callback] | None = None) -> Summary:
        """Takes that many more env steps, over all envs, rounded up to whole rounds.

        After Ctrl-C or an error, the last good update is saved to `out`, and `train` may be called again.

        Args:
            steps: How many.
            callback: `callback(trainer, progress)`, or a list of such. It is called after every round, and stops the
                run by returning False.
        """
        counters, callbacks = self._counters, [callback] if callable(callback) else list(callback or ())
        self._require_envs()
        target = self._target(whole(steps))
        start, before, timings = perf_counter(), (counters.steps, counters.agent_steps), self._all_timings()
        findings: list[Finding] = []
        with self._writing():
            stopped_by = self._train_to(target, callbacks, findings)
        self._diagnosis.key_watch.warn()
        return Summary(
            steps=counters.steps - before[0],
            agent_steps=counters.agent_steps - before[1],
            seconds=perf_counter() - start,
            mean_return=counters.mean_return,
            time_shares=self._all_timings().since(timings).shares,
            findings=findings,
            info=counters.mean_info(self.settings.info_keys),
            stopped_by=stopped_by,
        )

    def _require_envs(self) -> None:
        if self._closed:
            raise UsageError("This trainer has been closed.")
        if self._pool.closed:  # A worker has been lost.
            self._timings.add(self._sampler.timings.seconds)
            self._attach(self._spec.open_envs(self.steps))

    def _target(self, steps: int) -> int:
        """The step count at which to stop."""
        counters, algorithm = self._counters, self._spec.algorithm
        require_count("steps", steps)
        target, total = (
            counters.steps + -(-steps // self._round_steps) * self._round_steps,
            counters.total_steps or counters.steps + steps,
        )
        if (
            target - self._round_steps >= total
            and algorithm.learning_rate
            and settings_at(algorithm, 1.0).get("learning_rate") == 0
        ):
            raise UsageError(
                f"The learning rate anneals to zero at total_steps={total:,}, and this run is at {counters.steps:,}, "
                f"so it cannot take {steps:,} more. Set a higher total_steps, in Trainer or in load."
            )
        counters.total_steps = total
        return target

    def _train_to(self, target: int, callbacks: Sequence[Callback], findings: list[Finding]) -> Stop | None:
        """Takes rounds, and after each evaluates, saves, calls back and logs. Says what stopped it early."""
        counters, settings = self._counters, self.settings
        first = before = self._all_timings()
        clock = perf_counter()
        while counters.steps < target:
            batches, metrics = self._round(is_last=counters.steps + self._round_steps >= target)
            evaluation = self.evaluate(settings.eval_episodes) if self._is_due(settings.eval_every) else None
            with self._timings.measure("logging"):
                now, timings = perf_counter(), self._all_timings()
                counters.seconds += now - clock
                in_round, means = timings.since(before), mean_over_policies(metrics)
                progress = Progress(
                    steps=counters.steps,
                    target_steps=target,
                    rounds=counters.rounds,
                    seconds=counters.seconds,
                    steps_per_second=self._round_steps / (now - clock),
                    episodes=batches[0].episodes,
                    mean_return=counters.mean_return,
                    mean_length=counters.mean_length,
                    info=counters.mean_info(settings.info_keys),
                    metrics=means,
                    by_policy=self._policies.with_returns(metrics, batches[0].episodes),
                    time_shares=timings.since(first).shares,
                    evaluation=evaluation,
                    findings=self._diagnosis.after_round(batches, metrics, evaluation, in_round),
                )
                findings += progress.findings
                self._checkpoint(evaluation, self._is_due(settings.checkpoint_every))
                clock, before = now, timings
            with (
                self._timings.measure("logging"),
                self._log.recording(progress, counters, in_round, len(self._policies) > 1),
                self._timings.measure("callbacks"),
            ):
                answers = [one(self, progress) for one in callbacks]
            if any(answer is False or answer is np.False_ for answer in answers):
                return "callback"
            if evaluation and settings.stop_at is not None and evaluation.mean >= settings.stop_at:
                return "stop_at"
            if evaluation and settings.patience and counters.evaluations_since_best >= settings.patience:
                return "patience"
        return None

    def _round(self, is_last: bool) -> tuple[list[Batch], dict[str, Metrics]]:
        """Sends the weights, samples a rollout and learns from it. With `overlap`, it samples the next meanwhile."""
        steps = self._spec.algorithm.rollout_steps
        batches, self._sampled_ahead = self._sampled_ahead, None
        try:
            if batches is None:
                self._send_weights()
                batches = self._sampler.sample(steps)
            if error := self._diagnosis.not_finite(batches):
                self._sampler.discard_episodes()
                raise error
            if not self.settings.overlap or is_last:
                with uninterrupted():
                    return batches, self._learn(batches)
            self._send_weights()
            # The learner takes the other thread, so that this one can supervise the workers and hear Ctrl-C.
            with ThreadPoolExecutor(1) as thread:
                learning = thread.submit(self._learn, batches)
                self._sampled_ahead = self._sampler.sample(steps)
            return batches, learning.result()
        except BaseException:
            self._policies.note_gap()
            raise

    def _send_weights(self) -> None:
        policies, matchmaker, envs = self._policies, self._spec.matchmaker, range(self._pool.num_envs)
        with self._timings.measure("acting"):
            self._sampler.set_weights(*policies.take_changes(everything=self._workers_are_new))
            if matchmaker:
                self._sampler.set_lineups(
                    [policies.lineup(matchmaker(list(policies.usual), self._matchmaking)) for _ in envs]
                )
            elif self._workers_are_new:
                self._sampler.set_lineups([policies.lineup({})] * len(envs))
            self._workers_are_new = False

    def _learn(self, batches: list[Batch]) -> dict[str, Metrics]:
        with self._timings.measure("learning"):
            metrics = self._policies.learn(batches, self._sampler.policy_ids)
            self._counters.count(self._round_steps, batches, self._policies.outsiders)
            self._diagnosis.count_infos(batches)
            self._policies.progress = self._counters.progress
        return metrics

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Holds the run's folder, if it has one, and leaves a checkpoint in it however the block ends."""
        with self._log.writing(self._describe(), self.steps):
            if self._log.folder and not self._log.folder.has_checkpoint:  # So that a run killed outright can resume.
                self._checkpoint(None, True)
            try:
                yield
            except BaseException as error:
                try:
                    self._checkpoint(None, True)
                except (OSError, UsageError) as second:
                    error.add_note(f"The run could not be saved: {second}")
                raise
            self._checkpoint(None, True)

    def _checkpoint(self, evaluation: Evaluation | None, is_due: bool) -> None:
        counters, key = self._counters, self.settings.best_by
        if evaluation:
            is_best = counters.count_score(evaluation.score(key))
        elif is_best := is_due and not self.settings.eval_every:
            is_best = counters.count_score(counters.mean_return if key is None else counters.mean_info([key])[key])
        # The latest goes with a new best, so that a resumed run knows of it and does not replace it with worse.
        for name in [BEST] * is_best + [LATEST] * (is_best or is_due):
            if self._log.folder:
                with uninterrupted():
                    self.save(self._log.folder.path / name)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.steps % every < self._round_steps

    def _all_timings(self) -> Timings:
        timings = self._sampler.timings
        timings.add(self._timings.seconds)
        return timings

    def _describe(self) -> dict[str, Any]:
        return {"run_id": self._run_id, "total_steps": self._counters.total_steps} | self._spec.describe(self._pool)

    def _open_evaluator(self) -> Evaluator:
        if self._evaluator is None or self._evaluator.pool.closed:
            self._evaluator = self._spec.build_evaluator(self._pool)
            self._evaluator.key_watch = self._diagnosis.key_watch
        return self._evaluator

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
        """Plays whole episodes on envs of its own, from the same seeds each time. Training is not disturbed.

        Args:
            episodes: Of a list of different envs, each plays at least one.
            env: In place of `eval_env`. It gets no keywords.
            deterministic: Take the likeliest actions, and do not sample.
            max_steps: An episode that lasts this long is stopped, and counted in `unfinished`.
            lineup: Policies for some agents, in place of their own. None or `"random"` plays at random.
                By default `eval_lineup`.
            trace: A CSV file to write every step to.
        """
        with self._timings.measure("evaluating"):
            policies = self._policies
            chosen = policies.lineup(self._eval_lineup if lineup is None else lineup)
            idle = {name for name in chosen.values() if name is not None and not policies.learns(name)}
            opponents = idle if lineup is None and self._eval_lineup else idle & policies.outsiders.keys()
            evaluator = self._open_evaluator() if env is None else self._spec.build_evaluator(self._pool, env)
            try:
                return evaluator.run(
                    self._models, policies, chosen, episodes, deterministic, max_steps, None, trace, opponents
                )
            finally:
                if env is not None or self._closed:
                    self._evaluator = self._evaluator if env is not None else None
                    self._spec.spares.release(evaluator.pool)

    def tournament(
        self, names: Sequence[str] | None = None, episodes: int = 100, *, deterministic: bool = False
    ) -> Tournament:
        """Plays every pair of players against each other from both seats, in an env with two agents.

        Args:
            names: Of policies and scripts, or `"random"`. By default all the run's.
            episodes: For each pair and seat.
            deterministic: Take the likeliest actions. Two such players would repeat one game in most envs.
        """
        names, seats = list(self._policies) if names is None else names, list(self._policies.usual)
        if isinstance(names, str) or not 2 <= len(set(names)) == len(names):
            raise UsageError(f"A tournament needs a list of two or more different names, not {names!r}.")
        for name in names:
            self._policies.lineup(dict.fromkeys(seats, name))
        return play_tournament(
            names, seats, lambda own: self.evaluate(episodes, lineup=own, deterministic=deterministic)
        )

    def log(self, values: Mapping[str, float]) -> None:
        """Adds numbers of your own to the logs: from a callback, to that round's row, and otherwise to the next."""
        self._log.add(values)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every training env, or reads an attribute, looking through its wrappers."""
        self._require_envs()
        return self._sampler.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every training env, and of any that replaces one. It is not stored with the run."""
        self._require_envs()
        self._sampler.set_attr(name, value)
        self._attributes[name] = value
        if self._spec.goal_env is not None:
            attributes.put(self._spec.goal_env, name, value)

    def save(self, path: PathLike) -> Path:
        """Writes all that `load` needs to carry on, to a `.safetensors` file or into a folder. Returns the file."""
        more = {"counters": vars(self._counters), "has_matchmaker": self._spec.matchmaker is not None}
        return checkpoint.save(path, self._describe() | more, self._policies)

    @property
    def steps(self) -> int:
        """Env steps of the whole run."""
        return self._counters.steps

    @property
    def settings(self) -> Settings:
        """Those of the run that belong neither to the algorithm nor to the network."""
        return self._spec.settings

    @property
    def act_in(self) -> Literal["workers", "caller"]:
        """Where the policy acts."""
        return self._sampler.place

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
            self._policies.add_outsider(name, copy_of or script, agent)
            return
        self._policies.add(name, copy_of, frozen, agent)
        try:
            self._policies.require_room()
        except UsageError:
            self._policies.remove(name)
            raise

    def remove_policy(self, name: str) -> None:
        """Removes a policy or a script. It finishes the episodes that it has open, and learns no more."""
        if name in self._policies.usual.values() and not self._spec.matchmaker:
            raise UsageError(f"Policy {name!r} cannot be removed: agents play it, and no matchmaker chooses others.")
        self._policies.remove(name)

    def freeze_policy(self, name: str, frozen: bool = True) -> None:
        """Stops a policy from learning, or with `frozen=False` lets it learn again. It still plays."""
        self._policies.freeze(name, frozen)

    def close(self) -> None:
        """Ends the workers and closes the loggers. Policies can still be read and saved."""
        if self._closed:
            return
        self._closed, evaluator, self._evaluator = True, self._evaluator, None
        for pool in [self._pool, *([evaluator.pool] if evaluator else [])]:
            self._spec.spares.release(pool)
        self._log.close()
        if self._spec.goal_env is not None:
            self._spec.goal_env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
