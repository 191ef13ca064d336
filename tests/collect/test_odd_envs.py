"""What an env is given is its own, and what it returns in an odd form works or is named."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pettingzoo
import pytest
import toy_games
import toys
from gymnasium import spaces
from helpers import assert_same

import canter
from canter.collect import batch_builder


class Popper(toys.Counter):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([options.pop("level", 0) if options else 0]), {}

    def take(self, queue=None):
        return (self.queue if queue is None else queue).pop()


@pytest.mark.parametrize("workers", [0, 2])
def test_each_env_gets_its_own_options_values_and_arguments(workers):
    with canter.VectorEnv([Popper] * 4, workers=workers) as envs:
        assert envs.reset(options={"level": 7})[0].ravel().tolist() == [7] * 4
        assert envs.call("take", [1, 2]) == (2,) * 4
    with canter.Collector(Popper, num_envs=4, workers=workers) as collector:
        collector.set_attr("queue", [1, 2])
        assert collector.call("take") == (2,) * 4


def test_a_mask_that_is_an_array_is_read_afresh_at_each_step():
    def observe(self):
        self.action_masks = np.arange(2) == self.count % 2
        return [self.count]

    with canter.Collector(toys.toy(50, observe=observe)) as collector:
        assert collector.collect(20).action.ravel().tolist() == [0, 1] * 10


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"reset": lambda self: ([0], {})}, "reset takes no seed"),
        ({"step": lambda self, action: ([0], 0.0, np.zeros(2, bool), False, {})}, "terminated: expected True or False"),
        ({"info": lambda self: ["x"]}, "info: expected a dict, got list"),
    ],
)
def test_an_odd_form_from_a_gymnasium_env_is_named(parts, message):
    with pytest.raises(canter.ContractError, match=f"env 0, .*{message}"):
        canter.Collector(toys.toy(**parts), info_keys=["x"]).collect(1)


class Pair(pettingzoo.ParallelEnv):
    """Episodes of one step. `changes` replaces parts of what `step` returns. Only `a` has a mask."""

    possible_agents = ("a", "b")

    def __init__(self, **changes):
        self.metadata, self.changes = {}, changes

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "a" else 3)

    def reset(self, seed=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {"a": {"action_mask": np.int8([0, 1])}, "b": {}}

    def step(self, actions):
        parts = {"observations": 0, "rewards": 1.0, "terminations": True, "truncations": False, "infos": {}}
        return tuple(self.changes.get(name, dict.fromkeys(self.agents, value)) for name, value in parts.items())


def test_only_some_agents_need_have_masks():
    with canter.Collector(Pair) as collector:
        masked, free = collector.collect(40)
    assert (set(masked.action.ravel()), set(free.action.ravel())) == ({1}, {0, 1, 2})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (partial(Pair, rewards=1.0), "rewards: expected a dict with an entry for each agent, got 1.0"),
        (partial(Pair, terminations=True), "terminations: expected a dict"),
        (partial(Pair, terminations={"__all__": True}), "terminations: '__all__' is RLlib's"),
        (type("Odd", (Pair,), {"action_space": spaces.Discrete(2)}), "action_space must be a method"),
    ],
)
def test_an_odd_form_from_a_parallel_env_is_named(env, message):
    with pytest.raises((canter.ContractError, canter.UsageError), match=message):
        canter.Collector(env).collect(2)


def test_an_env_in_a_file_is_found_beside_a_pettingzoo_that_has_no_registry(monkeypatch):
    for name in ("env_registry", "make", "spec", "aec_registry"):
        monkeypatch.delattr(sys.modules["pettingzoo"], name, raising=False)  # Older releases have none already.
    with canter.Collector(f"{toys.__file__}:Counter") as collector:
        assert collector.collect(3).reward.sum() == 6


def test_building_compares_no_env_with_every_other():
    class Counted(toys.Counter):
        looks = 0

        @property
        def unwrapped(self):
            Counted.looks += 1
            return self

    canter.Collector(Counted, num_envs=300, workers=0).close()
    assert Counted.looks < 10 * 300
    with pytest.raises(canter.UsageError, match="env 1 returned an env that is already in use"):
        canter.Collector(lambda env=toys.Counter(): env, num_envs=2, workers=0)  # noqa: B008


class Relay(pettingzoo.AECEnv):
    """A thousand agents move in turn, for ever."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, list(range(1000))
        self.infos = {}

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (50,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.clock = self.possible_agents, 0, 0

    def step(self, action):
        self.clock += 1
        self.agent_selection = self.clock % 1000

    def last(self):
        return np.full(50, self.clock, np.float32), 1.0, False, False, {}


def test_a_turn_based_batch_grows_with_its_moves_and_not_with_its_agents():
    with canter.Collector(Relay) as collector:
        tracemalloc.start()
        batch = collector.collect(8192)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (batch.active.sum(), set((batch.next_obs - batch.obs)[batch.active].ravel())) == (8193 - 1000, {1000})
    assert (batch.nbytes < 3e6, peak < 100e6) == (True, True)  # A row for each agent at each move would take 1.6 GB.


@pytest.mark.parametrize("asked", [{"steps": 60}, {"episodes": 9}])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_is_the_same_when_its_steps_are_taken_in_pieces(asked, workers, monkeypatch):
    def collect():
        with canter.Collector(toy_games.Turns, num_envs=2, workers=workers) as collector:
            batches = [collector.collect(**asked) for _ in range(2)]
        return [
            (b.obs, b.action, b.reward, b.next_obs[b.active], b.terminated, b.continues, repr(b.episodes))
            for b in batches
        ]

    whole = collect()
    monkeypatch.setattr(batch_builder, "_PIECE_BYTES", 2000)
    assert_same(collect(), whole)


def test_a_rollout_that_cannot_fit_is_refused():
    with canter.Collector(toys.Counter) as collector, pytest.raises(canter.UsageError, match="Lower steps"):
        collector.collect(10**12)
