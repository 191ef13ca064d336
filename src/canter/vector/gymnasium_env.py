"""A drop-in replacement for Gymnasium's `AsyncVectorEnv`."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space, concatenate, create_empty_array

from canter.data.infos import batch_infos
from canter.data.layout import Dense, Leaf, Space
from canter.data.ragged import Array
from canter.diagnose.watch import Watched, weakly
from canter.envs import attributes
from canter.envs.env_batch import EnvDescription
from canter.envs.lookup import EnvLike, factories
from canter.errors import UsageError, require_choice, require_count
from canter.machine import usable_cores
from canter.vector.core import VectorCore, open_envs
from canter.vector.first_ready import FirstReady
from canter.vector.watch import VectorWatch

Infos = dict[str, Any]


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Array], Watched):
    """A faster replacement for Gymnasium's `AsyncVectorEnv`, with the same arguments and results.

    `docs/vector-envs.md` lists the differences.

    Args:
        env_fns: A function that makes each env.
        workers: By default one per usable core, and at most one per env. 0 runs the envs in this process.
        timeout: Seconds after which one call of an env counts as hung.
        restarts: How many times in all a dead or hung worker is rebuilt.
        step_in_caller: Have this process step one worker's share of the envs, which is faster. Those envs can then
            crash or hang it, and share its globals.
        bypass_checks: Step past the wrappers of Gymnasium and PettingZoo that only check, after the first episode.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space, Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        workers: int | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        step_in_caller: bool = False,
        bypass_checks: bool = True,
    ) -> None:
        if worker is not None:
            raise UsageError("canter runs its own workers, so worker= cannot be set. For their number, set workers=.")
        is_pair = isinstance(observation_mode, tuple) and [isinstance(s, gymnasium.Space) for s in observation_mode]
        if observation_mode not in ("same", "different") and is_pair != [True, True]:
            raise UsageError(
                f"observation_mode must be 'same', 'different' or a pair of spaces, not {observation_mode!r}."
            )
        if max_concurrency is not None:  # A worker steps one env at a time.
            require_count("max_concurrency", max_concurrency)
            workers = min(usable_cores() if workers is None else workers, max_concurrency)
        self.env_fns, self.copy, self.observation_mode = list(env_fns), copy, observation_mode
        self.shared_memory, self.context, self.daemon, self.max_concurrency = (
            shared_memory,
            context,
            daemon,
            max_concurrency,
        )
        if not isinstance(autoreset_mode, AutoresetMode):
            require_choice("autoreset_mode", autoreset_mode, [mode.value for mode in AutoresetMode])
        self.num_envs, self.autoreset_mode = len(self.env_fns), AutoresetMode(autoreset_mode)
        self._core = open_envs(
            self.env_fns,
            self.autoreset_mode,
            self._take_spaces,
            workers=workers,
            timeout=timeout,
            restarts=restarts,
            step_in_caller=step_in_caller,
            bypass_checks=bypass_checks,
        )
        self._watch: VectorWatch = VectorWatch(self._core, weakly(self._free_workers), step_in_caller)
        self.action_space = self._core.batched_action_space
        self._same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._pending: str | None = None
        self._first_ready: FirstReady | None = None
        layout = self._core.buffers.group.obs
        self._sole_array = layout.name if layout.is_leaf and layout.dense else None

    def _take_spaces(self, descriptions: list[EnvDescription]) -> None:
        observed = [description.groups[0].obs.space for description in descriptions]
        self.metadata = descriptions[0].metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode
        self.single_observation_space, self.single_action_space = observed[0], descriptions[0].groups[0].action.space
        if isinstance(self.observation_mode, tuple):
            self.observation_space, self.single_observation_space = self.observation_mode
        for index, (space, description) in enumerate(zip(observed, descriptions, strict=True)):
            ours, actions = self.single_observation_space, description.groups[0].action.space
            if not (
                _equal(space, ours) if self.observation_mode == "same" else is_space_dtype_shape_equiv(space, ours)
            ):
                is_strict = self.observation_mode == "same"
                hint = " If only their bounds differ, pass observation_mode='different'." if is_strict else ""
                raise RuntimeError(f"The observation space of env {index} is {space}, not {ours}.{hint}")
            if not _equal(actions, self.single_action_space):
                raise RuntimeError(f"The action space of env {index} is {actions}, not {self.single_action_space}.")
        if self.observation_mode == "same":
            self.observation_space = batch_space(observed[0], self.num_envs)
        elif self.observation_mode == "different":
            self.observation_space = batch_differing_spaces(observed)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Infos | None = None
    ) -> tuple[Any, Infos]:
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(self, seed: int | Sequence[int | None] | None = None, options: Infos | None = None) -> None:
        self._require_idle("reset_async")
        self._return_to_lockstep()
        if seed is None or isinstance(seed, int | np.integer):
            seed = [None if seed is None else int(seed) + env for env in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise UsageError(f"A list of seeds must have one for each of {self.num_envs} envs, not {len(seed)}.")
        self._reset_envs = list(range(self.num_envs))
        if options is not None and "reset_mask" in options:
            # Taken out of the caller's dict, as Gymnasium does: its wrappers rely on that.
            self._reset_envs = _chosen(options.pop("reset_mask"), self.num_envs)
        self._core.reset_async({env: (seed[env], options) for env in self._reset_envs})
        self._pending = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        with self._waiting("reset", timeout) as deadline:
            self._core.reset_wait(deadline)
        return self._observations(self._core), batch_infos(
            ((e, self._core.infos.read(e)) for e in self._reset_envs), self.num_envs
        )

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Infos]:
        if self._pending or self._first_ready or self.closed:
            self._require_lockstep("step")
        start = perf_counter()
        self._core.step_async(actions)
        sent = perf_counter()
        self._core.step_wait()
        return self._counted(start, sent)

    def step_async(self, actions: Any) -> None:
        self._require_lockstep("step_async")
        start = perf_counter()
        self._core.step_async(actions)
        self._pending = "step"
        self._watch.count_sending(start)

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Array, Array, Array, Infos]:
        start = perf_counter()
        with self._waiting("step", timeout) as deadline:
            self._core.step_wait(deadline)
        return self._counted(start, start)

    def _counted(self, start: float, sent: float) -> tuple[Any, Array, Array, Array, Infos]:
        received, results = perf_counter(), self._stepped(self._core)
        self._watch.count(start, sent, received)
        return results

    def async_reset(self, seed: int | Sequence[int | None] | None = None, options: Infos | None = None) -> None:
        """Resets every env, for `recv` to give the first observations. The name is EnvPool's."""
        if options is not None and "reset_mask" in options:
            raise UsageError("async_reset resets every env, so it takes no reset_mask.")
        self.reset(seed=seed, options=options)
        self._first_ready = FirstReady(self._core, self._stepped)
        self._first_ready.offer_all()

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Starts a step of the envs that `recv` has named in `infos["env_id"]`, or by default of all."""
        if self._pending or self.closed:
            self._require_idle("send")
        self._first_ready = self._first_ready or FirstReady(self._core, self._stepped)
        start = perf_counter()
        self._first_ready.send(actions, env_id)
        self._watch.count_sending(start)

    def recv(self, timeout: float | None = None) -> tuple[Any, Array, Array, Array, Infos]:
        """What `step` gives, but only for the envs of the worker that is ready first. `infos["env_id"]` names them."""
        if self._pending or self.closed:
            self._require_idle("recv")
        self._first_ready = self._first_ready or FirstReady(self._core, self._stepped)
        start = perf_counter()
        try:
            results, env_ids = self._first_ready.receive(None if timeout is None else time.monotonic() + timeout)
        except multiprocessing.TimeoutError as error:
            error.args = error.args or (f"recv has timed out after {timeout} s.",)
            raise
        if "env_id" in results[4]:
            raise UsageError("The env's own info has the key env_id, in which recv names the envs. Rename it.")
        results[4]["env_id"] = env_ids
        self._watch.count(start, start, perf_counter())
        return results  # type: ignore[no-any-return]

    def _require_lockstep(self, doing: str) -> None:
        self._require_idle(doing)
        if self._first_ready and not self._first_ready.is_idle:
            raise AlreadyPendingCallError(f"{doing} cannot come before recv has given all that was sent.", "send")
        self._return_to_lockstep()

    def _return_to_lockstep(self) -> None:
        first_ready, self._first_ready = self._first_ready, None
        if first_ready:
            first_ready.hand_back()

    def _require_free_workers(self, doing: str) -> None:
        self._require_idle(doing)
        if self._first_ready:
            self._first_ready.finish_steps()

    def _free_workers(self) -> bool:
        if self._first_ready and not self._pending:
            self._first_ready.finish_steps()
        return not self._pending and self._core.lockstep.is_idle

    def _seconds(self) -> dict[str, float]:
        return self._watch.seconds()

    def _stepped(self, core: VectorCore) -> tuple[Any, Array, Array, Array, Infos]:
        buffers, infos = core.buffers, core.infos.batch()
        if buffers.ended and self._same_step:
            final_obs = np.empty(core.num_envs, object)
            for env in buffers.ended:
                final_obs[env] = core.final_obs(env)
            ended = buffers.terminated | buffers.truncated
            final_info = core.final_infos.batch(buffers.ended)
            infos |= {
                "final_obs": final_obs,
                "_final_obs": ended,
                "final_info": final_info,
                "_final_info": ended.copy(),
            }
        return (
            self._observations(core),
            buffers.reward.copy(),
            buffers.terminated.copy(),
            buffers.truncated.copy(),
            infos,
        )

    def _observations(self, core: VectorCore) -> Any:
        layout, cells = core.buffers.group.obs, core.buffers.inputs
        if self._sole_array and self.copy:
            return cells[self._sole_array].copy()
        return layout.join({leaf.name: self._batched(leaf, cells[leaf.name]) for leaf in layout.leaves})

    def _batched(self, leaf: Leaf, cells: Array) -> Any:
        if type(leaf) is Dense:
            return cells.copy() if self.copy else cells
        values = [None if cell is None else leaf.value(cell) for cell in cells]
        out: Any = create_empty_array(leaf.space, len(values))
        return concatenate(leaf.space, values, out)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, or reads an attribute, looking through its wrappers."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._require_free_workers("call_async")
        if name in ("reset", "step", "close"):
            raise UsageError(f"call cannot be used for {name}: use the vector env's own {name}.")
        arguments = dict.fromkeys(range(self.num_envs), (name, args, kwargs))
        self._calls = self._core.pool.visits(attributes.call, arguments, f"call({name!r})")
        self._core.pool.send_all(self._calls)
        self._pending = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        with self._waiting("call", timeout) as deadline:
            replies = self._core.pool.receive_all(self._calls, deadline)
        return tuple(result for results in replies.values() for result in results)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each env. Anything else is set on all."""
        self._require_free_workers("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UsageError(f"A list of values must have one for each of {self.num_envs} envs, not {len(values)}.")
        self._core.pool.configure(attributes.put, name, dict(enumerate(values)))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Closing never hangs, so `timeout` and `terminate` are accepted and not needed."""
        self._watch.close(not self._first_ready or self._first_ready.is_idle)
        self._core.pool.close()

    def __enter__(self) -> "VectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("This vector env has been closed.")

    def _require_idle(self, doing: str) -> None:
        self._require_open()
        if self._pending:
            raise AlreadyPendingCallError(f"{doing} cannot come before {self._pending}_wait.", self._pending)

    @contextmanager
    def _waiting(self, name: str, timeout: float | None) -> Iterator[float | None]:
        self._require_open()
        if self._pending != name:
            raise NoAsyncCallError(f"{name}_wait needs a {name}_async before it.", name)
        self._pending = None
        try:
            yield None if timeout is None else time.monotonic() + timeout
        except multiprocessing.TimeoutError as error:
            error.args = error.args or (f"{name}_wait has timed out after {timeout} s.",)
            raise


def make_vec(
    env: EnvLike, num_envs: int | None = None, *, env_kwargs: Infos | None = None, **options: Any
) -> VectorEnv:
    """Makes a `VectorEnv` of copies of an env, as `gymnasium.make_vec` does.

    Args:
        env: A name, a callable that makes an env, or a list of callables, one per env.
        num_envs: 1 by default, or the length of the list.
        env_kwargs: Keywords for the env.
        options: Keywords of `VectorEnv`.
    """
    return VectorEnv(factories(env, num_envs, env_kwargs), **options)


def _equal(one: Space, other: Space) -> bool:
    """Copies of a custom space that has no `__eq__` are never equal, and ours have come from other processes."""
    if isinstance(one, gymnasium.spaces.Dict) and isinstance(other, gymnasium.spaces.Dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one.keys())  # noqa: SIM118
    if isinstance(one, gymnasium.spaces.Tuple) and isinstance(other, gymnasium.spaces.Tuple):
        return len(one) == len(other) and all(map(_equal, one.spaces, other.spaces))
    return type(one) is type(other) if type(one).__eq__ is object.__eq__ else one == other


def _chosen(mask: Any, num_envs: int) -> list[int]:
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError(f"options['reset_mask'] must be a NumPy array of bools, not {mask!r}.")
    if mask.shape != (num_envs,) or not mask.any():
        raise UsageError(f"options['reset_mask'] must have shape ({num_envs},) and at least one True, not be {mask}.")
    return mask.nonzero()[0].tolist()
