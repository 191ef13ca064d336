"""A run does not lose work, give away secrets or go quietly wrong."""

import dataclasses
import json
import time
from functools import partial

import gymnasium
import numpy as np
import optax
import pytest
import toys
from gymnasium import spaces
from helpers import assert_same, script

import canter
from canter.plan.pilot import Budget
from canter.store.checkpoint import Checkpoint
from canter.train.budget import Countdown

TINY = canter.PPO(rollout_steps=8, minibatch_size=16, epochs=1)
SECRET = "made-up-key-123"


def licensed(api_key, length=3):
    return toys.Counter(length)


@pytest.mark.parametrize("network", [canter.Network(frames=2), canter.Network(memory=4)])
def test_a_policy_that_needs_its_state_refuses_a_call_that_omits_it(network):
    policy, obs = canter.Policy(toys.UNIT, spaces.Discrete(2), network=network), np.float32([1])
    for act, seen in ((policy.act, obs), (policy.act_batch, obs[None])):
        with pytest.raises(canter.UsageError, match="state=None"):
            act(seen)
        assert act(seen, act(seen, None)[1])[1].any()
    assert canter.Policy(toys.UNIT, spaces.Discrete(2)).act(obs)[1] is None


def test_a_mask_for_actions_that_are_partly_continuous_is_refused_by_name(tmp_path):
    policy = canter.Policy(toys.UNIT, spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1)]))
    with pytest.raises(canter.UsageError, match="all discrete"):
        policy.to_onnx(tmp_path / "policy.onnx", mask=True)


@pytest.mark.parametrize(
    ("target", "seconds", "unsaved", "is_due"),
    [
        (None, 100, (10**6, 9), False),
        (None, 100, (1, 10.5), True),
        (None, 86_400, (1, 301), True),
        (10_000, None, (800, 5), False),
        (10_000, None, (950, 5), True),
        (10**9, None, (1, 301), True),
    ],
)
def test_a_checkpoint_is_due_after_a_tenth_of_the_budget_or_five_minutes(target, seconds, unsaved, is_due):
    assert Countdown(Budget(target, seconds), 0).is_save_due(*unsaved, round_steps=100) == is_due


def test_a_slow_run_is_saved_as_it_goes_and_the_clock_does_not_change_its_weights(tmp_path):
    def dawdle(trainer, progress):
        stored.append(Checkpoint(tmp_path).header["counters"]["steps"])
        time.sleep(1.05)

    stored, policies = [], []
    for callback, out in ((dawdle, tmp_path), (None, None)):
        with canter.Trainer("CartPole-v1", TINY, num_envs=2, workers=0, out=out) as trainer:
            trainer.train(64, callback)
            policies.append(trainer.best_policy.params)
    assert stored[1:] == [32, 48, 64]
    assert_same(*policies)


def test_a_file_for_sharing_holds_no_secret_or_path_and_load_asks_for_what_it_lacks(tmp_path):
    kwargs = {"api_key": SECRET, "length": 5}
    with canter.Trainer(f"{__file__}:licensed", TINY, env_kwargs=kwargs, workers=0, out=tmp_path / "run") as trainer:
        trainer.train(1)
        file = trainer.save(tmp_path / "shared.safetensors")
    header = json.dumps(Checkpoint(file).header)
    assert not any(json.dumps(text)[1:-1] in header for text in (SECRET, str(tmp_path), __file__))
    with pytest.raises(canter.UsageError, match=r"\['api_key'\].*Pass them again"):
        canter.load(file, licensed, workers=0)
    for path, given in ((file, {"api_key": SECRET}), (tmp_path / "run", {})):
        with canter.load(path, f"{__file__}:licensed", env_kwargs=given, workers=0) as loaded:
            assert loaded.settings.env_kwargs == kwargs


def test_a_tracker_gets_no_secret_or_path(tmp_path):
    """Weights & Biases would also send the command line and the working folder by itself."""
    (work := tmp_path / "private-folder").mkdir()
    source = f"""
import canter, toys
sys.argv += ["--env-kwargs", "api_key={SECRET}"]
options = dict(env_kwargs=dict(api_key="{SECRET}"), workers=0, num_envs=1)
with canter.Trainer(lambda api_key: toys.Counter(), canter.PPO(rollout_steps=8), **options) as first:
    file = first.save({str(work / "first.safetensors")!r})
logger = canter.WandbLogger(project="shop", dir={str(tmp_path)!r})
with canter.Trainer(lambda api_key: toys.Counter(), start_from=file, loggers=[logger], **options) as trainer:
    trainer.train(8)
"""
    assert script(work, source).wait() == 0
    sent = b"".join(file.read_bytes() for file in (tmp_path / "wandb").glob("offline-run-*/*.wandb"))
    assert b"first.safetensors" in sent
    assert SECRET.encode() not in sent
    assert b"private-folder" not in sent


