"""Has a teacher play, and keeps what it does."""

import contextlib
import math
from collections.abc import Sequence
from time import perf_counter

from canter.collect.fixed_players import FixedPlayer, as_weights
from canter.collect.sampler import RolloutSampler, open_pool
from canter.data.batch import Batch
from canter.nets.model import Model
from canter.policy import Policy
from canter.store.run import Purpose, Run

_STEPS_AT_ONCE, _TEACHER = 64, "teacher"


def record(
    teacher: FixedPlayer, run: Run, model: Model, workers: int, steps: int, seconds: float | None
) -> Sequence[Batch]:
    """In every seat of copies of the run's training env, until either the steps or the seconds are spent."""
    deadline, factories = perf_counter() + (seconds or math.inf), run.factories()
    if not isinstance(run.env, list | tuple):  # With few envs, most of the steps are in whole episodes.
        factories = factories[:1] * max(workers, 1)
    options = (
        {"masks": run.masks, "timeout": run.timeout, "restarts": run.restarts} if workers else {"masks": run.masks}
    )
    with contextlib.closing(
        open_pool(factories, lambda count: run.seeds(Purpose.TEACHING, count), workers=workers, **options)
    ) as pool:
        [group], sampler = pool.layout.groups, RolloutSampler(pool, run.seeds(Purpose.TEACHING, 1, 1)[0])
        if isinstance(teacher, Policy):
            teacher.require_fit(group, "The teacher", "this env")
        sampler.set_actors([model], "workers")
        sampler.set_weights([{_TEACHER: as_weights(_TEACHER, teacher)}])
        sampler.set_lineups([dict.fromkeys(group.agents, _TEACHER)] * pool.num_envs)
        batches = sampler.sample(_STEPS_AT_ONCE // 8)
        while len(batches) * _STEPS_AT_ONCE * pool.num_envs < steps and perf_counter() < deadline:
            batches += sampler.sample(_STEPS_AT_ONCE)
    return batches
