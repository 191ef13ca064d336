"""Random episodes, written in every layout that a log may have, give the same transitions or a refusal."""

import csv
import itertools
import json
import random

import numpy as np
import pandas as pd
import polars as pl
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import canter

SPACES = spaces.Box(-1e4, 1e4, (2,)), spaces.Discrete(3)
NAMINGS = {
    "canter": {},
    "d4rl": {"obs": "observations", "action": "actions", "reward": "rewards", "next_obs": "next_observations"}
    | {"terminated": "terminals", "truncated": "timeouts", "episode": "episode_id", "env": "env_id", "step": "t"},
    "own": {"obs": "reading", "action": "valve", "reward": "profit", "next_obs": "after", "terminated": "failed"}
    | {"truncated": "cut", "episode": "batch", "env": "machine", "step": "nr", "time": "logged", "done": "over"},
}
episodes = st.lists(st.tuples(st.integers(2, 6), st.booleans()), min_size=4, max_size=8)
layouts = st.fixed_dictionaries(
    {
        "structure": st.sets(st.sampled_from(["episode", "step", "time", "next_obs"])),
        "flags": st.sampled_from([(), ("terminated", "truncated"), ("done", "truncated")]),
        "order": st.sampled_from(["as played", "newest first", "interleaved", "shuffled"]),
        "naming": st.sampled_from(list(NAMINGS)),
        "numbers": st.sampled_from(["{}[{}]", "{}_{}", "one cell"]),
        "holder": st.sampled_from(["csv", "semicolons", "parquet", "pandas", "polars", "dict", "files", "appended"]),
    }
)


def played(episodes):
    """A row for each step. The first number of an observation is unique, and two envs take the episodes in turn."""
    rows, clock = [], itertools.count()
    for episode, (length, terminates) in enumerate(episodes):
        for step in range(length):
            is_last, place = step == length - 1, 100 * episode + step
            rows.append(
                {
                    "episode": episode,
                    "env": episode % 2,
                    "step": step,
                    "obs": [place, 0.25],
                    "next_obs": [place + 1, 0.25],
                }
                | {"time": str(np.datetime64("2024-03-31T23:59:50") + next(clock)), "action": place % 3}
                | {"reward": place + 0.5, "terminated": is_last and terminates, "truncated": is_last and not terminates}
                | {"done": is_last}
            )
    return rows


def arranged(rows, order):
    if order == "interleaved":
        of_envs = itertools.zip_longest(*([row for row in rows if row["env"] == env] for env in (0, 1)))
        return [row for pair in of_envs for row in pair if row]
    return {"as played": rows, "newest first": rows[::-1]}.get(order) or random.Random(0).sample(rows, len(rows))


