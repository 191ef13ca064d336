"""Goals in hindsight."""

from collections import Counter

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_goals import BitFlipping, Walk

import canter
from canter.learn.sources.hindsight import ACHIEVED, DESIRED


def walked(rollout_steps, buffer_size, steps=90, **options):
    """A replay of walks, and what relabels it. The run never leaves its warm-up."""
    dqn = canter.DQN(
        her=4, rollout_steps=rollout_steps, buffer_size=buffer_size, warmup_steps=10**6, gamma=0.9, n_steps=5
    )
    with canter.Trainer(Walk, dqn, workers=0, **options) as trainer:
        trainer.train(steps)
    return trainer._policies.state("default").source.buffer, trainer._policies.populations[0]._hindsight


@settings(max_examples=8)
@given(st.integers(1, 9), st.sampled_from([23, 1000]), st.integers(1, 4), st.integers(1, 2))
def test_a_relabelled_transition_has_the_rewards_and_the_end_of_its_new_goal(rollout_steps, size, n_steps, num_envs):
    (replay, hindsight), rng = walked(rollout_steps, size, num_envs=num_envs), np.random.default_rng(0)
    count = 400
    drawn = replay.draw(rng, count, n_steps, between=True)
    held, old_goals = drawn.steps.copy(), drawn.inputs[DESIRED][:count, 0].copy()
    drawn = hindsight.relabelled(drawn, replay, rng)
    starts, goals = drawn.inputs[ACHIEVED][:count, 0], drawn.inputs[DESIRED][:, 0]
    assert 0.5 < (goals[:count] != old_goals).mean() < 0.87
    assert goals[count:].tolist() == [*goals[:count], *goals[:count].repeat(n_steps - 1)]
    for row, (start, goal) in enumerate(zip(starts, goals, strict=False)):
        assert goal == old_goals[row] or start < goal <= start // 100 * 100 + 6
        steps = int(min(held[row], goal - start))
        has_fallen = (start + steps) % 100 == 6 and start // 100 % 3 == 1
        assert (drawn.steps[row], drawn.terminated[row]) == (steps, start + steps == goal or has_fallen)
        assert drawn.columns["reward"][row][drawn.valid[row]].tolist() == [start + 1 + k - goal for k in range(steps)]


def test_a_goal_is_drawn_evenly_from_the_rest_of_its_episode_also_after_loading(tmp_path):
    replay, _ = walked(4, 1000, num_envs=2, out=tmp_path)
    with canter.load(tmp_path, Walk, workers=0) as loaded:
        for own in (replay, loaded._policies.state("default").source.buffer):
            goals = own.following(ACHIEVED, own.later(np.random.default_rng(0), np.full(5000, 1)))
            counts = Counter(goals[:, 0].tolist())
            assert sorted(counts) == [102, 103, 104, 105, 106]
            assert 900 < min(counts.values()) < max(counts.values()) < 1100


def test_an_env_without_goals_is_told_what_it_lacks_and_one_with_other_rewards_is_warned():
    with pytest.raises(canter.UsageError, match=r"achieved_goal.*desired_goal.*no method compute_reward"):
        canter.Trainer("Pendulum-v1", canter.TD3(her=4), workers=0)
    dqn = canter.DQN(her=4, warmup_steps=10**6)
    trainer = canter.Trainer(lambda: gymnasium.wrappers.TransformReward(Walk(), abs), dqn, workers=0)
    with trainer, pytest.warns(RuntimeWarning, match="compute_reward does not give the rewards that step gives"):
        trainer.train(1)


@pytest.mark.slow
def test_dqn_flips_15_bits_with_hindsight_and_not_without():
    successes = []
    for her in (4, 0):
        with canter.Trainer(
            BitFlipping, canter.DQN(her=her, gamma=0.9), info_keys=["is_success"], workers=0
        ) as trainer:
            trainer.train(40_000)
            successes.append(trainer.evaluate(200).score("is_success"))
    print(successes)
    assert (successes[0] >= 0.95, successes[1] < 0.05) == (True, True)
