import contextlib
import functools
import json
import operator
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import attention
import numpy as np
import pytest
import safetensors.numpy
import toy_games
import toys
from helpers import assert_same, script

import canter
from canter.store.checkpoint import Checkpoint

STORED = Path(__file__).parent / "format-1"


def contents(path):
    header = Checkpoint(path).header
    return {key: header[key] for key in ("policies", "counters", "algorithm", "settings")}, safetensors.numpy.load_file(
        path
    )


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("Pendulum-v1", canter.PPO(rollout_steps=16, anneal=True)),
        (attention.FindTheMarked, canter.DQN(rollout_steps=16, warmup_steps=0, buffer_size=40, exploration_fraction=1)),
        ("Pendulum-v1", canter.SAC(rollout_steps=16, warmup_steps=0, updates=2)),
    ],
)
def test_saving_and_loading_carries_everything_on(env, algorithm, tmp_path):
    with canter.Trainer(env, algorithm, num_envs=2, workers=0, normalize=True, total_steps=128) as trainer:
        trainer.train(64)
        first = trainer.save(tmp_path / "first")
    with canter.load(tmp_path / "first", None if isinstance(env, str) else env, workers=0) as loaded:
        assert_same(contents(loaded.save(tmp_path / "again.safetensors")), contents(first))
        assert_same(loaded.policy.params, trainer.policy.params)
        loaded.train(32)
        header, tensors = contents(loaded.save(tmp_path / "later"))
    assert (header["counters"]["steps"], header["policies"][0]["transitions"]) == (96, 96)
    counts = {key: value for key, value in contents(first)[1].items() if key.endswith("/count")}
    assert all(tensors[key] == 1.5 * count for key, count in counts.items())
    if isinstance(algorithm, canter.DQN):
        assert loaded.policy.params["exploration"] == pytest.approx(1 - 0.75 * 0.98)


