"""A callable or a PyTorch module that acts in the workers."""

import os
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from toy_games import Turns

import canter


def coin_module():
    class Coin(torch.nn.Module):  # Inside a function, it travels by value, as a script's class does.
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.Linear(4, 1)

        def forward(self, obs):
            logit = self.dense(obs)[:, 0]
            return torch.rand(len(obs)).round().long(), {"logit": logit, "pid": torch.full((len(obs),), os.getpid())}

    torch.manual_seed(0)
    return Coin()


def test_a_module_acts_in_the_workers_with_the_weights_last_sent_and_draws_that_repeat():
    module = coin_module()
    with canter.Collector("CartPole-v1", module, num_envs=2, workers=2, act_in="workers") as collector:
        first = collector.collect(64)
        np.testing.assert_allclose(
            first.extras["logit"], module.dense(first.to_torch().obs)[..., 0].detach(), atol=1e-6
        )
        assert len({os.getpid(), *first.extras["pid"][0]}) == 3
        assert (first.action[:, 0] != first.action[:, 1]).any()
        with torch.no_grad():
            module.dense.weight.zero_(), module.dense.bias.fill_(7)
        assert (collector.collect(4).extras["logit"] != 7).all()
        stream = collector.stream(8)
        next(stream)
        collector.set_policy(module)
        later = list(islice(stream, 40))
        assert (later[-1].extras["logit"] == 7).all()
        assert all(batch.continues.all() or batch.obs[0, 0, 2] < 0.05 for batch in later)
    with canter.Collector("CartPole-v1", coin_module(), workers=1, act_in="workers") as collector:
        assert collector.collect(64).action[:, 0].tolist() == first.action[:, 0].tolist()


def test_a_module_in_the_caller_may_take_tensors_or_numpy_arrays():
    class OnArrays(torch.nn.Module):
        def forward(self, obs):
            return (torch.from_numpy(obs)[:, 2] > 0).long()

    for module in (coin_module(), OnArrays()):
        with canter.Collector("CartPole-v1", module) as collector:
            assert set(collector.collect(30).action.ravel()) == {0, 1}
            assert collector.act_in == "caller"


def test_a_function_gives_the_same_steps_in_the_workers_as_in_the_caller():
    def policy(obs, mask):
        return np.zeros(len(obs), int) if mask is None else mask.argmax(-1), {"seen": obs * 2}

    batches = []
    for act_in in ("caller", "workers"):
        with canter.Collector(Turns, policy, num_envs=3, workers=2, act_in=act_in) as collector:
            batches.append(collector.collect(12))
    ours, theirs = batches
    assert ours.episodes == theirs.episodes != []
    assert set(ours.policy[ours.active]) == {"default"}
    np.testing.assert_array_equal(ours.extras["seen"], theirs.extras["seen"])


def test_a_policy_that_cannot_be_pickled_is_refused_and_the_old_one_stays():
    lock = threading.Lock()
    with canter.Collector("CartPole-v1", lambda obs: np.ones(len(obs), int), act_in="workers") as collector:
        with pytest.raises(canter.UsageError, match="The policy cannot be sent to a worker"):
            collector.set_policy(lambda obs: lock)
        assert collector.collect(5).action.all()
