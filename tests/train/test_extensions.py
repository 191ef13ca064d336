"""An extension is called in order, changes what is learnt, and gets its state back."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import toys
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.store.folder import read_table
from canter.store.sections import packed, unpacked

SOURCE = Path(canter.__file__).parent
QUICK = canter.PPO(rollout_steps=4, epochs=1)
ONE = {"num_envs": 1, "workers": 0}


class Rounds(canter.Extension):
    def __init__(self):
        self.count, self.calls = 0, []

    def start(self, control):
        self.calls.append("start")

    def before_round(self, control):
        self.calls.append(f"before {control.steps}")

    def after_evaluation(self, evaluation):
        self.calls.append("evaluation")

    def after_round(self, progress):
        self.count += 1
        self.calls.append(f"after {progress.steps}")
        return {"count": self.count}

    def finish(self, control, error):
        self.calls.append(f"finish {error!r}")

    def state(self):
        return {"count": np.array([self.count])}

    def restore(self, state):
        [self.count] = state["count"]


def test_its_methods_are_called_in_order_and_its_numbers_reach_callbacks_and_logs(tmp_path):
    rounds = Rounds()
    with canter.Trainer(toys.Counter, QUICK, extensions=[rounds], eval_every=8, out=tmp_path, **ONE) as trainer:
        trainer.train(8, lambda _, progress: rounds.calls.append(progress.metrics["count"]))
        assert rounds.calls == [
            "start",
            "before 0",
            "after 4",
            1,
            "before 4",
            "evaluation",
            "after 8",
            2,
            "finish None",
        ]
        with pytest.raises(ZeroDivisionError):
            trainer.train(8, lambda *_: 1 / 0)
    assert rounds.calls[-1].startswith("finish ZeroDivisionError")
    assert [row["count"] for row in read_table(tmp_path / "metrics.csv")] == ["1", "2", "3"]


def test_its_state_comes_back_by_name_and_is_kept_while_it_is_left_out(tmp_path):
    with canter.Trainer("CartPole-v1", QUICK, extensions=[Rounds()], out=tmp_path, **ONE) as trainer:
        trainer.train(12)
    with canter.load(tmp_path, workers=0) as forgetful:
        assert forgetful.evaluate(1).mean > 0
        with pytest.raises(canter.UsageError, match=r"\['Rounds'\].*Pass them to load again"):
            forgetful.train(4)
    with canter.load(tmp_path, workers=0, extensions=[]) as without:
        without.train(4)
    again, new = Rounds(), type("Other", (Rounds,), {"after_round": lambda *_: None})()
    with canter.load(tmp_path, workers=0, extensions=[new, again]) as loaded:
        assert (loaded.train(4).metrics["count"], new.count) == (4, 0)


def test_it_can_stop_the_run_before_a_round():
    class Stop(canter.Extension):
        def before_round(self, control):
            if control.steps >= 8:
                control.stop()

    with canter.Trainer(toys.Counter, QUICK, extensions=[Stop()], **ONE) as trainer:
        summary = trainer.train(100)
    assert (summary.steps, summary.stopped_by) == (8, "extension")


def coin(self, action):
    return float(action == 0)


class Bribe(canter.Extension):
    """Pays twice as much for action 1 as the env does for action 0."""

    weight = 2.0

    def reward_terms(self):
        return {"bribe": canter.RewardTerm(lambda batch: batch.action == 1, self.weight)}


@pytest.mark.parametrize(
    "algorithm",
    [canter.PPO(learning_rate=0.01, rollout_steps=256), canter.DQN(learning_rate=0.01, warmup_steps=0)],
    ids=["PPO", "DQN"],
)
def test_a_reward_term_is_learnt_from_at_its_present_weight_and_never_reported(algorithm, tmp_path):
    env, bribe, returns = toys.toy(1, pay=coin), Bribe(), []
    with canter.Trainer(env, algorithm, extensions=[bribe], out=tmp_path, **ONE) as trainer:
        trainer.train(1024, lambda _, progress: returns.extend(sum(one.returns.values()) for one in progress.episodes))
        assert (trainer.evaluate(2).mean, set(returns)) == (0, {0, 1})
    bribe.weight = 0.0
    with canter.load(tmp_path, env, extensions=[bribe], workers=0) as loaded:
        loaded.train(256 if isinstance(algorithm, canter.DQN) else 4096)  # Most of DQN's replay is from before.
        assert loaded.evaluate(2).mean == 1


@pytest.mark.parametrize("algorithm", [canter.PPO(learning_rate=0.01, rollout_steps=256), canter.DQN(warmup_steps=0)])
def test_a_loss_term_pulls_the_actor_its_way(algorithm):
    def cloning(actor, batch):
        return actor.imitation_loss(batch.obs, batch.action).mean()

    class Pull(canter.Extension):
        def __init__(self, weight):
            self.weight = weight

        def start(self, control):
            with canter.Collector(env, lambda obs: np.ones(len(obs), int), **ONE) as collector:
                self.source = control.source_of(canter.Dataset.read(collector.collect(100)))

        def loss_terms(self):
            return {"cloning": canter.LossTerm(self.source, cloning, self.weight)}

    env = toys.toy(1, pay=coin)
    for weight, action in (0, 0), (100, 1):
        with canter.Trainer(env, algorithm, extensions=[Pull(weight)], **ONE) as trainer:
            trainer.train(1024)
            assert trainer.policy.act([0.0], None)[0] == action


@pytest.mark.parametrize(
    ("methods", "said"),
    [
        ({"state": lambda self: {"file": [object()]}}, r"Mine.state\(\)\['file'\] is a"),
        ({"after_round": lambda self, progress: 3}, "must return None or a dict"),
        ({"after_round": lambda self, progress: {"entropy": 1}}, "logs 'entropy', and so does"),
        ({"reward_terms": lambda self: [1]}, "must return a dict of terms"),
        ({"reward_terms": lambda self: {"x": canter.RewardTerm(lambda batch: batch.obs)}}, r"shape \(4, 1\)"),
        ({"reward_terms": lambda self: {"x": canter.RewardTerm(lambda batch: batch.reward * np.nan)}}, "NaN"),
        ({"name": "evaluation"}, "already is an extension"),
    ],
)
def test_a_mistake_in_one_is_named(methods, said):
    extensions = [type("Mine", (canter.Extension,), methods)()]
    with (
        pytest.raises(canter.UsageError, match=said),
        canter.Trainer(toys.Counter, QUICK, extensions=extensions, **ONE) as trainer,
    ):
        trainer.train(4)


keys = st.one_of(st.integers(), st.text("$ab", max_size=6), st.tuples(st.integers(), st.booleans()))
plain = st.one_of(st.none(), st.floats(allow_nan=False), st.binary(max_size=3), keys, st.sets(keys, max_size=2))
arrays = st.lists(st.integers(0, 9), max_size=3).map(np.float32)


@given(st.recursive(plain | arrays, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner)))
def test_any_plain_state_comes_back_as_it_was(state):
    tensors = {}
    assert_same(unpacked(packed(state, tensors, "state"), tensors.__getitem__), state)


@pytest.mark.parametrize(
    "file", ["train/loop.py", "learn/population.py", "learn/update/learner.py", "score/evaluator.py"]
)
def test_the_core_knows_of_no_feature(file):
    features = r"constraint|league|\brating|teach|demonstrat|offline|self.play"
    assert re.findall(features, (SOURCE / file).read_text("utf-8"), re.I) == []


def test_no_object_assigns_anothers_attributes():
    """Those of exceptions and of other libraries' objects are set as their makers intend."""
    outside = r"self|cls|error|warnings|sys|action|bits|spec|self\.study|_libc\..*|_kernel32\..*|weakref\..*"
    assigned = [
        f"{file.relative_to(SOURCE)}: {ast.unparse(node)}"
        for file in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if not re.fullmatch(outside, ast.unparse(node.value))
    ]
    assert assigned == []
