"""`Collector`: with a policy, one step at a time, and streaming past a slow env."""

from functools import partial

import canter
from benchmarks.envs import FACTORIES, Delayed
from benchmarks.harness import Workload, rate
from benchmarks.limit import beside_the_limit


def with_policy(env):
    with canter.Collector(FACTORIES[env], num_envs=16) as collector:
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        return beside_the_limit(env, lambda: collector.collect(1024).reward.size, turns=12)


def hundred(step):
    def work():
        for _ in range(100):
            step()
        return 100

    return {"value": rate(work)}


def driver():
    with canter.Collector(FACTORIES["lunar"]) as collector:
        return hundred(lambda: collector.collect(1))


def plain_loop():
    env = FACTORIES["lunar"]()
    env.reset(seed=0)
    space = env.action_space

    def step():
        _, _, terminated, truncated, _ = env.step(space.sample())
        if terminated or truncated:
            env.reset()

    return hundred(step)


def with_straggler(streaming):
    steps = plain_loop()["value"]
    slow = partial(Delayed, "lunar", 19 / steps, asleep=False)
    with canter.Collector([slow] + [FACTORIES["lunar"]] * 15) as collector:
        batches = collector.stream(128) if streaming else iter(partial(collector.collect, 128), None)
        return {"value": rate(lambda: next(batches).reward.size, 4.0)}


WORKLOADS = {
    **{f"collect-{env}": Workload("steps/s", {"canter": partial(with_policy, env)}) for env in ("cartpole", "lunar")},
    "collect-one": Workload("steps/s", {"canter": driver, "plain loop": plain_loop}),
    "stream": Workload("steps/s", {"canter": partial(with_straggler, True), "collect": partial(with_straggler, False)}),
}
