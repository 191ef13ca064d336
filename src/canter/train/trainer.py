"""`Trainer`: the one loop that samples, learns, and then evaluates, logs and saves as they fall due."""

import contextlib
import logging
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from canter.data.batch import Batch
from canter.data.group import Agent
from canter.data.timings import Timings
from canter.diagnose.findings import Finding
from canter.diagnose.learning_checks import LearningMonitor
from canter.diagnose.monitor import Monitor
from canter.envs.lookup import EnvLike, as_kwargs
from canter.errors import ContractError, UsageError, require_count, whole
from canter.learn.algorithm import Algorithm
from canter.learn.population import Metrics
from canter.learn.ppo import PPO
from canter.nets.model import LAST_LAYER
from canter.nets.network import Network
from canter.nets.policy import Policy
from canter.store.checkpoint import BEST, LATEST, Checkpoint, PathLike
from canter.store.folder import RunFolder
from canter.train import checkpoint
from canter.train.build import RunSpec
from canter.train.evaluation import MAX_STEPS, Evaluation, Evaluator
from canter.train.interrupts import uninterrupted
from canter.train.loggers import Logger
from canter.train.policies import Matchmaker
from canter.train.progress import Counters, Progress, Summary, mean_over_policies
from canter.train.settings import Purpose, Settings, derive_seeds
from canter.workers.pool import WorkerPool, Workers

