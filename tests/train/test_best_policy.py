"""The best policy is what the user gets."""

import itertools

import gymnasium
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import toys
from helpers import assert_same

import canter
from canter.cli.main import main
from canter.diagnose.outlook import Curve
from canter.score.objective import Objective, Score, Standing
from canter.store.checkpoint import Checkpoint

QUICK = canter.PPO(rollout_steps=64, epochs=1, gamma=0.9)


class Moody(toys.Counter):
    """Pays what `mood` says, whatever the policy does, and notes the seed of each episode."""

    mood, seeds = 0.0, []

    def reset(self, *, seed=None, options=None):
        Moody.seeds.append(seed)
        return super().reset(seed=seed)

    def pay(self, action):
        return Moody.mood + 0.01 * self.lifetime % 0.02

    def info(self):
        return {"cost": -Moody.mood}


@pytest.mark.parametrize(
    "settings", [{}, {"eval_every": 4096}, {"best_by": "cost", "minimize": True}], ids=["unasked", "periodic", "lowest"]
)
def test_a_run_that_declines_hands_over_its_best_policy_everywhere(settings, tmp_path, capsys):
    kept, evaluated, Moody.mood = {}, [], -20.0

    def watch(trainer, progress):
        kept[progress.steps] = trainer.policy.params
        evaluated.extend(episode.length for episode in getattr(progress.evaluation, "episodes", ()))
        Moody.mood = -abs(progress.steps - 20_000) / 1000

    with canter.Trainer(Moody, QUICK, num_envs=2, workers=0, out=tmp_path, **settings) as trainer:
        summary = trainer.train(40_000, watch)
        assert 16_000 < summary.best_steps < 25_000
        assert summary.outlook.kind == "declined"
        assert summary.outlook in summary.findings
        assert 0 < sum(evaluated) < summary.steps / 10
        assert_same(trainer.best_policy.params, kept[summary.best_steps])
    assert_same(canter.load_policy(tmp_path).params, kept[summary.best_steps])
    assert_same(canter.load_policy(tmp_path, latest=True).params, kept[summary.steps])
    with canter.load(tmp_path, Moody, workers=0) as loaded:
        loaded.train(1)
        assert_same(loaded.best_policy.params, kept[summary.best_steps])
    for flags, steps in ([], summary.best_steps), (["--latest"], loaded.steps):
        assert main(["eval", str(tmp_path), "--env", f"{__file__}:Moody", "--workers", "0", *flags]) == 0
        assert f"policy is that of step {steps:,}." in capsys.readouterr().out


def test_it_is_chosen_on_other_episodes_than_those_reported_also_with_no_folder():
    with canter.Trainer(Moody, QUICK, num_envs=2, workers=0, eval_every=128) as trainer:
        Moody.mood = 1.0
        trainer.train(128)
        first, Moody.mood = trainer.policy.params, 0.0
        Moody.seeds.clear()
        trainer.train(128)
        chosen_on = set(Moody.seeds) - {None}
        Moody.seeds.clear()
        trainer.evaluate(50, best=True)
        assert len(chosen_on) == 10
        assert not chosen_on & set(Moody.seeds)
        assert_same(trainer.best_policy.params, first)


def test_once_the_user_has_changed_the_envs_the_latest_is_the_best(tmp_path):
    with canter.Trainer(Moody, QUICK, num_envs=2, workers=0, out=tmp_path) as trainer:
        Moody.mood = 1.0
        trainer.train(512)
        trainer.set_attr("length", 4)
        Moody.mood = 0.0
        assert trainer.train(512).best_steps == 1024
        assert_same(canter.load_policy(tmp_path).params, trainer.policy.params)


def test_a_policy_whose_likeliest_action_loops_samples_in_evaluation_act_and_onnx(tmp_path):
    with canter.Trainer(toys.Turnstile, QUICK, num_envs=2, workers=0, eval_every=256, out=tmp_path) as trainer:
        assert trainer.train(256).choices["deterministic"].value is False
        assert (trainer.evaluate(best=True).mean, trainer.evaluate(deterministic=True).mean) == (1, 0)
    policy, obs = canter.load_policy(tmp_path), np.zeros((4000, 1), np.float32)
    policy.params["actor/out/b"] = np.log(np.float32([0.2, 0.8]))
    session = onnxruntime.InferenceSession(policy.to_onnx(tmp_path / "policy.onnx"))
    assert session.run(["action"], {"obs": obs})[0].mean() == pytest.approx(0.8, abs=0.04)
    assert policy.act_batch(obs)[0].mean() == pytest.approx(0.8, abs=0.04)
    assert policy.act_batch(obs, deterministic=True)[0].all()


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        (lambda t: 0, "stalled"),
        (lambda t: 30 * t, "still_improving"),
        (lambda t: 30 * min(3 * t, 1), "levelled_off"),
        (lambda t: 30 * np.sin(3 * t), "declined"),
    ],
)
def test_the_outlook_names_the_shape_of_a_noisy_curve(shape, kind):
    for seed in range(10):
        curve, rng = Curve(is_new=True), np.random.default_rng(seed)
        for steps in range(1000):
            curve.add(steps, rng.normal(shape(steps / 1000), 3, rng.integers(3)).tolist())
        assert curve.outlook().kind == kind


def test_a_rare_reward_gets_half_of_the_budget_to_be_found():
    def steps_at_finding(total):
        found = []
        with canter.Trainer(toys.toy(pay=lambda self, action: 0.0), QUICK, workers=0, total_steps=total) as trainer:
            trainer.train(8192, lambda _, now: found.extend(now.steps for f in now.findings if "reward" in f.kind))
        return found

    assert (steps_at_finding(12_000), steps_at_finding(100_000)) == ([6144], [])


