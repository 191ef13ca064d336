"""The text of a trace."""

import csv

import numpy as np
import pytest

from canter.datasets.columns import OUTSIDE_SPACE
from canter.score.trace import _texts, write_trace


def written(path, *episodes):
    def whole(blocks):
        rows = len(next(iter(blocks.values())))
        return {("step",): np.arange(rows)[:, None], **blocks, (OUTSIDE_SPACE,): np.zeros((rows, 1), bool)}

    write_trace(path, [list(map(whole, pieces)) for pieces in episodes])
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_float_reads_back_exactly_and_as_a_float(tmp_path, dtype):
    numbers = np.random.default_rng(0).integers(256, size=800_000, dtype=np.uint8).view(dtype)
    with np.errstate(over="ignore"):
        whole = np.array([0, -0.0, np.inf, *(10.0 ** np.arange(25)), *(10.0 ** np.arange(25) - 1)]).astype(dtype)
    numbers = np.concatenate([whole, numbers[~np.isnan(numbers)][:90_000]])
    rows = written(tmp_path / "steps.csv", *([{("x",): part[:, None]}] for part in np.array_split(numbers, 40)))
    np.testing.assert_array_equal(np.array([row["x"] for row in rows], dtype), numbers)
    assert not [row["x"] for row in rows if row["x"].lstrip("-").isdigit()]


def test_text_stays_text_and_a_column_that_a_row_lacks_is_empty(tmp_path):
    texts = ['a,"b"\n', "=1+1", "é", "", "\ud800"]
    first, second = {("a,b",): _texts(texts)}, {("x", "y"): np.array([[1, 2]]), ("flag",): np.array([[True]])}
    rows = written(tmp_path / "steps.csv", [first], [second])
    assert [row["a,b"] for row in rows] == ['a,"b"\n', "'=1+1", "é", "", "?", ""]
    assert rows[-1] == {"episode": "1", "step": "0", "a,b": "", "x": "1", "y": "2", "flag": "True"}
    assert rows[0]["x"] == ""
