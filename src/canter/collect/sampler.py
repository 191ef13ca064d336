"""`RolloutSampler`: what `Collector`, `Trainer` and the doctor get their batches from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Literal, TypeAlias

from canter.collect.batch_builder import BatchBuilder
from canter.collect.episodes import episode_ends
from canter.collect.policy_actor import Binder, bind_numpy
from canter.collect.rollout_loop import Acting, ActorSpec
from canter.collect.runners import InProcessRunner, LockstepRunner, Runner, WorkerRunner
from canter.collect.single_steps import SingleSteps, steps_per_slab
from canter.collect.weights import Lineup, PolicySet
from canter.data.batch import Batch
from canter.data.group import DEFAULT_POLICY, RANDOM_POLICY
from canter.data.ragged import Array
from canter.data.spaces import same_form
from canter.data.timings import Timings
from canter.diagnose.watch import Watch
from canter.envs import attributes
from canter.envs.buffers import BatchConfig
from canter.envs.build import Factory
from canter.envs.env_batch import EnvDescription
from canter.errors import UsageError, require_choice
from canter.machine import require_memory
from canter.nets.actions.head import require_dense_actions
from canter.nets.model import Model
from canter.workers.backend import InProcessBackend
from canter.workers.placement import Workers
from canter.workers.pool import Seeds, WorkerPool
from canter.workers.worker import Worker

Place: TypeAlias = Literal["workers", "caller"]

_HEAVY_MULTIPLICATIONS = 2_000_000
_FIRST_PIECE_STEPS, _LONGEST_PIECE_STEPS = 64, 1024


class RolloutSampler:
    """Runs rollouts on a pool, and gives a batch for every group of agents. Call `set_actors` first.

    Attributes:
        place: Where the actors act.
    """

    def __init__(self, pool: WorkerPool, seed: int, copy: bool = True) -> None:
        self.pool, self.groups, self._seed, self._copy = pool, pool.layout.groups, seed, copy
        self._copy |= self.groups[0].multi_agent  # Their trajectories may be kept while more steps are taken.
        self._policies = PolicySet(self.groups)
        self._builder = BatchBuilder(self.groups, pool.spans, self._policies.names)
        self._timings, self._seconds, self._runners = Timings(), 0.0, 0
        self._single_steps: SingleSteps | None = None
        self._first_length, self._has_streamed = 1, False
        self._watch: Watch | None = None
        # True during a call, and so also after one that raised: then nobody knows how far each env has got.
        self._unfinished, self._report_open_episodes = False, True

    def set_watch(self, watch: Watch) -> None:
        """Has it look at the envs between calls."""
        self._watch = watch

    @property
    def is_in_process(self) -> bool:
        return isinstance(self.pool.backend, InProcessBackend)

    @property
    def is_idle(self) -> bool:
        """Whether it is certain that no worker is stepping."""
        return not (self._unfinished or self._has_streamed)

    def free_workers(self) -> bool:
        """Returns whether the workers can now serve another request."""
        self.wait_until_idle()
        return not self._unfinished

    def set_actors(
        self,
        acting: Sequence[Acting],
        act_in: Place | None,
        caller_binder: Binder = bind_numpy,
        noise_beta: float = 0.0,
    ) -> None:
        """Sets what acts for each group. A model then needs `set_weights` and `set_lineups`."""
        self.place = _choose_place(acting, act_in, self.pool)
        self._end_single_steps()
        if self._runners:
            self.wait_until_idle()
            if not self._unfinished:
                self._runner.drop_unread()
        if self.place == "workers":
            prepare_for(self.pool, acting)
        self._policies.clear()
        for group, actor in enumerate(acting):  # New lists, since earlier batches hold the old.
            self._policies.names[group] = [
                DEFAULT_POLICY if callable(actor) else RANDOM_POLICY,
                *self._policies.names[group][1:],
            ]
        self._spec = ActorSpec(
            acting, (), binder=caller_binder if self.place == "caller" else bind_numpy, noise_beta=noise_beta
        )
        self._start_runner()

    def set_weights(self, weights: Sequence[Mapping[str, Array]], removed: Iterable[tuple[int, str]] = ()) -> None:
        """Sends each group's flat weights, by policy name, to act from the next rollout on."""
        self._end_single_steps()
        self._policies.set_weights(weights, removed)

    def set_lineups(self, lineups: Sequence[Lineup]) -> None:
        """Sets who plays in each env, from its next reset."""
        self._end_single_steps()
        self._policies.set_lineups(lineups)

    @property
    def policy_ids(self) -> list[dict[str, int]]:
        """For each group, the id under which batches record each policy."""
        return self._policies.ids

    def sample(self, steps: int) -> list[Batch]:
        start, builder = self._begin(), self._builder
        while steps > builder.most_steps:
            builder.add(self._runner.run(builder.most_steps))
            steps -= builder.most_steps
        return self._end(start, builder.build(self._runner.run(steps)))

    def sample_step(self) -> Batch | tuple[Batch, ...]:
        """`sample(1)`, in a few microseconds if the call before was the same and the envs are in this process."""
        steps = self._single_steps
        if not steps or steps.taken == steps.steps or self._unfinished or self.pool.closed:
            # Rollouts grow while nothing interrupts them, so a caller who changes the policy often wastes little.
            runner, length = self._runner, 4 * steps.steps if steps else self._first_length
            if isinstance(runner, InProcessRunner):
                length = min(length, steps_per_slab(self.pool.layout, self._spec.acting[0], runner.loop.actors[0]))
            if length < 2 or self._unfinished or not isinstance(runner, InProcessRunner):
                batches = self.sample(1)
                self._first_length = 4
                return one_or_all(batches)
            start = self._begin()
            runner.catch_up()
            steps = self._single_steps = SingleSteps(
                runner.loop, length, self._builder.episodes, self._policies.names[0]
            )
            self._seconds += perf_counter() - start
        self._unfinished = True
        batch = steps.take()
        self._unfinished = False
        return batch

    def _end_single_steps(self) -> None:
        if self._single_steps:
            self._single_steps.settle()
            self._seconds += self._single_steps.take_seconds()
        self._single_steps, self._first_length = None, 1

    def sample_episodes(self, episodes: int) -> list[Batch]:
        """No env runs past the step at which that many have ended."""
        start, steps = self._begin(), _FIRST_PIECE_STEPS
        while True:
            trajectories = self._runner.run_episodes(min(steps, self._builder.most_steps), episodes)
            episodes -= int(episode_ends(trajectories[0], self.pool.num_envs).sum())
            if episodes <= 0:
                return self._end(start, self._builder.build(trajectories))
            self._builder.add(trajectories)
            steps = min(2 * steps, _LONGEST_PIECE_STEPS)

    def stream(self, steps: int) -> Iterator[list[Batch]]:
        """Batches of one worker's envs each, from whichever is ready first."""
        while True:
            self.require_workers_act("stream")
            start = self._begin()
            if isinstance(self._runner, WorkerRunner):
                self._has_streamed = True
                worker, trajectories = self._runner.run_first(steps)
                yield self._end(start, self._builder.build(trajectories, range(worker, worker + 1)))
            else:
                yield self._end(start, self._builder.build(self._runner.run(steps)))

    def require_workers_act(self, feature: str) -> None:
        if self.place == "caller":
            raise UsageError(f"{feature} needs acting in the workers. Pass act_in='workers'.")

    def require_room(self, steps: int, setting: str) -> None:
        """Refuses a rollout that cannot fit, even if only one agent of each env acts at a time."""
        row = min(group.row_bytes for group in self.groups)
        size = 2 * row * steps * self.pool.num_envs  # It is recorded, and then joined.
        require_memory(size, f"{steps:,} steps of {self.pool.num_envs:,} envs", f"Lower {setting} or num_envs.")

    def wait_until_idle(self) -> None:
        """Waits for the rollouts that a stream has left under way, so that the workers can serve other requests."""
        if not self._unfinished:
            self._unfinished = True
            self._runner.wait_until_idle()
            self._unfinished = self._has_streamed = False

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        self.wait_until_idle()
        arguments = dict.fromkeys(range(self.pool.num_envs), (name, args, kwargs))
        return tuple(self.pool.visit(attributes.call, arguments, f"call({name!r})"))

    def set_attr(self, name: str, value: Any) -> None:
        self.wait_until_idle()
        self.pool.configure(attributes.put, name, dict.fromkeys(range(self.pool.num_envs), value))

    def discard_episodes(self) -> None:
        """Has the next call start new episodes, and never report those that are now open."""
        self._unfinished, self._report_open_episodes = True, False

    @property
    def timings(self) -> Timings:
        self._seconds += self._single_steps.take_seconds() if self._single_steps else 0.0
        self._timings.add(self._runner.take_timings())
        return Timings(self._timings.seconds | {"waiting": max(self._seconds - self._timings.total, 0.0)})

    def _start_runner(self) -> None:
        if self._runners:
            self._timings.add(self._runner.take_timings())
        self._runners += 1
        pool, spec = self.pool, self._spec._replace(entropy=(self._seed, 1 + self._runners, 0))
        self._runner: Runner
        if isinstance(pool.backend, InProcessBackend):
            self._runner = InProcessRunner(pool.backend.worker.env_batch, spec, self._policies)
        elif self.place == "caller":
            self._runner = LockstepRunner(pool, spec, self._policies, self._builder)
        else:
            self._runner = WorkerRunner(pool, spec, self._policies, self._builder, self._copy)

    def _begin(self) -> float:
        start = perf_counter()
        self._end_single_steps()
        if self.pool.closed:
            raise UsageError("These envs have been closed.")
        if self._unfinished:
            requests = self.pool.by_worker(dict.fromkeys(range(self.pool.num_envs), (None, None)))
            self.pool.ask({worker: (Worker.reset, request) for worker, request in requests.items()})
            self._builder.start_again(self._report_open_episodes)
            self._report_open_episodes = True
            self._start_runner()
        elif self._watch and start > self._watch.due:
            self._watch.look(start)
        self._unfinished = True
        return start

    def _end(self, start: float, batches: list[Batch]) -> list[Batch]:
        self._unfinished = False
        self._seconds += perf_counter() - start
        return batches


