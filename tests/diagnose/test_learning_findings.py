"""Each finding about learning is raised by a broken env or setting, and its advice mends the run."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import canter

OF_SPEED = ("slow_learner", "straggler", "repeated_compiles", "contract", "step_time_grows")
FAST = canter.PPO(epochs=2, minibatch_size=256, learning_rate=3e-3)


class Walk(gymnasium.Env):
    """A line, with a goal at one end or the other. Each argument breaks or mends one thing."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, far=2, shaped=True, blind=False, deaf=False, limit=10, obs_unit=1.0, reward_unit=1.0):
        vars(self).update(far=far, shaped=shaped, blind=blind, deaf=deaf, limit=limit, units=(obs_unit, reward_unit))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.steps = self.far * self.np_random.choice([-1, 1]), 0
        return self.observe(), {}

    def step(self, action):
        before, self.steps = abs(self.at), self.steps + 1
        self.at += 2 * (self.np_random.integers(2) if self.deaf else int(action)) - 1
        reward = before - abs(self.at) if self.shaped else self.at == 0
        if self.at == 0:
            self.at = self.far * self.np_random.choice([-1, 1])
        return self.observe(), float(reward) * self.units[1], False, self.steps == self.limit, {}

    def observe(self):
        return np.float32([0 if self.blind else (np.sign(self.at) + 3) * self.units[0]])


class Cue(Walk):
    """Shows which way to go only at first, and pays only on the last of three steps."""

    def step(self, action):
        self.steps += 1
        over = self.steps == 3
        return np.float32([0]), 10.0 * (over and (action == 1) == (self.at < 0)), over, False, {}


class Order(Walk):
    action_space = spaces.Box(10, 14, (1,))

    def step(self, action):
        return self.observe(), 10 - 5 * abs(float(action[0]) - 12), True, False, {}


class Largest(Walk):
    """Action i picks item i. The largest pays."""

    action_space = spaces.Discrete(4)

    def __init__(self, places=False):
        super().__init__()
        item = {"size": spaces.Box(0, 1, ())} | ({"place": spaces.Discrete(4)} if places else {})
        self.observation_space = spaces.Sequence(spaces.Dict(item), stack=True)

    def observe(self):
        self.sizes = self.np_random.random(4, np.float32)
        return {"size": self.sizes, "place": np.arange(4)}

    def step(self, action):
        reward = 10.0 * (action == self.sizes.argmax())
        return self.observe(), reward, True, False, {}


def run(env, algorithm=FAST, steps=20_000, stop_at=None, **options):
    """The kinds of finding about learning, and the last mean return."""
    with canter.Trainer(env, algorithm, workers=0, **options) as trainer:
        summary = trainer.train(steps, lambda _, progress: all(one.kind != stop_at for one in progress.findings))
    return [one.kind for one in summary.findings if one.kind not in OF_SPEED], summary.mean_return


def ppo(**settings):
    return {"algorithm": canter.PPO(**{"epochs": 2, "minibatch_size": 256, "learning_rate": 3e-3} | settings)}


def dqn(rate):
    return {
        "algorithm": canter.DQN(learning_rate=rate, gamma=0.5, target_interval=256, updates=64, warmup_steps=256),
        "steps": 10_000,
    }


def td3(rate):
    return {"algorithm": canter.TD3(learning_rate=rate, updates=8, n_steps=1), "network": canter.Network(hidden=(8,))}