@pytest.mark.parametrize("change", ["call", "eval_env"])
def test_a_best_that_can_no_longer_be_compared_is_kept_and_does_not_stay_the_best(change, tmp_path):
    with canter.Trainer(Moody, QUICK, num_envs=2, workers=0, out=tmp_path) as trainer:
        Moody.mood = 1.0
        trainer.train(100_000, lambda _, progress: not progress.evaluation)
    given = {} if change == "call" else {"eval_env": toys.Counter, "eval_every": 10**6}
    with canter.load(tmp_path, Moody, workers=0, **given) as loaded:
        if change == "call":
            loaded.call("run", lambda env: setattr(env, "length", 4))
        with pytest.warns(RuntimeWarning, match="is now best-earlier-1"):
            assert loaded.train(1).best_steps == loaded.steps
    assert_same(canter.load_policy(tmp_path).params, loaded.policy.params)
    assert_same(canter.load_policy(tmp_path / "best-earlier-1.safetensors").params, trainer.policy.params)


class Lever(gymnasium.Env):
    """One pull. Training pays for the lever that `paying` names, and the held-out env always for lever 1."""

    observation_space, action_space, paying, held_out_steps = toys.UNIT, gymnasium.spaces.Discrete(2), 1, 0

    def __init__(self, is_held_out=False):
        self.is_held_out = is_held_out

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {}

    def step(self, action):
        Lever.held_out_steps += self.is_held_out
        return np.float32([1]), float(action == (1 if self.is_held_out else Lever.paying)), True, False, {}


HELD_OUT = {"eval_env_kwargs": {"is_held_out": True}, "workers": 0, "num_envs": 4}


def pulls(policy):
    return policy.act([1.0], None)[0]


@pytest.mark.parametrize("algorithm", [canter.PPO(learning_rate=0.01), canter.DQN(warmup_steps=0, rollout_steps=128)])
def test_the_best_goes_wherever_the_run_goes_and_leaves_the_replay_behind(algorithm, tmp_path):
    with canter.Trainer(Lever, algorithm, eval_every=1024, out=tmp_path / "run", **HELD_OUT) as trainer:
        for Lever.paying, steps in (1, 1024), (0, 8192):
            trainer.train(steps)
        assert (pulls(trainer.best_policy), pulls(trainer.policy), (at := trainer.best_steps) < 8192) == (1, 0, True)
        saved = [trainer.save(tmp_path / name) for name in ("folder", "one.safetensors")]
        alone = trainer.save(tmp_path / "alone.safetensors", best=True)
    for path in (tmp_path / "run", tmp_path / "folder", saved[1]):
        assert (pulls(canter.load_policy(path)), pulls(canter.load_policy(path, latest=True))) == (path.is_dir(), 0)
        with canter.Trainer(Lever, start_from=path, workers=0) as tuned:
            assert pulls(tuned.policy) == path.is_dir()  # A file means the weights that it was saved at.
        with canter.load(path, Lever, workers=0, out=(other := tmp_path / f"other-{path.stem}")) as loaded:
            assert (loaded.best_steps, pulls(loaded.best_policy), pulls(loaded.policy)) == (at, 1, 0)
            loaded.train(1024)
        assert pulls(canter.load_policy(other)) == 1
    for path in (alone, tmp_path / "run/best.safetensors"):
        assert Checkpoint(path).steps == at
        assert not any("replay" in name for name in safetensors.numpy.load_file(path))


def test_the_held_out_env_is_not_played_unless_the_user_asks():
    Lever.paying, Lever.held_out_steps, evaluations = 0, 0, []
    with canter.Trainer(Lever, QUICK, **HELD_OUT) as trainer:
        trainer.train(30_000, lambda _, progress: evaluations.append(progress.evaluation))
        assert (any(evaluations), Lever.held_out_steps, pulls(trainer.best_policy)) == (True, 0, 0)


def test_a_stored_best_must_win_again_after_the_envs_code_has_changed(tmp_path):
    Lever.paying = 1
    with canter.Trainer(Lever, canter.PPO(learning_rate=0.01), eval_every=2048, out=tmp_path, workers=0) as trainer:
        trainer.train(2048)
    Lever.paying = 0
    with canter.load(tmp_path, Lever, workers=0) as loaded:
        loaded.train(16_000)
    assert pulls(canter.load_policy(tmp_path)) == 0


def test_an_evaluation_that_nobody_asked_for_never_ends_the_run():
    licences = iter(range(2))

    def licensed():
        next(licences, None) is not None or toys.throw(OSError("no licence is free"))
        return toys.Counter()

    with canter.Trainer(licensed, QUICK, num_envs=2, workers=0) as trainer:
        with pytest.warns(RuntimeWarning, match="could not evaluate itself.*no licence"):
            assert trainer.train(20_000).steps >= 20_000
        assert trainer.best_steps == trainer.steps


def scored(values, training=()):
    return Score(Standing(0, 0, float(np.mean(values))), list(values), list(training), None)


def test_luck_seldom_makes_a_new_best_and_a_small_steady_gain_does():
    objective, rng = Objective(canter.Run(env="CartPole-v1")), np.random.default_rng(0)
    wins = {0.0: 0, 1.5: 0}
    for gain, _ in itertools.product(wins, range(400)):
        luck = rng.normal(0, 100, 20)  # The episodes differ far more than the policies do.
        new, old = (scored(luck + rng.normal(mean, 1, 20), rng.normal(0, 100, 100)) for mean in (gain, 0))
        wins[gain] += objective.is_better(new, old)
    assert (wins[0.0] < 0.08 * 400, wins[1.5] > 0.95 * 400) == (True, True)
    assert objective.is_better(scored([2, 3, 4]), scored([1, 2, 3, 900, 900]))  # Only the shared episodes count.
