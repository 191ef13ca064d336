"""What the pilot's trials find: the horizon, where to start, whether to pair, and what is left at the end of a run."""

from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import canter
from canter.diagnose.control_checks import chatter
from canter.learn.interface.facts import Effects
from canter.plan.pilot import Budget
from canter.plan.plan import make_plan
from canter.plan.probe import _is_mostly_luck


class Task(gymnasium.Env):
    """A subclass gives `pay(action)`, and keeps what it shows in `seen`."""

    observation_space, action_space, length = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,)), 100

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen, self.past, self.level = 0.0, [], self.np_random.normal()
        return np.float32([self.seen]), {}

    def step(self, action):
        self.past.append(float(np.ravel(action)[0]))
        reward = self.pay(self.past[-1])
        return np.float32([self.seen]), reward, False, len(self.past) == self.length, {}


class Invest(Task):
    """An action costs at once and pays `delay` steps later. The money shows, so twins never become alike again."""

    delay, is_seeded = 20, True

    def pay(self, action):
        noise = (self.np_random if self.is_seeded else np.random.default_rng(id(self.past))).normal(0, 0.1)
        reward = 4 * (self.past[-1 - self.delay] if len(self.past) > self.delay else 0) - action + noise
        self.seen += reward
        return reward


class Leaky(Task):
    length = 1000

    def pay(self, action):
        self.seen = 0.85 * self.seen + action
        return self.seen


class Order(Task):
    action_space, length, best = spaces.Box(0, 3000, (1,)), 20, 20

    def pay(self, action):
        self.seen = self.np_random.uniform(0.7, 1.3)
        return -abs(action - self.best * self.seen)


class Bill(Task):
    """Nearly all of the reward is the episode's `level`, which is not shown."""

    length = 40

    def pay(self, action):
        self.seen = self.np_random.normal()
        return 100 * self.level - (action - 0.3) ** 2


def planned(env, steps=200_000, **settings):
    with canter.Trainer(env, workers=0, **settings) as trainer:
        run, budget = trainer._planner._given, Budget(steps)
        return make_plan(run, trainer._resources.envs.measured(run, budget, 0), budget)


@pytest.mark.parametrize("is_seeded", [True, False])
@pytest.mark.parametrize("delay", [8, 20, 60])
def test_the_horizon_covers_a_delayed_reward(delay, is_seeded):
    gamma = planned(partial(Invest, delay=delay, is_seeded=is_seeded)).run.algorithm.gamma
    assert 0.5 < gamma**delay < 0.8


def test_the_horizon_ends_where_an_effect_has_faded_however_long_the_episodes():
    plan = planned(Leaky)
    assert plan.probed.effects.reach == pytest.approx(np.log(0.1) / np.log(0.85), abs=4)
    assert 0.9 < plan.run.algorithm.gamma < 0.985


def test_an_effect_that_shows_only_in_the_last_reward_is_not_taken_to_have_faded():
    class Harvest(Task):
        length = 160

        def pay(self, action):
            return sum(self.past) if len(self.past) == self.length else -0.1 * action

    assert planned(Harvest).probed.effects.reach is None


@pytest.mark.parametrize(
    ("attributes", "best"),
    [
        ({}, 20),
        ({"action_space": spaces.Box(0, 3000, (1,), np.int64)}, 20),
        ({"action_space": spaces.Box(-3000, 3000, (1,)), "best": -20}, -20),
        ({"best": 1400}, None),
        ({"best": 0}, None),
    ],
)
def test_a_policy_starts_at_the_best_constant_only_if_that_is_a_small_part_of_the_range(attributes, best):
    start = planned(partial(Order, **attributes)).run.start_action
    assert start == (() if best is None else pytest.approx((best,), rel=0.5))


@pytest.mark.parametrize("env", ["HalfCheetah-v5", "Hopper-v5", "MountainCarContinuous-v0"])
def test_a_robot_whose_actions_only_cost_at_first_still_explores_its_whole_range(env):
    run = planned(env).run
    assert (run.start_action, run.pair_episodes) == ((), False)