log = logging.getLogger("canter")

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
        eval_env: The env to evaluate on, if it is not `env`.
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
        eval_every: int | None = None,
        eval_episodes: int = Settings.eval_episodes,
        checkpoint_every: int = Settings.checkpoint_every,
        masks: bool = True,
        obs_keys: Sequence[str] | None = None,
        atari: bool = False,
        act_in: Literal["workers", "caller"] | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        device: str | None = None,
        policy_for: Callable[[Agent], str] | None = None,
        matchmaker: Matchmaker | None = None,
    ) -> None:
        algorithm = PPO() if algorithm is None else algorithm
        if (total_steps := whole(total_steps)) is not None:
            require_count("total_steps", total_steps)
        settings = Settings(
            num_envs=num_envs,
            seed=seed,
            normalize=normalize,
            overlap=overlap,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            checkpoint_every=checkpoint_every,
            masks=masks,
            obs_keys=obs_keys,
            atari=atari,
            act_in=act_in,
            timeout=timeout,
            restarts=restarts,
        )
        spec = RunSpec(
            env=env,
            env_kwargs=as_kwargs(env_kwargs),
            eval_env=eval_env,
            algorithm=algorithm,
            network=getattr(algorithm, "default_network", Network()) if network is None else network,
            settings=settings,
            workers=workers,
            device=device,
            matchmaker=matchmaker,
            policy_for=policy_for,
        )
        self._start(spec, Counters(total_steps=total_steps), out)

    def _start(self, spec: RunSpec, counters: Counters, out: PathLike | None, stored: Checkpoint | None = None) -> None:
        """Starts the workers and builds the policies, new or from a checkpoint."""
        self._spec, self._counters, self._timings, self._closed = spec, counters, Timings(), False
        self._run_id, options = checkpoint.identity(stored) if stored else (uuid.uuid4().hex, [])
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
            policies.progress = counters.progress
            models, self._monitor = [population.model for population in policies.populations], Monitor()
            self._learning_monitor = LearningMonitor(
                models, spec.algorithm.gamma, clips_rewards=spec.settings.atari, is_new=not counters.steps
            )
            self._attach(self._pool)
            if spec.eval_env is not None:  # So that one that does not fit is refused now, and not after training.
                self._open_evaluator().fit(
                    policies, {a: n if n in policies else None for a, n in policies.usual.items()}
                )
        except BaseException:
            self.close()
            raise
        self._logger = folder and Logger(folder, policies.populations[0].learner.metrics)

    def _attach(self, pool: WorkerPool) -> None:
        """Takes up with new workers, which know nothing of the policies yet."""
        self._pool, self._sampler = pool, self._spec.build_sampler(pool, self._policies, self.steps)
        self._monitor.attach(pool)
        self._workers_are_new = True
        self._sampled_ahead: list[Batch] | None = None

    def train(self, steps: int, callback: Callback | Sequence[Callback] | None = None) -> Summary:
        """Takes that many more env steps, over all envs, rounded up to whole rounds.

        `callback(trainer, progress)` is called after every round, and stops the run by returning False. After Ctrl-C
        or an error, the last good update is saved to `out`, and `train` may be called again.
        """
        counters, callbacks = self._counters, [callback] if callable(callback) else list(callback or ())
        target = self._target(whole(steps))
        if self._pool.closed:  # A worker has been lost.
            self._timings.add(self._sampler.timings.seconds)
            self._attach(self._spec.open_envs(self.steps))
        start, before, timings = perf_counter(), (counters.steps, counters.agent_steps), self._all_timings()
        findings: list[Finding] = []
        with self._writing():
            for progress in self._rounds(target):
                findings += progress.findings
                with self._timings.measure("callbacks"):
                    answers = [one(self, progress) for one in callbacks]
                if any(answer is False or answer is np.False_ for answer in answers):
                    break
        return Summary(
            steps=counters.steps - before[0],
            agent_steps=counters.agent_steps - before[1],
            seconds=perf_counter() - start,
            mean_return=counters.mean_return,
            time_shares=self._all_timings().since(timings).shares,
            findings=findings,
        )

    def _target(self, steps: int) -> int:
        """The step count at which to stop."""
        counters, algorithm = self._counters, self._spec.algorithm
        require_count("steps", steps)
        if self._closed:
            raise UsageError("This trainer has been closed.")
        target, total = (
            counters.steps + -(-steps // self._round_steps) * self._round_steps,
            counters.total_steps or counters.steps + steps,
        )
        if (
            target - self._round_steps >= total
            and algorithm.learning_rate
            and algorithm.schedule(1.0).get("learning_rate") == 0
        ):
            raise UsageError(
                f"The learning rate anneals to zero at total_steps={total:,}, and this run is at {counters.steps:,}, "
                f"so it cannot take {steps:,} more. Set a higher total_steps, in Trainer or in load."
            )
        counters.total_steps = total
        return target

    def _rounds(self, target: int) -> Iterator[Progress]:
        counters = self._counters
        first = before = self._all_timings()
        clock = perf_counter()
        while counters.steps < target:
            batches, metrics = self._round(is_last=counters.steps + self._round_steps >= target)
            evaluation = self.evaluate(self.settings.eval_episodes) if self._is_due(self.settings.eval_every) else None
            with self._timings.measure("logging"):
                now, timings = perf_counter(), self._all_timings()
                counters.seconds += now - clock
                compiles = sum(population.compiled.compiles for population in self._policies.populations)
                progress = Progress(
                    steps=counters.steps,
                    target_steps=target,
                    rounds=counters.rounds,
                    seconds=counters.seconds,
                    steps_per_second=self._round_steps / (now - clock),
                    episodes=batches[0].episodes,
                    mean_return=counters.mean_return,
                    mean_length=counters.mean_length,
                    metrics=(means := mean_over_policies(metrics)),
                    by_policy=self._policies.with_returns(metrics, batches[0].episodes),
                    time_shares=timings.since(first).shares,
                    evaluation=evaluation,
                    findings=self._monitor.only_new(self._check_learning(batches, means, list(metrics), evaluation))
                    + self._monitor.after_round(batches, timings.since(before), compiles),
                )
                for finding in progress.findings:
                    log.warning("%s", finding)
                if self._logger:
                    self._logger.record(progress, counters, timings.since(before), len(self._policies) > 1)
                    self._checkpoint(evaluation, self._is_due(self.settings.checkpoint_every))
                clock, before = now, timings
            yield progress

    def _round(self, is_last: bool) -> tuple[list[Batch], dict[str, Metrics]]:
        """Sends the weights, samples a rollout and learns from it. With `overlap`, it samples the next meanwhile."""
        steps = self._spec.algorithm.rollout_steps
        batches, self._sampled_ahead = self._sampled_ahead, None
        try:
            if batches is None:
                self._send_weights()
                batches = self._sampler.sample(steps)
            self._require_finite(batches)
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
            self._counters.count(self._round_steps, batches)
            self._policies.progress = self._counters.progress
        return metrics

    def _check_learning(
        self, batches: list[Batch], metrics: Metrics, learnt: list[str], evaluation: Evaluation | None
    ) -> Iterator[Finding]:
        monitor, policies, returns = self._learning_monitor, self._policies, self._counters.recent_returns
        if monitor.add_round(batches, self._round_steps, metrics, returns) and learnt:
            population, state = policies.populations[policies.group_of[learnt[0]]], policies.state(learnt[0])
            weights = population.learner.acting_params(state, 1.0)[LAST_LAYER].ravel()
            yield from monitor.check(
                batches, metrics, returns, weights, population.normalizer.reward_scale(state.moments)
            )
        if evaluation:
            yield from monitor.check_evaluation(evaluation.returns, returns)

    def _require_finite(self, batches: list[Batch]) -> None:
        for batch, population in zip(batches, self._policies.populations, strict=True):
            if bad := batch.trajectory.first_not_finite(leaf.name for leaf in population.model.obs.leaves):
                self._sampler.discard_episodes()
                (step, column, name), has_agents = bad, batch.group.multi_agent
                who = f"env {batch.env[column]}" + f", agent {batch.agent[column]!r}" * has_agents
                when = "about " * has_agents + f"its step {self.steps // self._pool.num_envs + step:,}"
                raise ContractError(
                    f"{who} gave a NaN or infinite {name} at {when}. Training has stopped, "
                    "and nothing was learnt from that round. Look for a division by zero in the env."
                )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Holds the run's folder, and leaves a checkpoint in it however the block ends."""
        if not self._logger:
            yield
            return
        with self._logger.writing(self._describe(), self.steps):
            if not self._logger.folder.has_checkpoint:  # So that even a run that is killed outright can be resumed.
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
        counters = self._counters
        in_training = counters.mean_return if is_due and not self.settings.eval_every else math.nan
        score = evaluation.mean if evaluation else in_training
        # Of equal scores the later wins, since in self-play all are 0.
        is_best = math.isfinite(score) and (counters.best_return is None or score >= counters.best_return)
        counters.best_return = score if is_best else counters.best_return
        # The latest goes with a new best, so that a resumed run knows of it and does not replace it with worse.
        for name in [BEST] * is_best + [LATEST] * (is_best or is_due):
            assert self._logger
            with uninterrupted():
                self.save(self._logger.folder.path / name)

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
        return self._evaluator

    def evaluate(
        self,
        episodes: int = 20,
        *,
        env: EnvLike | None = None,
        deterministic: bool = True,
        max_steps: int = MAX_STEPS,
        lineup: Mapping[Agent, str | None] | None = None,
    ) -> Evaluation:
        """Plays whole episodes on envs of its own, from the same seeds each time. Training is not disturbed.

        Args:
            episodes: Of a list of different envs, each plays at least one.
            max_steps: An episode that lasts this long is stopped, and counted in `unfinished`.
            lineup: Policies for some agents, in place of their own. None or `"random"` plays at random.
        """
        with self._timings.measure("evaluating"):
            chosen = self._policies.lineup(lineup or {})
            evaluator = self._open_evaluator() if env is None else self._spec.build_evaluator(self._pool, env)
            try:
                return evaluator.run(self._policies, chosen, episodes, deterministic, max_steps)
            finally:
                if env is not None or self._closed:
                    evaluator.pool.close()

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
        return self._spec.settings

    @property
    def act_in(self) -> Literal["workers", "caller"]:
        return self._sampler.place

    @property
    def policy(self) -> Policy:
        """A copy of the one policy that learns, as it now is."""
        return self._policies[self._policies.known(None)]

    @property
    def policies(self) -> Mapping[str, Policy]:
        """By name. Each look-up gives a copy of that policy as it now is."""
        return self._policies

    def add_policy(
        self, name: str, *, copy_of: str | None = None, frozen: bool = False, agent: Agent | None = None
    ) -> None:
        """Adds a policy for a matchmaker or a lineup to choose: a new one, or a copy of another.

        Args:
            frozen: Whether it only plays, and never learns.
            agent: For a new policy in an env whose agents differ in their spaces, one whose spaces it is for.
        """
        self._policies.add(name, copy_of, frozen, agent)
        try:
            self._policies.require_room()
        except UsageError:
            self._policies.remove(name)
            raise

    def remove_policy(self, name: str) -> None:
        """It finishes the episodes that it has open, and learns no more."""
        if name in self._policies.usual.values() and not self._spec.matchmaker:
            raise UsageError(f"Policy {name!r} cannot be removed: agents play it, and no matchmaker chooses others.")
        self._policies.remove(name)

    def freeze_policy(self, name: str, frozen: bool = True) -> None:
        """A frozen policy plays, and does not learn."""
        self._policies.freeze(name, frozen)

    def close(self) -> None:
        """Ends the workers. Policies can still be read and saved."""
        self._closed = True
        self._pool.close()
        if self._evaluator:
            self._evaluator.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
