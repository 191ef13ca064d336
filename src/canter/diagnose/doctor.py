"""Drives an env with random actions for a few seconds, and says how fast it is and what is wrong with it."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from canter.collect.rollout_loop import ActorSpec, RolloutLoop
from canter.collect.sampler import RolloutSampler, open_pool
from canter.data.group import REWARD, STATUS, TERMINATED, TRUNCATED, Group
from canter.data.layout import Dense, Sets
from canter.data.ragged import arrays_of
from canter.data.trajectory import Trajectory
from canter.diagnose.env_checks import more_workers, workers_to_fill_cores
from canter.diagnose.findings import Finding, duration
from canter.diagnose.monitor import Monitor
from canter.diagnose.task_checks import Variety, indexes_a_set
from canter.diagnose.worker_stats import WorkerStats
from canter.envs.buffers import READY
from canter.envs.lookup import EnvLike, asked_for, factories
from canter.errors import ContractError, require_positive
from canter.machine import usable_cores
from canter.workers.worker import Worker

_LOOKS = 20
_MOST_STEPS_REPLAYED, _LEAST_STEPS_IDLE = 1000, 400
_ROLLOUT_BYTES = 4e6
_BATCH_SECONDS = 300e-6  # An env batch whose step takes this long spends about a twentieth of its time on acting.


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `doctor` found. Figures are NaN if the env broke its contract before they could be measured."""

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
    """Steps an env with random actions, and says how fast it is and what slows it or hinders learning.

    Args:
        env: As for `Trainer`.
        seconds: For about how long.
        env_kwargs: Keywords for the env.
        num_envs: By default one per core, and at least 4.
        workers: By default one per usable core.
        atari: Wrap the env as `Trainer` does.

    Returns:
        The figures and the findings. Print it to read them.
    """
    require_positive("seconds", seconds)
    made = factories(env, num_envs, env_kwargs, atari=atari, default=max(4, workers or usable_cores()))
    timeout = None if workers == 0 else max(60.0, seconds)  # So that an env that hangs shows where.
    try:
        pool = open_pool(made, range, num_envs=asked_for(env, num_envs), workers=workers, masks=True, timeout=timeout)
    except ContractError as error:
        return Diagnosis(findings=[_broken(error)])
    monitor = Monitor()
    monitor.attach(pool)
    findings: list[Finding] = []
    try:
        sampler = RolloutSampler(pool, seed=0)
        sampler.set_actors([None] * len(sampler.groups), "workers")
        about_learning = _drive(sampler, monitor, seconds, findings)
        reset_seconds, difference, idle_steps = pool.ask({0: (_replay_a_seed, seconds / 20)})[0]
    except ContractError as error:
        return Diagnosis(findings=[*findings, _broken(error)])
    finally:
        pool.close()
    batch_size, message = pool.layout.config.batch_size, f"The same seed and actions gave a different {difference}."
    notes = []
    if difference and batch_size:
        notes.append(f"{message} A batched env may take its seed only when it is made, as EnvPool does.")
    elif difference and not any(finding.kind == "stateful_wrapper" for finding in about_learning):
        advice = "Call super().reset(seed=seed), draw only from self.np_random, and set all state in reset."
        findings.append(Finding("contract", message, advice))
    if idle_steps:
        message = f"Two sets of random actions gave the same observations and rewards for {idle_steps:,} steps."
        about_learning.append(Finding("actions_ignored", message, "Have step use its action, and show its effect."))
    if not any(finding.kind == "contract" for finding in findings):  # What an env breaks, it may seem not to vary.
        findings += about_learning
    return _diagnosis([stats[-1] for stats in monitor.history], reset_seconds, findings, notes, batch_size)


def _drive(sampler: RolloutSampler, monitor: Monitor, seconds: float, findings: list[Finding]) -> list[Finding]:
    """Adds to `findings` as it goes, so that an error loses none. Returns those about learning."""
    leaves = [
        [leaf for leaf in group.obs.leaves if isinstance(leaf, Dense | Sets)] or group.obs.leaves
        for group in sampler.groups
    ]
    variety, about_learning = Variety(leaves), monitor.look_at_wrappers()
    start = looked = perf_counter()
    steps, looks = 1, 0
    # A suspicion needs one more look to be confirmed, which may take a little past the time.
    while (now := perf_counter()) - start < seconds * (1.2 if monitor.has_suspicions else 1) or looks < 2:
        variety.add(batches := sampler.sample(steps), steps * sampler.pool.num_envs)
        spent, size = perf_counter() - now, sum(batch.nbytes for batch in batches)
        steps = max(1, int(steps * min(4, seconds / _LOOKS / 2 / spent, _ROLLOUT_BYTES / size)))
        if perf_counter() - looked > seconds / _LOOKS:
            findings += monitor.look(batches)
            looked, looks = perf_counter(), looks + 1
        else:
            findings += monitor.look_at_data(batches)
    findings += monitor.awaiting_line
    sets = [finding for pair in zip(batches, leaves, strict=True) for finding in indexes_a_set(*pair)]
    return [*about_learning, *variety.findings(), *sets[:1]]


