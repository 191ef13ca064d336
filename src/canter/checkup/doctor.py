"""Drives an env with random actions for a few seconds, and says how fast it is and what is wrong with it."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from canter.checkup.diagnosis import Diagnosis
from canter.checkup.flamegraph import require_flamegraph_file, write_flamegraph
from canter.collect.rollout_loop import ActorSpec, RolloutLoop
from canter.collect.sampler import RolloutSampler, open_pool
from canter.data.batch import Batch
from canter.data.group import REWARD, STATUS, TERMINATED, TRUNCATED, Group
from canter.data.layout import Dense, Sets
from canter.data.ragged import arrays_of
from canter.data.trajectory import Trajectory
from canter.diagnose.env_checks import MOST_WORKERS_ADVISED, more_workers, workers_to_fill_cores
from canter.diagnose.findings import Finding
from canter.diagnose.forecast import core_wait_note
from canter.diagnose.monitor import Monitor
from canter.diagnose.patterns import most_gain, pattern_findings
from canter.diagnose.task_checks import Variety, indexes_a_set
from canter.diagnose.worker_stats import WorkerStats, trace_all
from canter.envs.buffers import READY
from canter.envs.lookup import EnvLike, asked_for, factories
from canter.errors import ContractError, require_positive
from canter.machine import usable_cores
from canter.profiling.profile import Profile
from canter.workers.worker import Worker

_LOOKS = 20
_SHARE_TO_PROFILE, _LEAST_STEPS_TRACED = 0.25, 3
_MOST_STEPS_REPLAYED, _LEAST_STEPS_IDLE = 1000, 400
_ROLLOUT_BYTES = 4e6
_BATCH_SECONDS = 300e-6  # An env batch whose step takes this long spends about a twentieth of its time on acting.


def doctor(
    env: EnvLike,
    *,
    seconds: float = 10.0,
    env_kwargs: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    workers: int | None = None,
    atari: bool = False,
    bypass_checks: bool = True,
    flamegraph: str | Path | None = None,
) -> Diagnosis:
    """Steps an env with random actions, and says how fast it is and what slows it or hinders learning.

    Args:
        env: As for `Trainer`.
        seconds: For about how long. Profiling then takes a quarter as long again.
        env_kwargs: Keywords for the env.
        num_envs: By default one per core, and at least 4.
        workers: By default one per usable core.
        atari: Wrap the env as `Trainer` does.
        bypass_checks: Step past the wrappers of Gymnasium and PettingZoo that only check, after the first episode.
        flamegraph: A file to write the whole profile to: `.svg` or `.html` for a browser, or `.json` for speedscope.

    Returns:
        The figures and the findings. Print it to read them.
    """
    require_positive("seconds", seconds)
    if flamegraph is not None:
        require_flamegraph_file(flamegraph := Path(flamegraph).expanduser())
    made = factories(env, num_envs, env_kwargs, atari=atari, default=max(4, workers or usable_cores()))
    timeout = None if workers == 0 else max(60.0, seconds)  # So that an env that hangs shows where.
    options: dict[str, Any] = {"workers": workers, "timeout": timeout, "bypass_checks": bypass_checks}
    try:
        pool = open_pool(made, range, num_envs=asked_for(env, num_envs), masks=True, **options)
    except ContractError as error:
        return Diagnosis(findings=[_broken(error)])
    monitor = Monitor()
    monitor.attach(pool)
    findings: list[Finding] = []
    try:
        sampler = RolloutSampler(pool, seed=0)
        sampler.set_actors([None] * len(sampler.groups), "workers")
        about_learning = _drive(sampler, monitor, seconds, findings)
        findings = _with_patterns(findings, _profile(sampler, monitor, _SHARE_TO_PROFILE * seconds))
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
    if flamegraph is not None:
        write_flamegraph(monitor.profile, flamegraph)
    latest = [stats[-1] for stats in monitor.history]
    return _diagnosis(latest, monitor.profile, reset_seconds, findings, notes, batch_size)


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
        steps = _next_length(steps, batches, perf_counter() - now, seconds / _LOOKS / 2)
        if perf_counter() - looked > seconds / _LOOKS:
            findings += monitor.look(batches)
            looked, looks = perf_counter(), looks + 1
        else:
            findings += monitor.look_at_data(batches)
    findings += monitor.awaiting_line
    sets = [finding for pair in zip(batches, leaves, strict=True) for finding in indexes_a_set(*pair)]
    return [*about_learning, *variety.findings(), *sets[:1]]


def _next_length(steps: int, batches: Sequence[Batch], spent: float, wanted: float) -> int:
    """The steps of a rollout that takes the `wanted` seconds, given what the last one took."""
    return max(1, int(steps * min(4, wanted / spent, _ROLLOUT_BYTES / sum(batch.nbytes for batch in batches))))


def _profile(sampler: RolloutSampler, monitor: Monitor, seconds: float) -> list[Finding]:
    """Steps on with every step traced. That is slow, so it comes after the figures have been taken."""
    sampler.pool.ask(dict.fromkeys(range(len(sampler.pool.spans)), (trace_all,)))
    start, steps, taken = perf_counter(), 1, 0
    while (now := perf_counter()) - start < seconds or taken < _LEAST_STEPS_TRACED:
        batches, taken = sampler.sample(steps), taken + steps
        steps = _next_length(steps, batches, perf_counter() - now, seconds / _LOOKS)
    monitor.look_at_profile()
    return list(pattern_findings(monitor.profile))


def _with_patterns(findings: list[Finding], patterns: list[Finding]) -> list[Finding]:
    """Where a check has found the same as the profile, its finding stands, since it has more to say."""
    kinds, stalls = {one.kind for one in findings}, {one.where for one in findings if one.kind == "straggler"}
    is_said = [one.kind in kinds or (one.kind == "waits_on_io" and one.where in stalls) for one in patterns]
    return findings + [pattern for pattern, said in zip(patterns, is_said, strict=True) if not said]


def _diagnosis(
    latest: list[WorkerStats],
    profile: Profile,
    reset_seconds: float,
    findings: list[Finding],
    notes: list[str],
    batch_size: int | None,
) -> Diagnosis:
    steps, resets = sum(now.steps * len(now.envs) for now in latest), sum(now.resets for now in latest)
    stepping, resetting = sum(now.step_seconds for now in latest), sum(now.reset_seconds for now in latest)
    asleep = statistics.median_low(now.asleep for now in latest)
    core_wait = statistics.fmean(now.core_wait for now in latest) * (1 - asleep)
    stepping, resetting, reset_seconds = (spent * (1 - core_wait) for spent in (stepping, resetting, reset_seconds))
    workers = workers_to_fill_cores(asleep) if asleep > 0.3 else usable_cores()
    per_step = (stepping + resetting) / steps
    if not resets:
        longest = max(now.longest_episode for now in latest)
        notes = [*notes, f"No episode ended within {longest:,} steps. Returns are logged only when one does."]
    num_envs = workers * (batch_size or min(2 ** max(math.ceil(math.log2(_BATCH_SECONDS / per_step)), 0), 16))
    # That finding was made early on, from fewer samples.
    advice = f"{more_workers(workers, num_envs)} Or remove the wait. {most_gain(asleep, 'the env')}"
    is_asleep = [one.kind == "waits_on_io" and workers >= 2 * usable_cores() for one in findings]
    findings = [
        dataclasses.replace(one, advice=advice) if new else one for one, new in zip(findings, is_asleep, strict=True)
    ]
    return Diagnosis(
        step_seconds=stepping / steps,
        reset_seconds=resetting / resets if resets else reset_seconds,
        reset_share=resetting / (stepping + resetting),
        limit=workers / per_step,
        limit_per_core=0.0 if usable_cores() < workers == MOST_WORKERS_ADVISED else workers / per_step / usable_cores(),
        profile=profile.lines,
        functions=profile.functions,
        wrappers=profile.wrappers,
        workers=workers,
        num_envs=num_envs,
        findings=findings,
        notes=[*notes, *filter(None, [core_wait_note(core_wait)])],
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
