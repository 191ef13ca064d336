"""Info keys, `trainer.log`, loggers and traces."""

import csv
import dataclasses
import json
import math
import warnings
from functools import partial

import gymnasium
import pytest
import toys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_games import Comings
from toys import Ledger, throw

import canter
from canter.cli.main import _run

# It never leaves its warm-up, so nothing is compiled.
IDLE = canter.DQN(rollout_steps=6, warmup_steps=10**6, buffer_size=1000)
LEVELS = [partial(Ledger, 1), partial(Ledger, 3)]


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"workers": 2, "act_in": "caller"}])
def test_an_info_key_is_logged_at_the_end_of_each_episode(options, tmp_path):
    seen, keys = [], ("profit", "is_success")
    with canter.Trainer(LEVELS, IDLE, info_keys=keys, out=tmp_path, eval_every=24, eval_episodes=2, **options) as run:
        summary = run.train(24, lambda _, progress: seen.append(progress.info))
        assert run.evaluate(2).info == {"profit": [3.0, 9.0], "is_success": [1.0, 1.0]}
        assert run.evaluate(2, max_steps=2).info["profit"] == [2.0, 6.0]
    assert seen == [summary.info] * 2 == [{"profit": 6.0, "is_success": 1.0}] * 2
    assert [(row["info/profit"], row["eval_info/profit"]) for row in table(tmp_path / "metrics.csv")] == [
        ("6", ""),
        ("6", "6"),
    ]
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("info/profit")[-1].value == 6


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_batched_env_gives_its_last_infos_too(mode):
    env = partial(gymnasium.vector.SyncVectorEnv, LEVELS, autoreset_mode=mode)
    with canter.Trainer(env, IDLE, info_keys=["profit"], workers=0) as trainer:
        assert trainer.train(24).info == {"profit": 6.0}


def test_a_key_that_never_comes_gets_one_warning_with_those_that_do():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with canter.Trainer(Ledger, IDLE, info_keys=["proffit", "note"], workers=0) as trainer:
            trainer.train(600), trainer.train(6)
            assert math.isnan((info := trainer.evaluate(1).info)["proffit"][0])
    assert info["note"] == ["=1+1"]
    missing, text = (str(warning.message) for warning in caught if "info" in str(warning.message))
    assert "['profit', 'note', 'is_success']. Did you mean 'profit'?" in missing
    assert "info['note'] is not a number" in text


def test_the_best_checkpoint_is_chosen_by_a_key_and_set_attr_reaches_the_envs(tmp_path):
    levels = iter([5, 1, 1])
    env = toys.toy(level=1, info=lambda self: {"profit": type(self).profit[0]}, profit=(profit := [1]))
    with canter.Trainer(env, IDLE, best_by="profit", eval_every=6, out=tmp_path, workers=0) as trainer:
        trainer.train(18, lambda *_: profit.__setitem__(0, next(levels)))
        trainer.set_attr("level", 2)
        assert trainer.call("level") == (2,)
    with canter.load(tmp_path / "best.safetensors", env, workers=0) as best:
        assert best.steps == 12  # The returns are all equal, and by them it would be the last.


def test_a_callbacks_numbers_join_that_rounds_row_and_a_failing_logger_does_not_end_the_run(tmp_path):
    rows = []

    def broken(row):
        raise OSError("no route")

    def callback(trainer, progress):
        trainer.log({"=level": progress.rounds} if progress.rounds > 1 else {})

    with canter.Trainer(Ledger, IDLE, out=tmp_path, loggers=[broken, rows.append], workers=0) as trainer:
        with pytest.warns(RuntimeWarning, match=r"The logger broken failed \(OSError: no route\)") as caught:
            trainer.train(18, callback)
        for wrong in ({"steps": 1}, {"level": "three"}, 3):
            with pytest.raises(canter.UsageError):
                trainer.log(wrong)
    assert len(caught) == 1
    assert [(row["steps"], row.get("=level")) for row in rows] == [(6, None), (12, 2), (18, 3)]
    assert [row["'=level"] for row in table(tmp_path / "metrics.csv")] == ["", "2", "3"]


