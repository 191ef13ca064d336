"""A game of two is recognised, played as a league, rated, resumed and played by a person."""

import io
import math
from functools import partial

import numpy as np
import pettingzoo
import pytest
import toy_games
from gymnasium import spaces
from toy_games import InARow, Kuhn, Nim, RockPaysDouble, exploitability

import canter
from canter.cli.main import _run
from canter.cli.play import _as_text
from canter.data.batch import Episode
from canter.extensions.league import League
from canter.learn.sources.experience import divide
from canter.learn.sources.turns import alternating
from canter.score.rating import points, rating_against
from canter.store.folder import read_table

QUICK = canter.PPO(rollout_steps=64, minibatch_size=64, epochs=2, learning_rate=3e-3)
SMALL = {"num_envs": 8, "workers": 0, "network": canter.Network(hidden=(32,))}


def pool_of(trainer):
    return trainer._runner.extension(League).pool


def seen_in(env, **settings):
    with canter.Trainer(env, canter.PPO(rollout_steps=2, epochs=1), **SMALL | settings) as trainer:
        choices = trainer.train(1).choices
    return {name: choices[name].value for name in ("self_play", "game", "negamax") if name in choices}


@pytest.mark.parametrize(
    ("env", "seen"),
    [
        ("classic/tictactoe-v3", {"self_play": True, "game": "perfect", "negamax": True}),
        (partial(Nim, pays_on_the_way=True), {"self_play": True, "game": "perfect", "negamax": False}),
        (partial(Nim, is_blind=True), {"self_play": True, "game": "imperfect", "negamax": False}),
        (Kuhn, {"self_play": True, "game": "imperfect", "negamax": False}),
        (RockPaysDouble, {"self_play": True, "game": "imperfect", "negamax": False}),
        (toy_games.Weather, {"self_play": False}),
        (partial(InARow, 15, 5), {"self_play": True, "game": "perfect", "negamax": True}),
        (partial(InARow, pays=(1, 0)), {"self_play": True, "game": "perfect", "negamax": False}),
        (partial(InARow, toll=0.01), {"self_play": True, "game": "perfect", "negamax": False}),
        (partial(InARow, slips=0.2), {"self_play": True, "game": "imperfect", "negamax": False}),
        (partial(InARow, pays=(1, 1)), {"self_play": False}),
    ],
)
def test_the_kind_of_game_is_seen_in_random_play(env, seen):
    assert seen_in(env) == seen


def test_the_user_can_say_which_kind_of_game_it_is():
    assert seen_in(partial(InARow, slips=0.2), game="perfect") == {"self_play": True, "negamax": True}
    assert seen_in(InARow, game="imperfect") == {"self_play": True, "negamax": False}
    with pytest.raises(canter.UsageError, match="'perfect'"):
        canter.Trainer(InARow, game="open", workers=0)


def test_a_game_is_trained_with_the_minibatch_that_is_reported():
    with canter.Trainer(Kuhn, workers=0) as trainer:
        summary, ppo = trainer.train(1), trainer.settings.algorithm
    assert summary.choices["minibatch_size"].value == ppo.minibatch_size == 1024
    assert summary.metrics["updates"] == pytest.approx(ppo.epochs * summary.agent_steps / 1024, abs=ppo.epochs)


def test_with_true_values_each_move_is_judged_by_the_position_that_it_leaves():
    """Taking from a pile of 4, 8 or 12 loses."""
    policy = canter.Policy(Nim().observation_space("a"), spaces.Discrete(3))
    with canter.Collector(Nim, policy, num_envs=3, workers=0) as collector:
        collector.collect(3)
        batch = collector.collect(40)
    [(_, own)] = divide(batch, ["obs"], np.unique(batch.trajectory.outputs["policy"])[-1:].tolist(), {})
    turns = alternating(own)
    piles, outputs, flips = turns.inputs["obs"], turns.outputs, turns.outputs["sign"] < 0
    left = piles[: turns.rows] - outputs["action"] - 1
    assert (piles[turns.next] == left)[flips].all()
    assert (outputs["terminated"] == (left <= 0))[flips | (left <= 0)].all()
    assert (outputs["reward"] == (left <= 0))[flips | (left <= 0)].all()
    assert (~flips & (left > 0)).sum() <= 3  # Each env's last move, whose reply is still open.


