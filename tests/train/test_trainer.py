import csv
import json
import signal
import time
from functools import partial

import jax
import numpy as np
import pytest
import toys
from helpers import assert_same, planned, script

import canter

QUICK = canter.PPO(rollout_steps=16, minibatch_size=32, epochs=2)


def weights(algorithm=QUICK, env="CartPole-v1", **options):
    with canter.Trainer(env, algorithm, **{"num_envs": 4, "workers": 2} | options) as trainer:
        trainer.train(400)
        return trainer.policy.params["actor/0/w"]


def test_a_seed_repeats_a_run_bit_for_bit_whatever_evaluations_and_folders_come_between(tmp_path):
    first = weights(seed=1)
    assert_same(weights(seed=1, eval_every=64, eval_episodes=1, out=tmp_path), first)
    assert not np.array_equal(weights(seed=2), first)


def test_runs_with_neighbouring_seeds_share_no_env():
    seeds = set()
    for seed in (0, 1):
        with canter.Trainer(toys.Counter, num_envs=8, workers=0, seed=seed) as trainer:
            seeds.update(env.np_random_seed for env in trainer._resources.envs.pool.backend.worker.env_batch.envs)
    assert len(seeds) == 16


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (QUICK, "CartPole-v1"),
        (canter.DQN(rollout_steps=16, warmup_steps=0), "CartPole-v1"),
        (canter.SAC(rollout_steps=16, warmup_steps=0, updates=2), "Pendulum-v1"),
    ],
)
def test_overlap_repeats_bit_for_bit(algorithm, env):
    assert_same(weights(algorithm, env, overlap=True), weights(algorithm, env, overlap=True))


@pytest.mark.slow
def test_overlap_acts_with_weights_one_round_old_and_still_learns():
    divergences = {False: [], True: []}
    for overlap, own in divergences.items():
        with canter.Trainer(
            "CartPole-v1", canter.PPO(epochs=1, minibatch_size=2048, learning_rate=1e-2), overlap=overlap
        ) as trainer:
            trainer.train(3 * 2048, lambda _, progress, own=own: own.append(progress.metrics["kl"] > 1e-6))
    assert divergences == {False: [False, False, False], True: [False, True, True]}
    with canter.Trainer("CartPole-v1", overlap=True, workers=2) as trainer:
        trainer.train(100_000)
        assert trainer.evaluate().mean > 400


def test_steps_round_up_to_whole_rounds_and_a_callback_can_stop_the_run():
    seen = []
    with canter.Trainer(toys.Counter, QUICK, num_envs=2, workers=0) as trainer:
        assert trainer.train(33).steps == 64
        summary = trainer.train(
            10_000, [lambda _, progress: progress.steps < 128, lambda _, progress: seen.append(progress)]
        )
    assert (summary.steps, trainer.steps, [progress.steps for progress in seen]) == (64, 128, [96, 128])
    assert (seen[-1].mean_return, seen[-1].mean_length, seen[-1].metrics["updates"]) == (6, 3, 2)
    assert all(summary.time_shares[phase] for phase in ("env_step", "env_reset", "acting", "learning", "callbacks"))


def test_time_is_charged_to_the_phase_that_took_it():
    def reset(self, seed=None):
        time.sleep(0.03)
        return toys.Counter.reset(self, seed=seed)

    env = toys.toy(4, reset=reset, pay=lambda self, action: time.sleep(0.02) or 0.0)
    with canter.Trainer(env, QUICK, num_envs=1, workers=0) as trainer:
        summary = trainer.train(16, lambda *_: time.sleep(0.2))
    seconds = {phase: share * summary.seconds for phase, share in summary.time_shares.items()}
    assert all(
        seconds[phase] > 0.95 * slept
        for phase, slept in {"env_step": 0.32, "env_reset": 0.12, "callbacks": 0.2}.items()
    )


def test_training_on_at_a_rate_annealed_to_zero_is_refused():
    with canter.Trainer(
        toys.Counter, canter.PPO(rollout_steps=8, epochs=1, anneal=True), num_envs=1, workers=0, total_steps=32
    ) as trainer:
        moves = []
        for _ in range(4):
            before = trainer.policy.params["actor/out/b"]
            trainer.train(8)
            moves.append(abs(trainer.policy.params["actor/out/b"] - before).max())
        with pytest.raises(canter.UsageError, match="anneals to zero at total_steps=32"):
            trainer.train(1)
    assert moves[0] > 4e-4
    assert 0 < moves[3] < 2.6e-4  # Adam moves by at most about the rate, of which a quarter is left.


def test_evaluation_does_not_favour_short_episodes():
    def reset(self, seed=None):
        result = toys.Counter.reset(self, seed=seed)
        self.length = self.np_random.choice([1, 100])
        return result

    with canter.Trainer(toys.toy(reset=reset, pay=lambda self, action: 1.0), num_envs=2) as trainer:
        result = trainer.evaluate(200)
        assert trainer.evaluate(200).returns == result.returns
    assert result.mean == pytest.approx(50, abs=8)


