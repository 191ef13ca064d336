import json

import numpy as np
import pytest
from gymnasium import spaces
from helpers import any_spaces, assert_same, at, dense_spaces, nested, sequence_spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from canter import ContractError
from canter.data.infos import batch_infos
from canter.data.layout import Layout
from canter.data.spaces import from_json, to_json


def stored(space, values):
    layout = Layout(space, "obs")
    cells = {leaf.name: np.zeros((len(values), *leaf.shape), leaf.dtype) for leaf in layout.leaves}
    for column, value in enumerate(values):
        layout.writer(cells)(column, value)
    return layout, cells


@given(any_spaces)
@settings(max_examples=150)
def test_values_of_any_space_come_back_exactly(space):
    space.seed(0)
    values = [space.sample() for _ in range(3)]
    layout, cells = stored(space, values)
    fields = layout.join({leaf.name: leaf.pack(cells[leaf.name]) for leaf in layout.leaves})
    for column, value in enumerate(values):
        assert_same(layout.value(cells, column), value)
        assert_same(at(fields, column), value)


@given(nested(st.one_of(dense_spaces, sequence_spaces, st.just(spaces.Box(np.float32([-np.inf, 0]), np.inf)))))
def test_spaces_survive_strict_json(space):
    assert from_json(json.loads(json.dumps(to_json(space), allow_nan=False))) == space


@pytest.mark.parametrize("value", [np.float32([3, 2, 1])[::-1], [1, 2, 3], np.float64([1, 2, 3]), np.int8([1, 2, 3])])
def test_harmless_variations_are_accepted(value):
    assert_same(stored(spaces.Box(0, 9, (3,)), [value])[1]["obs"], np.float32([[1, 2, 3]]))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.array([0.5, 1]), "fit uint8, got 0.5"),
        (spaces.Box(0, 255, (2,), np.uint8), [1, 300], "fit uint8, got 300"),
        (spaces.Box(0, 1, (3,)), np.float32([1]), r"expected shape \(3,\), got shape \(1,\)"),
        (spaces.Box(0, 1, (2, 2)), np.float32([1, 1]), r"expected shape \(2, 2\), got shape \(2,\)"),
        (spaces.Box(0, 1, (1,)), None, "got None"),
        (spaces.Box(0, 1, (1,)), ["1"], r"got \['1'\]"),
        (spaces.Discrete(3), 1.5, "fit int64, got 1.5"),
        (spaces.Dict({"a": spaces.Discrete(2)}), {"b": 1}, r"obs\['a'\] is missing.*the keys \['b'\]"),
        (spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True), np.zeros((4, 3)), r"\(4, 2\), got shape \(4, 3\)"),
        (spaces.Sequence(spaces.Discrete(2)), 1, "expected a sequence"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_what_was_expected_and_what_came(space, value, message):
    with pytest.raises(ContractError, match=message):
        stored(space, [value])


def test_batched_infos_round_nothing():
    infos = [{"prob": 1, "big": 2**53 + 1, "huge": 2**70, "mixed": 1}, {"prob": 0.25, "big": 0.5, "mixed": {"a": 1}}]
    batched = batch_infos(enumerate(infos), 3)
    assert batched["prob"].tolist() == [1.0, 0.25, 0.0]
    assert batched["big"].tolist() == [2**53 + 1, 0.5, None]
    assert batched["huge"][0] == 2**70
    assert batched["mixed"].tolist() == [1, {"a": 1}, None]
    assert batched["_huge"].tolist() == [True, False, False]