def test_a_rating_is_elos():
    value, error = rating_against(np.full(9999, 100.0), np.full(9999, 10 / 11))
    assert (value, error) == pytest.approx((500, 400 / math.log(10) / math.sqrt(1e4 * 10 / 121)), rel=0.002)
    assert rating_against(np.zeros(4), np.ones(4)).value == pytest.approx(400 * math.log10(9))
    games = [Episode(0, 1, {"a": pay, "b": -pay}, {"a": "we", "b": "they"}, False) for pay in (2, -1, 0)]
    assert points(games, ["they"]).tolist() == [1, 0, 0.5]  # A win is a win, whatever its stake.


@pytest.fixture(scope="module")
def league(tmp_path_factory):
    out = tmp_path_factory.mktemp("league")
    with canter.Trainer(Nim, QUICK, out=out, eval_every=1024, eval_episodes=24, **SMALL) as trainer:
        trainer.train(16_000)
    return trainer, out


def test_a_league_keeps_a_bounded_pool_rates_its_progress_and_resumes_with_both(league, tmp_path):
    trainer, out = league
    pool, ratings = pool_of(trainer), [row["rating"] for row in read_table(out / "metrics.csv")]
    assert (len(pool), set(trainer.policies)) == (8, {"default", *pool})
    assert float(ratings[-1]) > float(ratings[1]) + 100
    assert len({record["points"] for record in pool.values()}) > 2  # They have been played against.
    with canter.load(out, Nim, workers=0, out=tmp_path) as loaded:
        assert (pool_of(loaded), loaded.settings.game) == (pool, "perfect")
        assert loaded.train(1024).metrics["rating"] > float(ratings[1])
    _run("report", [str(out)])
    assert "Rating, where random play is 0" in (out / "report.html").read_text()


def test_a_league_is_scored_from_both_seats_against_random_play_or_its_baseline(league, capsys):
    words = [str(league[1]), "--env", f"{toy_games.__file__}:Nim", "--workers", "0", "--episodes", "40"]
    assert _run("eval", words)[1]["mean"] > 0.7
    assert "It is rated" in capsys.readouterr().out
    with canter.load(league[1], Nim, workers=0, out=None, baseline=lambda obs, mask: 0) as trainer:
        scored = trainer.evaluate(30)
    assert [episode.policies["a"] for episode in scored.episodes[:2]] == ["default", "the baseline"]
    assert scored.baseline.returns == [-value for value in scored.returns]
    assert scored.versus_baseline.verdict == "better"


def test_a_person_plays_and_is_asked_again_after_an_illegal_move(league, monkeypatch, capsys):
    words = [str(league[1]), "--env", f"{toy_games.__file__}:Nim", "--seed", "1", "--as"]
    monkeypatch.setattr("sys.stdin", io.StringIO("7\nx\n" + "0\n" * 9))
    status, result = _run("play", [*words, "b"])
    said = capsys.readouterr().out
    assert (status, result["returns"], said.count("is not a legal move")) == (0, {"a": 1, "b": -1}, 2)
    assert all(part in said for part in ("a plays", "are left", "You lose."))
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert _run("play", [*words, "a"]) == (0, {"returns": None})
    assert "agents are ['a', 'b']" in _run("play", [*words, "c"])[1]["error"]


def test_an_image_is_drawn_in_characters():
    frame = np.zeros((40, 40, 3), np.uint8)
    frame[20:, :10] = 255
    assert _as_text(frame, 4, has_colour=False).plain == "    \n@   \n"
    assert _as_text(frame, 4, has_colour=True).spans[4].style == "rgb(255,255,255) on rgb(255,255,255)"


def test_self_play_needs_two_agents():
    with pytest.raises(canter.UsageError, match="two agents"):
        canter.Trainer("CartPole-v1", self_play=True, workers=0)


