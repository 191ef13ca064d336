"""Critics that read more than the actor does."""

import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from toy_games import Comings, Turns, Weather
from toys import UNIT, Quiz

import canter
from canter.collect.sampler import RolloutSampler, open_pool
from canter.data.group import STATE
from canter.data.layout import Layout
from canter.envs.lookup import factories
from canter.envs.state import unpack_states
from canter.learn.sources.experience import divide


def sampled(env, steps, act_in="workers"):
    """Each agent's states and next states, over two rollouts of one env in a worker."""
    pool = open_pool(factories(env, 1, None), lambda count: [0], workers=1, masks=True, state=True)
    sampler, seen = RolloutSampler(pool, 0), {}
    sampler.set_actors([None], act_in)
    for batch in (sampler.sample(steps)[0] for _ in range(2)):
        batch.trajectory.outputs["policy"] = np.zeros(batch.reward.shape, int)
        [(_, experience)] = divide(batch, ["obs", STATE], [0], {})
        fields, index = unpack_states(Layout(batch.group.state_space, "state"), experience.inputs[STATE])
        states = np.column_stack(list(fields.values()))[index].tolist()
        for row, column in enumerate(experience.column):
            seen.setdefault(batch.agent[column], []).append((states[row], states[experience.next[row]]))
    pool.close()
    return seen, batch


@pytest.mark.parametrize("act_in", ["workers", "caller"])
def test_without_a_state_the_critic_gets_all_observations_with_the_absent_marked_and_the_true_final_one(act_in):
    seen, _ = sampled(Comings, 4, act_in)
    by_clock = [[0, 0, 0, 1, 1, 0], [1, 1, 0, 1, 1, 0], [2, 0, 0, 1, 0, 0], *([t, 0, t, 1, 0, 1] for t in (3, 4, 5, 6))]
    pairs = list(itertools.pairwise(by_clock))
    assert seen == {"stayer": pairs + pairs[:2], "leaver": pairs[:2] * 2, "joiner": pairs[3:]}


def test_in_a_game_of_turns_each_move_has_the_state_in_which_it_was_made_and_that_of_the_next():
    class WithState(Turns):
        def state(self):
            return np.float32([self.clock])

    seen, _ = sampled(WithState, 30)
    with canter.Collector(Turns) as collector:
        batch = collector.collect(60)
    for column, agent in enumerate(batch.agent):
        rows = batch.active[:, column]
        assert seen[agent] == list(
            zip(batch.obs[rows, column].tolist(), batch.next_obs[rows, column].tolist(), strict=True)
        )


def test_a_state_is_held_once_for_each_env_step():
    _, batch = sampled(Weather, 8)
    cells = pickle.loads(pickle.dumps(batch.trajectory)).inputs[STATE]
    assert all(one is other for one, other in cells[:-1])
    assert len({id(cell) for cell in cells[:-1].flat}) == 8


def explained_variance(env, central, **options):
    ppo, seen = canter.PPO(rollout_steps=32, central_critic=central, gae_lambda=1), []
    with canter.Trainer(env, ppo, workers=0, **options) as trainer:
        trainer.train(6000, lambda _, progress: seen.append(progress.by_policy["sailor"]["explained_variance"]))
    print(central, seen[-3:])
    return np.mean(seen[-3:])


@pytest.mark.slow
def test_only_a_central_critic_explains_a_value_that_only_the_state_tells(tmp_path):
    assert explained_variance(Weather, True, policy_for=str, out=tmp_path) > 0.9
    assert canter.load_policy(tmp_path, "sailor").act([0.0])[0] in (0, 1)
    with canter.load(tmp_path, Weather, workers=0) as loaded:
        assert loaded.evaluate(1).unfinished == 0


@pytest.mark.slow
def test_a_plain_critic_does_not_and_one_with_memory_and_all_observations_does():
    assert explained_variance(Weather, False, policy_for=str) < 0.3
    assert explained_variance(partial(Weather, False), True, policy_for=str, network=canter.Network(memory=8)) > 0.9


def test_a_central_critic_trains_with_masks_and_turns():
    with canter.Trainer("classic/tictactoe-v3", canter.PPO(central_critic=True)) as trainer:
        trainer.train(30_000)
        assert trainer.evaluate(100, lineup={"player_2": None}).mean > 0.7


def privileged():
    def ask(rng):
        return {"seen": np.float32([1]), "secret": (secret := rng.normal(size=1).astype(np.float32))}, secret[0]

    return Quiz(
        spaces.Dict({"seen": UNIT, "secret": UNIT}), spaces.Box(-1, 1), ask, lambda action, secret: float(secret)
    )


@pytest.mark.parametrize(
    ("algorithm", "metric", "low", "high"),
    [
        (canter.PPO(rollout_steps=16), "explained_variance", 0.9, 1),
        (canter.TD3(warmup_steps=64, rollout_steps=256), "critic_loss", 0, 0.1),
    ],
)
def test_critic_keys_reach_the_critic_and_the_policy_acts_without_them(algorithm, metric, low, high, tmp_path):
    seen = []
    with canter.Trainer(privileged, algorithm, critic_keys=["secret"], workers=0, out=tmp_path) as trainer:
        trainer.train(1024, lambda _, progress: seen.append(progress.metrics[metric]))
    assert low < seen[-1] < high
    assert canter.load_policy(tmp_path).act({"seen": [1.0]})[0].shape == (1,)
    canter.load(tmp_path, privileged, workers=0).close()


@pytest.mark.parametrize(
    ("algorithm", "keys", "told"),
    [
        (canter.PPO(central_critic=True), (), "name the critic's own fields in critic_keys"),
        (canter.PPO(), ["secrt"], "Did you mean 'secret'"),
        (canter.PPO(), ["secret", "seen"], "leaves the actor no field"),
    ],
)
def test_a_critic_with_nothing_more_to_read_is_refused(algorithm, keys, told):
    with pytest.raises(canter.UsageError, match=told):
        canter.Trainer(privileged, algorithm, critic_keys=keys, workers=0)