def _diagnosis(
    latest: list[WorkerStats], reset_seconds: float, findings: list[Finding], notes: list[str], batch_size: int | None
) -> Diagnosis:
    steps, resets = sum(now.steps * len(now.envs) for now in latest), sum(now.resets for now in latest)
    stepping, resetting = sum(now.step_seconds for now in latest), sum(now.reset_seconds for now in latest)
    asleep = statistics.median_low(now.asleep for now in latest)
    workers = workers_to_fill_cores(asleep) if asleep > 0.3 else usable_cores()
    per_step = (stepping + resetting) / steps
    if not resets:
        longest = max(now.longest_episode for now in latest)
        notes = [*notes, f"No episode ended within {longest:,} steps. Returns are logged only when one does."]
    num_envs = workers * (batch_size or min(2 ** max(math.ceil(math.log2(_BATCH_SECONDS / per_step)), 0), 16))
    # That finding was made early on, from fewer samples.
    advice = more_workers(workers, num_envs)
    findings = [dataclasses.replace(one, advice=advice) if one.kind == "waits_on_io" else one for one in findings]
    return Diagnosis(
        step_seconds=stepping / steps,
        reset_seconds=resetting / resets if resets else reset_seconds,
        limit=workers / per_step,
        workers=workers,
        num_envs=num_envs,
        findings=findings,
        notes=notes,
    )


def _broken(error: ContractError) -> Finding:
    return Finding("contract", f"{str(error).rstrip('.')}.", "canter cannot run this env until that is mended.")


def _replay_a_seed(worker: Worker, seconds: float) -> tuple[float, str | None, int]:
    """Runs in a worker: twice from one seed with the same actions, and then with others.

    Returns the time of a reset, what differed though the actions were the same, and the steps in which other actions
    changed nothing, or 0 if they did.
    """
    envs = worker.env_batch
    steps = max(1, min(_MOST_STEPS_REPLAYED, int(seconds * envs.timer.steps / envs.seconds)))
    if 5 * steps >= _LEAST_STEPS_IDLE:  # A little longer is worth it, since fewer steps cannot show ignored actions.
        steps = max(steps, _LEAST_STEPS_IDLE)
    runs = []
    for action_seed in (0, 0, 1):
        start = perf_counter()
        envs.reset({at: (at, None) for at in range(len(envs.envs))}, seed_globals=False)
        reset_seconds = (perf_counter() - start) / len(envs.envs)
        runs.append(RolloutLoop(envs, ActorSpec([None] * len(envs.group_buffers), (action_seed,))).run(steps))
    groups = list(zip((buffers.group for buffers in envs.group_buffers), *runs, strict=True))
    unrepeated = next(filter(None, (_difference(group, first, again) for group, first, again, _ in groups)), None)
    has_effect = any(_difference(group, first, other) for group, first, _, other in groups)
    had_choice = any(
        not np.array_equal(first.outputs[leaf.name], other.outputs[leaf.name])
        for group, first, _, other in groups
        for leaf in group.action.leaves
    )
    # Some envs ignore their first actions, as Atari games do while they start.
    is_idle = had_choice and not has_effect and not unrepeated and steps >= _LEAST_STEPS_IDLE
    return reset_seconds, unrepeated, steps * is_idle


def _difference(group: Group, first: Trajectory, second: Trajectory) -> str | None:
    # Before its first turn, an agent's column still holds what came before the reset.
    shown = (
        first.inputs[STATUS] & READY > 0 if group.multi_agent else np.ones((first.steps + 1, first.done.shape[1]), bool)
    )
    observed = [leaf.name for leaf in group.obs.leaves]
    pairs = {name: (first.inputs[name][shown], second.inputs[name][shown]) for name in observed}
    pairs |= {name: (first.outputs[name], second.outputs[name]) for name in (REWARD, TERMINATED, TRUNCATED)}
    for name, pair in pairs.items():
        one, other = map(arrays_of, pair)
        if any(a.dtype != object and a.tobytes() != b.tobytes() for a, b in zip(one, other, strict=True)):
            return name
    return None
