"""A run that fails, stops or moves loses nothing, and becomes no other run in silence."""

import csv
import enum
import json
import os
import random
import signal
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import safetensors.numpy
import toys
from gymnasium import spaces
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import canter
from canter.store.checkpoint import Checkpoint
from canter.train.policies import PolicyMap

QUICK = canter.PPO(rollout_steps=8, epochs=1)
ONE = {"num_envs": 1, "workers": 0}
EAGER_DQN = canter.DQN(rollout_steps=8, warmup_steps=0, updates=2, buffer_size=50)


def steps_in(path):
    return Checkpoint(path).header["counters"]["steps"]


class Fused(toys.Counter):
    """Fails in the way that a file names, once that file exists."""

    def __init__(self, fuse, length=30):
        super().__init__(length)
        self.fuse = Path(fuse)

    def pay(self, action):
        if self.lifetime % 8 != 4 or not self.fuse.exists():
            return float(action)
        how = self.fuse.read_text()
        self.fuse.unlink()
        return np.nan if how == "nan" else toys.fail(how)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("raise", toys.Picky),
        ("kill", canter.WorkerError),
        ("nan", canter.ContractError),
        ("callback", ZeroDivisionError),
    ],
)
def test_after_an_error_the_last_good_update_is_saved_and_training_goes_on(how, error, overlap, tmp_path):
    def sabotage(trainer, progress):
        if progress.rounds == 3:
            (tmp_path / "fuse").write_text(how) if how != "callback" else 1 / 0

    env, out = partial(Fused, tmp_path / "fuse"), tmp_path / "run"
    with canter.Trainer(env, QUICK, num_envs=1, workers=1, out=out, overlap=overlap) as trainer:
        with pytest.raises(error):
            trainer.train(800, sabotage)
        assert steps_in(out) == (stopped_at := trainer.steps) >= 24
        assert_same(canter.load_policy(out).params, trainer.policy.params)
        assert np.isfinite(trainer.train(80).mean_return)
    assert steps_in(out) == stopped_at + 80


@pytest.mark.posix
def test_ctrl_c_while_an_overlapping_learner_works_saves_the_whole_round(tmp_path, monkeypatch):
    learn = PolicyMap.learn

    def interrupted(*arguments):
        metrics = learn(*arguments)
        time.sleep(0.3)  # The workers have finished by then.
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.3)
        return metrics

    monkeypatch.setattr(PolicyMap, "learn", interrupted)
    with canter.Trainer(toys.Counter, canter.DQN(rollout_steps=4, warmup_steps=0), out=tmp_path) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.train(40)
        assert steps_in(tmp_path) == trainer.steps == trainer._policies.state("default").transitions == 4


def test_a_crash_in_the_first_round_leaves_a_folder_that_can_be_resumed_or_used_again(tmp_path):
    with (
        canter.Trainer(partial(toys.Faulty, "raise"), QUICK, out=tmp_path, **ONE) as trainer,
        pytest.raises(toys.Picky),
    ):
        trainer.train(8)
    with canter.load(tmp_path, toys.Counter, workers=0, out=None) as resumed:
        assert resumed.train(8).steps == 8
    for _ in ("with its checkpoint", "without"):
        canter.Trainer("CartPole-v1", out=tmp_path, **ONE).close()
        (tmp_path / "checkpoint.safetensors").unlink(missing_ok=True)
    with canter.Trainer("CartPole-v1", QUICK, out=tmp_path, **ONE) as again:
        again.train(8)
    with pytest.raises(canter.UsageError, match="holds another run"):
        canter.Trainer("CartPole-v1", out=tmp_path)


