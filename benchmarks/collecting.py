"""`Collector`: with a policy, one step at a time, by episodes, on a batched env, and streaming past a slow env."""

import statistics
from functools import partial

import gymnasium

import canter
from benchmarks.envs import FACTORIES, Delayed
from benchmarks.harness import Workload, rate
from benchmarks.limit import beside_the_limit

GAMES = {
    "noughts": ("classic/tictactoe-v3", "aec"),
    "connect-four": ("classic/connect_four-v3", "aec"),
    "spread": ("mpe/simple_spread-v4", "parallel"),
}


def with_policy(env):
    with canter.Collector(FACTORIES[env], num_envs=16) as collector:
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        return beside_the_limit(env, lambda: collector.collect(1024).reward.size, turns=12)


def hundred(step):
    def work():
        for _ in range(100):
            step()
        return 100

    return work


def in_turns(ours, theirs, name, turns=15):
    """Short turns in one process, since a machine's speed may drift within seconds."""
    pairs = [(rate(ours, 0.2), rate(theirs, 0.2)) for _ in range(turns)]
    mine, other = map(statistics.median, zip(*pairs, strict=True))
    return {"value": mine, name: other, "share of that": statistics.median(a / b for a, b in pairs)}


def driver():
    with canter.Collector(FACTORIES["lunar"]) as collector:

        def step():
            batch = collector.collect(1)
            return batch.obs, batch.action, batch.reward, batch.next_obs

        return in_turns(hundred(step), hundred(plain_step()), "plain loop")


def plain_step():
    env = FACTORIES["lunar"]()
    obs, space = env.reset(seed=0)[0], env.action_space

    def step():
        nonlocal obs
        next_obs, reward, terminated, truncated, _ = env.step(action := space.sample())
        transition, obs = (obs, action, reward, next_obs), env.reset()[0] if terminated or truncated else next_obs
        return transition

    return step


def episodes(act_in):
    """About as many steps either way, with a 64×64 policy. Those of `collect(steps)` are taken in the caller."""
    make = partial(canter.Collector, FACTORIES["lunar"], num_envs=16)
    with make(act_in=act_in) as by_episodes, make(act_in="caller") as by_steps:
        for collector in (by_episodes, by_steps):
            collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        ours, theirs = partial(by_episodes.collect, episodes=24), partial(by_steps.collect, 128)
        return in_turns(lambda: ours().reward.size, lambda: theirs().reward.size, "collect(steps)")


def batched():
    """Both sides count the env's steps, of which one in 23 only resets. The bare loop has ready-made actions."""
    make = partial(gymnasium.make_vec, "CartPole-v1", 1024, vectorization_mode="vector_entry_point")
    envs = make()
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(128)]

    def bare():
        for action in actions:
            envs.step(action)
        return 128 * 1024

    with canter.Collector(make) as collector:
        return in_turns(lambda: collector.collect(128).reward.size, bare, "bare loop")


def game(name, api, wrapped):
    """As its package makes it, or without the wrappers that only check."""
    import mpe2  # noqa: F401 (It registers its envs.)
    import pettingzoo

    if wrapped:
        return pettingzoo.make(api, name)
    env = pettingzoo.make("aec", name).unwrapped
    return pettingzoo.utils.aec_to_parallel(env) if api == "parallel" else env


def through_wrappers(name, api, bypass_checks=True):
    make = partial(canter.Collector, num_envs=8, workers=0, bypass_checks=bypass_checks)
    with make(partial(game, name, api, True)) as wrapped, make(partial(game, name, api, False)) as unwrapped:
        ours, theirs = (lambda one=one: 8 * len(one.collect(32).reward) for one in (wrapped, unwrapped))
        return in_turns(ours, theirs, "unwrapped", turns=10)


def with_straggler(streaming):
    steps = rate(hundred(plain_step()))
    slow = partial(Delayed, "lunar", 19 / steps, asleep=False)
    with canter.Collector([slow] + [FACTORIES["lunar"]] * 15) as collector:
        batches = collector.stream(128) if streaming else iter(partial(collector.collect, 128), None)
        return {"value": rate(lambda: next(batches).reward.size, 4.0)}


WORKLOADS = {
    **{f"collect-{env}": Workload("steps/s", {"canter": partial(with_policy, env)}) for env in ("cartpole", "lunar")},
    "collect-one": Workload("steps/s", {"canter": driver}),
    "collect-episodes": Workload(
        "steps/s", {"canter": partial(episodes, "caller"), "acting in the workers": partial(episodes, "workers")}
    ),
    **{
        f"collect-{short}": Workload(
            "steps/s",
            {"canter": partial(through_wrappers, *pair), "no bypass": partial(through_wrappers, *pair, False)},
        )
        for short, pair in GAMES.items()
    },
    "collect-batched": Workload("steps/s", {"canter": batched}),
    "stream": Workload("steps/s", {"canter": partial(with_straggler, True), "collect": partial(with_straggler, False)}),
}
