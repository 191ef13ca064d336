"""Scripts, policies from other runs, and tournaments."""

import os

import numpy as np
import pytest
from helpers import assert_same, told
from toy_games import Comings

import canter
from canter.score.tournament import ratings

GAME, SEATS = "classic/tictactoe-v3", ("player_1", "player_2")
IDLE = canter.DQN(rollout_steps=40, warmup_steps=10**6, buffer_size=1000)


def against(name):
    return lambda agents, rng: {"player_2": name}


def test_a_script_plays_in_the_workers_is_not_learnt_from_and_is_passed_again(tmp_path):
    caller = os.getpid()

    def first_free(obs, mask):
        assert (os.getpid() != caller, obs["observation"].shape) == (True, (3, 3, 2))
        return mask.argmax()

    with canter.Trainer(GAME, IDLE, matchmaker=against("first"), out=tmp_path, workers=1) as trainer:
        trainer.add_policy("first", script=first_free)
        seen = []
        trainer.train(80, lambda _, progress: seen.append(progress))
        assert 36 < trainer._policies.state("default").transitions < 50
    episodes = [episode for progress in seen for episode in progress.episodes]
    assert {tuple(episode.policies.values()) for episode in episodes} == {("default", "first")}
    assert seen[-1].mean_return == pytest.approx(-seen[-1].by_policy["first"]["mean_return"])
    trainer = canter.load(tmp_path, matchmaker=against("first"), workers=0)
    with trainer, pytest.raises(canter.UsageError, match=r"'first' is code.*scripts="):
        trainer.train(1)
    with canter.load(tmp_path, matchmaker=against("first"), scripts={"first": first_free}, workers=1) as trainer:
        trainer.train(1)
        [episode] = trainer.evaluate(1, lineup=dict.fromkeys(SEATS, "first")).episodes
    assert (episode.length, episode.returns["player_1"]) == (7, 1)


@pytest.mark.parametrize(
    ("script", "error", "text"),
    [
        (lambda obs, mask: 0, canter.UsageError, "Script 'bad' chose 0, which the action mask does not allow"),
        (lambda obs, mask: 9, canter.UsageError, "Script 'bad' returned a wrong action: 9 is not in Discrete(9)"),
        (lambda obs, mask: None, canter.UsageError, "Script 'bad' returned a wrong action"),
        (lambda obs, mask: 1 / 0, ZeroDivisionError, "Raised by script 'bad'"),
        (lambda obs: 0, canter.UsageError, "Script 'bad' must be a function of (obs, mask)"),
    ],
)
def test_a_script_that_goes_wrong_is_named(script, error, text):
    with canter.Trainer(GAME, IDLE, matchmaker=against("bad"), workers=0) as trainer, pytest.raises(error) as caught:
        trainer.add_policy("bad", script=script), trainer.train(1)
    assert text in told(caught)


def actions_of(policy, repeats=1):
    state, actions = None, []
    for clock in [*range(6)] * repeats:
        action, state = policy.act([clock], state)
        actions.append(action)
    return actions


def test_a_policy_from_another_run_plays_with_its_own_network_and_memory_and_is_stored(tmp_path):
    with canter.Trainer(Comings, IDLE, workers=0, out=tmp_path) as trainer:
        model = trainer.policy.model
        guest = canter.Policy(
            model.obs.space, model.action.space, network=canter.Network(hidden=(5,), memory=3), seed=4
        )
        rng = np.random.default_rng(0)
        while actions_of(guest) == actions_of(guest, repeats=2)[6:]:  # Until memory that is not emptied would show.
            guest.params = {name: 2 * rng.normal(size=a.shape).astype(np.float32) for name, a in guest.params.items()}
        with pytest.raises(canter.UsageError, match="frozen=True"):
            trainer.add_policy("guest", copy_of=guest)
        trainer.add_policy("guest", copy_of=guest, frozen=True)
        trainer.train(1)
    assert_same(canter.load_policy(tmp_path, "guest").params, guest.params)
    with canter.load(tmp_path, Comings, workers=0) as loaded:
        loaded.evaluate(2, lineup={"stayer": "guest"}, trace=tmp_path / "steps.csv")
    played = [line.split(",")[5] for line in (tmp_path / "steps.csv").read_text().splitlines() if ",stayer," in line]
    assert list(map(int, played)) == 2 * actions_of(guest)


def test_ratings_give_back_the_odds_of_the_results():
    # With the extra draw, these are odds of 3, 3 and 9 to 1.
    points = np.array([[0, 29.5, 35.5], [9.5, 0, 29.5], [3.5, 9.5, 0]])
    np.testing.assert_allclose(ratings(points), 1500 + 400 * np.log10(3) * np.array([1, 0, -1]))
    assert np.isfinite(ratings(np.array([[0, 1e4], [0, 0]]))).all()


def test_a_tournament_plays_each_pair_from_both_seats():
    with canter.Trainer(GAME, IDLE, workers=0) as trainer:
        trainer.add_policy("first", script=lambda obs, mask: mask.argmax())
        trainer.add_policy("last", script=lambda obs, mask: 8 - mask[::-1].argmax())
        tournament = trainer.tournament(["first", "last", "random"], episodes=30)
        with pytest.raises(canter.UsageError, match="Did you mean 'first'"):
            trainer.tournament(["frist", "last"])
    assert tournament.results["first"]["last"] == (30, 0, 30)  # Whoever begins fills a line first.
    assert tournament.results["first"]["random"] == tournament.results["random"]["first"][::-1]
    assert list(tournament.ratings)[-1] == "random"
    assert "30-0-30" in str(tournament)