def written(rows, layout, folder):
    """The source to read, and the map of its columns."""
    roles = ["obs", "action", "reward", *sorted(layout["structure"]), *layout["flags"]]
    roles += ["env"] if layout["order"] == "interleaved" else []
    names, table, mapping = NAMINGS[layout["naming"]], {}, {}
    for role in roles:
        name, values = names.get(role, role), [row[role] for row in rows]
        if role in ("obs", "next_obs") and layout["numbers"] != "one cell":
            parts = {layout["numbers"].format(name, at): [value[at] for value in values] for at in (0, 1)}
            table, mapping[role] = table | parts, list(parts)
        else:
            table[name], mapping[role] = [list(map(float, one)) for one in values] if "obs" in role else values, name
    mapping, holder = mapping if layout["naming"] == "own" else None, layout["holder"]
    if holder in ("pandas", "polars", "dict"):
        return {"pandas": pd.DataFrame, "polars": pl.DataFrame}.get(holder, dict)(table), mapping
    if holder == "parquet":
        pd.DataFrame(table).to_parquet(folder / "log.parquet")
        return folder / "log.parquet", mapping
    with (folder / "log.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";" if holder == "semicolons" else ",")
        for row in [table, *zip(*table.values(), strict=True)]:
            is_german = holder == "semicolons"
            writer.writerow(str(one).replace(".", ",") if is_german and type(one) is float else one for one in row)
    if holder == "appended":
        (folder / "log.csv").write_text((folder / "log.csv").read_text() * 2)
    return [folder / "log.csv"] * 2 if holder == "files" else folder / "log.csv", mapping


def is_settled(layout):
    """Whether the columns say what follows what. Other logs cannot be told from logs in which the rows are in order."""
    structure, order = layout["structure"], layout["order"]
    has_ends = bool(layout["flags"] or structure - {"time"})
    if order == "shuffled":
        return "next_obs" in structure or ("episode" in structure and bool(structure & {"step", "time"}))
    return has_ends and (order != "newest first" or bool(structure - {"episode"}))


@settings(max_examples=600, report_multiple_bugs=False)
@given(episodes, layouts.filter(is_settled))
def test_every_layout_gives_the_transitions_that_were_played_or_is_refused(tmp_path_factory, episodes, layout):
    rows = played(episodes)
    source, columns = written(arranged(rows, layout["order"]), layout, tmp_path_factory.mktemp("log"))
    try:
        data = canter.Dataset.read(source, SPACES, columns=columns)
    except canter.UsageError:
        # Only rows in an odd order, with nothing to sort them by, leave room for doubt.
        assert layout["order"] in ("shuffled", "newest first")
        assert not {"episode", "step"} <= layout["structure"]
        return
    copies, has_flags = 2 if layout["holder"] in ("files", "appended") else 1, bool(layout["flags"])
    steps = [
        row for row in rows if not row["done"] or (has_flags and row["terminated"]) or "next_obs" in layout["structure"]
    ]
    expected = [
        (
            row["obs"][0],
            row["action"],
            row["reward"],
            ends := has_flags and row["terminated"],
            ends or row["next_obs"][0],
        )
        for row in steps
    ]
    obs, outputs = data.steps.inputs["obs"][:, 0], data.steps.outputs
    parts = obs[: len(data)], outputs["action"], outputs["reward"], outputs["terminated"], obs[data.steps.next]
    found = [(*row[:4], row[3] or row[4]) for row in zip(*(part.tolist() for part in parts), strict=True)]
    assert sorted(found) == sorted(expected * copies)
    assert (data.rows, data.rows_without_next_obs) == (copies * len(rows), copies * (len(rows) - len(steps)))
    returns = [sum(row["reward"] for row in rows if row["episode"] == episode) for episode in range(len(episodes))]
    assert sorted(data.returns) == sorted(returns * copies) or (not data.returns and layout["order"] != "as played")


def read(tmp_path, *lines, encoding="utf-8", **options):
    (tmp_path / "log.csv").write_text("\n".join(lines), encoding)
    return canter.Dataset.read(tmp_path / "log.csv", (spaces.Box(0, 99, (1,)), spaces.Discrete(2)), **options)


def test_it_says_what_was_read(tmp_path):
    rows = [f"{episode},{step},1,2,{episode == step - 2},day,x" for episode in range(2) for step in range(3)]
    data = read(tmp_path, "episode,obs,action,reward,done,agent,note", *rows)
    assert str(data) == (
        "Dataset(5 steps in 2 episodes, mean return 6). Rows: 6. Episodes that terminate: 1. "
        "Rows with no next observation: 1. Ignored columns: 'note', 'agent'."
    )


@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        (["# episode obs[0] action reward", "0 1 0 1", "0  2 0 1", "1 3 0 1", "1 4 0 1", "# the end"], "utf-8"),
        (["episode,obs_1,action,reward", "Омск,1,0,1", "Омск,2,0,1", "Тула,3,0,1", "Тула,4,0,1"], "cp1251"),
        (["episode,obs,action,reward,note", '0,1,0,1,"5 inch', "0,2,0,1,", '1,3,0,1,ok"', "1,4,0,1,"], "utf-8"),
        (
            ["note,episode,obs,action,reward", '"two', 'lines, long",0,1,0,1', ",0,2,0,1", ",1,3,0,1", ",1,4,0,1"],
            "utf-8",
        ),
        (["episode,step,obs,action,reward", "a,0,1,0,1", "a,1,2,0,1", "A,0,3,0,1", "A,1,4,0,1"], "utf-8"),
        (["episode,step,obs,action,reward", "a,0,1,0,1", "A,1,2,0,1", "b,0,3,0,1", "B,1,4,0,1"], "utf-8"),
        (["episode,step,obs,action,reward", "0,0,1,0,1", "0,1,2,0,1", "0,0,3,0,1", "0,1,4,0,1"], "utf-8"),
        (["episode_starts,obs,actions,rewards", "1,[1.],0,1", "0,[2.],0,1", "1,[3.],0,1", "0,[4.],0,1"], "utf-8"),
        (["time,obs,action,reward,truncated", "2,1,0,1,0", "1,2,0,1,1", "2,3,0,1,0", "1,4,0,1,1"], "utf-8"),
        (["time,obs,action,reward,terminated", "0,1,0,1,0", ".5,2,0,1,0", "0,3,0,1,0", ".5,4,0,1,0"], "utf-8"),
        (
            [
                "date,episode,obs,action,reward",
                "11/3/24,1,4,0,1",
                "10/3/24,1,3,0,1",
                "10/3/24,0,2,0,1",
                "9/3/24,0,1,0,1",
            ],
            "utf-8",
        ),
        (["obs,action,reward,next_obs,truncated", "1,0,1,2,0", "2,0,1,3,1", "3,0,1,4,0", "4,0,1,,1"], "utf-8"),
    ],
)
def test_two_episodes_as_people_keep_them(tmp_path, lines, encoding):
    data = read(tmp_path, *lines, encoding=encoding)
    obs = data.steps.inputs["obs"][:, 0]
    assert sorted(zip(obs.tolist(), obs[data.steps.next].tolist(), strict=False)) == [(1, 2), (3, 4)]
    assert data.returns == [2, 2]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (
            ["episode,obs,action,reward", "0,1,0,0", "0,2,0,1", "1,1,0,0", "1,2,0,1"],
            "all of its rewards are in the last",
        ),
        (["episode,obs,action", *(f"{at // 3 % 2},1,0" for at in range(12))], "rows 4 and 8 have the same episode"),
        (["shop,step,obs,action", *(f"{at % 2},{at // 2},1,0" for at in range(8))], "rows 4 and 5 have the same step"),
        (["episode,obs,action", "a,1,0", "a,2,0", "A,3,0"], "differ only in letter case"),
        (["episode,obs,action,done", "0,3,0,1", "0,2,0,0", "1,3,0,1", "1,2,0,0"], "flags in the first rows"),
        (["episode,obs,action,note", '0,1,0,"a', "b", "0,2,0,"], "row 2 has a quote that is never closed"),
        (["episode,level,valve", "0,1,0"], "no header with a column for the action"),
        ([json.dumps([{"obs": 1, "action": 0}] * 9)], "is JSON"),
    ],
)
def test_a_structure_that_the_columns_cannot_settle_is_refused(tmp_path, lines, said):
    with pytest.raises(canter.UsageError, match=said):
        read(tmp_path, *lines)


