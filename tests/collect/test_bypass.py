"""Stepping past the wrappers that only check changes nothing but the speed."""

import copy
import pickle
import sys
from functools import partial

import gymnasium
import mpe2  # noqa: F401 (It registers its envs.)
import numpy as np
import pettingzoo
import pytest
import toy_games
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.utils import BaseWrapper, wrappers

import canter
from canter.envs.bypass import Shortcut


class Blurred(toy_games.InARow):
    """Each look draws a random number, so one look more or less changes all that follows."""

    def observe(self, agent):
        return super().observe(agent) | {"board": self.rng.integers(2, size=(3, 3, 2), dtype=np.int8)}


class Doubles(BaseWrapper):
    def last(self, observe=True):
        obs, reward, *rest = self.env.last(observe)
        return obs, 2 * reward, *rest


def checked(env):
    return wrappers.OrderEnforcingWrapper(wrappers.AssertOutOfBoundsWrapper(wrappers.TerminateIllegalWrapper(env, -1)))


def spread(api, **kwargs):
    return pettingzoo.make(api, "mpe/simple_spread-v4", max_cycles=4, **kwargs)


GAMES = {
    "noughts": partial(pettingzoo.make, "aec", "classic/tictactoe-v3"),
    "four": partial(pettingzoo.make, "aec", "classic/connect_four-v3"),
    "blurred": lambda: checked(Blurred()),
    "under another": lambda: Doubles(checked(Blurred())),
    "spread by turns": partial(spread, "aec"),
    "spread": partial(spread, "parallel"),
    "continuous spread": partial(spread, "parallel", continuous_actions=True),
    "cart": partial(gymnasium.make, "CartPole-v1"),
}


def outcome(env, seed, slips, bypass_checks):
    """The transitions of legal play in which a share of the actions are any, or just outside the space."""
    rng = np.random.default_rng(seed)

    def act(obs, mask=None):
        count, space = len(obs["action_mask"] if isinstance(obs, dict) else obs), collector.action_space
        if isinstance(space, gymnasium.spaces.Box):
            return rng.uniform(-slips, 1, (count, *space.shape)).astype(np.float32)
        legal = obs["action_mask"] if isinstance(obs, dict) else np.ones((count, space.n))
        actions = (
            rng.random(legal.shape) * (legal | (rng.random((count, 1)) < slips) if isinstance(obs, dict) else 1)
        ).argmax(1)
        return np.where(rng.random(count) < slips / 30, space.n, actions)

    seen = []
    with canter.Collector(env, num_envs=2, workers=0, seed=seed, masks=False, bypass_checks=bypass_checks) as collector:
        collector.set_policy(act)
        for _ in range(12):
            try:
                batch = collector.collect(8)
            except Exception as error:
                seen.append(repr(error))
                continue
            seen += [
                batch.trajectory.outputs["reward"][batch.active],
                repr(batch.episodes),
                batch.terminated[batch.active],
            ]
            seen.append(
                [field[batch.active] for field in (batch.obs.values() if type(batch.obs) is dict else [batch.obs])]
            )
        return seen, collector.call("metadata")


@pytest.mark.parametrize("game", GAMES)
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), slips=st.sampled_from([0, 0.05, 0.3]))
def test_transitions_and_errors_are_the_same_with_illegal_moves_too(game, seed, slips):
    assert_same(*(outcome(GAMES[game], seed, slips, bypass) for bypass in (True, False)))


def wrappers_called(collector):
    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_qualname))
    try:
        collector.collect(2)
    finally:
        sys.setprofile(None)
    checks = "OrderEnforcing", "PassiveEnvChecker", "AssertOutOfBounds", "TerminateIllegal", "ClipOutOfBounds"
    return {name for name in called if name.startswith(checks) and name.endswith(".step")}


@pytest.mark.parametrize("game", GAMES)
def test_they_check_the_first_episode_and_are_then_passed_unless_the_user_says_not(game):
    for bypass in (True, False):
        with canter.Collector(GAMES[game], workers=0, bypass_checks=bypass) as collector:
            assert len(wrappers_called(collector)) >= 2
            collector.collect(episodes=3)
            assert bool(wrappers_called(collector)) is not bypass


def test_an_illegal_move_still_loses_the_game():
    with canter.Collector(GAMES["noughts"], workers=0, masks=True) as collector:
        collector.collect(episodes=3)
        env = collector._pool.backend.worker.env_batch.envs[0]
    assert isinstance(env, Shortcut)
    for own in (copy.deepcopy(env), pickle.loads(pickle.dumps(env)), env):
        own.reset()
        for action in (4, 4):
            own.last(), own.step(np.int64(action))
        assert (own.rewards, all(own.terminations.values())) == ({"player_1": 0, "player_2": -1}, True)


def test_a_subclass_is_not_passed_and_attributes_are_found_as_before():
    class Counts(gymnasium.wrappers.OrderEnforcing):
        steps = 0

        def step(self, action):
            self.steps += 1
            return super().step(action)

    with canter.Collector(lambda: Counts(gymnasium.make("CartPole-v1")), workers=0) as collector:
        collector.collect(200)
        assert (collector.call("steps"), collector.call("checked_step")) == ((200,), (True,))
