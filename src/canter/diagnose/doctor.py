"""Drives an env with random actions for a few seconds, and says how fast it is and what is wrong with it."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from canter.collect.rollout import ActorSpec, RolloutLoop
from canter.collect.sampler import RolloutSampler, open_pool
from canter.data.group import REWARD, STATUS, TERMINATED, TRUNCATED
from canter.data.ragged import arrays_of
from canter.data.trajectory import Trajectory
from canter.diagnose.env_checks import workers_to_fill_cores
from canter.diagnose.findings import Finding, duration
from canter.diagnose.monitor import Monitor
from canter.diagnose.worker_stats import WorkerStats
from canter.envs.buffers import READY
from canter.envs.lookup import EnvLike, factories
from canter.errors import ContractError, require_positive
from canter.machine import usable_cores
from canter.workers.worker import Worker

_LOOKS = 20
_ROLLOUT_BYTES = 4e6
_BLOCK_SECONDS = 300e-6  # An env batch whose step takes this long spends about a twentieth of its time on acting.


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Figures are NaN if the env broke its contract before they could be measured."""

    step_seconds: float = math.nan
    reset_seconds: float = math.nan
    limit: float = math.nan
    """Steps per second on this machine, with the `workers` below, if nothing but the env took any time."""
    workers: int = 1
    num_envs: int = 1
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        figures = [
            f"step    {duration(self.step_seconds)}",
            f"reset   {duration(self.reset_seconds)}",
            f"limit   {self.limit:,.0f} steps/s on this machine",
            f"best    workers={self.workers}, num_envs={self.num_envs}",
            "",
        ]
        found = [f"{one.heading}\n  {one.message}\n  {one.advice}" for one in self.findings]
        lines = figures * (not math.isnan(self.limit)) + [f"Note: {note}" for note in self.notes]
        return "\n".join(lines + (found or ["No findings."]))


def doctor(
    env: EnvLike,
    *,
    seconds: float = 10.0,
    env_kwargs: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    workers: int | None = None,
    atari: bool = False,
) -> Diagnosis:
    """Runs as training does, in workers, for about `seconds`. By default there is an env per core, and at least 4."""
    require_positive("seconds", seconds)
    made = factories(env, num_envs, env_kwargs, atari=atari, default=max(4, workers or usable_cores()))
    timeout = None if workers == 0 else max(60.0, seconds)  # So that an env that hangs shows where.
    try:
        pool = open_pool(made, range(len(made)), workers=workers, masks=True, timeout=timeout)
    except ContractError as error:
        return Diagnosis(findings=[_broken(error)])
    monitor = Monitor()
    monitor.attach(pool)
    findings: list[Finding] = []
    try:
        sampler = RolloutSampler(pool, seed=0)
        sampler.set_actors([None] * len(sampler.groups), "workers")
        _drive(sampler, monitor, seconds, findings)
        reset_seconds, difference = pool.ask({0: (_replay_a_seed, seconds / 20)})[0]
    except ContractError as error:
        return Diagnosis(findings=[*findings, _broken(error)])
    finally:
        pool.close()
    if difference:
        advice = "Call super().reset(seed=seed), draw only from self.np_random, and set all state in reset."
        findings.append(Finding("contract", f"The same seed and actions gave a different {difference}.", advice))
    return _diagnosis([own[-1] for own in monitor.history], reset_seconds, findings)


def _drive(sampler: RolloutSampler, monitor: Monitor, seconds: float, findings: list[Finding]) -> None:
    start = looked = perf_counter()
    steps, looks = 1, 0
    # A suspicion needs one more look to be confirmed, which may take a little past the time.
    while (now := perf_counter()) - start < seconds * (1.2 if monitor.has_suspicions else 1) or looks < 2:
        batches = sampler.sample(steps)
        spent, size = perf_counter() - now, sum(batch.nbytes for batch in batches)
        steps = max(1, int(steps * min(4, seconds / _LOOKS / 2 / spent, _ROLLOUT_BYTES / size)))
        if perf_counter() - looked > seconds / _LOOKS:
            findings += monitor.look(batches)
            looked, looks = perf_counter(), looks + 1
        else:
            findings += monitor.look_at_data(batches)
    findings += monitor.awaiting_line


def _diagnosis(latest: list[WorkerStats], reset_seconds: float, findings: list[Finding]) -> Diagnosis:
    steps, resets = sum(now.steps * len(now.envs) for now in latest), sum(now.resets for now in latest)
    stepping, resetting = sum(now.step_seconds for now in latest), sum(now.reset_seconds for now in latest)
    asleep = statistics.median_low(now.asleep for now in latest)
    workers = workers_to_fill_cores(asleep) if asleep > 0.3 else usable_cores()
    per_step = (stepping + resetting) / steps
    longest = max(now.longest_episode for now in latest)
    return Diagnosis(
        step_seconds=stepping / steps,
        reset_seconds=resetting / resets if resets else reset_seconds,
        limit=workers / per_step,
        workers=workers,
        num_envs=workers * min(2 ** max(math.ceil(math.log2(_BLOCK_SECONDS / per_step)), 0), 16),
        findings=findings,
        notes=[] if resets else [f"No episode ended within {longest:,} steps. Returns are logged only when one does."],
    )


def _broken(error: ContractError) -> Finding:
    return Finding("contract", f"{str(error).rstrip('.')}.", "canter cannot run this env until that is mended.")


def _replay_a_seed(worker: Worker, seconds: float) -> tuple[float, str | None]:
    """Runs in a worker. Gives the time of a reset, and what differed between two runs from one seed."""
    env_batch, runs, reset_seconds = worker.env_batch, [], 0.0
    steps = max(1, min(200, int(seconds * env_batch.timer.steps / env_batch.seconds)))
    for _ in range(2):
        start = perf_counter()
        env_batch.reset({at: (at, None) for at in range(len(env_batch.envs))}, seed_globals=False)
        reset_seconds = (perf_counter() - start) / len(env_batch.envs)
        runs.append(RolloutLoop(env_batch, ActorSpec([None] * len(env_batch.group_buffers), (0,))).run(steps))
    for buffers, first, second in zip(env_batch.group_buffers, *runs, strict=True):
        # Before its first turn, an agent's column still holds what came before the reset.
        shown = (
            first.inputs[STATUS] & READY > 0
            if buffers.group.multi_agent
            else np.ones((steps + 1, len(buffers.reward)), bool)
        )
        if name := _difference(first, second, [leaf.name for leaf in buffers.group.obs.leaves], shown):
            return reset_seconds, name
    return reset_seconds, None


def _difference(first: Trajectory, second: Trajectory, observed: list[str], shown: Any) -> str | None:
    pairs = {name: (first.inputs[name][shown], second.inputs[name][shown]) for name in observed}
    pairs |= {name: (first.outputs[name], second.outputs[name]) for name in (REWARD, TERMINATED, TRUNCATED)}
    for name, pair in pairs.items():
        one, other = map(arrays_of, pair)
        if any(a.dtype != object and a.tobytes() != b.tobytes() for a, b in zip(one, other, strict=True)):
            return name
    return None