def test_columns_may_be_mapped_either_way_round_or_left_out(tmp_path):
    lines = "batch,level,valve,action,done", "0,1,1,open,0", "0,2,1,open,1"
    for columns in ({"obs": "level", "action": "valve"}, {"level": "obs[0]", "valve": "action"}):
        assert read(tmp_path, *lines, columns=columns).steps.outputs["action"].tolist() == [1, 1]
    assert len(read(tmp_path, *lines, columns=columns | {"done": None, "episode": "batch"})) == 1
    with pytest.raises(canter.UsageError, match="no column 'levl', which columns names. Did you mean 'level'"):  # noqa: RUF043
        read(tmp_path, *lines, columns={"obs": "levl", "action": "valve"})


def test_a_folder_holds_sittings_and_d4rls_arrays_are_a_table(tmp_path):
    arrays = {"observations": np.ones((4, 2)), "actions": np.zeros((4, 1), int), "rewards": np.ones(4)}
    arrays |= {"terminals": np.arange(4) == 1, "timeouts": np.arange(4) == 3, "metadata/name": "x"}
    for name in ("day-9", "day-10"):
        np.savez(tmp_path / f"{name}.npz", **arrays | {"rewards": np.full(4, len(name))})
    assert canter.Dataset.read(arrays, SPACES).returns == [2, 2]
    assert canter.Dataset.read(tmp_path, SPACES).returns == [10, 10, 12, 12]