def one_or_all(batches: list[Batch]) -> Batch | tuple[Batch, ...]:
    return batches[0] if len(batches) == 1 else tuple(batches)


def prepare_for(pool: WorkerPool, acting: Sequence[Acting]) -> None:
    """Readies the workers to be sent these."""
    if _needs_jax(acting):
        pool.prepare(Worker.keep_jax_on_cpu)


def _needs_jax(acting: Sequence[Acting]) -> bool:
    return any(isinstance(actor, Model) and getattr(actor.network.encoder, "needs_jax", False) for actor in acting)


def open_pool(
    factories: Sequence[Factory],
    seeds: Seeds,
    *,
    workers: Workers,
    masks: bool,
    info_keys: Sequence[str] = (),
    final_infos_only: bool = False,
    number_keys: Sequence[str] = (),
    state: bool = False,
    timeout: float | None = None,
    restarts: int = 0,
    num_envs: int | None = None,
    step_in_caller: bool = False,
    bypass_checks: bool = True,
    meanwhile: Callable[[], object] = bool,
) -> WorkerPool:
    """Envs that have been reset with `seeds`, ready for rollouts. The arguments are `WorkerPool`'s."""
    if isinstance(info_keys, str):
        raise UsageError(f"info_keys must be a list of keys, as in [{info_keys!r}].")
    config = BatchConfig(
        state=state,
        info_keys=tuple(info_keys),
        final_infos_only=final_infos_only,
        number_keys=tuple(number_keys),
        masks=masks,
        heartbeat=timeout is not None,
        bypass_checks=bypass_checks,
    )
    return WorkerPool(
        factories,
        config,
        workers=workers,
        seeds=seeds,
        timeout=timeout,
        restarts=restarts,
        check=_require_alike,
        num_envs=num_envs,
        step_in_caller=step_in_caller,
        meanwhile=meanwhile,
    )


