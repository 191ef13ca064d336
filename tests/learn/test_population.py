from functools import partial

import jax
import numpy as np
import pytest
import toy_games
import toys
from gymnasium import spaces
from helpers import assert_same, planned

import canter
from canter.data.timings import Timings
from canter.learn.backend.compiled import Compiled
from canter.learn.backend.options import Work
from canter.learn.population import Population
from canter.learn.terms import Terms

QUICK = canter.PPO(rollout_steps=24, minibatch_size=16, epochs=2)


@pytest.mark.parametrize("chunk", [1, 3], ids=["one by one", "stacked"])
def test_a_policy_gets_the_same_update_in_a_population_as_alone(chunk):
    with canter.Trainer(
        partial(toy_games.CartPoles, 5), QUICK, num_envs=2, workers=0, policy_for=str, normalize=True
    ) as trainer:
        trainer._runner.rollouts.send_weights()
        [batch], [crowd], [ids] = (
            trainer._runner.rollouts.sampler.sample(60),
            trainer._policies.populations,
            trainer._runner.rollouts.sampler.policy_ids,
        )
        devices = jax.devices()[:1]
    assert len(set(batch.active.sum(0))) > 2  # They have played unevenly.
    crowd.compiled = Compiled(crowd.learner.update, devices, Work(0), chunk=chunk)
    crowd.learn(batch, ids, 0.0, Terms())
    algorithm = trainer.settings.algorithm
    alone = Population(
        algorithm, crowd.model, batch.group, 2, seed=0, clip_rewards=False, devices=devices, timings=Timings()
    )
    alone.add("cart_3")
    before = alone.weights("cart_3", 0.0)
    alone.learn(batch, {"cart_3": ids["cart_3"]}, 0.0, Terms())
    assert abs(alone.weights("cart_3", 0.0) - before).max() > 1e-3
    np.testing.assert_allclose(alone.weights("cart_3", 0.0), crowd.weights("cart_3", 0.0), atol=2e-5)
    assert alone.states["cart_3"].arrays["params/0/count"] == crowd.states["cart_3"].arrays["params/0/count"]


def test_sizes_that_grow_a_hundredfold_compile_at_most_eight_times():
    compiled = Compiled(lambda state, job: (state, job.sum()), jax.devices()[:1], Work(0))
    for rows in np.geomspace(2000, 200_000, 60).astype(int):
        assert compiled([{}], [np.ones(rows)], Timings())[0][1] == rows
    assert compiled.compiles <= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        (canter.PPO(rollout_steps=512, minibatch_size=64, gamma=0.98), 6_000),
        (
            canter.DQN(
                rollout_steps=256,
                warmup_steps=200,
                target_interval=200,
                learning_rate=4e-3,
                gamma=0.9,
                updates=96,
                exploration_fraction=0.5,
            ),
            8_000,
        ),
    ],
)
def test_thirty_independent_policies_all_learn(algorithm, steps):
    network = canter.Network(hidden=(32, 32), activation="relu")
    with canter.Trainer(
        partial(toy_games.CartPoles, 30), algorithm, network=network, num_envs=2, policy_for=str, workers=2
    ) as trainer:
        findings = trainer.train(2 * steps).findings
        by_policy = trainer.evaluate(4).by_policy
    assert len(by_policy) == 30
    assert min(by_policy.values()) > 60  # Random play gets 22.
    # Steps grow dearer as more agents stay alive, which is no fault of the env.
    assert "step_time_grows" not in [finding.kind for finding in findings]


@pytest.mark.slow
def test_a_shared_policy_beats_random_play_on_simple_spread():
    with canter.Trainer(
        "mpe/simple_spread-v4", canter.PPO(gamma=0.9, rollout_steps=50, epochs=4), workers=2
    ) as trainer:
        trainer.train(40_000)
        random = trainer.evaluate(60, lineup=dict.fromkeys(["agent_0", "agent_1", "agent_2"]))
        assert trainer.evaluate(60).by_policy["default"] > random.by_policy["random"] + 3


