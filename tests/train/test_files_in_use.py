"""Files and names as they are on Windows. These run everywhere."""

import signal
import threading
from pathlib import Path

import pytest
from toys import Ledger

import canter
from canter.cli.main import _run
from canter.store.checkpoint import Checkpoint
from canter.store.folder import read_table

IDLE = canter.DQN(rollout_steps=6, warmup_steps=10**6, buffer_size=1000)


def test_a_checkpoint_that_a_reader_has_open_for_a_moment_is_replaced(tmp_path):
    with canter.Trainer(Ledger, IDLE, out=tmp_path, workers=0) as trainer:
        trainer.train(6)
        readers = [Checkpoint(tmp_path), (tmp_path / "checkpoint.safetensors").open("rb")]
        (timer := threading.Timer(0.5, lambda: (readers.pop().close(), readers.clear()))).start()
        trainer.train(6)
        timer.join()
    with canter.load(tmp_path, Ledger, workers=0) as loaded:
        loaded.train(6)
    assert Checkpoint(tmp_path).header["counters"]["steps"] == 18


def test_rows_wait_while_a_spreadsheet_locks_the_file(tmp_path, monkeypatch):
    real_open, locked = Path.open, []

    def open_unless_locked(path, *args, **kwargs):
        if path.name in locked:
            raise PermissionError(13, "Permission denied", str(path))
        return real_open(path, *args, **kwargs)

    def callback(trainer, progress):
        trainer.log({"level": progress.rounds} if progress.rounds > 1 else {})
        locked[:] = ["metrics.csv"] * (progress.rounds < 3)

    monkeypatch.setattr(Path, "open", open_unless_locked)
    trainer = canter.Trainer(Ledger, IDLE, out=tmp_path, workers=0)
    with trainer, pytest.warns(RuntimeWarning, match="Its rows wait") as caught:
        trainer.train(24, callback)
    rows = [(row["steps"], row["level"]) for row in read_table(tmp_path / "metrics.csv")]
    assert (rows, len(caught)) == ([("6", ""), ("12", "2"), ("18", "3"), ("24", "4")], 1)


def test_a_files_path_may_hold_a_colon_as_a_drives_does(tmp_path):
    folder = tmp_path if ":" in str(tmp_path) else tmp_path / "C:"
    folder.mkdir(exist_ok=True)
    (file := folder / "with_a_drive.py").write_text("from toys import Ledger as Mine")
    with canter.Collector(f"{file}:Mine", workers=1) as collector:
        assert collector.collect(2).reward.sum() == 3
    assert f"as in {file}:MyEnv" in _run("doctor", [str(file)])[1]["error"]


def test_ctrl_c_while_the_workers_step_saves_the_run(tmp_path):
    def interrupt_soon(trainer, progress):
        if progress.rounds == 2:
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()

    with canter.Trainer(Ledger, IDLE, out=tmp_path, workers=1) as trainer, pytest.raises(KeyboardInterrupt):
        trainer.train(10**5, interrupt_soon)
    assert Checkpoint(tmp_path).header["counters"]["steps"] == trainer.steps >= 12
