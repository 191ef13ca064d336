"""Has a teacher play, and keeps what it does."""

import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from canter.collect.fixed_players import FixedPlayer, as_weights
from canter.collect.sampler import RolloutSampler, open_pool
from canter.data.batch import Batch
from canter.nets.model import Model
from canter.policy import Policy
from canter.store.run import Purpose, Run
from canter.workers.pool import WorkerPool

_STEPS_AT_ONCE, _MOST_TO_SEE_AN_END, _TEACHER = 64, 8, "teacher"


def record(
    teacher: FixedPlayer,
    run: Run,
    model: Model,
    workers: int,
    steps: int,
    seconds: float,
    configure: Callable[[WorkerPool], None],
) -> Sequence[Batch]:
    """In every seat of copies of the run's training env, until either the steps or the seconds are spent."""
    deadline, factories = perf_counter() + seconds, run.factories()
    if not isinstance(run.env, list | tuple):  # With few envs, most of the steps are in whole episodes.
        factories = factories[:1] * max(workers, 1)
    options: dict[str, Any] = {"masks": run.masks, "bypass_checks": run.bypass_checks}
    options |= {"timeout": run.timeout, "restarts": run.restarts} if workers else {}
    with contextlib.closing(
        open_pool(factories, lambda count: run.seeds(Purpose.TEACHING, count), workers=workers, **options)
    ) as pool:
        [group], sampler = pool.layout.groups, RolloutSampler(pool, run.seeds(Purpose.TEACHING, 1, 1)[0])
        if isinstance(teacher, Policy):
            teacher.require_fit(group, "The teacher", "this env")
        sampler.set_actors([model], "workers")
        sampler.set_weights([{_TEACHER: as_weights(_TEACHER, teacher)}])
        sampler.set_lineups([dict.fromkeys(group.agents, _TEACHER)] * pool.num_envs)
        configure(pool)
        batches, length, taken, has_ended = list[Batch](), 2, 0, False
        while length:
            began = perf_counter()
            batches += sampler.sample(length)
            taken, has_ended = taken + length * pool.num_envs, has_ended or bool(batches[-1].episodes)
            # A wide batched env has taken the steps before its episodes have got anywhere.
            is_enough = taken >= steps and (has_ended or taken >= _MOST_TO_SEE_AN_END * steps)
            affordable = (deadline - perf_counter()) * length / (perf_counter() - began)
            length = 0 if is_enough else int(min(max(affordable, 0), _STEPS_AT_ONCE))
    return batches