@given(
    algorithm=st.sampled_from([QUICK, EAGER_DQN]),
    actions=st.lists(st.sampled_from(["train", "evaluate", "raise", "nan", "callback", "save", "load"]), max_size=8),
)
@settings(max_examples=12)
def test_no_sequence_of_calls_loses_or_changes_a_setting_a_counter_or_an_update(algorithm, actions):
    def stored(path):
        header = Checkpoint(path).header
        kept = {
            key: header[key] for key in ("env", "eval_env", "algorithm", "network", "settings", "total_steps", "run_id")
        }
        return (
            json.dumps(kept).replace(f'"{__name__}:Fused"', "null"),  # It is loaded by its name or as a class.
            json.dumps([header["counters"], header["policies"]]),
            {key: one for key, one in safetensors.numpy.load_file(Checkpoint(path).path).items() if key[:5] != "best/"},
        )

    def now():
        return stored(trainer.save(f"{folder}/run/now.safetensors"))

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        options = {
            "env_kwargs": {"fuse": f"{folder}/fuse", "length": 5},
            "eval_env": "toys:Counter",
            "total_steps": 1e3,
        }
        trainer = canter.Trainer(
            Fused, algorithm, out=f"{folder}/run", eval_every=16, eval_episodes=1, seed=3, **options, **ONE
        )
        rounds, first = 0, None
        for action in ["train", *actions]:
            before = now()
            if action == "train":
                rounds += trainer.train(16).steps // 8
            elif action == "callback":
                with pytest.raises(ZeroDivisionError):
                    trainer.train(16, lambda *_: 1 / 0)
                rounds += 1
            elif action in ("raise", "nan"):
                Path(folder, "fuse").write_text(action)
                with pytest.raises(toys.Picky if action == "raise" else canter.ContractError):
                    trainer.train(16)
            elif action == "evaluate":
                assert trainer.evaluate(1).mean == 6
            elif action == "save":
                trainer.save(f"{folder}/run")
            else:
                trainer.close()
                trainer = canter.load(
                    f"{folder}/run", f"{__name__}:Fused" if rounds % 2 else Fused, eval_env="toys:Counter", workers=0
                )
            assert_same(after := now(), stored(f"{folder}/run"))
            if action not in ("train", "callback"):
                assert_same(after[1:], before[1:])
            assert after[0] == (first := first or after)[0]
            assert trainer.steps == 8 * rounds == json.loads(after[1])[1][0]["transitions"]
            assert after[2]["policies/0/state/params/0/count"] == rounds * (1 if algorithm is QUICK else 2)
            assert len(Path(folder, "run/metrics.csv").read_text().splitlines()) == 1 + rounds
        trainer.close()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("first", "second"), [(toys.Counter, "toys:Counter"), (f"{toys.__file__}:Counter", toys.Counter)]
)
def test_stored_arguments_reach_the_same_env_under_another_spelling(first, second, tmp_path):
    with canter.Trainer(first, QUICK, env_kwargs={"length": 5}, out=tmp_path, **ONE) as trainer:
        trainer.train(8)
    with canter.load(tmp_path, second, workers=0) as loaded:
        loaded.train(8)
        assert loaded.evaluate(1).episodes[0].length == 5
    assert json.loads((tmp_path / "run.json").read_text())["env"]["kwargs"] == {"length": "5"}