@pytest.mark.parametrize("options", [{"self_play": False}, {"matchmaker": lambda agents, rng: {}}])
def test_the_user_can_rule_the_league_out(options):
    with canter.Trainer(Nim, QUICK, **SMALL | options) as trainer:
        assert "game" not in trainer.train(4000).choices
        assert (list(trainer.policies), trainer.evaluate(4).mean) == (["default"], 0)


@pytest.mark.parametrize(("algorithm", "options"), [(QUICK, {"policy_for": str}), (canter.DQN(rollout_steps=32), {})])
def test_patience_follows_the_rating_with_two_policies_or_another_algorithm(algorithm, options):
    with canter.Trainer(
        Nim, algorithm, eval_every=2048, eval_episodes=60, patience=4, total_steps=40_000, **SMALL | options
    ) as trainer:
        assert trainer.train(1e6).stopped_by == "patience"
        assert trainer.evaluate(40, best=True).mean > 0.7


@pytest.mark.slow
def test_a_simultaneous_game_ends_near_its_equilibrium_and_stays_mixed_when_stored_and_exported(tmp_path):
    import onnxruntime

    with canter.Trainer(RockPaysDouble, out=tmp_path, workers=0) as trainer:
        trainer.train(500_000)
    session = onnxruntime.InferenceSession(canter.load_policy(tmp_path).to_onnx(tmp_path / "p.onnx"))
    [actions] = session.run(["action"], {"obs": np.zeros(20_000, np.int64)})
    assert np.bincount(actions) / 20_000 == pytest.approx([0.25, 0.5, 0.25], abs=0.05)


@pytest.mark.slow
def test_kuhn_poker_is_hardly_exploitable():
    equilibrium = [0, 0, 0, 1 / 3, 0, 1, 0, 1 / 3, 1, 0, 1 / 3, 1]
    assert (exploitability(equilibrium), exploitability([0.5] * 12)) == pytest.approx((0, 11 / 24))
    with canter.Trainer(Kuhn, workers=0) as trainer:
        trainer.train(1_000_000)
    assert exploitability([trainer.best_policy.act_batch(np.full(20_000, at))[0].mean() for at in range(12)]) < 0.04


def test_a_board_gets_its_own_network_which_exports_and_is_shown_to_a_person(tmp_path, monkeypatch, capsys):
    import onnxruntime

    assert _run("train", ["classic/connect_four-v3", "--steps", "9000", "--out", str(tmp_path)])[1]["choices"][
        "board_filter"
    ]
    policy, env = canter.load_policy(tmp_path), pettingzoo.make("aec", "classic/connect_four-v3")
    env.reset()
    env.step(3)
    obs, session = env.last()[0], onnxruntime.InferenceSession(policy.to_onnx(tmp_path / "p.onnx"))
    given = dict(
        zip(
            (one.name for one in session.get_inputs()),
            (obs["observation"][None], obs["action_mask"][None] > 0),
            strict=True,
        )
    )
    assert session.run(["action"], given)[0] == policy.act(obs)[0]
    monkeypatch.setattr("sys.stdin", io.StringIO("3\nq\n"))
    capsys.readouterr()
    assert _run("play", [str(tmp_path)])[0] == 0
    assert capsys.readouterr().out.count("Your move (0 1 2 3 4 5 6)") == 2


def test_a_league_that_canter_chose_is_scored_against_random_play_and_takes_a_central_critic():
    algorithm = canter.PPO(rollout_steps=32, minibatch_size=64, epochs=1, central_critic=True)
    with canter.Trainer(Nim, algorithm, **SMALL) as trainer:
        assert trainer.train(768).choices["negamax"].value
        assert trainer.evaluate(2).by_policy.keys() == {"default", "random"}


def test_a_past_self_that_evaluations_need_stays_and_none_gets_a_stale_rating(league):
    pool = pool_of(league[0])
    easiest = max(pool, key=lambda name: pool[name]["points"])
    with canter.load(league[1], Nim, workers=0, out=None, eval_lineup={"b": easiest}, total_steps=20_000) as trainer:
        assert math.isnan(trainer.train(8000).metrics["rating"])
        now = pool_of(trainer)
    assert easiest in now
    assert {now[name]["rating"] for name in now.keys() - pool.keys()} == {None}
