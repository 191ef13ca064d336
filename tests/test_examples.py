"""The examples and the manual's code run, and do what they say."""

import re
import runpy
import subprocess
import sys
from glob import glob
from pathlib import Path

import attention
import curriculum
import discrete_sac
import exploration_bonus
import league
import numpy as np
import own_network
import predictive_ppo
import pytest
import quick_chess
import stable_baselines
import torch_learner
import tqc
import trading
from helpers import assert_same, script

import canter
from canter.store.checkpoint import Checkpoint
from canter.store.folder import read_table

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_plain_pytorch_learner_learns_from_a_collector():
    assert torch_learner.main(400) > 60  # Random play gets 22.


@pytest.mark.slow
def test_stable_baselines_learns_on_canters_workers():
    assert stable_baselines.main(10_000) > 100


@pytest.mark.slow
def test_the_attention_encoder_finds_the_marked_entity():
    assert attention.main() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "steps", "least"), [("torch", 160_000, 0.85), ("flax", 40_000, 300)])
def test_a_module_of_ones_own_learns_and_resumes(framework, steps, least):
    assert own_network.main(framework, steps) > least


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_league_beats_a_script_that_wins_or_blocks():
    assert league.main() > 0.8


@pytest.mark.slow
def test_tqc_swings_the_pendulum_up():
    assert tqc.main() > -250  # Random play gets -1,200.


@pytest.mark.slow
def test_discrete_sac_drives_the_masked_taxi():
    assert discrete_sac.main() > 0


@pytest.mark.slow
def test_ppo_with_a_head_and_adamw_learns_both_tasks_across_a_resume(tmp_path):
    assert predictive_ppo.main(tmp_path) >= 475
    errors = [float(row["prediction_loss"]) for row in read_table(tmp_path / "metrics.csv")]
    assert max(errors[len(errors) // 2 :]) < errors[0] / 5


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [canter.PPO(), canter.DQN()], ids=["PPO", "DQN"])
def test_the_exploration_bonus_opens_a_lock_that_stays_shut_without_it(algorithm):
    with_bonus = exploration_bonus.main(algorithm, [exploration_bonus.CountBonus()])
    assert (with_bonus, exploration_bonus.main(algorithm, [])) == (1, 0)


@pytest.mark.slow
def test_the_curriculum_is_killed_goes_on_at_its_level_and_reaches_the_last(tmp_path, capsys):
    source = """import os, curriculum, toys
curriculum.main("run", callback=lambda _, progress: progress.metrics["level"] < 7 or os.kill(os.getpid(), toys.KILL))"""
    with script(tmp_path, source) as process:
        assert process.wait() != 0
    stored = Checkpoint(tmp_path / "run")
    level = stored.header["extensions"]["Curriculum"]["level"]
    assert 0 < level <= 7
    assert curriculum.main(tmp_path / "run") > 0.8  # Without a curriculum, no throw ever hits.
    assert f"Starting at step {stored.steps:,} and level {level}." in capsys.readouterr().out
    levels = [float(row["level"]) for row in read_table(tmp_path / "run/metrics.csv")]
    assert levels == sorted(levels)


@pytest.mark.parametrize(
    ("example", "most_lines"),
    [(tqc, 90), (discrete_sac, 80), (predictive_ppo, 60), (exploration_bonus, 89), (curriculum, 89)],
)
def test_a_new_algorithm_or_extension_is_short_and_uses_public_names_alone(example, most_lines):
    source = Path(example.__file__).read_text()
    assert len(source.splitlines()) <= most_lines
    assert set(re.findall(r"canter\.(\w+)", source)) <= set(canter.__all__)
    assert not re.search(r"\._\w", source)


def test_the_leagues_script_wins_before_it_blocks():
    board, mask = np.zeros((6, 7, 2), np.int8), np.ones(7, bool)
    board[5, :3, 1] = 1
    assert league.win_or_block({"observation": board}, mask) == 3
    board[3:, 6, 0] = 1
    assert league.win_or_block({"observation": board}, mask) == 6


@pytest.mark.slow
def test_the_trading_study_gains_by_fine_tuning_and_leaves_a_report_and_a_trace(tmp_path):
    assert trading.study(tmp_path, trials=2, steps=20_000) > 0
    assert "Evaluation profit" in (tmp_path / "report.html").read_text()
    assert len((tmp_path / "trace.csv").read_text().splitlines()) == 1 + 50 * 100


def test_the_mended_trading_env_gives_the_rewards_of_the_slow_one():
    table = trading.market(1000)
    slow, mended = trading.SlowTrading(table), trading.MendedTrading(table)
    slow.reset(seed=0)
    mended.reset(seed=0)
    for action in [1, -1, 0, 1] * 50:
        assert mended.step(action)[1] == pytest.approx(slow.step(action)[1])


def test_the_quicker_chess_plays_the_same_games():
    games, rng = (quick_chess.raw_env(), quick_chess.QuickChess()), np.random.default_rng(0)
    for game in games:
        game.reset(seed=0)
    for _ in range(150):
        turn, again = (game.last() for game in games)
        assert_same(turn, again)
        if turn[2]:
            break
        action = rng.choice(turn[0]["action_mask"].nonzero()[0])
        for game in games:
            game.step(action)
    assert len(games[1].board.move_stack) > 20


def test_the_reference_has_every_public_name_and_the_tutorial_its_env_as_it_is():
    assert set(re.findall(r"^::: canter\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.M)) == set(
        canter.__all__
    )
    assert (ROOT / "examples/parking.py").read_text().partition("\n\n")[2] in (ROOT / "docs/index.md").read_text()


def test_the_table_of_settings_is_up_to_date():
    names = runpy.run_path(ROOT / ".ci/settings_table.py")
    assert names["reference"]() == names["REFERENCE"].read_text("utf-8"), "Run .ci/settings_table.py"
    assert "| `value_coef` | PPO | `0.5` | The weight of" in names["table"]()


DOCS = ["CHANGELOG.md", *sorted(glob("docs/*.md", root_dir=ROOT))]
PAGES = {page: (ROOT / page).read_text("utf-8") for page in ["README.md", *DOCS]}


def test_the_pages_links_lead_somewhere():
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (ROOT / page).parent.joinpath(link).exists(), (page, link)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_a_pages_code_runs(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.S))
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