def test_evaluation_stops_endless_episodes_and_counts_them():
    endless = toys.toy(-1, pay=lambda self, action: 1.0)
    with canter.Trainer([toys.Counter, endless], workers=1) as trainer:
        mixed, other = trainer.evaluate(3, max_steps=300), trainer.evaluate(1, env=endless)
    assert (mixed.returns, mixed.unfinished) == ([6, 300, 6, 300], 2)
    assert (other.returns, other.unfinished) == ([100_000], 1)


@pytest.mark.parametrize("field", ["obs", "reward"])
def test_a_nan_stops_training_naming_env_and_step_and_the_checkpoint_stays_good(field, tmp_path):
    def number(self, *action):
        value = np.nan if self.lifetime == 20 else 1.0
        return value if action else np.float32([value])

    poisoned = toys.toy(100, **{"observe" if field == "obs" else "pay": number})
    with canter.Trainer([toys.Counter, poisoned], QUICK, workers=0, out=tmp_path, checkpoint_every=1) as trainer:
        with pytest.raises(canter.ContractError, match=f"env 1 gave a NaN or infinite {field} at its step 20"):
            trainer.train(1000)
        assert_same(canter.load_policy(tmp_path).params, trainer.policy.params)
    assert all(np.isfinite(array).all() for array in trainer.policy.params.values())


def test_a_runs_folder_holds_its_settings_metrics_events_and_checkpoints(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with canter.Trainer(
        "CartPole-v1", QUICK, num_envs=2, workers=0, out=tmp_path, eval_every=64, eval_episodes=2
    ) as trainer:
        trainer.train(256)
    run, rows = (
        json.loads((tmp_path / "run.json").read_text()),
        list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())),
    )
    assert (run["algorithm"]["settings"]["epochs"], run["settings"]["num_envs"], run["versions"]["jax"]) == (
        2,
        2,
        jax.__version__,
    )
    assert [(int(row["steps"]), bool(row["eval_return"])) for row in rows] == [
        (32 * k, k % 2 == 0) for k in range(1, 9)
    ]
    with canter.load(tmp_path / "best.safetensors", workers=0) as best:
        assert best.steps == max((float(row["eval_return"] or 0), int(row["steps"])) for row in rows)[1]
    last = EventAccumulator(str(tmp_path)).Reload().Scalars("eval_return")[-1]
    assert (last.step, last.value) == (256, float(rows[-1]["eval_return"]))
    with pytest.raises(canter.UsageError, match="holds another run"):
        canter.Trainer("CartPole-v1", out=tmp_path)


def test_without_out_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights(workers=0)
    assert not list(tmp_path.iterdir())


@pytest.mark.posix
def test_ctrl_c_saves_and_exits(tmp_path):
    source = (
        "import canter\ncanter.Trainer('CartPole-v1', out='run').train(10**9, lambda _, p: print(p.steps, flush=True))"
    )
    with script(tmp_path, source) as process:
        steps = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT
    with canter.load(tmp_path / "run", workers=0) as trainer:
        assert trainer.steps >= steps


def test_a_heavy_network_acts_in_the_caller_and_says_so(caplog):
    caplog.set_level("INFO", "canter")
    make = partial(canter.Trainer, "ALE/Pong-v5", canter.PPO(rollout_steps=4), atari=True, num_envs=1, workers=0)
    with make() as heavy, make(act_in="workers") as overridden, canter.Trainer("CartPole-v1", workers=0) as light:
        assert (heavy.act_in, overridden.act_in, light.act_in) == ("caller", "workers", "workers")
        assert heavy.policy.model.obs.space.shape == (4, 84, 84)
        planned(heavy)
    assert "Acting in the caller" in caplog.text
    assert "is an image" not in caplog.text


def test_a_needlessly_large_image_is_pointed_out(caplog):
    caplog.set_level("INFO", "canter")
    canter.Trainer("ALE/Pong-v5", num_envs=1, workers=0).close()
    assert "obs is an image of 210×160" in caplog.text


def test_learning_runs_on_the_device_chosen_and_a_run_moves_between_devices(tmp_path):
    algorithm = canter.DQN(rollout_steps=32, warmup_steps=0, updates=2)
    with canter.Trainer("CartPole-v1", algorithm, device="cpu:1", workers=0, act_in="caller", out=tmp_path) as trainer:
        trainer.train(32)
        [program] = trainer._policies.populations[0].compiled._programs.values()
    assert {device.id for sharding in jax.tree.leaves(program.input_shardings) for device in sharding.device_set} == {1}
    results = []
    for device in ("cpu:0", "cpu:1"):
        with canter.load(tmp_path, device=device, workers=0, out=None) as trainer:
            trainer.train(32)
            results.append(trainer.policy.params)
    assert_same(*results)


def test_a_run_stopped_early_has_a_best_checkpoint_and_env_kwargs_stay_with_the_training_env(tmp_path):
    options = {"env_kwargs": {"length": 2}, "eval_env": toys.Counter, "out": tmp_path}
    with canter.Trainer(toys.Counter, QUICK, workers=0, **options) as trainer:
        assert trainer.train(10**6, lambda *_: False).mean_return == 3
        assert trainer.evaluate(1).mean == 6
    assert_same(canter.load_policy(tmp_path / "best.safetensors").params, trainer.policy.params)
