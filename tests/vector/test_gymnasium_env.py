import datetime
import http
import multiprocessing
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from helpers import any_spaces, assert_same, dense_spaces, nested
from hypothesis import given, settings
from hypothesis import strategies as st

import canter

ENVS = 3


def drive_both(observation_space, action_space, mode, seed, workers):
    factories, rng = [partial(toys.Sampling, observation_space, action_space)] * ENVS, np.random.default_rng(seed)
    theirs = SyncVectorEnv(factories, autoreset_mode=mode)
    with canter.VectorEnv(factories, autoreset_mode=mode, workers=workers) as ours:
        for name in ("observation_space", "action_space", "single_observation_space", "metadata", "render_mode"):
            assert getattr(ours, name) == getattr(theirs, name)

        def both(call):
            result = call(theirs)
            assert_same(call(ours), result)
            return result

        theirs.action_space.seed(seed)
        both(lambda envs: envs.reset(seed=seed))
        for kind in rng.choice(["step", "seeds", "mask", "call", "set"], 40, p=[0.75, 0.05, 0.1, 0.05, 0.05]):
            mask = np.arange(ENVS) == rng.integers(ENVS)
            if kind == "step":
                actions = theirs.action_space.sample()
                _, _, terminated, truncated, _ = both(lambda envs, actions=actions: envs.step(actions))
                mask = (terminated | truncated) & (mode is AutoresetMode.DISABLED)
            if kind in ("step", "mask") and mask.any():
                both(lambda envs, mask=mask: envs.reset(options={"reset_mask": mask, "level": 2}))
            elif kind == "seeds":
                both(lambda envs: envs.reset(seed=[5, None, 7], options={"level": 1}))
            elif kind == "call":
                both(lambda envs: (envs.call("turn", by=2), envs.get_attr("dial"), envs.np_random_seed))
            elif kind == "set":
                both(lambda envs: (envs.set_attr("dial", [1, 2, 3]), envs.get_attr("dial")))


modes, seeds = st.sampled_from(AutoresetMode), st.integers(0, 1000)
action_spaces = nested(st.one_of(dense_spaces, st.just(spaces.Text(4))))


@given(any_spaces, action_spaces, modes, seeds)
@settings(max_examples=40)
def test_random_calls_give_what_sync_vector_env_gives(observation_space, action_space, mode, seed):
    drive_both(observation_space, action_space, mode, seed, workers=0)


@given(any_spaces, action_spaces, modes, seeds)
@settings(max_examples=6)
def test_they_do_so_through_worker_processes_too(observation_space, action_space, mode, seed):
    drive_both(observation_space, action_space, mode, seed, workers=2)


@pytest.mark.parametrize("name", ["HalfCheetah-v5", toys.TAXI, "MiniGrid-Empty-5x5-v0"])
def test_real_envs_give_what_sync_vector_env_gives(name):
    with canter.make_vec(name, ENVS, env_kwargs={"max_episode_steps": 4}, autoreset_mode="SameStep") as ours:
        theirs = SyncVectorEnv([lambda: gymnasium.make(name, max_episode_steps=4)] * ENVS, autoreset_mode="SameStep")
        assert_same(ours.reset(seed=1), theirs.reset(seed=1))
        for actions in (ours.action_space.sample() for _ in range(9)):
            assert_same(ours.step(actions), theirs.step(actions))


def test_actions_of_another_dtype_reach_the_env_as_they_are():
    echo = toys.toy(action_space=toys.UNIT, step=lambda self, a: (self.observe(), 0, False, False, {"got": a}))
    with canter.VectorEnv([echo] * 2) as envs:
        envs.reset()
        assert_same(envs.step(actions := np.float64([[0.1], [0.2]]))[4]["got"], actions)
        with pytest.raises(ValueError, match="each of 2 envs, and got 1"):
            envs.step(np.float32([[0]]))


