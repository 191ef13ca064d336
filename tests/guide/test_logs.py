"""Logs give the same dataset however they were kept, or a message that names the cause."""

import csv
import io
from functools import partial

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import assert_same, dense_spaces, nested
from hypothesis import given, settings
from hypothesis import strategies as st

import canter
from canter.collect.fixed_players import Script
from canter.data.ragged import arrays_of
from canter.datasets.steps import Steps
from canter.score.evaluator import Evaluator

SPACES = spaces.Box(-10, 2000, (2,)), spaces.Discrete(3, start=-1)
ROWS = [
    ["episode", "step", "obs[0]", "obs[1]", "action", "reward", "terminated", "truncated"],
    ["a", "0", "0.5", "1", "-1", "1.5", "False", "False"],
    ["a", "1", "1.5", "2", "0", "2", "True", "False"],
    ["b", "0", "2.5", "3", "1", "4", "False", "False"],
    ["b", "1", "3.5", "4", "0", "8", "False", "False"],
    ["b", "2", "-4.5", "5", "1", "16", "False", "True"],
]


def text(rows=ROWS, change=str, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([map(change, row) for row in rows])
    return file.getvalue()


def edited(row, column, value):
    return [
        [value if (r, c) == (row, column) else cell for c, cell in enumerate(cells)] for r, cells in enumerate(ROWS)
    ]


@pytest.fixture
def read(tmp_path):
    def read(content, env=SPACES):
        (tmp_path / "log.csv").write_text(content, "utf-8", newline="")
        return canter.Dataset.read(tmp_path / "log.csv", env)

    return read


def test_a_last_step_with_no_next_observation_is_not_invented(read):
    data = read(text())
    steps, obs = data.steps, data.steps.inputs["obs"][:, 0]
    assert (obs[:4].tolist(), obs[steps.next][[0, 2, 3]].tolist()) == ([0.5, 1.5, 2.5, 3.5], [1.5, 3.5, -4.5])
    assert steps.outputs["terminated"].tolist() == [False, True, False, False]
    assert (len(data), data.returns) == (4, [3.5, 28])


def test_a_missing_step_breaks_its_episode(read):
    data = read(text(ROWS[:4] + ROWS[5:]))
    assert data.steps.inputs["obs"][: len(data), 0].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    "content",
    [
        text(delimiter=";", change=lambda cell: cell.replace(".", ",")),
        text(change=lambda cell: cell.replace(".", ",")),
        text(delimiter="\t", change=str.upper),
        text(delimiter="|", lineterminator="\r"),
        text(change=lambda cell: f" {cell.replace('-', chr(0x2212))} "),
        "\ufeffOrders, March\n\n" + text([ROWS[0], [], *ROWS[1:3], [""] * 8, *ROWS[3:], []]),
        text([ROWS[0], *ROWS[:0:-1][3:], *ROWS[:0:-1][:3]]),
        text([[*row[::-1], "a note"] for row in ROWS]),
        text([row[2:] for row in ROWS], change=lambda cell: {"True": "1", "False": "0"}.get(cell, cell)),
        text([row[1:7] for row in ROWS]),
    ],
)
def test_a_log_as_people_keep_it_gives_the_same_dataset(read, content):
    clean, kept = read(text()), read(content)
    assert_same(tuple(kept.steps), tuple(clean.steps))
    assert kept.returns == clean.returns


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("Title\n" + text(edited(2, 3, "")), r"row 4, column 'obs\[1\]': the value is missing"),
        (text(edited(3, 2, "n/a")), r"row 4, column 'obs\[0\]': 'n/a' is not a finite number"),
        (text(edited(3, 5, "inf")), "row 4, column 'reward'"),
        (text(edited(1, 4, "2")), "row 2, column 'action': '2' is outside the space, of whole numbers from -1 to 1"),
        (text(edited(1, 4, "0.5")), "row 2, column 'action'"),
        (text(edited(5, 2, "-11")), r"row 6, column 'obs\[0\]': '-11' is outside"),
        (text(edited(1, 6, "2")), "neither true nor false"),
        (text(edited(1, 0, "")), "row 2, column 'episode': the value is missing"),
        (text(edited(4, 1, "0")), "rows 4 and 5 have the same episode and step"),
        (text(edited(0, 3, "obs [one]")), r"no column 'obs\[1\]'"),
        (text(edited(0, 7, "obs[2]")), "for another space"),
        (text(edited(0, 7, "reward")), "two columns called"),
        (text(edited(2, 3, "1,200"), delimiter=";"), "has both '0.5' in row 2"),
        (text(edited(2, 3, "1,200"), change=lambda cell: cell.replace(".5", "")), "could mark thousands"),
        (text(change=lambda cell: cell.replace(".", ",")).replace('"', ""), "row 2 has 10 cells"),
        (text([row[2:6] for row in ROWS]), "does not say where episodes end"),
        (text(edited(2, 3, "1.200"), lambda cell: cell.replace(".5", ""), delimiter=";"), "could mark thousands"),
        (text([ROWS[0], *([row[0], row[1] + "0", *row[2:]] for row in ROWS[1:])]), "mostly rises by more than 1"),
        (text(ROWS[:1]), "no rows"),
        (text(ROWS[:2]), "no step to learn from"),
        (text().encode("utf-16").decode("latin-1"), "UTF-8"),
    ],
)
def test_a_faulty_log_is_refused_with_its_place(read, content, said):
    with pytest.raises(canter.UsageError, match=said):
        read(content)


