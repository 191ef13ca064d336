import re
from pathlib import Path

import numpy as np


def test_the_interval_of_a_speedup_covers_the_true_ratio(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks.compare import speedup

    assert speedup([[4, 4, 4], [9, 9, 9]], [[2, 2, 2], [2, 2, 2]]) == "3.00 (3.00 to 3.00)"
    rng = np.random.default_rng(0)
    texts = [speedup(2 * rng.lognormal(size=(3, 10)), rng.lognormal(size=(3, 10))) for _ in range(100)]
    _, low, high = np.array([re.findall(r"[\d.]+", text) for text in texts], float).T
    assert ((low <= 2) & (high >= 2)).mean() >= 0.9
    assert np.median(high / low) < 5