def test_a_patched_optimiser_is_never_served_from_the_cache(monkeypatch):
    def weights():
        with canter.Trainer("CartPole-v1", TINY, num_envs=4, workers=0) as trainer:
            trainer.train(64)
            return trainer.policy.params["actor/0/w"]

    usual = weights()
    monkeypatch.setattr(optax, "adam", partial(optax.adam, b1=0.1))
    assert not np.array_equal(weights(), usual)


def test_an_optimiser_may_multiply_gradients_by_matrices():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithMuon(canter.PPO):
        def networks(self):
            networks = super().networks().items()
            return {name: dataclasses.replace(one, optimizer=optax.contrib.muon) for name, one in networks}

    with canter.Trainer("CartPole-v1", WithMuon(rollout_steps=8, epochs=4), workers=0) as trainer:
        assert trainer.train(256).metrics["kl"] > 0


def test_a_plain_mean_in_a_loss_of_ones_own_leaves_out_the_padding():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Plain(canter.OnPolicyAlgorithm):
        def targets(self, rollout):
            return {"weight": rollout.reward, "pay": rollout.reward.mean()}

        def loss(self, batch):
            return (-batch.log_prob * batch.targets["weight"]).mean()

    with canter.Trainer("CartPole-v1", Plain(rollout_steps=37), num_envs=3, normalize=False, workers=0) as trainer:
        assert trainer.train(1).metrics["pay"] == pytest.approx(1)


def test_stacked_frames_of_float64_act_the_same_in_the_caller():
    env = toys.toy(
        observation_space=spaces.Box(0, 9, (3,), np.float64), observe=lambda self: np.full(3, self.count / 1)
    )
    with canter.Trainer(env, TINY, network=canter.Network(frames=4), act_in="caller", workers=0) as trainer:
        assert trainer.train(256).metrics["kl"] < 0.01


def test_ppo_starts_from_the_actor_of_a_clone(tmp_path):
    seen = np.random.default_rng(0).uniform(-0.2, 0.2, (200, 4)).astype(np.float32)
    log = {"obs": seen, "action": seen[:, 2] > 0, "terminated": np.ones(200)}
    with canter.Trainer("CartPole-v1", canter.BC(), demonstrations=log, out=tmp_path, eval_every=0) as clone:
        clone.train(updates=250)
    with canter.Trainer("CartPole-v1", TINY, start_from=tmp_path, workers=0) as trainer:
        assert_same(trainer.policy.act_batch(seen)[0], clone.policy.act_batch(seen)[0])
        trainer.train(1)


class Shifts(gymnasium.vector.VectorEnv):
    """Episodes of three steps, which reset in the step that ends them. The first pays 10, and the last costs 1."""

    num_envs, single_observation_space, single_action_space = 2, toys.UNIT, spaces.Discrete(2)

    def __init__(self, metadata, final_key):
        self.metadata, self.final_key = metadata, final_key

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return np.zeros((2, 1)), {}

    def step(self, actions):
        reward, self.clock = 1 if self.clock else 10, (self.clock + 1) % 3
        ended = np.full(2, self.clock == 0)
        final = {self.final_key: np.full((2, 1), 3.0)} if self.final_key and ended.all() else {}
        return np.full((2, 1), self.clock), np.full(2, reward), ended, ended & False, {"cost": 1.0 * ended} | final


@pytest.mark.parametrize(
    ("metadata", "final_key"), [({}, "final_obs"), ({"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}, None)]
)
def test_a_batched_env_that_resets_in_the_same_step_loses_no_reward_or_cost(metadata, final_key):
    limits = ["cost <= 0.5", "sum(cost) <= 0.5"]
    with canter.Trainer(partial(Shifts, metadata, final_key), TINY, constraints=limits, workers=0) as trainer:
        summary, scored = trainer.train(64), trainer.evaluate(4)
    assert (summary.mean_return, scored.mean) == (12, 12)
    assert [one.value for one in (*summary.constraints.values(), *scored.constraints.values())] == [1] * 4


def test_a_batched_env_whose_mode_cannot_be_told_is_refused():
    with canter.Trainer(partial(Shifts, {}, None), TINY, workers=0) as trainer:
        with pytest.raises(canter.ContractError, match="autoreset_mode"):
            trainer.train(64)
        assert trainer.steps == 0


def test_a_rule_is_not_asked_to_act_on_the_observation_that_ends_an_episode():
    env, plan = partial(gymnasium.vector.SyncVectorEnv, [toys.Counter] * 2), [1, 0, 1]
    with canter.Trainer(env, baseline=lambda obs, mask: plan[int(obs[0])], workers=0) as trainer:
        assert trainer.evaluate(6).baseline.returns == [6] * 6


def test_an_env_with_a_cost_as_its_sixth_value_is_told_where_the_cost_goes():
    env = toys.toy(step=lambda self, action: (self.observe(), 1.0, 0.0, False, False, {}))
    with pytest.raises(canter.ContractError, match="cost"), canter.Trainer(env, TINY, workers=0) as trainer:
        trainer.train(1)