@settings(max_examples=15)
@given(nested(dense_spaces), dense_spaces)
def test_a_trace_reads_back_as_what_was_played(tmp_path_factory, observation_space, action_space):
    env, file = partial(toys.Sampling, observation_space, action_space, False), tmp_path_factory.mktemp("a") / "t.csv"
    evaluator = Evaluator(canter.Run(env=env), 0)
    scored = evaluator.score(evaluator.alone(canter.Policy(observation_space, action_space)), 8, trace=file)
    evaluator.close()
    data = canter.Dataset.read(file, env)
    assert data.returns == pytest.approx(scored.returns)
    assert len(data) == sum(episode.length - episode.truncated for episode in scored.episodes)


@pytest.mark.parametrize("env", [toys.Recall, partial(toys.OneLegal, "info", 6, 2)])
def test_sets_and_masks_come_through_a_trace(env, tmp_path):
    with canter.Trainer(env, workers=0, num_envs=1) as trainer:
        trainer.evaluate(6, trace=tmp_path / "t.csv")
    inputs = canter.Dataset.read(tmp_path / "t.csv", env()).steps.inputs
    assert set(inputs["mask"].sum(1)) <= {1, 2}
    assert all(array.any() for field in inputs.values() for array in arrays_of(field))


@pytest.mark.parametrize("kept", [[0, 1, 2], [0, 2]])
def test_batches_are_joined_into_episodes_and_cut_where_one_is_left_out(kept):
    with canter.Collector("CartPole-v1", num_envs=3, workers=0) as collector:
        batches = [batch for at in range(3) if (batch := collector.collect(15)) and at in kept]
    steps = canter.Dataset.read(batches).steps
    obs, next_obs = (
        np.concatenate([getattr(one, name) for one in batches]).swapaxes(0, 1) for name in ("obs", "next_obs")
    )
    assert_same(steps.inputs["obs"][: len(steps.next)], obs.reshape(-1, 4))
    assert_same(steps.inputs["obs"][steps.next], next_obs.reshape(-1, 4))
    assert steps.is_last.sum() == (next_obs[:, :-1] != obs[:, 1:]).any(-1).sum() + 3


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=12))
def test_any_rows_keep_their_next_observations(flags):
    is_last, is_kept = np.array([*flags, (True, True)]).T
    steps = Steps({"obs": np.arange(len(is_last) + is_last.sum())}, {}, is_last)
    part = steps.take(rows := is_kept.nonzero()[0])
    assert part.inputs["obs"][part.next].tolist() == steps.next[rows].tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_by_its_id(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, seen = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=12)), []
    for seed, actions in enumerate([[0, 1] * 6, [0] * 12]):
        env.reset(seed=seed)
        for action in actions:
            seen.append((result := env.step(action))[0])
            if result[2]:
                break
    env.create_dataset("cartpole/test-v0")
    data = canter.Dataset.read("cartpole/test-v0")
    assert_same(data.steps.inputs["obs"][data.steps.next], np.array(seen))
    assert (data.returns, data.steps.outputs["terminated"].sum()) == ([12, len(seen) - 12], 1)
    with pytest.raises(canter.UsageError, match="minari download"):
        canter.Dataset.read("cartpole/other-v0")
    with pytest.raises(canter.UsageError, match="The demonstrations observe"):
        canter.Dataset.read(data, "Acrobot-v1")