def test_what_cannot_be_kept_is_named(tmp_path):
    options = {"env_kwargs": {"length": 5}, "eval_env": partial(toys.Counter, 7)}
    with canter.Trainer("toys:Counter", QUICK, out=tmp_path, **options, **ONE) as trainer:
        trainer.train(8)
    run = json.loads((tmp_path / "run.json").read_text())
    run["algorithm"]["settings"]["clip_range"] = 1e-5
    (tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.warns(RuntimeWarning) as warned:
        loaded = canter.load(tmp_path, toys.InPlace, workers=0)
    with loaded, pytest.raises(canter.UsageError, match=r"eval_env was made by a callable.*pass eval_env again"):
        loaded.evaluate(1)
    said = " ".join(str(warning.message) for warning in warned)
    for part in (
        "InPlace is not given its length=5",
        "clip_range is 0.2, not 1e-05",
    ):
        assert part in said


def test_a_registered_eval_env_is_kept(tmp_path):
    with canter.Trainer("CartPole-v1", eval_env="CartPole-v0", env_kwargs={"max_episode_steps": 1}, **ONE) as trainer:
        trainer.save(tmp_path)
    with canter.load(tmp_path, workers=0) as loaded:
        assert loaded.evaluate(1).mean > 1


class Part(enum.Enum):
    LEFT, RIGHT = 1, 2


class Side(enum.IntEnum):
    NEAR, FAR = 1, 2


@pytest.mark.parametrize(
    "keys", [[(0, 0), (0, 1)], list(Part), list(Side), [(Part.LEFT, 1), (Part.LEFT, 2)], [np.int64(1), np.int64(2)]]
)
def test_a_run_opens_whatever_the_keys_of_its_dicts(keys, tmp_path):
    obs = {key: np.float32([number]) for number, key in enumerate(keys)}
    parts = {"observation_space": spaces.Dict([(key, toys.UNIT) for key in keys]), "observe": lambda self: obs}
    env = toys.toy(action_space=spaces.Dict([(key, spaces.Box(-1, 1)) for key in keys]), **parts)
    with canter.Trainer(env, QUICK, out=tmp_path, obs_keys=keys[1:], **ONE) as trainer:
        trainer.train(8)
    assert canter.load_policy(tmp_path).act(obs)[0][keys[1]] == trainer.policy.act(obs)[0][keys[1]]
    with canter.load(tmp_path, env, workers=0) as loaded:
        assert loaded.train(8).steps == 8


def test_only_a_damaged_file_is_called_damaged_and_nan_weights_are_damage(tmp_path):
    class Encoder:
        def init(self, rng, space):
            return {"w": np.ones((4, 2))}

        def apply(self, ops, params, obs):
            return obs @ params["w"]

    class Broken(Encoder):
        def apply(self, ops, params, obs):
            return obs @ params["typo"]

    with canter.Trainer("CartPole-v1", network=canter.Network(encoder=Encoder()), **ONE) as trainer:
        file = trainer.save(tmp_path)
    with pytest.raises(KeyError, match="typo"):
        canter.load_policy(file, encoder=Broken())
    metadata, tensors = {"canter": json.dumps(Checkpoint(file).header)}, safetensors.numpy.load_file(file)
    for name, opener in {"acting": canter.load_policy, "state/params": partial(canter.load, workers=0)}.items():
        safetensors.numpy.save_file(
            tensors | {f"policies/0/{name}": tensors[f"policies/0/{name}"] * np.nan}, file, metadata
        )
        with pytest.raises(canter.UsageError, match=f"damaged.*{name} holds NaN"):
            opener(file, encoder=Encoder())


def test_what_a_replay_already_holds_is_not_counted_again(tmp_path, monkeypatch):
    def free_beyond(held):
        memory = real()._replace(available=120_000_000 - held)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    real, wide = psutil.virtual_memory, spaces.Box(0, 1, (25_000,))
    env = toys.toy(-1, observation_space=wide, observe=lambda self: np.ones(25_000, np.float32))
    dqn = canter.DQN(buffer_size=1000, warmup_steps=10**6, rollout_steps=100)  # 100 MB when full.
    free_beyond(0)
    with canter.Trainer(env, dqn, network=canter.Network(hidden=(4,)), workers=0) as trainer:
        trainer.train(1000)
        free_beyond(100_000_000)
        trainer.add_policy("old", copy_of="default", frozen=True)
        with pytest.raises(canter.UsageError, match="Lower buffer_size"):
            trainer.add_policy("rival")
        assert list(trainer.policies) == ["default", "old"]


def test_evaluating_in_this_process_leaves_the_global_generators_alone():
    def run(callback):
        seen = []
        with canter.Trainer(toys.Superstitious, QUICK, **ONE) as trainer:
            trainer.train(32, [callback, lambda _, progress: seen.append((progress.mean_return, random.random()))])
        return seen

    assert run(lambda trainer, _: trainer.evaluate(2)) == run(lambda *_: None)


def test_evaluation_covers_every_env_of_a_list():
    envs = [partial(toys.Counter, length) for length in range(1, 17)]
    with canter.Trainer(envs, workers=0) as trainer, canter.Trainer(envs[:1] * 16, workers=0) as copies:
        assert [episode.length for episode in trainer.evaluate(10).episodes] == list(range(1, 17))
        assert len(copies.evaluate(10).episodes) == 10


def test_evaluation_keeps_its_finished_episodes_when_a_worker_is_lost():
    env = partial(toys.Faulty, "exit", at=8, length=3)
    with (
        canter.Trainer(env, num_envs=1, workers=1, restarts=1) as trainer,
        pytest.warns(RuntimeWarning, match="Restarting"),
    ):
        assert trainer.evaluate(4).returns == [6] * 4


def test_a_nan_observation_gets_no_action_in_act_or_in_an_evaluation():
    with canter.Trainer(toys.toy(observe=lambda self: [np.nan if self.count else 0]), **ONE) as trainer:
        with pytest.raises(canter.ContractError, match="NaN or infinite obs at step 1 of an evaluation"):
            trainer.evaluate(1)
        with pytest.raises(canter.ContractError, match="obs holds NaN"):
            trainer.policy.act([np.nan])


@pytest.mark.parametrize("option", ["checkpoint_every", "eval_every"])
def test_in_self_play_the_best_checkpoint_follows_training_and_random_players_do_not_count(option, tmp_path):
    with canter.Trainer("classic/tictactoe-v3", QUICK, out=tmp_path, eval_episodes=2, **{option: 16}, **ONE) as trainer:
        trainer.train(64)
        result = trainer.evaluate(9, lineup={"player_2": "random"})
    assert steps_in(tmp_path / "best.safetensors") == 64
    assert result.mean == result.by_policy["default"] == -result.by_policy["random"] != 0


def shorter(length):
    return lambda: toys.Counter(length)


@pytest.mark.parametrize(
    ("easy", "hard"),
    [
        ({"env": toys.Counter, "env_kwargs": {"length": 4}}, {"env": toys.Counter, "env_kwargs": {"length": 2}}),
        ({"env": partial(toys.Counter, 4)}, {"env": partial(toys.Counter, 2)}),
        ({"env": shorter(4)}, {"env": shorter(2)}),
    ],
)
def test_a_run_continued_on_a_harder_env_does_not_inherit_the_best_score(easy, hard, tmp_path):
    with canter.Trainer(algorithm=QUICK, out=tmp_path, eval_every=8, eval_episodes=1, **easy, **ONE) as trainer:
        trainer.train(8)
    with warnings.catch_warnings(action="error"), canter.load(tmp_path, workers=0, **easy) as same:
        same.save(tmp_path / "same.safetensors")
    with (
        canter.load(tmp_path, workers=0, **hard) as loaded,
        pytest.warns(RuntimeWarning, match="is now best-earlier-1"),
    ):
        loaded.train(8)
    bests = [Checkpoint(tmp_path / "same.safetensors").best(), Checkpoint(tmp_path / "best-earlier-1.safetensors")]
    assert ([best.steps for best in bests], steps_in(tmp_path / "best.safetensors")) == ([8, 8], 16)


def test_factories_of_one_name_in_two_files_are_two_envs(tmp_path):
    for name, length in (("easy", 4), ("hard", 2)):
        (tmp_path / f"{name}.py").write_text(f"import toys\n\ndef make():\n    return toys.Counter({length})\n")
    with canter.Trainer(f"{tmp_path}/easy.py:make", QUICK, out=tmp_path / "run", eval_every=8, **ONE) as trainer:
        trainer.train(8)
    with canter.load(tmp_path / "run", f"{tmp_path}/hard.py:make", workers=0) as loaded:
        with pytest.warns(RuntimeWarning, match="is now best-earlier-1"):
            loaded.train(8)
        assert loaded.evaluate(1).mean == 3


def test_an_env_may_hold_what_refuses_to_be_looked_at():
    def make(key):
        return toys.Counter(4) if key is not None else trainer

    with canter.Trainer(make, QUICK, env_kwargs={"key": jax.random.key(0)}, **ONE) as trainer:
        assert trainer.train(8).steps == 8


def test_a_policys_name_stays_text_in_a_spreadsheet_and_loses_no_row(tmp_path):
    names = {"player_1": "=1+1", "player_2": 'x\n99999,"y'}
    with canter.Trainer(
        "classic/tictactoe-v3", QUICK, out=tmp_path, policy_for=names.get, self_play=False, **ONE
    ) as trainer:
        trainer.train(16), trainer.train(16)
    with (tmp_path / "policies.csv").open(newline="") as file:
        assert [row["policy"] for row in csv.DictReader(file)] == ["'=1+1", names["player_2"]] * 4


def test_counts_may_be_written_as_floats(tmp_path):
    options = {"total_steps": 1e6, "num_envs": 2e0, "checkpoint_every": 1e3, "workers": 0}
    with canter.Trainer("CartPole-v1", canter.DQN(buffer_size=1e4), **options) as trainer:
        assert len(trainer.evaluate(2e0, max_steps=1e3).returns) == 2
        header = Checkpoint(trainer.save(tmp_path)).header
    assert json.dumps([header["total_steps"], header["algorithm"]["settings"]["buffer_size"]]) == "[1000000, 10000]"
