"""Experience for a learner of one's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from canter.collect.callables import pickled, sent_as_weights
from canter.collect.rollout_loop import Acting
from canter.collect.sampler import Place, RolloutSampler, one_or_all, open_pool
from canter.data.group import DEFAULT_POLICY, Agent, Group
from canter.data.layout import Space
from canter.data.timings import Timings
from canter.diagnose.watch import Watch, Watched, weakly
from canter.envs.lookup import EnvLike, asked_for, factories
from canter.errors import UsageError, require_count, whole
from canter.nets.model import Model
from canter.policy import Policy
from canter.workers.placement import Workers

PolicyLike: TypeAlias = Policy | Callable[..., Any] | Mapping[Agent, Policy | None] | None


class Collector(Watched):
    """Steps envs with a policy, and returns what happened as a `Batch`.

    If a PettingZoo env's agents differ in their spaces, each `Batch` below is a tuple of them, one per group.

    Args:
        env: A name, a callable that makes an env or a batched one, or a list of callables, one per env.
        policy: See `set_policy`.
        num_envs: 1 by default, the length of the list, or the size of a batched env.
        workers: By default one per usable core, and at most one per env. One env then runs in this
            process, unless `timeout` or `restarts` needs a worker. 0 always runs in this process.
        seed: Env `i` is first reset with `seed + i`.
        copy: If False, a batch may be a view of memory that the next call overwrites.
        info_keys: The keys of each step's info to keep as `batch.info`.
        env_kwargs: Keywords for the env.
        masks: Whether to look for an action mask and obey it.
        act_in: `"workers"` or `"caller"`. By default a callable acts in the caller, and the rest in the workers.
        timeout: Seconds after which one call of an env counts as hung.
        restarts: How many times in all a dead or hung worker is rebuilt.
        step_in_caller: Have this process step one worker's share of the envs, which is faster. Those envs can then
            crash or hang it, and share its globals.
        bypass_checks: Step past the wrappers of Gymnasium and PettingZoo that only check, after the first episode.
    """

    def __init__(
        self,
        env: EnvLike,
        policy: PolicyLike = None,
        *,
        num_envs: int | None = None,
        workers: Workers = None,
        seed: int = 0,
        copy: bool = True,
        info_keys: Sequence[str] = (),
        env_kwargs: Mapping[str, Any] | None = None,
        masks: bool = True,
        act_in: Place | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        step_in_caller: bool = False,
        bypass_checks: bool = True,
    ) -> None:
        require_count("seed", seed, 0)
        made = factories(env, num_envs, env_kwargs)
        self._act_in = act_in
        if workers is None and len(made) == 1 and timeout is None and not restarts:
            workers = 0
        self._pool = open_pool(
            made,
            lambda count: range(int(seed), int(seed) + count),
            num_envs=asked_for(env, num_envs),
            workers=workers,
            masks=masks,
            info_keys=info_keys,
            timeout=timeout,
            restarts=restarts,
            step_in_caller=step_in_caller,
            bypass_checks=bypass_checks,
        )
        self.num_envs = self._pool.num_envs
        self._sampler = RolloutSampler(self._pool, int(seed), copy)
        self._watch = Watch(self._pool, weakly(self._sampler.free_workers), step_in_caller)
        self._sampler.set_watch(self._watch)
        self._callers_acting = self._acting_counted = 0.0
        self._acting: list[Acting] = []
        try:
            self.set_policy(policy)
        except BaseException:
            self.close()
            raise

    def collect(self, steps: int | None = None, *, episodes: int | None = None) -> Any:
        """A `Batch` of `steps` steps of every env, or of as many as it takes for at least `episodes` to end."""
        if steps == 1 and type(steps) is int and episodes is None:
            return self._sampler.sample_step()
        if (steps is None) == (episodes is None):
            raise UsageError("Give collect either a number of steps, or episodes=n.")
        if steps is None:
            require_count("episodes", episodes := whole(episodes))
            return one_or_all(self._sampler.sample_episodes(episodes or 0))
        return one_or_all(self._sampler.sample(self._checked(steps)))

    def stream(self, steps: int) -> Iterator[Any]:
        """Batches of `steps` steps, each of one worker's envs, from whichever is ready first. It never ends."""
        steps = self._checked(steps)
        self._sampler.require_workers_act("stream")
        return map(one_or_all, self._sampler.stream(steps))

    def set_policy(self, policy: PolicyLike) -> None:
        """Sets what acts from the next rollout on.

        Args:
            policy: None is uniformly random among legal actions. A `Policy` acts in the workers with
                the parameters that it has now; a dict gives each agent its own, or None. Any other
                callable takes a NumPy batch of observations (and `mask`, if it has such a parameter), and
                returns actions, or actions and a dict to keep as `batch.extras`. A `torch.nn.Module` may take
                and return tensors. With `act_in="workers"`, each worker gets a copy of it as it is now.
        """
        groups = self._sampler.groups
        if isinstance(policy, Mapping) and (unknown := set(policy) ^ {a for group in groups for a in group.agents}):
            raise UsageError(f"A dict of policies must name exactly the env's agents. These do not match: {unknown}.")
        if isinstance(policy, Mapping) and not all(isinstance(one, Policy | None) for one in policy.values()):
            raise UsageError("A dict's values must be a canter.Policy or None. A function must act for all agents.")
        if not (policy is None or callable(policy) or isinstance(policy, Policy | Mapping)):
            raise UsageError(f"A policy is None, a canter.Policy or a callable, not a {type(policy).__name__}.")
        chosen = [_for_group(policy, group) for group in groups]
        acting = [actor for actor, _, _ in chosen]
        weights = [{name: one.model.packing.pack(one.params) for name, one in named.items()} for _, named, _ in chosen]
        if callable(policy) and (self._act_in == "workers" or not self._pool.shares_memory):
            advice = "Open files, locks and connections on its first call, or let it act in the caller."
            acting = [sent_as_weights] * len(groups)
            weights = [{DEFAULT_POLICY: pickled(policy, "The policy", advice)}] * len(groups)
        # The same networks keep their actors, and so their memories, and are not sent again.
        is_same = len(acting) == len(self._acting) and all(map(_same_acting, acting, self._acting))
        if not (is_same and list(map(list, weights)) == list(map(list, self._sampler.policy_ids))):
            self._count_acting()
            self._sampler.set_actors(acting, self._act_in)
            self._acting = acting
        if any(weights):
            self._sampler.set_weights(weights)
            self._sampler.set_lineups(
                [{agent: name for *_, lineup in chosen for agent, name in lineup.items()}] * self.num_envs
            )

    def _checked(self, steps: Any) -> int:
        require_count("steps", steps := whole(steps))
        self._sampler.require_room(steps, "steps")
        return int(steps)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, or reads an attribute, looking through its wrappers."""
        return self._sampler.call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every env to `value`."""
        self._sampler.set_attr(name, value)

    @property
    def observation_space(self) -> Space:
        """Of one env; with several groups of agents, of the first."""
        return self._sampler.groups[0].obs.space

    @property
    def action_space(self) -> Space:
        """Of one env; with several groups of agents, of the first."""
        return self._sampler.groups[0].action.space

    @property
    def act_in(self) -> Place:
        """Where the policy acts."""
        return self._sampler.place

    @property
    def timings(self) -> Timings:
        """Where the time inside `collect` and `stream` has gone so far."""
        return self._sampler.timings

    def _count_acting(self) -> None:
        """The time in which a function of the user's has acted is the caller's, and not canter's."""
        if self._acting:
            before, self._acting_counted = self._acting_counted, self.timings.seconds["acting"]
            self._callers_acting += (self._acting_counted - before) * any(map(callable, self._acting))

    def _seconds(self) -> dict[str, float]:
        self._count_acting()
        seconds = self.timings.seconds
        env, own = seconds["env_step"] + seconds["env_reset"], seconds["acting"] - self._callers_acting
        if self._sampler.is_in_process:  # There is nobody to wait for.
            return {"env": env, "waiting": 0.0, "canter": own + seconds["waiting"]}
        return {"env": env, "waiting": seconds["waiting"], "canter": own}

    def close(self) -> None:
        """Closes the envs and ends the workers."""
        self._watch.close(self._sampler.is_idle)
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _for_group(policy: PolicyLike, group: Group) -> tuple[Acting, dict[str, Policy], dict[Agent, str | None]]:
    """What acts for a group, its policies by name, and the name of each agent's."""
    if isinstance(policy, Policy):
        lineup: dict[Agent, str | None] = dict.fromkeys(group.agents, DEFAULT_POLICY)
        policies = {DEFAULT_POLICY: policy}
    elif isinstance(policy, Mapping):
        lineup = {agent: str(agent) if policy[agent] else None for agent in group.agents}
        policies = {str(agent): own for agent in group.agents if (own := policy[agent])}
    else:
        return policy, {}, dict.fromkeys(group.agents)
    if not policies:
        return None, {}, lineup
    first = next(iter(policies.values())).model
    for own in policies.values():
        own.require_fit(group)
    if not all(first.same_as(policy.model) for policy in policies.values()):
        raise UsageError("The policies of agents with the same spaces must have the same network.")
    return first.for_actions(group.action.space), policies, lineup


def _same_acting(one: Acting, other: Acting) -> bool:
    return one.same_as(other) if isinstance(one, Model) and isinstance(other, Model) else one is other
