"""16 envs stepped in lockstep with ready-made actions, same-step reset, infos included."""

import itertools
import subprocess
import sys
from functools import partial

import gymnasium

from benchmarks.envs import FACTORIES, Delayed
from benchmarks.harness import Workload, rate
from benchmarks.limit import beside_the_limit

ENVS = 16
SAME_STEP = gymnasium.vector.AutoresetMode.SAME_STEP


def drive(step, space, limit_of=None):
    actions = itertools.cycle([space.sample() for _ in range(997)])

    def work():
        for action in itertools.islice(actions, 16):
            step(action)
        return 16 * ENVS

    return beside_the_limit(limit_of, work, turns=7) if limit_of else {"value": rate(work)}


def vector(kind, env, with_limit=False, **options):
    import canter

    kind = canter.VectorEnv if kind == "canter" else getattr(gymnasium.vector, kind)
    envs = kind([FACTORIES[env]] * ENVS, autoreset_mode=SAME_STEP, **options)
    envs.reset(seed=0)
    figures = drive(envs.step, envs.action_space, env if with_limit else None)
    envs.close()
    return figures


def sending_and_receiving(envs):
    actions = itertools.cycle([envs.action_space.sample() for _ in range(997)])
    envs.async_reset(seed=0)

    def work():
        steps = 0
        for action in itertools.islice(actions, 32):
            env_ids = envs.recv()[4]["env_id"]
            envs.send(action[: len(env_ids)], env_ids)
            steps += len(env_ids)
        return steps

    return work


def first_ready(env):
    import canter

    with canter.VectorEnv([FACTORIES[env]] * ENVS, autoreset_mode=SAME_STEP) as envs:
        return beside_the_limit(env, sending_and_receiving(envs), turns=7)


def with_straggler(takes_first_ready):
    """One lander in 16 is about 20 times slower."""
    import canter

    factories = [partial(Delayed, "lunar", 1e-3, asleep=False)] + [FACTORIES["lunar"]] * (ENVS - 1)
    with canter.VectorEnv(factories, autoreset_mode=SAME_STEP) as envs:
        if takes_first_ready:
            return {"value": rate(sending_and_receiving(envs))}
        envs.reset(seed=0)
        return drive(envs.step, envs.action_space)


def stable_baselines(kind, env, **options):
    from stable_baselines3.common import vec_env

    from canter.sb3 import VecEnv

    envs = (VecEnv if kind == "canter" else getattr(vec_env, kind))([FACTORIES[env]] * ENVS, **options)
    envs.reset()
    figures = drive(envs.step, gymnasium.vector.utils.batch_space(envs.action_space, ENVS))
    envs.close()
    return figures


def torchrl(env):
    from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv

    envs = ParallelEnv(2, lambda: SerialEnv(ENVS // 2, lambda: GymWrapper(FACTORIES[env]())), mp_start_method="fork")
    state = [envs.reset()]
    actions = itertools.cycle([envs.action_spec.rand() for _ in range(97)])

    def work():
        state[0] = envs.step_and_maybe_reset(state[0].set("action", next(actions)))[1]
        return ENVS

    figures = {"value": rate(work)}
    envs.close()
    return figures


def envpool(env):
    """Its own C++ rewrites of the envs, so not a peer for a user's Python env, but a mark to see."""
    import envpool

    names = {"cartpole": "CartPole-v1", "lunar": "LunarLander-v3", "cheetah": "HalfCheetah-v4", "pong": "Pong-v5"}
    envs = envpool.make(names[env], "gymnasium", num_envs=ENVS)
    envs.reset()
    return drive(envs.step, gymnasium.vector.utils.batch_space(envs.action_space, ENVS))


def beside_a_busy_process(contender):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return contender()
        finally:
            busy.kill()


def stepping(env):
    peers = {
        "Gymnasium SyncVectorEnv": partial(vector, "SyncVectorEnv", env),
        "Gymnasium AsyncVectorEnv": partial(vector, "AsyncVectorEnv", env),
        "SB3 DummyVecEnv": partial(stable_baselines, "DummyVecEnv", env),
        "SB3 SubprocVecEnv": partial(stable_baselines, "SubprocVecEnv", env, start_method="fork"),
        "TorchRL ParallelEnv": partial(torchrl, env),
        "EnvPool (C++ envs)": partial(envpool, env),
    }
    ours = {
        "canter": partial(vector, "canter", env, with_limit=True),
        "canter, step_in_caller": partial(vector, "canter", env, with_limit=True, step_in_caller=True),
        "canter, first ready": partial(first_ready, env),
        "canter.sb3.VecEnv": partial(stable_baselines, "canter", env),
    }
    return Workload("steps/s", ours | peers, slow=frozenset(peers) - {"Gymnasium SyncVectorEnv"})


def crowded(env):
    ours, theirs = partial(vector, "canter", env), partial(vector, "AsyncVectorEnv", env)
    return {
        f"oversubscribed-{env}": Workload(
            "steps/s", {"canter": partial(ours, workers=8), "Gymnasium AsyncVectorEnv": theirs}
        ),
        f"busy-{env}": Workload(
            "steps/s",
            {
                "canter": partial(beside_a_busy_process, ours),
                "Gymnasium AsyncVectorEnv": partial(beside_a_busy_process, theirs),
            },
        ),
    }


WORKLOADS = {f"step-{env}": stepping(env) for env in ("cartpole", "lunar", "cheetah", "pong")}
WORKLOADS["straggler"] = Workload(
    "steps/s", {"canter, first ready": partial(with_straggler, True), "canter": partial(with_straggler, False)}
)
WORKLOADS |= crowded("cartpole") | crowded("lunar")