def test_the_start_holds_through_saving_resuming_and_export_and_can_be_set_or_turned_off(tmp_path):
    with canter.Trainer(Order, canter.PPO(gamma=0.9), workers=0, out=tmp_path, total_steps=100_000) as trainer:
        assert "start_action" in trainer.train(1).choices
        action, _ = trainer.policy.act([1.0])
    assert 5 < action[0] < 40
    with canter.load(tmp_path, Order, workers=0) as trainer:
        assert trainer.policy.act([1.0])[0] == action
        session = onnxruntime.InferenceSession(trainer.policy.to_onnx(tmp_path / "policy.onnx"))
        assert session.run(None, {"obs": np.float32([[1]])})[0][0] == pytest.approx(action, rel=1e-4)
        assert "pilot" not in {name for name, share in trainer.train(1).time_shares.items() if share}
    for given, first in (([], 1500), (70, 70)):
        with canter.Trainer(Order, workers=0, start_action=given) as trainer:
            assert trainer.policy.act([1.0])[0] == pytest.approx([first])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"start_action": [1, 2]}, "needs one number, or 1"),
        ({"start_action": float("nan")}, "start_action must be a number"),
        ({"start_action": 4000}, "outside the action space"),
        ({"start_action": 20, "algorithm": canter.SAC()}, "on-policy"),
    ],
)
def test_a_start_that_cannot_be_used_is_refused(settings, cause):
    with pytest.raises(canter.UsageError, match=cause):
        canter.Trainer(Order, workers=0, **settings).close()


def test_an_env_that_fails_on_a_constant_action_still_trains():
    class Jams(Order):
        def pay(self, action):
            if len(self.past) > 9 and set(self.past) == {0}:
                raise RuntimeError("jammed")
            return super().pay(action)

    assert planned(Jams).probed.constant is None


def test_episodes_are_paired_where_the_seed_decides_the_reward_unless_any_seed_gives_the_first_day():
    class FirstDay(Bill):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=None if seed is None else 0)

        def pay(self, action):
            return super().pay(action) + 100 * self.seen

    assert [planned(env).run.pair_episodes for env in (Bill, FirstDay, Leaky)] == [True, False, False]


def test_rounding_errors_that_outlast_a_reset_do_not_stop_pairing_or_paired_verdicts():
    class Drifts(Bill):
        errors = np.random.default_rng(0)

        def pay(self, action):
            return super().pay(action) * (1 + 1e-12 * self.errors.normal())

    assert planned(Drifts).run.pair_episodes
    with canter.Trainer(Drifts, workers=0, baseline=lambda obs, mask: np.float32([1])) as trainer:
        difference = trainer.evaluate(30).versus_baseline
    assert (difference.is_paired, difference.verdict) == (True, "better")


def test_the_penalty_starts_halfway_to_a_bound():
    space = spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))
    head = canter.Policy(Task.observation_space, space).model.head
    assert head.overshoot(np, np.float32([[0.4, 9], [-2.5, 9]])).tolist() == [0, 4]


def findings(env, algorithm, **settings):
    with canter.Trainer(env, algorithm, workers=0, **settings) as trainer:
        return {finding.kind: finding.message for finding in trainer.train(120_000).findings}


def test_a_run_says_that_it_is_below_a_constant_and_that_actions_explain_little():
    found = findings(Bill, canter.PPO(learning_rate=1e-9, epochs=1))
    assert "always taking the action 0.125" in found["below_constant"]
    assert "less than 1%" in found["actions_explain_little"]
    assert "chatter" not in found


def test_a_run_says_that_its_control_chatters():
    class Flips(Task):
        length = 30

        def pay(self, action):
            reward, self.seen = action * self.seen, -self.seen or 1.0
            return reward

    found = findings(Flips, canter.PPO(epochs=1))
    assert found.keys() & {"chatter", "below_constant", "actions_explain_little"} == {"chatter"}


@pytest.mark.parametrize(("change", "reversals", "count"), [(50, 190, 1), (50, 130, 0), (5, 190, 0)])
def test_chatter_takes_both_reversals_and_size(change, reversals, count):
    sums = np.array([[200.0], [change], [reversals]])
    assert len(list(chatter(Task.action_space, *sums))) == count


@pytest.mark.parametrize(
    ("luck", "share", "pairs"), [(0.8, 0.9, True), (0.6, 0.1, True), (0.6, 0.5, False), (0.3, 0.1, False)]
)
def test_less_luck_in_the_rewards_is_enough_to_pair_where_actions_explain_little_of_the_returns(luck, share, pairs):
    assert _is_mostly_luck(Effects(luck, share, 0, None, None)) is pairs
