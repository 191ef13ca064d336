"""`Trainer`: what users hold."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from canter.data.group import Agent
from canter.diagnose.findings import Finding
from canter.envs.names import EnvLike
from canter.errors import UsageError, require_count, whole
from canter.learn.algorithm import Algorithm
from canter.learn.catalogue import ALGORITHMS
from canter.learn.ppo import PPO
from canter.nets.network import Network
from canter.nets.policy import Policy
from canter.store.checkpoint import PathLike
from canter.train.evaluation import MAX_STEPS, Evaluation
from canter.train.league import Matchmaker
from canter.train.loop import Loop
from canter.train.progress import Progress, Summary
from canter.train.run import Run
from canter.train.settings import Settings
from canter.workers.pool import Workers

Callback: TypeAlias = Callable[["Trainer", Progress], object]


class Trainer:
    """Trains policies on an env. Keywords that are not described here are described in `Settings`.

    Args:
        env: A name, a callable that makes a Gymnasium or PettingZoo env, or a list of callables, one per env.
        algorithm: `PPO()`, which is the default, `DQN()` or `SAC()`.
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
        if not isinstance(algorithm, tuple(ALGORITHMS.values())):
            raise UsageError(f"algorithm must be canter.PPO(), canter.DQN() or canter.SAC(), not {algorithm!r}.")
        if not isinstance(network, Network | None):
            raise UsageError(f"network must be a canter.Network(), not {network!r}.")
        if total_steps is not None:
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
        run = Run(
            env,
            algorithm,
            network or algorithm.default_network,
            settings,
            env_kwargs=env_kwargs,
            eval_env=eval_env,
            workers=workers,
            device=device,
            out=out,
            policy_for=policy_for,
            matchmaker=matchmaker,
        )
        run.counters.total_steps = total_steps
        self._run, self._loop = run, Loop(run)

    @classmethod
    def _of(cls, run: Run) -> Self:
        trainer = cls.__new__(cls)
        trainer._run, trainer._loop = run, Loop(run)
        return trainer

    def train(self, steps: int, callback: Callback | Sequence[Callback] | None = None) -> Summary:
        """Takes that many more env steps, over all envs, rounded up to whole rounds.

        `callback(trainer, progress)` is called after every round, and stops the run by returning
        False. Ctrl-C saves to `out`, then raises `KeyboardInterrupt`.
        """
        run, counters = self._run, self._run.counters
        callbacks = [callback] if callable(callback) else list(callback or ())
        rounds = self._plan(whole(steps))
        start, before, timings = perf_counter(), (counters.steps, counters.agent_steps), run.all_timings()
        findings: list[Finding] = []
        with run.logbook.writing(run.describe(), counters.steps) if run.logbook else contextlib.nullcontext():
            try:
                for progress in self._loop.rounds(rounds):
                    findings += progress.findings
                    with run.timings.measure("callbacks"):
                        answers = [one(self, progress) for one in callbacks]
                    if any(answer is False or answer is np.False_ for answer in answers):
                        break
            except KeyboardInterrupt:
                self._loop.finish()
                raise
            self._loop.finish()
        return Summary(
            steps=counters.steps - before[0],
            agent_steps=counters.agent_steps - before[1],
            seconds=perf_counter() - start,
            mean_return=counters.mean_return,
            time_shares=run.all_timings().since(timings).shares,
            findings=findings,
        )

    def _plan(self, steps: int) -> int:
        """The number of rounds."""
        run, counters = self._run, self._run.counters
        require_count("steps", steps)
        if run.pool.closed:
            raise UsageError("This trainer has been closed.")
        rounds, total = -(-steps // run.round_steps), counters.total_steps or counters.steps + steps
        if getattr(run.algorithm, "anneal", False) and counters.steps + (rounds - 1) * run.round_steps >= total:
            raise UsageError(
                f"The learning rate anneals to zero at total_steps={total:,}, and this run is at {counters.steps:,}, "
                f"so it cannot take {steps:,} more. Set a higher total_steps, in Trainer or in load."
            )
        counters.total_steps = total
        return rounds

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
            max_steps: An episode that lasts this long is stopped, and counted in `unfinished`.
            lineup: Policies for some agents, in place of their own. None plays at random.
        """
        with self._run.timings.measure("evaluating"):
            return self._run.evaluate(episodes, env, deterministic, max_steps, lineup)

    def save(self, path: PathLike) -> Path:
        """Writes all that `load` needs to carry on, to a `.safetensors` file or into a folder. Returns the file."""
        return self._run.save(path)

    @property
    def steps(self) -> int:
        """Env steps of the whole run."""
        return self._run.counters.steps

    @property
    def settings(self) -> Settings:
        return self._run.settings

    @property
    def act_in(self) -> Literal["workers", "caller"]:
        return self._run.gatherer.place

    @property
    def policy(self) -> Policy:
        """A copy of the one policy that learns, as it now is."""
        return self._run.league[self._run.league.known(None)]

    @property
    def policies(self) -> Mapping[str, Policy]:
        """By name. Each look-up gives a copy of that policy as it now is."""
        return self._run.league

    def add_policy(
        self, name: str, *, copy_of: str | None = None, frozen: bool = False, agent: Agent | None = None
    ) -> None:
        """Adds a policy for a matchmaker or a lineup to seat: a new one, or a copy of another.

        Args:
            frozen: Whether it only plays, and never learns.
            agent: For a new policy in an env whose agents differ in their spaces, one whose spaces it is for.
        """
        league = self._run.league
        league.add(name, copy_of, frozen, agent)
        try:
            league.require_memory()
        except UsageError:
            league.remove(name)
            raise

    def remove_policy(self, name: str) -> None:
        """It finishes the episodes that it has open, and learns no more."""
        self._run.league.remove(name)

    def freeze_policy(self, name: str, frozen: bool = True) -> None:
        """A frozen policy plays, and does not learn."""
        self._run.league.freeze(name, frozen)

    def close(self) -> None:
        """Ends the workers. Policies can still be read and saved."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
