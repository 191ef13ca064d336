import numpy as np
import toy_games
import toys
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import canter
from canter.data.group import REWARD, SAMPLE
from canter.learn.sources.buffer import ReplayBuffer
from canter.learn.sources.experience import divide

COLUMNS = {SAMPLE: np.dtype((np.float32, (1,))), REWARD: np.dtype(np.float32)}


class Tagged(toys.Counter):
    """Every observation is unique: a number, and a set whose length and elements follow from it."""

    observation_space = spaces.Dict(
        {
            "id": spaces.Box(0, 2**40, (1,), np.int64),
            "set": spaces.Sequence(spaces.Box(0, 2**40, (), np.int64), stack=True),
        }
    )

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.length, self.ends = self.np_random.integers(1, 7), self.np_random.choice(["terminated", "truncated"])
        return obs, info

    def observe(self):
        tag = self.np_random.integers(2**40)
        return {"id": np.array([tag]), "set": np.full(tag % 4, tag)}


def experience_of(batch):
    return next(divide(batch, set(batch.trajectory.inputs), {1}, {}))[1]


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 4), st.lists(st.integers(1, 9), min_size=1, max_size=10))
@settings(max_examples=60)
def test_replay_gives_only_what_happened_also_after_it_wraps_round_and_is_reloaded(seed, capacity, n_steps, lengths):
    policy, rng = canter.Policy(Tagged.observation_space, Tagged.action_space), np.random.default_rng(seed)
    replay, happened = ReplayBuffer(policy.model.obs.leaves, COLUMNS, capacity), {}
    with canter.Collector(Tagged, policy, num_envs=2, workers=0, seed=seed) as collector:
        for length in lengths:
            batch = collector.collect(length)
            replay.add(experience_of(batch))
            for n, t in np.ndindex(2, length):
                step = batch.action[t, n], batch.reward[t, n], batch.next_obs["id"][t, n, 0], batch.terminated[t, n]
                happened[batch.obs["id"][t, n, 0]] = step
    reloaded = ReplayBuffer(policy.model.obs.leaves, COLUMNS, capacity)
    reloaded.restore(replay.tensors())
    kept = list(happened)[-capacity:]
    for drawn in (replay.draw(rng, 600, n_steps), reloaded.draw(rng, 600, n_steps)):
        tags, sets = drawn.inputs["obs['id']"][:, 0], drawn.inputs["obs['set']"]
        steps, has_terminated = drawn.steps, drawn.terminated
        assert sets.values.tolist() == np.repeat(tags, tags % 4).tolist()
        assert len(set(tags[:600])) > 0.9 * len(kept)
        for row, tag in enumerate(tags[:600]):
            assert tag in kept
            assert drawn.columns[SAMPLE][row, 0, 0] == happened[tag][0]
            rewards = []
            while len(rewards) < n_steps and tag in kept:
                _, reward, tag, terminated = happened[tag]
                rewards.append(reward)
            assert drawn.columns[REWARD][row][drawn.valid[row]].tolist() == rewards
            assert (steps[row], tags[600 + row], has_terminated[row]) == (len(rewards), tag, terminated)


@given(st.integers(0, 999), st.integers(1, 9), st.lists(st.integers(1, 9), min_size=2, max_size=6))
@settings(max_examples=30)
def test_dropping_the_first_transitions_leaves_the_replay_that_never_had_them(seed, first, lengths):
    policy = canter.Policy(Tagged.observation_space, Tagged.action_space)
    replay, never = (ReplayBuffer(policy.model.obs.leaves, COLUMNS, 40) for _ in range(2))
    with canter.Collector(Tagged, policy, num_envs=2, workers=0, seed=seed) as collector:
        replay.add(experience_of(collector.collect(first)))
        replay.note_gap()
        for number, length in enumerate(lengths):
            experience = experience_of(collector.collect(length))
            replay.add(experience)
            never.add(experience)
            replay.drop_first(0 if number else 2 * first)
    slots = np.arange(len(never))
    ours, theirs = (one.windows(slots, 3, more=one.before(slots)) for one in (replay, never))
    assert len(replay) == len(never)
    assert ours.inputs["obs['id']"].tolist() == theirs.inputs["obs['id']"].tolist()
    assert ours.columns[REWARD].tolist() == theirs.columns[REWARD].tolist()


def test_each_observation_is_stored_once_in_its_own_dtype():
    picture = spaces.Box(0, 255, (20, 20), np.uint8)
    env = toys.toy(50, observation_space=picture, observe=lambda self: np.full((20, 20), self.count, np.uint8))
    policy = canter.Policy(picture, spaces.Discrete(2))
    replay = ReplayBuffer(policy.model.obs.leaves, COLUMNS, 200)
    with canter.Collector(env, policy) as collector:
        for _ in range(700):
            replay.add(experience_of(collector.collect(1)))
    assert sum(array.nbytes for array in replay.tensors().values()) < 1.1 * 200 * 400


def test_turn_based_transitions_are_joined_across_rollouts():
    policy = canter.Policy(toys.UNIT, spaces.Discrete(5))
    replay = ReplayBuffer(policy.model.obs.leaves, COLUMNS, 1000)
    with canter.Collector(toy_games.Turns, policy) as collector:
        for _ in range(100):
            if (batch := collector.collect(2)).active.any():
                replay.add(experience_of(batch))
        [logs] = collector.call("log")
    pairs = set()
    for log in logs.values():
        for (obs, _, _, following, terminated), after in zip(log, [*log[1:], None], strict=True):
            pairs.add((obs, following if terminated or after is None else after[3]))
    ends = replay.draw(np.random.default_rng(0), 5000, 2).inputs["obs"].reshape(2, -1)
    assert set(map(tuple, ends.T.tolist())) == pairs


def test_with_recency_the_newest_quarter_gets_half_of_the_draws_also_after_wrapping_round():
    policy = canter.Policy(Tagged.observation_space, Tagged.action_space)
    replay = ReplayBuffer(policy.model.obs.leaves, COLUMNS, 40)
    with canter.Collector(Tagged, policy, workers=0) as collector:
        for _ in range(5):
            replay.add(experience_of(batch := collector.collect(10)))
    drawn = replay.draw(np.random.default_rng(0), 10_000, 1, recency=1).inputs["obs['id']"][:10_000]
    assert 0.48 < np.isin(drawn, batch.obs["id"]).mean() < 0.52
    assert len(np.unique(drawn)) == 40