def test_mlflow_gets_every_row_and_a_resumed_run_goes_on_in_the_same_one(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    with canter.Trainer(
        Ledger, IDLE, info_keys=["profit"], out="run", loggers=[canter.MLflowLogger("a", uri)], workers=0
    ) as one:
        one.train(12)
    with canter.load("run", Ledger, loggers=[canter.MLflowLogger("a", uri)], workers=0) as trainer:
        trainer.train(6)
    client = mlflow.MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("a").experiment_id])
    history = client.get_metric_history(run.info.run_id, "info/profit")
    assert [(metric.step, metric.value) for metric in history] == [(6, 3), (12, 3), (18, 3)]
    assert (run.info.status, run.data.params["rollout_steps"]) == ("FINISHED", "6")


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    """A store of files. Making a database takes ten times as long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        yield tmp_path_factory.mktemp("mlflow").as_uri()


def mlflow_runs(uri, experiment):
    import mlflow

    client = mlflow.MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])[::-1]


def test_mlflow_has_every_number_under_a_name_of_its_own_as_soon_as_train_returns(mlflow_uri):
    names = [
        "/robot/height",
        "robot/height",
        "a//b",
        "../up",
        "profit %",
        "profit $",
        "x" * 200 + "/" + "y" * 99,
        "end/",
    ]
    trainer = canter.Trainer(Ledger, IDLE, loggers=[canter.MLflowLogger("names", mlflow_uri)], workers=0)
    trainer.train(12, lambda trainer, _: trainer.log({name: 1000 + at for at, name in enumerate(names)}))
    [run] = mlflow_runs(mlflow_uri, "names")
    assert (run.info.status, run.data.metrics["steps"], run.data.metrics["robot/height"]) == ("FINISHED", 12, 1001)
    assert set(run.data.metrics.values()) >= set(range(1000, 1000 + len(names)))
    trainer.close()


def test_mlflow_is_told_of_a_crash_and_keeps_branches_apart(mlflow_uri, tmp_path):
    options = {"loggers": [canter.MLflowLogger("ends", mlflow_uri)], "workers": 0}
    with canter.Trainer(
        Ledger, dataclasses.replace(IDLE, learning_rate=0.001), out=tmp_path / "parent", **options
    ) as trainer:
        trainer.train(6)
    for rate, error in ((0.1, ZeroDivisionError), (0.2, KeyboardInterrupt)):
        branch = canter.load(tmp_path / "parent", Ledger, out=tmp_path / str(rate), learning_rate=rate, **options)
        with pytest.raises(error), branch:
            branch.train(12, lambda *_, error=error: throw(error()))
    runs = mlflow_runs(mlflow_uri, "ends")
    found = {(run.data.params["learning_rate"], run.info.status, run.data.metrics["steps"]) for run in runs}
    assert found == {("0.001", "FINISHED", 6), ("0.1", "FAILED", 12), ("0.2", "KILLED", 12)}


def test_weights_and_biases_gets_the_rows_and_the_settings(tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    logger = canter.WandbLogger(project="tests", mode="offline")
    with canter.Trainer(Ledger, IDLE, info_keys=["profit"], loggers=[logger], workers=0) as trainer:
        trainer.train(18)
        assert (logger._run.summary["steps"], logger._run.summary["info/profit"]) == (18, 3)
        assert logger._run.config["algorithm"]["name"] == "dqn"
        codes, finish = [], logger._run.finish
        monkeypatch.setattr(logger._run, "finish", lambda exit_code: codes.append(exit_code) or finish(exit_code))
        with pytest.raises(ZeroDivisionError):
            trainer.train(6, lambda *_: 1 / 0)
    assert codes == [1]
    wandb.teardown()
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert record.read_bytes().count(b"info/profit") >= 3


def test_the_command_traces_every_step_and_keeps_text_as_text(tmp_path, capsys):
    with canter.Trainer("toys:Ledger", IDLE, info_keys=["profit", "note"], workers=0) as trainer:
        trainer.save(tmp_path)
    words = [str(tmp_path), "--env", "toys:Ledger", "--env-kwargs", "level=-2", "--episodes", "3"]
    with pytest.warns(RuntimeWarning, match="not a number"):
        status, result = _run("eval", [*words, "--trace", str(tmp_path / "steps.csv")])
    assert (status, json.dumps(result["info"]["profit"])) == (0, "[-6.0, -6.0, -6.0]")
    assert "Mean profit -6" in capsys.readouterr().out
    rows = table(tmp_path / "steps.csv")
    assert [(row["episode"], row["step"]) for row in rows] == [(e, s) for e in "012" for s in "012"]
    assert rows[2].pop("action") in "01"
    assert rows[2] == {
        "episode": "0",
        "step": "2",
        "obs[0]": "2.0",
        "reward": "3.0",
        "terminated": "True",
        "truncated": "False",
        "info/profit": "-6",
        "info/note": "'=1+1",
    }
    assert _run("eval", [*words, "--trace", str(tmp_path / "checkpoint.safetensors")])[0] == 2


def test_a_trace_of_several_agents_adds_up_to_their_returns(tmp_path):
    with canter.Trainer(Comings, IDLE, workers=0) as trainer:
        [episode] = trainer.evaluate(1, trace=tmp_path / "steps.csv").episodes
    rows = table(tmp_path / "steps.csv")
    assert {
        a: sum(float(row["reward"]) for row in rows if row["agent"] == a) for a in episode.returns
    } == episode.returns
    assert [row["obs[0]"] for row in rows if row["agent"] == "joiner"] == ["3.0", "4.0", "5.0"]