CASES = {  # The broken run, and what following the advice changes. Most are then worth 10.
    "constant_reward": ({"env": partial(Walk, far=50, shaped=False)}, {"env": partial(Walk, far=50)}),
    "constant_observation": ({"env": partial(Walk, blind=True)}, {"env": Walk}),
    "endless_episodes": (
        {"env": partial(Walk, limit=-1), "num_envs": 1, **ppo(rollout_steps=2048), "steps": 21_000},
        {"env": lambda: wrappers.TimeLimit(Walk(limit=-1), 10)},
    ),
    "unscaled_observation": ({"env": partial(Walk, obs_unit=1e4), "normalize": False}, {"normalize": True}),
    "unscaled_reward": ({"env": partial(Walk, reward_unit=1e12), "normalize": False}, {"normalize": True}),
    "stateful_wrapper": ({"env": lambda: wrappers.NormalizeObservation(Walk())}, {"env": Walk}),
    "reward_wrapper": ({"env": lambda: wrappers.ClipReward(Walk(), -0.1, 0.1)}, {"env": Walk}),
    "action_indexes_set": (
        {"env": Largest, "steps": 40_000, "network": canter.Network(pointer="")},
        {"env": partial(Largest, places=True)},
    ),
    "updates_too_large": (
        {"env": "CartPole-v1", **ppo(learning_rate=0.3)},
        {**ppo(learning_rate=0.03), "least": 100},
    ),
    "updates_too_small": ({"env": Walk, **ppo(learning_rate=1e-7), "steps": 30_000}, ppo(learning_rate=1e-3)),
    "policy_collapsed": ({"env": Order, **td3(1.0)}, td3(0.1)),
    # The bonus keeps the blind policy from settling on one side, which the first observation would then foretell.
    "critic_explains_nothing": (
        {"env": Cue, "steps": 3e5, "network": canter.Network(memory=0), **ppo(entropy_coef=0.1)},
        {"network": canter.Network(memory=8), "steps": 25_000},
    ),
    "q_values_diverge": ({"env": Walk, **dqn(3.0)}, dqn(0.003)),
    "evaluation_below_training": (
        {"env": Walk, "eval_env": partial(Walk, obs_unit=-1), "eval_every": 2048},
        {"env": [Walk, partial(Walk, obs_unit=-1)] * 8, "steps": 40_000, **ppo(epochs=8)},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_a_broken_run_gets_its_finding_and_the_advice_mends_it(kind):
    broken, advice = CASES[kind]
    assert run(**broken, stop_at=kind)[0][-1:] == [kind]
    mended = broken | advice
    least = mended.pop("least", 7)
    found, returned = run(**mended)
    assert not found
    assert returned > least


@pytest.mark.parametrize(
    ("env", "kinds"),
    [
        (partial(Walk, far=50, shaped=False, limit=60), ["constant_reward", "actions_ignored"]),
        (partial(Walk, blind=True), ["constant_observation"]),
        (partial(Walk, deaf=True), ["actions_ignored"]),
        (lambda: wrappers.NormalizeReward(Walk()), ["stateful_wrapper"]),
        (lambda: gymnasium.vector.SyncVectorEnv([lambda: wrappers.NormalizeReward(Walk())] * 2), ["stateful_wrapper"]),
        (Largest, ["action_indexes_set"]),
        (partial(Largest, places=True), []),
        (Walk, []),
    ],
)
def test_the_doctor_finds_what_stops_an_env_from_being_learnt(env, kinds):
    found = [finding.kind for finding in canter.doctor(env, seconds=1.5).findings]
    assert [kind for kind in found if kind != "step_time_grows"] == kinds  # Other tests may slow the machine meanwhile.


def test_a_loaded_policy_that_never_fails_is_not_told_that_its_reward_is_constant(tmp_path):
    env = partial(Walk, far=50, shaped=False)
    with canter.Trainer(env, FAST, workers=0, out=tmp_path) as trainer:
        trainer.train(1)
    with canter.load(tmp_path, env=env, workers=0) as trainer:
        assert "constant_reward" not in [finding.kind for finding in trainer.train(6000).findings]


def test_sacs_early_entropy_bonus_is_not_taken_for_divergence():
    class Wide(Walk):
        action_space = spaces.Box(-1, 1, (6,))

        def step(self, action):
            return super().step(action[0] > 0)

    sac = canter.SAC(learning_rate=3e-3, tau=0.1, minibatch_size=32)
    options = {"normalize": False, "network": canter.Network(hidden=(16,)), "workers": 0, "seed": 0}
    with canter.Trainer(partial(Wide, reward_unit=0.02), sac, **options) as trainer:
        assert "q_values_diverge" not in [finding.kind for finding in trainer.train(6200).findings]


def test_a_critic_is_not_blamed_for_inputs_that_are_out_of_scale():
    assert run(partial(Cue, obs_unit=1e4), steps=90_000, normalize=False)[0] == ["unscaled_observation", "stalled"]


def test_a_critic_is_not_blamed_for_a_sparse_reward():
    class Rare(Cue):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward * (self.np_random.random() < 0.1), *rest

    assert run(Rare, steps=90_000)[0] == ["stalled"]