def test_a_log_needs_only_the_fields_that_are_read_and_a_rule_needs_no_network(tmp_path):
    space = spaces.Dict(x=spaces.Discrete(3), secret=spaces.Discrete(2), note=spaces.Text(3))
    env, file = partial(toys.Sampling, space, spaces.Discrete(2), False), tmp_path / "log.csv"
    file.write_text("obs.x,action,terminated\n2,1,1\n")
    canter.Trainer(env, demonstrations=file, obs_keys=["x", "secret"], critic_keys=["secret"], workers=0).close()
    with pytest.raises(canter.UsageError, match=r"no column 'obs\.secret'"):
        canter.Dataset.read(file, env)
    evaluator = Evaluator(canter.Run(env=env), 0)
    evaluator.score(evaluator.alone(Script("rule", lambda obs, mask: 1)), 5, trace=file)
    evaluator.close()
    assert canter.Dataset.read(file, env).steps.outputs["action"].all()


def test_wide_fields_graphs_and_values_outside_their_space_come_through_a_trace(tmp_path):
    space = spaces.Dict(
        picture=spaces.Box(0, 255, (40, 40), np.uint8),
        roads=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        level=spaces.Box(0, 1, (1,)),
    )
    seen = []

    def observe(self):
        seen.append(space.sample() | {"level": np.float32([self.count])})
        return seen[-1]

    evaluator = Evaluator(canter.Run(env=toys.toy(observation_space=space, observe=observe)), 0)
    players = evaluator.alone(Script("rule", lambda obs, mask: 1))
    evaluator.score(players, 1, trace=tmp_path / "trace.csv")
    evaluator.close()
    inputs = canter.Dataset.read(tmp_path / "trace.csv", (space, spaces.Discrete(2))).steps.inputs
    assert inputs["obs['level']"][:3, 0].tolist() == [0, 1, 2]
    assert_same(inputs["obs['picture']"][:3], np.array([obs["picture"] for obs in seen[-4:-1]]))


def test_a_json_file_is_named_as_such(tmp_path):
    (tmp_path / "log.txt").write_text('[{"obs": [0, 1], "action": 1}' + ', {"obs": [0, 1], "action": 1}' * 10**5 + "]")
    with pytest.raises(canter.UsageError, match="is JSON"):
        canter.Dataset.read(tmp_path / "log.txt", SPACES)


def test_a_field_that_varies_only_early_in_a_long_log_is_still_seen():
    is_winter = np.arange(100_000) < 39_000
    log = {"step": np.arange(100_000), "obs": is_winter[:, None] / 1, "action": is_winter}
    data = canter.Dataset.read(log, (spaces.Box(0, 1, (1,)), spaces.Discrete(2)))
    with canter.Trainer(None, canter.BC(), demonstrations=data) as trainer:
        trainer.train(updates=250)
    assert trainer.policy.act_batch(np.float32([[0], [1]]))[0].tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_may_hold_text_that_the_run_does_not_read(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = spaces.Dict(place=toys.UNIT, mission=spaces.Text(9))
    env = toys.toy(observation_space=space, observe=lambda self: {"place": np.float32([self.count]), "mission": "go"})
    (recorder := minari.DataCollector(env())).reset(seed=0)
    for _ in range(3):
        recorder.step(1)
    data = recorder.create_dataset("errand/test-v0")
    with canter.Trainer(env, canter.BC(), demonstrations=data, obs_keys=["place"], workers=0) as trainer:
        trainer.train(updates=250)
    assert trainer.policy.act({"place": [1.0]})[0] == 1