def test_a_frozen_copy_never_changes_while_its_source_trains_and_plays_it():
    def matchmaker(agents, rng):
        return dict(zip(agents, rng.permutation(["default", "old", "old"]).tolist(), strict=True))

    played = []
    with canter.Trainer(toy_games.Turns, QUICK, num_envs=2, matchmaker=matchmaker, normalize=True) as trainer:
        trainer.add_policy("old", copy_of="default", frozen=True)
        trainer.add_policy("idle")
        before = {name: policy.params for name, policy in trainer.policies.items()}
        trainer.train(300, lambda _, progress: played.append(progress.by_policy))
        assert_same(trainer.policies["old"].params, before["default"])
        assert_same(trainer.policies["idle"].params, before["idle"])
        assert not np.array_equal(trainer.policies["default"].params["actor/0/w"], before["default"]["actor/0/w"])
    assert ("updates" in played[-1]["default"], list(played[-1]["old"]), "idle" in played[-1]) == (
        True,
        ["mean_return"],
        False,
    )


def test_a_new_seating_waits_for_the_next_reset_and_a_removed_policy_finishes_its_episode():
    seated, episodes = ["first"], []
    algorithm = canter.PPO(rollout_steps=4, learning_rate=0)
    env = toys.toy(10, pay=lambda self, action: float(action))
    with canter.Trainer(env, algorithm, num_envs=1, matchmaker=lambda agents, rng: {"agent": seated[0]}) as trainer:
        for name, bias in (("first", 99), ("second", -99)):
            trainer.add_policy(name, frozen=True)
            league = trainer._policies
            league.populations[0].learner.optimizers["policy"].params(league.state(name).arrays)["actor/out/b"][1] = (
                bias
            )
        trainer.train(4)
        trainer.remove_policy("first")
        seated[0] = "second"
        trainer.train(16, lambda _, progress: episodes.extend(progress.episodes))
    assert [(e.policies["agent"], e.returns["agent"]) for e in episodes] == [("first", 10), ("second", 0)]


def test_adding_200_policies_one_at_a_time_compiles_little_and_resends_only_what_changed():
    names = ["default"]

    def matchmaker(agents, rng):
        return {agent: names[rng.integers(len(names))] for agent in agents}

    with canter.Trainer(
        toy_games.Turns, QUICK, num_envs=2, matchmaker=matchmaker, network=canter.Network(hidden=(8,))
    ) as trainer:
        sent, [population] = planned(trainer)._runner.rollouts.sampler._policies, trainer._policies.populations
        for number in range(200):
            names.append(f"p{number}")
            trainer.add_policy(names[-1])
            version = sent.version
            trainer.train(1)
        assert population.compiled.compiles <= 10
        assert len(sent.updates(version, range(0))[0].weights) <= 13
        assert sum(member.transitions > 0 for member in population.states.values()) > 100


def test_groups_of_spaces_get_policies_of_their_own_and_cannot_swap_them(tmp_path):
    env = partial(toy_games.Comings, spaces.Box(0, 9, (2,)))
    with canter.Trainer(env, QUICK, num_envs=1, workers=0, out=tmp_path) as trainer:
        assert trainer.train(1).agent_steps == 4 * (6 + 2 + 3)
        assert trainer.evaluate(1).by_policy == {"stayer": (21 + 3) / 2, "joiner": 15}
        for wrong, message in [
            (lambda: trainer.evaluate(lineup={"joiner": "stayer"}), "for agents with other spaces"),
            (lambda: trainer.evaluate(lineup={"joiner": "joinr"}), "Did you mean 'joiner'"),
            (lambda: trainer.add_policy("new"), "agent="),
            (lambda: trainer.remove_policy("joiner"), "agents play it"),
            (lambda: canter.load_policy(tmp_path), "several policies"),
        ]:
            with pytest.raises(canter.UsageError, match=message):
                wrong()
        assert_same(canter.load_policy(tmp_path, "joiner").params, trainer.policies["joiner"].params)
    assert (tmp_path / "policies.csv").read_text().splitlines()[2].startswith("24,joiner,15,")


def test_a_frozen_dqn_keeps_its_exploration_also_in_a_checkpoint(tmp_path):
    algorithm = canter.DQN(rollout_steps=8, warmup_steps=0, exploration_fraction=1, final_epsilon=0)
    with canter.Trainer(toys.Counter, algorithm, workers=0, total_steps=32) as trainer:
        trainer.train(8)
        trainer.add_policy("old", copy_of="default", frozen=True)
        trainer.train(8)
        trainer.freeze_policy("default")
        trainer.train(8)
        trainer.save(tmp_path)
    with canter.load(tmp_path, toys.Counter, workers=0) as loaded:
        assert [policy.params["exploration"] for policy in loaded.policies.values()] == [0.5, 0.75]