def _require_alike(descriptions: list[EnvDescription]) -> None:
    first = descriptions[0].groups
    for group in first:
        require_dense_actions(group.action)
    for index, (groups, _, _) in enumerate(descriptions):
        if groups is first:  # The envs of a batch share one description.
            continue
        if [group.agents for group in groups] != [group.agents for group in first]:
            raise UsageError(f"env {index} has other agents than env 0, or groups them by other spaces.")
        for ours, theirs in zip(first, groups, strict=True):
            if not same_form(ours.obs.space, theirs.obs.space):
                raise UsageError(f"env {index} observes {theirs.obs.space}, but env 0 observes {ours.obs.space}.")
            if ours.action.space != theirs.action.space:
                raise UsageError(
                    f"env {index} takes actions {theirs.action.space}, but env 0 takes {ours.action.space}."
                )
            if ours.mask_source != theirs.mask_source:
                raise UsageError(f"env {index} and env 0 differ in whether they give an action mask. Pass masks=False.")


def _choose_place(acting: Sequence[Acting], act_in: Place | None, pool: WorkerPool) -> Place:
    """`act_in` if it is given. Otherwise the workers, unless a function acts, or a network is heavy or needs JAX.

    The rule looks only at sizes, never at a clock, so that a run repeats.
    """
    require_choice("act_in", act_in, (None, "workers", "caller"))
    if not pool.shares_memory:
        if act_in == "caller":
            raise UsageError("Workers on Ray must act by themselves, so they cannot go with act_in='caller'.")
        return "workers"
    models = [actor for actor in acting if isinstance(actor, Model)]
    is_heavy = any(model.multiplications > _HEAVY_MULTIPLICATIONS for model in models)
    return act_in or ("caller" if any(map(callable, acting)) or is_heavy or _needs_jax(acting) else "workers")
