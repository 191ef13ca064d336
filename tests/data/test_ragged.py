import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter.data.ragged import Ragged, concatenate, offsets_of
from canter.data.timings import Timings
from canter.data.trajectory import Trajectory, join_columns, join_steps

seeds = st.integers(0, 10_000)


def random_sets(rng, shape):
    """A `Ragged`, and the same rows as an array of lists."""
    lengths = rng.integers(4, size=int(np.prod(shape)))
    sets = Ragged(rng.integers(1000, size=lengths.sum()), offsets_of(lengths), shape)
    lists = np.empty(len(lengths), object)
    for row, values in enumerate(np.split(sets.values, sets.offsets[1:-1])[: len(lengths)]):
        lists[row] = values.tolist()
    return sets, lists.reshape(shape)


def as_lists(sets):
    return [sets[index].tolist() for index in np.ndindex(sets.shape)]


@given(
    seeds, st.sampled_from([np.s_[1:], np.s_[:, 1], np.s_[-1], np.s_[::-1, [2, 0]], np.s_[[0, 3], [1, 1]], np.s_[:0]])
)
def test_indexing_follows_numpy(seed, key):
    sets, lists = random_sets(np.random.default_rng(seed), (4, 3))
    assert sets[key].shape == lists[key].shape
    assert as_lists(sets[key]) == lists[key].ravel().tolist()


@given(seeds, st.integers(0, 1))
def test_concatenating_follows_numpy(seed, axis):
    rng = np.random.default_rng(seed)
    sets, lists = zip(*(random_sets(rng, (n, 2) if axis == 0 else (2, n)) for n in (3, 0, 1)), strict=True)
    assert as_lists(concatenate(sets, axis)) == np.concatenate(lists, axis).ravel().tolist()


def test_padding_gives_values_and_a_mask_and_never_cuts():
    sets = Ragged({"x": np.array([1, 2, 3])}, np.array([0, 2, 2, 3]))
    values, mask = sets.to_padded()
    assert values["x"].tolist() == [[1, 2], [0, 0], [3, 0]]
    assert mask.tolist() == [[True, True], [False, False], [True, False]]
    with pytest.raises(ValueError, match="would cut a row of 2"):
        sets.to_padded(1)


@given(seeds, st.integers(1, 5), st.integers(1, 3))
def test_cutting_and_joining_a_trace_keeps_every_next_observation(seed, step, column):
    rng = np.random.default_rng(seed)
    flags = {"terminated": rng.random((6, 4)) < 0.3, "truncated": rng.random((6, 4)) < 0.1}
    ends = int((flags["terminated"] | flags["truncated"]).sum())
    trace = Trajectory({"obs": random_sets(rng, (7, 4))[0]}, {"obs": random_sets(rng, (ends,))[0]}, flags)

    def following(trace):
        return as_lists(trace.table("obs")[trace.next_index()])

    sides = [slice(0, column), slice(column, 4)]
    rejoined = join_columns([join_steps([trace.part(0, step, side), trace.part(step, 6, side)]) for side in sides])
    assert following(rejoined) == following(trace) == following(trace.cut())
    assert trace.cut().done[-1].all()


def test_nested_timings_are_not_counted_twice(monkeypatch):
    clock = iter([0.0, 1.0, 4.0, 10.0])
    monkeypatch.setattr("canter.data.timings.perf_counter", lambda: next(clock))
    timings = Timings()
    with timings.measure("learning"), timings.measure("compiling"):
        pass
    assert (timings.shares["compiling"], timings.shares["learning"]) == (0.3, 0.7)
