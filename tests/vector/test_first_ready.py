"""`send` and `recv`."""

import multiprocessing
import os
import time
from functools import partial

import numpy as np
import pytest
import toys
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import SyncVectorEnv
from helpers import assert_same

import canter

SPACE = spaces.Dict(numbers=spaces.Box(0, 1, (2,)), word=spaces.Text(4))


@pytest.mark.parametrize(("mode", "options"), [("SameStep", {}), ("NextStep", {"step_in_caller": True})])
def test_each_workers_envs_give_what_they_would_alone(mode, options):
    make, rng = partial(toys.Sampling, SPACE, spaces.Discrete(5)), np.random.default_rng(0)
    alone = {first: SyncVectorEnv([make] * size, autoreset_mode=mode) for first, size in ((0, 3), (3, 2))}
    due, counts = {}, dict.fromkeys(alone, 0)
    for first, envs in alone.items():
        obs, infos = envs.reset(seed=7 + first)
        due[first] = obs, np.zeros(envs.num_envs), *np.zeros((2, envs.num_envs), bool), infos
    with canter.VectorEnv([make] * 5, autoreset_mode=mode, workers=2, **options) as ours:
        ours.async_reset(seed=7)
        for number in range(120):
            time.sleep(0.001)  # Both are then ready, and neither may starve.
            result = ours.recv()
            env_ids = result[4].pop("env_id")
            assert_same(result, due[first := env_ids[0]])
            actions = rng.integers(5, size=len(env_ids))
            due[first], counts[first] = alone[first].step(actions), counts[first] + 1
            ours.send(*((actions, env_ids) if number % 3 else (actions[::-1], env_ids[::-1].tolist())))
            if number % 50 == 0:
                assert len(ours.get_attr("dial")) == 5
        assert min(counts.values()) > 20
        ours.recv(), ours.recv()
        whole = SyncVectorEnv([make] * 5, autoreset_mode=mode)
        assert_same(ours.reset(seed=1), whole.reset(seed=1))
        assert_same(ours.step(np.ones(5, np.int64)), whole.step(np.ones(5, np.int64)))


def test_a_stuck_env_holds_up_only_its_own_worker_and_wrong_calls_lose_nothing(tmp_path):
    def wait(self, action):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return 5.0

    with canter.VectorEnv([toys.toy(99, pay=wait)] * 2 + [toys.toy(99)] * 2, workers=2) as envs:
        envs.reset(seed=0)
        with pytest.raises(NoAsyncCallError):
            envs.recv()
        envs.send(actions := np.zeros(4, np.int64))
        for _ in range(5):
            env_ids = envs.recv()[4]["env_id"]
            assert env_ids.tolist() == [2, 3]
            envs.send(actions[:2], env_ids)
        envs.recv()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(timeout=0.05)
        for wrong in (partial(envs.send, actions), partial(envs.step, actions)):
            with pytest.raises(AlreadyPendingCallError):
                wrong()
        with pytest.raises(canter.UsageError, match="whole workers"):
            envs.send(actions[:1], [2])
        with pytest.raises(canter.UsageError, match="each of 2 envs"):
            envs.send(actions, env_ids)
        (tmp_path / "go").touch()
        assert envs.recv()[1].tolist() == [5, 5]
        assert envs.step(actions)[1][:2].tolist() == [5, 5]


def test_a_lost_worker_is_rebuilt_and_its_episode_ends_as_truncated():
    dying = toys.toy(99, pay=lambda self, action: os._exit(1) if action else 0.0)
    with canter.VectorEnv([dying] * 2, workers=2, restarts=1, autoreset_mode="SameStep") as envs:
        obs, _ = envs.reset(seed=0)
        envs.send(np.array([0, 1]))
        with pytest.warns(RuntimeWarning, match="Restarting"):
            results = sorted((envs.recv() for _ in range(2)), key=lambda result: result[4]["env_id"][0])
        assert [result[3][0] for result in results] == [False, True]
        assert_same(results[1][4]["final_obs"][0], obs[1])
        assert not envs.step(np.array([0, 0]))[3].any()


def test_a_caller_that_steps_envs_itself_notices_a_dead_worker():
    dying = toys.toy(pay=lambda self, action: os._exit(1))
    with canter.VectorEnv([toys.Counter, dying], workers=2, step_in_caller=True) as envs:
        envs.async_reset()
        deadline = time.monotonic() + 20
        with pytest.raises(canter.WorkerError, match="status 1"):  # noqa: PT012
            while time.monotonic() < deadline:
                envs.send(np.zeros(1, np.int64), envs.recv()[4]["env_id"])