@pytest.mark.parametrize("run", sorted(STORED.parent.glob("format-*/*/")), ids=lambda run: "/".join(run.parts[-2:]))
def test_runs_stored_in_each_format_open_whole_and_carry_on(run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    expected = json.loads((run.parent / "actions.json").read_text())[run.name]
    action, _ = canter.load_policy(tmp_path).act(expected["obs"], None)
    np.testing.assert_allclose(action, expected["action"], atol=1e-5)
    with canter.load(tmp_path, workers=0) as trainer:
        copied = contents(trainer.save(tmp_path / "copy.safetensors"))[1]
        for name, tensor in contents(run / "checkpoint.safetensors")[1].items():
            name = name.replace("outsiders", "fixed_players")
            if name.endswith("/acting") and len(tensor) < len(copied[name]):  # It has gained statistics that are 0.
                assert_same(copied[name][copied[name] != 0], tensor[tensor != 0])
            else:
                assert_same(copied[name if name in copied else re.sub("/(count|mu|nu)$", r"/0/\1", name)], tensor)
        trainer.train(1)
    assert [line.split(",")[0] for line in (tmp_path / "metrics.csv").read_text().splitlines()] == [
        "steps",
        "16",
        "32",
        "48",
    ]


@pytest.mark.parametrize(
    ("feature", "again"),
    [
        ("constraints", {"env": toys.Ledger}),
        ("imitation", {"demonstrations": lambda obs, mask: int(obs[2] + obs[3] > 0)}),
        ("league", {"env": toy_games.Nim}),
    ],
)
def test_the_state_that_format_5_kept_among_its_counters_reaches_its_extension(feature, again, tmp_path):
    shutil.copytree((stored := STORED.parent / "features-of-format-5") / feature, tmp_path, dirs_exist_ok=True)
    expected = json.loads((stored / "expected.json").read_text())[feature]
    with canter.load(tmp_path, workers=0, **again) as trainer:
        found = {"steps": trainer.steps, "best_steps": trainer.best_steps, "policies": list(trainer.policies)}
        found["best_bias"] = trainer.best_policy.params["actor/out/b"].tolist()
        [own] = [one for one in trainer._runner.extensions if one.name == feature]
        value = own.penalties[0] if feature == "constraints" else own.weight if feature == "imitation" else own.rating
        assert [value] == pytest.approx(list(expected.pop("metrics").values()))
        assert found == expected
        trainer.train(1)
    with canter.load(tmp_path, workers=0, **again) as loaded:
        assert (loaded.steps, loaded.best_steps) == (trainer.steps, trainer.best_steps)
        assert Checkpoint(tmp_path).header["extensions"][feature]


def test_resuming_drops_the_rows_that_came_after_the_checkpoint(tmp_path):
    shutil.copytree(STORED / "ppo", tmp_path, dirs_exist_ok=True)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("48,lost\n64,cut sh")
    with canter.load(tmp_path, workers=0) as trainer, canter.load(tmp_path, workers=0) as rival:

        def intrude(*_):
            with pytest.raises(canter.UsageError, match="Another trainer is writing"):
                rival.train(1)

        trainer.train(1, intrude)
    text = (tmp_path / "metrics.csv").read_text()
    assert (len(text.splitlines()), "lost" in text) == (4, False)


def test_a_process_killed_while_it_saves_leaves_a_whole_checkpoint(tmp_path):
    source = """import canter
trainer = canter.Trainer("CartPole-v1", network=canter.Network(hidden=(900, 900)), num_envs=1, workers=0)
while True:
    print(trainer.save("saved"), flush=True)"""
    with script(tmp_path, source) as process:
        process.stdout.readline()
        while not list((tmp_path / "saved").glob(".*partial")):
            time.sleep(0.001)
        process.kill()
    assert canter.load_policy(tmp_path / "saved").params["actor/1/w"].shape == (900, 900)


def test_a_truncated_or_foreign_file_is_named_and_not_overwritten(tmp_path):
    whole = (STORED / "ppo" / "checkpoint.safetensors").read_bytes()
    files = {
        "cut short": whole[:-100],
        "damaged or not a canter": b"\x80\x04a pickle",
        "not a canter checkpoint": safetensors.numpy.save({"w": np.ones(1)}),
        "Upgrade": whole.replace(b'format_version\\": 1', b'format_version\\": 9'),
    }
    with canter.Trainer("CartPole-v1", workers=0) as trainer:
        for message, data in files.items():
            (path := tmp_path / "x.safetensors").write_bytes(data)
            for use in (canter.load, canter.load_policy, trainer.save):
                with pytest.raises(canter.UsageError, match=message):
                    use(path)
            assert path.read_bytes() == data
        with pytest.raises(canter.UsageError, match="holds another run"):
            trainer.save(shutil.copytree(STORED / "ppo", tmp_path / "other"))
    with pytest.raises(canter.UsageError, match="is for observations"):
        canter.load(STORED / "ppo", "Acrobot-v1", workers=0)
    with pytest.raises(canter.UsageError, match="no run or checkpoint.*Did you mean"):  # noqa: RUF043
        canter.load(STORED / "pop")


def test_damage_anywhere_in_the_header_gives_a_usage_error_or_a_policy(tmp_path):
    whole, rng, refused = (STORED / "dqn" / "checkpoint.safetensors").read_bytes(), random.Random(0), 0
    for _ in range(300):
        at = rng.randrange(8 + int.from_bytes(whole[:8], "little"))
        (path := tmp_path / "x.safetensors").write_bytes(
            whole[:at] + rng.choice([b"0", b"9", b"x", b"-", b" "]) + whole[at + 1 :]
        )
        refused += 1
        with contextlib.suppress(canter.UsageError):
            canter.load_policy(path)
            canter.load(path, workers=0).close()
            refused -= 1
    assert refused > 150


def places(data, path=()):
    """The path of every entry in some JSON. Of a list, only its first."""
    entries = data.items() if isinstance(data, dict) else enumerate(data[:1]) if isinstance(data, list) else ()
    return [found for key, entry in entries for found in [(*path, key), *places(entry, (*path, key))]]


@pytest.mark.parametrize("wrong", [None, "x", -1, 10**10, []])
def test_a_wrong_value_anywhere_in_the_header_is_refused_or_harmless(wrong, tmp_path):
    whole, path, refused = STORED / "dqn" / "checkpoint.safetensors", tmp_path / "x.safetensors", 0
    for *parents, key in places(Checkpoint(whole).header):
        header = Checkpoint(whole).header
        functools.reduce(operator.getitem, parents, header)[key] = wrong
        safetensors.numpy.save_file(safetensors.numpy.load_file(whole), path, {"canter": json.dumps(header)})
        try:
            canter.load_policy(path)
            with canter.load(path, workers=0) as trainer:
                trainer.evaluate(1, max_steps=1)
                trainer.save(tmp_path / "again")
        except canter.UsageError:
            refused += 1
    assert refused > 20


def test_opening_a_run_runs_no_code_that_it_names(tmp_path):
    (tmp_path / "mine.py").write_text("from toys import Counter as Mine")
    with canter.Trainer(f"{tmp_path}/mine.py:Mine", env_kwargs={"length": 5}, num_envs=1, workers=0) as trainer:
        trainer.save(tmp_path / "run")
    with pytest.raises(canter.UsageError, match="pass env again"):
        canter.load(tmp_path / "run")
    with canter.load(tmp_path / "run", f"{tmp_path}/mine.py:Mine") as loaded:
        assert loaded.evaluate(1).episodes[0].length == 5


def test_an_encoder_and_a_matchmaker_must_be_passed_again(tmp_path):
    env, encoder = attention.FindTheMarked, attention.Attention()
    with canter.Trainer(env, network=canter.Network(encoder=encoder), workers=0, matchmaker=lambda *_: {}) as trainer:
        trainer.save(tmp_path)
    with pytest.raises(canter.UsageError, match="its own encoder, a Attention"):
        canter.load_policy(tmp_path)
    assert_same(canter.load_policy(tmp_path, encoder=encoder).params, trainer.policy.params)
    with (
        canter.load(tmp_path, env, encoder, workers=0) as loaded,
        pytest.raises(canter.UsageError, match="matchmaker="),
    ):
        loaded.train(1)


def test_a_stored_policy_acts_without_jax():
    program = "import sys, canter; canter.load_policy(sys.argv[1]).act([0, 1, 0]); assert 'jax' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program, STORED / "sac"]).returncode == 0


def test_arguments_that_cannot_be_stored_are_asked_for_again(tmp_path):
    with canter.Trainer("toys:Counter", env_kwargs={"length": np.array(2)}, num_envs=1, workers=0) as trainer:
        trainer.save(tmp_path)
    with pytest.raises(canter.UsageError, match=r"arguments \['length'\]"):
        canter.load(tmp_path, "toys:Counter")
    with canter.load(tmp_path, "toys:Counter", env_kwargs={"length": 2}, workers=0) as loaded:
        assert loaded.evaluate(1).episodes[0].length == 2