def test_infos_changed_in_place_or_of_odd_types_arrive_whole():
    odd = {"when": datetime.date(2020, 1, 2), "status": http.HTTPStatus.OK, "huge": 2**70, 5: "five"}
    factories = [
        toys.InPlace,
        toys.toy(info=lambda self: {"prob": 1}),
        toys.toy(info=lambda self: {"prob": 0.25, **odd}),
    ]
    with canter.VectorEnv(factories, autoreset_mode="SameStep") as envs:
        envs.reset()
        first, _, last = (envs.step(np.zeros(3, int)) for _ in range(3))
    assert (first[0][0], first[4]["history"][0], first[4]["prob"].tolist()) == ([1], [1], [0, 1, 0.25])
    assert {key: first[4][key][2] for key in odd} == odd
    assert (last[4]["final_obs"][0], last[4]["final_info"]["history"][0], last[4]["history"][0]) == ([3], [3], [0])


def test_an_env_that_makes_up_keys_on_every_step_loses_none():
    with canter.VectorEnv([toys.toy(999, info=lambda self: {f"key {self.count}": self.count})]) as envs:
        envs.reset()
        assert all(envs.step(np.zeros(1, int))[4][f"key {count}"] == count for count in range(1, 400))


def test_gymnasiums_vector_wrappers_work_on_it():
    def wrapped(envs):
        recorder = wrappers.RecordEpisodeStatistics(envs)
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(recorder))
        if not gymnasium.__version__.startswith("1.1."):  # There it fails on the recorder's infos, whatever the env.
            envs = wrappers.DictInfoToList(envs)
        envs.reset(seed=0)
        steps = [envs.step(np.zeros(ENVS, int)) for _ in range(30)]
        envs.close()
        return [step[:4] for step in steps], list(recorder.return_queue)

    assert_same(wrapped(canter.make_vec("CartPole-v1", ENVS)), wrapped(gymnasium.make_vec("CartPole-v1", ENVS, "sync")))


def test_the_async_pairs_keep_their_order_and_time_out(tmp_path):
    def held_up(self, action):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return 0.0

    envs = canter.VectorEnv([toys.toy(pay=held_up, info=lambda self: {"count": self.count} if self.count else {})])
    with pytest.raises(gymnasium.error.NoAsyncCallError):
        envs.step_wait()
    envs.reset_async()
    with pytest.raises(gymnasium.error.AlreadyPendingCallError):
        envs.step_async(np.zeros(1, int))
    envs.reset_wait(timeout=30)
    envs.step_async(np.zeros(1, int))
    with pytest.raises(multiprocessing.TimeoutError, match="step_wait has timed out"):
        envs.step_wait(timeout=0.05)
    (tmp_path / "go").touch()
    assert envs.step(np.zeros(1, int))[4]["count"] == [2]
    envs.close(terminate=True)
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.reset()


def test_async_vector_envs_arguments_are_taken_in_their_places():
    low, high = (toys.toy(observation_space=spaces.Box(0, bound, (1,))) for bound in (5, 9))
    with canter.VectorEnv([low, high], True, False, "spawn", False, None, "different", "Disabled", 1) as envs:
        assert envs.observation_space.high.ravel().tolist() == [5, 9]
        assert len(set(envs.call("pid"))) == 1
        obs = envs.reset()[0]
        for _ in range(3):
            envs.step(np.zeros(2, int))
        assert obs.ravel().tolist() == [3, 3]  # copy=False
        with pytest.raises(ValueError, match="reset_mask"):
            envs.step(np.zeros(2, int))
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        canter.VectorEnv([low, high], workers=0)
    with pytest.raises(ValueError, match="worker= cannot be set"):
        canter.VectorEnv([low], worker=print)


def test_render_gives_a_frame_for_each_env():
    with canter.make_vec("CartPole-v1", 2, env_kwargs={"render_mode": "rgb_array"}) as envs:
        envs.reset()
        assert [frame.shape for frame in envs.render()] == [(400, 600, 3)] * 2


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_restart_truncates_at_the_last_observation_in_the_other_modes(mode, tmp_path):
    with canter.VectorEnv(
        [partial(toys.Faulty, "kill", at=3, fuse=tmp_path / "f")], autoreset_mode=mode, restarts=1
    ) as envs:
        envs.reset()
        with pytest.warns(RuntimeWarning):
            obs, _, _, truncated, infos = [envs.step(np.zeros(1, int)) for _ in range(3)][-1]
        assert (obs, truncated, infos["worker_restarted"]) == (2, True, True)
        assert (envs.step(np.zeros(1, int)) if mode == "NextStep" else envs.reset())[0] == 0
