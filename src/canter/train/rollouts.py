"""Where a round's experience comes from: the envs, stepped before or during the update, or nowhere."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from canter.collect.pairing import pair_episodes
from canter.collect.sampler import Place, RolloutSampler
from canter.data.batch import Batch
from canter.data.timings import Timings
from canter.envs.pairing import Pairing
from canter.errors import ContractError
from canter.learn.backend.device import device_binder, find_devices
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.store.run import Purpose, Run
from canter.train.clock import Clock
from canter.train.envs import TrainingEnvs
from canter.train.interrupts import uninterrupted
from canter.train.policies import PolicyMap

T = TypeVar("T")
Learn = Callable[[list[Batch], Sequence[Mapping[str, int]]], T]
"""Takes a round's batch for each group of agents, and the id under which those record each policy."""


class Rollouts:
    """Gives rounds with no new experience, in which the policies learn from what their sources hold.

    Attributes:
        place: Where the policies act.
        overlaps: Whether the envs step on while the learner updates.
    """

    place: Place = "workers"
    overlaps = False

    def take(self, learn: Learn[T], is_last: bool) -> tuple[list[Batch], T]:
        """The round's batches, and what `learn` has made of them."""
        return [], learn([], [])

    def set_matchmaker(self, matchmaker: Callable[..., Any] | None) -> None:
        """Decides who plays in each env from the next round on."""

    def timings(self) -> Timings:
        """The time that sampling has taken."""
        return Timings()


class EnvRollouts(Rollouts):
    """Samples the training envs."""

    def __init__(self, envs: TrainingEnvs, run: Run, policies: PolicyMap, clock: Clock) -> None:
        self._envs, self._run, self._policies, self._clock = envs, run, policies, clock
        self._matchmaker, self._earlier = run.matchmaker, Timings()
        self._matchmaking = np.random.default_rng(run.seeds(Purpose.MATCHMAKING, 1, clock.steps))
        self._attach()

    def _attach(self) -> None:
        """Starts the actors. The next round sends them all the weights."""
        run, self._generation = self._run, self._envs.generation
        self.sampler = sampler = RolloutSampler(self._envs.pool, run.seeds(Purpose.ACTING, 1, self._clock.steps)[0])
        sampler.require_room(run.algorithm.rollout_steps, "rollout_steps")
        binder = device_binder(find_devices(run.device)[0])
        sampler.set_actors(
            self._policies.models, "workers" if run.overlap else run.act_in, binder, run.noise_beta or 0.0
        )
        self.place = sampler.place
        # Replay is stale anyway. A policy gradient would learn less from each step, and its workers fill the cores.
        gains = isinstance(run.algorithm, OffPolicyAlgorithm) and self.place == "workers" and self._envs.workers > 0
        self.overlaps = gains if run.overlap is None else run.overlap
        if run.pair_episodes:
            pairing = Pairing(run.seeds(Purpose.PAIRING, 1, self._clock.steps)[0], run.algorithm.rollout_steps)
            sampler.pool.ask(dict.fromkeys(range(len(sampler.pool.spans)), (pair_episodes, pairing)))
        self._lacks_weights = self._lacks_lineups = True
        self._sampled_ahead: list[Batch] | None = None
        self._policies.note_gap()

    def set_matchmaker(self, matchmaker: Callable[..., Any] | None) -> None:
        self._matchmaker, self._lacks_lineups = matchmaker, True

    def take(self, learn: Learn[T], is_last: bool) -> tuple[list[Batch], T]:
        self._envs.require_open(self._clock.steps)
        if self._generation != self._envs.generation:
            self._earlier = self.timings()
            self._attach()
        sampler, length = self.sampler, self._run.algorithm.rollout_steps
        batches, self._sampled_ahead = self._sampled_ahead, None
        # With overlap the learner takes another thread, so that this one can supervise the workers and hear Ctrl-C.
        thread = ThreadPoolExecutor(1)
        try:
            if batches is None:
                self.send_weights()
                batches = sampler.sample(length)
            self._require_finite(batches)
            if not self.overlaps or is_last:
                return batches, learn(batches, sampler.policy_ids)
            self.send_weights()
            with uninterrupted():  # An executor that is interrupted while it starts its thread never waits for that.
                learning = thread.submit(learn, batches, sampler.policy_ids)
            self._sampled_ahead = sampler.sample(length)
            learnt = learning.result()
            thread.shutdown()
            return batches, learnt
        except BaseException:
            with uninterrupted():  # Whoever hears of Ctrl-C saves the run, which must have stopped changing.
                thread.shutdown()
            self._policies.note_gap()
            raise

    def send_weights(self) -> None:
        policies, envs = self._policies, range(self._envs.pool.num_envs)
        with self._earlier.measure("acting"):
            self.sampler.set_weights(*policies.take_changes(everything=self._lacks_weights))
            if self._matchmaker:
                chosen = [self._matchmaker(list(policies.default_lineup), self._matchmaking) for _ in envs]
                self.sampler.set_lineups(list(map(policies.lineup, chosen)))
            elif self._lacks_lineups:
                self.sampler.set_lineups([policies.lineup({})] * len(envs))
            self._lacks_weights = self._lacks_lineups = False

    def _require_finite(self, batches: Sequence[Batch]) -> None:
        for batch, population in zip(batches, self._policies.populations, strict=True):
            if bad := batch.trajectory.first_not_finite(population.fields):
                step, column, name = bad
                who = f"env {batch.env[column]}"
                when = f"its step {self._clock.steps // self._envs.pool.num_envs + step:,}"
                if batch.group.multi_agent:
                    who, when = f"{who}, agent {batch.agent[column]!r}", f"about {when}"
                self.sampler.discard_episodes()
                raise ContractError(
                    f"{who} gave a NaN or infinite {name} at {when}. Training has stopped, "
                    "and nothing was learnt from that round. Look for a division by zero in the env."
                )

    def timings(self) -> Timings:
        timings = self.sampler.timings
        timings.add(self._earlier.seconds)
        return timings
