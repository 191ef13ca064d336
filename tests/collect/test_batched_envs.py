"""An env that is a batch already gives exactly the transitions that happened."""

import copy
import json
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import assert_same, at, dense_spaces, nested, sequence_spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import canter

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Random(gymnasium.Env):
    """Its observations, rewards, masks and ends follow from its seed and the actions."""

    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.mask[action]
        obs, info = self.observe()
        return obs, self.np_random.random() + action, *(self.np_random.random(2) < 0.2).tolist(), info

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.mask = np.arange(3) == self.np_random.integers(3)  # One legal action, so that both sides choose alike.
        return self.observation_space.sample(), {"action_mask": self.mask, "luck": self.np_random.random()}


def transitions(batches, env):
    rows = [(batch, t) for batch in batches for t in np.flatnonzero(batch.active[:, env])]
    return [
        [*(at(getattr(batch, name), t, env) for name in FIELDS), batch.action_mask[t, env], batch.info["luck"][t, env]]
        for batch, t in rows
    ]


@pytest.mark.parametrize("mode", AutoresetMode)
@settings(max_examples=25)
@given(nested(dense_spaces) | sequence_spaces, st.integers(1, 3), st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_a_batched_env_gives_what_the_same_envs_give_singly(mode, space, size, calls):
    one, options = partial(Random, space), {"workers": 0, "seed": 5, "info_keys": ["luck"]}
    with canter.Collector(lambda: SyncVectorEnv([one] * size, autoreset_mode=mode), **options) as batched:
        ours = [batched.collect(steps) for steps in calls]
    with canter.Collector(one, num_envs=size, **options) as single:
        theirs = [single.collect(sum(calls))]
    for env in range(size):
        got, expected = transitions(ours, env), transitions(theirs, env)
        resets = sum(row[4] or row[5] for row in got) if mode is AutoresetMode.NEXT_STEP else 0
        assert sum(calls) - resets <= len(got) <= min(sum(calls) - resets + 1, sum(calls))
        assert_same(got, expected[: len(got)])
        ended, all_ended = ([e for batch in own for e in batch.episodes if e.env == env] for own in (ours, theirs))
        assert len(ended) == sum(row[4] or row[5] for row in got)
        assert [(e.length, e.truncated) for e in ended] == [(e.length, e.truncated) for e in all_ended[: len(ended)]]
        assert [sum(e.returns.values()) for e in ended] == pytest.approx(
            [sum(e.returns.values()) for e in all_ended[: len(ended)]]
        )


def counters(mode=AutoresetMode.NEXT_STEP, ends="terminated"):
    return SyncVectorEnv([partial(toys.Counter, length, ends) for length in (2, 3)], autoreset_mode=mode)


@pytest.mark.parametrize("act_in", ["workers", "caller"])
def test_the_step_that_only_resets_is_no_transition_in_any_worker(act_in):
    with canter.Collector(counters, num_envs=4, workers=2, act_in=act_in) as collector:
        collector.set_policy(canter.Policy(collector.observation_space, collector.action_space))
        batch = collector.collect(7)
        assert batch.reward.T.tolist() == [[1, 2, 1, 2, 1, 0, 0], [1, 2, 3, 1, 2, 3, 0]] * 2
        assert batch.active.sum(0).tolist() == [5, 6] * 2
        assert (batch.next_obs[batch.active][:, 0] == batch.reward[batch.active]).all()
        assert [(e.env, e.length, *e.returns.values()) for e in collector.collect(episodes=1).episodes] == [
            (0, 2, 3),
            (2, 2, 3),
        ]


class HidesFinal(gymnasium.vector.VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


def test_a_hidden_final_observation_gets_a_warning_only_on_a_time_limit(recwarn):
    with canter.Collector(lambda: HidesFinal(counters(AutoresetMode.SAME_STEP)), workers=0) as collector:
        collector.collect(4)
    assert not recwarn
    with canter.Collector(lambda: HidesFinal(counters(AutoresetMode.SAME_STEP, "truncated")), workers=0) as collector:
        with pytest.warns(RuntimeWarning, match="last observation is lost"):
            batch = collector.collect(4)
        assert batch.next_obs[:, 0, 0].tolist() == [1, 1, 1, 1]


class Misshapen(gymnasium.vector.VectorWrapper):
    def step(self, actions):
        obs, reward, *rest = self.env.step(actions)
        return obs, reward.sum(), *rest


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: canter.Collector(counters, num_envs=3, workers=0), "batch of 2 envs"),
        (lambda: canter.Collector(counters, num_envs=4, workers=0), "set workers=2"),
        (lambda: canter.Collector([toys.Counter, counters], workers=0), "another API"),
        (lambda: canter.Collector([counters, lambda: counters()], workers=0), "not in a list"),
        (lambda: canter.Trainer(counters, workers=0, atari=True), "atari wraps single envs"),
        (lambda: canter.VectorEnv([counters], workers=0), "a vector env already"),
        (
            lambda: canter.Collector(lambda: Misshapen(counters()), workers=0).collect(1),
            "reward: expected a number for",
        ),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises((canter.UsageError, canter.ContractError), match=message):
        use()


def test_the_doctor_only_notes_that_envpool_ignores_a_seed():
    diagnosis = canter.doctor("envpool:make_gymnasium", env_kwargs={"task_id": "CartPole-v1", "num_envs": 4}, seconds=1)
    assert "contract" not in [finding.kind for finding in diagnosis.findings]
    assert "only when it is made" in diagnosis.notes[0]


def test_a_killed_worker_is_restarted_with_its_whole_batch(new_children):
    with canter.Collector(counters, workers=2, restarts=1) as collector:
        collector.collect(1)
        [worker] = new_children()
        worker.kill()
        with pytest.warns(RuntimeWarning, match="Restarting"):
            batch = collector.collect(3)
        assert batch.reward.T.tolist() == [[1, 2, 0], [1, 2, 3]]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ales_own_vector_env_ends_its_episodes_where_it_says(mode):
    from ale_py.vector_env import AtariVectorEnv

    make = partial(AtariVectorEnv, "pong", 2, max_num_frames_per_episode=40, noop_max=0, autoreset_mode=mode)
    with canter.Collector(make, workers=0) as collector:
        batch = collector.collect(25)
    assert len({episode.length for episode in batch.episodes}) == 1
    # Each observation is the one before, moved on by a frame.
    assert (batch.obs[batch.active][:, 1:] == batch.next_obs[batch.active][:, :-1]).all()


@pytest.mark.parametrize(
    ("algorithm", "network"),
    [
        (canter.DQN(warmup_steps=200, learning_rate=2e-3), canter.Network(hidden=(32,))),
        (canter.PPO(), canter.Network(memory=8)),
    ],
    ids=["replay", "memory"],
)
def test_a_learner_is_not_shown_the_steps_that_only_reset(algorithm, network):
    quiz = partial(toys.Quiz, spaces.Discrete(2), spaces.Discrete(2), lambda rng: [rng.integers(2)] * 2, np.equal)
    with canter.Trainer(lambda: SyncVectorEnv([quiz] * 8), algorithm, network=network, workers=0) as trainer:
        trainer.train(8000)
        assert trainer.evaluate(20).mean == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "kwargs"),
    [("gymnasium:make_vec", {"id": "CartPole-v1"}), ("envpool:make_gymnasium", {"task_id": "CartPole-v1"})],
)
def test_ppo_solves_a_batched_cartpole_from_the_command(factory, kwargs, tmp_path):
    flags = ["--env-kwargs", json.dumps(kwargs | {"num_envs": 16}), "--steps", "100000", "--out", tmp_path, "--json"]
    done = subprocess.run([sys.executable, "-m", "canter", "train", factory, *flags], capture_output=True, check=True)
    assert json.loads(done.stdout)["mean"] >= 475
